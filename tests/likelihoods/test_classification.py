import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import mcbn_jax as mcbn
from tests.helpers import close, normal, problem, same

F = 2 * normal(9, 5, 3)


def test_categorical_against_scipy():
    prediction, probs = mcbn.summarize(F, mcbn.Categorical(2.0)), special.softmax(F / 2, -1)
    total, expected = stats.entropy(probs.mean(0), axis=-1), stats.entropy(probs, axis=-1).mean(0)
    close(prediction.probs, probs.mean(0))
    close((prediction.entropy, prediction.expected_entropy), (total, expected))
    close(prediction.mutual_information, total - expected)
    same(prediction.labels, probs.mean(0).argmax(-1))
    close(prediction.log_prob([2] * 5), np.log(probs.mean(0)[:, 2]))
    close(
        mcbn.summarize(special.softmax(F, -1), mcbn.Categorical(2.0, from_logits=False)), prediction
    )


def test_bernoulli_against_scipy():
    prediction, probs = mcbn.summarize(F, mcbn.Bernoulli(2.0)), special.expit(F / 2)
    law, y = stats.bernoulli(probs.mean(0)), F[0] > 0
    close(prediction.probs, probs.mean(0))
    close(prediction.mutual_information, law.entropy() - stats.bernoulli(probs).entropy().mean(0))
    close(prediction.log_prob(y), law.logpmf(y))
    same(prediction.labels, probs.mean(0) > 0.5)


def test_impossible_classes():
    """A logit of -inf puts 0 * log(0) in the entropy, which must be 0 and not NaN."""
    logits = jnp.array([[[0.0, -np.inf]]])
    prediction = mcbn.summarize(logits, mcbn.Categorical())
    same((prediction.entropy, prediction.mutual_information), (np.zeros(1), np.zeros(1)))
    gradient = jax.grad(lambda a: mcbn.summarize(*a).entropy.sum())((logits, mcbn.Categorical()))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


def test_extreme_logits_keep_their_log_probabilities():
    close(mcbn.summarize([[[0.0, -500.0]]] * 2, mcbn.Categorical()).log_prob([1]), [-500.0])
    close(mcbn.summarize([[500.0, np.inf]], mcbn.Bernoulli()).log_prob([0, 1]), [-500.0, 0.0])


@pytest.mark.parametrize("shape", [(4, 5, 1), (4, 5)])
def test_one_logit_points_to_bernoulli(shape):
    """The softmax of a single logit is always 1, which would pass for certainty."""
    with pytest.raises(ValueError, match="use Bernoulli"):
        mcbn.summarize(normal(*shape), mcbn.Categorical())


def test_probabilities_are_not_taken_for_logits():
    with pytest.raises(ValueError, match="from_logits=False"):
        mcbn.summarize(special.softmax(F, -1), mcbn.Categorical())
    with pytest.warns(UserWarning, match="from_logits=False"):
        mcbn.summarize(special.expit(F), mcbn.Bernoulli())
    with pytest.raises(ValueError, match="not probabilities"):
        mcbn.summarize(F, mcbn.Categorical(from_logits=False))
    assert np.isnan(
        jax.jit(mcbn.summarize)(F**2 + 2, mcbn.Categorical(from_logits=False)).probs
    ).all()
    net, *rest = problem().args
    soft = mcbn.from_functions(net.batch_stats, lambda *args: jax.nn.softmax(net.apply(*args)))
    with pytest.raises(ValueError, match="ends in a softmax"):
        mcbn.predict(soft, *rest, mcbn.Categorical())

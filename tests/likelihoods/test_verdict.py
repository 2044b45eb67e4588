"""Eager calls tell logits from probabilities by value, however the model computes them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import mcbn_jax as mcbn
from mcbn_jax import calibration
from mcbn_jax.likelihoods._evidence import Evidence
from tests.helpers import KEY, close, normal, problem

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LOGITS = 2 * normal(5, 40, 3)
LABELS = np.arange(40) % 3
OF_PROBS = mcbn.Categorical(from_logits=False)


def softmax(z):
    return jnp.exp(z) / jnp.exp(z).sum(-1, keepdims=True)


def sigmoid(z):
    return 1 / (1 + jnp.exp(-3 * z))


def unchanged(z):
    return z


@functools.cache
def ending_in(last):
    net, params, stats, _, x = problem()
    ended = mcbn.from_functions(net.batch_stats, lambda *args: last(net.apply(*args)))
    return ended, params, stats, x


def run(name, last, likelihood):
    net, params, _, x = args = ending_in(last)
    y = np.zeros((60, 3) if isinstance(likelihood, mcbn.Bernoulli) else 60, int)
    samples = mcbn.sample_outputs(*args)
    calls = {
        "predict": lambda: mcbn.predict(*args, likelihood),
        "tiled": lambda: mcbn.predict(*args, likelihood, tile=(4, 7)),
        "predict_batches": lambda: list(mcbn.predict_batches(*args[:3], [x], likelihood)),
        "sample_and_predict": lambda: mcbn.sample_and_predict(
            KEY, net, params, x, x, likelihood, batch_size=8, num_samples=11
        ),
        "standard_error": lambda: mcbn.standard_error(*args, likelihood),
        "summarize": lambda: mcbn.summarize(samples, likelihood),
        "fit_temperature": lambda: calibration.fit_temperature(samples, y, likelihood),
        "streaming": lambda: calibration.fit_temperature_streaming(*args, y, likelihood),
        "choose_batch_size": lambda: calibration.choose_batch_size(
            KEY, net, params, x, x, y, likelihood, batch_sizes=[8], num_samples=11
        ),
        "mixture": lambda: mcbn.metrics.mixture_log_likelihood(samples, y, likelihood),
    }
    return calls[name]()


@pytest.mark.parametrize(
    "name", ["tiled", "predict_batches", "summarize", "fit_temperature", "streaming", "mixture"]
)
@pytest.mark.parametrize(
    ("last", "likelihood", "match"),
    [
        (softmax, mcbn.Categorical(), "sum to 1, so they look like probabilities"),
        (sigmoid, mcbn.Bernoulli(), r"lie in \[0, 1\], so they look like probabilities"),
        (unchanged, OF_PROBS, "so they are not probabilities"),
        (sigmoid, OF_PROBS, "sum over the last axis misses 1"),
    ],
)
def test_outputs_of_the_other_kind_are_refused(name, last, likelihood, match):
    with pytest.raises(ValueError, match=match):
        run(name, last, likelihood)


@pytest.mark.parametrize(
    "name", ["predict", "sample_and_predict", "standard_error", "choose_batch_size"]
)
def test_what_builds_on_those_refuses_too(name):
    with pytest.raises(ValueError, match="sum to 1, so they look like probabilities"):
        run(name, softmax, mcbn.Categorical())


def test_probabilities_that_are_declared_give_the_prediction_of_their_logits():
    close(run("tiled", softmax, OF_PROBS).probs, run("tiled", unchanged, mcbn.Categorical()).probs)


@pytest.mark.parametrize(
    "outputs",
    [special.softmax(LOGITS[..., None] + normal(4), 2), special.expit(LOGITS), LOGITS],
    ids=["channels first", "sigmoids", "logits"],
)
def test_what_is_no_distribution_is_refused_and_under_jit_gives_nan(outputs):
    with pytest.raises(ValueError, match="not probabilities"):
        mcbn.summarize(outputs, OF_PROBS)
    assert np.isnan(jax.jit(mcbn.summarize)(outputs, OF_PROBS).probs).all()


@pytest.mark.parametrize("likelihood", [mcbn.Categorical(), mcbn.Bernoulli()])
def test_a_few_logits_inside_the_unit_interval_pass_whatever_the_number_of_draws(likelihood):
    logits = np.array([[0.1, 0.3, 0.95]]) + 0.01 * normal(500, 1, 3)
    is_binary = isinstance(likelihood, mcbn.Bernoulli)
    probs = special.expit(logits) if is_binary else special.softmax(logits, -1)
    close(mcbn.summarize(logits, likelihood).probs, probs.mean(0))


def test_weak_evidence_only_warns():
    with pytest.warns(UserWarning, match="all lie in") as caught:
        mcbn.summarize(0.5 + 0.03 * LOGITS, mcbn.Bernoulli())
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="sum to 1"):
        mcbn.summarize([[[0.3, 0.71]]], mcbn.Categorical())
    with pytest.warns(UserWarning, match="sum to 1"):
        mcbn.summarize(np.eye(3)[None, LABELS], mcbn.Categorical())


def test_the_probabilities_of_a_rare_event_are_refused():
    with pytest.raises(ValueError, match="all lie in"):
        mcbn.summarize(special.expit(LOGITS - 8), mcbn.Bernoulli())


def test_16_bit_probabilities_are_probabilities():
    probs = jax.nn.softmax(jnp.asarray(LOGITS, jnp.bfloat16))
    close(mcbn.summarize(probs, OF_PROBS).probs, special.softmax(LOGITS, -1).mean(0), 0.01)
    with pytest.raises(ValueError, match="sum to 1"):
        mcbn.summarize(probs, mcbn.Categorical())
    close(mcbn.summarize([[1.0005]], mcbn.Bernoulli(from_logits=False)).probs, [1.0])


@pytest.mark.parametrize("filler", [0.0, np.nan])
def test_padding_hides_no_softmax_and_spoils_only_itself(filler):
    probs = special.softmax(LOGITS, -1)
    probs[:, 0] = filler
    with pytest.raises(ValueError, match="sum to 1"):
        mcbn.summarize(probs, mcbn.Categorical())
    assert np.isnan(mcbn.summarize(probs, OF_PROBS).entropy).tolist() == [True] + [False] * 39


def test_what_a_mask_leaves_out_is_no_evidence():
    probs, y = special.softmax(LOGITS, -1), LOGITS[0].argmax(-1)
    probs[:, 0], where = -7, np.arange(40) > 0
    close(
        calibration.fit_temperature(probs, y, OF_PROBS, where=where).temperature,
        calibration.fit_temperature(LOGITS[:, 1:], y[1:]).temperature,
        1e-3,
    )
    expected = np.log(probs.mean(0)[np.arange(1, 40), y[1:]]).mean()
    close(mcbn.metrics.mixture_log_likelihood(probs, y, OF_PROBS, where=where), expected)


def test_a_temperature_on_saturated_probabilities_warns():
    logits = 20 * normal(1, 500)
    y = logits[0] / 8 > np.random.default_rng(1).logistic(size=500)
    probs = special.expit(logits)
    with pytest.warns(UserWarning, match="saturated"):
        fitted = calibration.fit_temperature(probs, y, mcbn.Bernoulli(from_logits=False))
    with pytest.warns(UserWarning, match="saturated"):
        mcbn.summarize(probs, fitted)
    close(mcbn.summarize(probs, mcbn.Bernoulli(from_logits=False)).probs, probs[0])


def test_a_float64_logit_below_float32_s_range_is_an_impossible_class():
    close(mcbn.summarize([[[3.0, -1e300]]], mcbn.Categorical()).probs, [[1, 0]])


def test_one_small_array_is_read_for_a_classifier_and_none_for_a_regression(monkeypatch):
    read, sizes = Evidence.read, []
    monkeypatch.setattr(Evidence, "read", lambda packed: sizes.append(packed.size) or read(packed))
    mcbn.predict(*ending_in(unchanged), mcbn.Gaussian(1.0))
    assert not sizes
    mcbn.predict(*ending_in(unchanged), mcbn.Categorical(), tile=(4, 7))
    assert sizes == [len(Evidence._fields)]

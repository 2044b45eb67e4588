import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcbn_jax as mcbn
from mcbn_jax import conformal, metrics
from tests.helpers import close, normal, same


def standard(*shape):
    return mcbn.summarize(np.zeros((1, *shape)), mcbn.Gaussian(1.0))


@pytest.mark.parametrize(
    ("n", "level", "expected"),
    [(19, 0.9, 18), (8, 0.9, np.inf), (9, 0.9, 9), (99, 0.07, 7), (19, np.float32(0.8), 16)],
)
def test_the_finite_sample_rank(n, level, expected):
    """Coverage needs rank ceil((n + 1) * level), which rounding must not push up by one."""
    y, where = np.arange(1.0, 121), np.arange(120) < n
    assert conformal.fit(standard(n), y[:n], level=level) == expected
    masked = jax.jit(lambda where: conformal.fit(standard(120), y, level=level, where=where))
    assert masked(where) == expected
    assert jax.jit(conformal.fit)(standard(120), y, level=level, where=where) == expected


def test_intervals_scale_with_the_standard_deviation():
    prediction = mcbn.RegressionPrediction(jnp.ones(2), jnp.array([4.0, 0.0]), jnp.zeros(2))
    same(conformal.interval(prediction, 2.0), (np.array([-3, 1]), np.array([5, 1])))
    same(conformal.interval(prediction, np.inf)[1], [np.inf, np.inf])


def test_coverage_is_exact_for_a_wrong_model_and_each_output():
    y = np.random.default_rng(0).standard_t(2, (4000, 10, 2)) * [1, 50]

    def covered(y):
        threshold = conformal.fit(standard(9, 2), y[:9], level=0.8)
        return jnp.abs(y[9]) <= conformal.interval(standard(1, 2), threshold)[1][0]

    close(jax.vmap(covered)(y).mean(0), [0.8, 0.8], 0.012)


@pytest.mark.parametrize("likelihood", [mcbn.Categorical(), mcbn.Bernoulli()])
def test_label_sets_hold_the_ranked_share_of_their_calibration_set(likelihood):
    prediction = mcbn.summarize(normal(3, 33, 3, 4), likelihood)
    y = np.random.default_rng(0).integers(0, 2, prediction.labels.shape)
    threshold = conformal.fit(prediction, y, level=0.9)
    rank = int(np.ceil(0.9 * (y.size + 1)))
    close(threshold, np.sort(1 - np.exp(prediction.log_prob(y)), axis=None)[rank - 1])
    sets = conformal.label_sets(prediction, threshold)
    assert sets.dtype == bool and sets.shape[:-1] == y.shape
    close(metrics.coverage(sets, y), rank / y.size)
    assert conformal.label_sets(prediction, np.inf).all()


def test_refusals():
    with pytest.raises(ValueError, match="level must lie between"):
        conformal.fit(standard(3), np.zeros(3), level=90)
    with pytest.raises(ValueError, match="prediction holds NaN"):
        conformal.fit(jax.tree.map(lambda v: v * np.nan, standard(3)), np.zeros(3), level=0.5)
    with pytest.raises(TypeError, match="must be a ClassificationPrediction"):
        conformal.label_sets(standard(3), 0.5)

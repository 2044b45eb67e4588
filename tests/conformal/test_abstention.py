"""Abstention on made-up classifiers, whose error under any threshold has a closed form."""

import jax
import numpy as np
import pytest
from scipy import special, stats

import mcbn_jax as mcbn
from mcbn_jax import conformal
from tests.helpers import close, same


def doubting(doubts):
    """Predictions of the label 0, which give the label 1 these probabilities."""
    return mcbn.ClassificationPrediction(np.log(doubts), 0.0, np.log1p(-doubts))


@pytest.mark.filterwarnings("ignore:These 1,600 rows cannot show")
@pytest.mark.parametrize("shape", [(1600,), (1600, 6)], ids=["labels", "pixels"])
@pytest.mark.parametrize(
    ("chance", "risk"),
    [(lambda d: d, lambda t: t / 2), (lambda d: 0.101 + 0 * d, lambda t: 0.101 * (t > 0))],
    ids=["calibrated", "uninformative"],
)
def test_the_error_of_new_rows_keeps_to_the_bound_with_the_confidence(shape, chance, risk):
    """A row's pixels are all right or all wrong, so they are worth one label."""
    rng, thresholds = np.random.default_rng(0), []
    for _ in range(200):
        doubts = rng.uniform(0, 0.5, 1600)
        y = rng.random(1600) < chance(doubts)
        doubts, y = (np.broadcast_to(each, shape[::-1]).T for each in (doubts, y))
        thresholds.append(conformal.fit_abstention(doubting(doubts), y, max_error=0.1))
    risks = risk(np.minimum(thresholds, 0.5))
    assert (risks > 0.1).mean() <= 0.1
    assert risk(0.1) > 0.1 or np.median(thresholds) > 0.08


def test_the_threshold_is_the_largest_that_passes_its_binomial_test():
    rng = np.random.default_rng(1)
    doubts = np.sort(rng.uniform(0, 0.5, 1600)).astype(np.float32)
    y = rng.random(1600) < doubts
    counts = np.arange(80, 1601, 80)
    tests = (stats.binomtest(y[:n].sum(), n, 0.1, "less") for n in counts)
    count = counts[[test.pvalue <= 0.05 / 20 for test in tests]].max()
    order = rng.permutation(1600)
    prediction = doubting(doubts[order])
    threshold = conformal.fit_abstention(prediction, y[order], max_error=0.1, confidence=0.95)
    close(threshold, doubts[count], 2e-3)
    same(jax.jit(conformal.accepts)(prediction, threshold), doubts[order] < threshold)


def test_a_group_of_ties_is_accepted_whole_or_not_at_all():
    logits = np.repeat([[6.0, 0, 0], [1, 0, 0]], 200, axis=0)
    y = np.where(np.arange(400) > 210, 1, 0)
    threshold = conformal.fit_abstention(
        mcbn.summarize(logits[None], mcbn.Categorical()), y, max_error=0.05
    )
    rounded = logits * (1 + 1e-5)
    rounded[0] = np.nan
    found = conformal.accepts(jax.jit(mcbn.summarize)(rounded[None], mcbn.Categorical()), threshold)
    same(found, (np.arange(400) > 0) & (np.arange(400) < 200))


def test_a_regression_misses_by_more_than_the_tolerance():
    rng = np.random.default_rng(0)
    std = rng.uniform(0.1, 2, 5000)
    y = np.where(np.arange(5000) < 4000, std * rng.standard_normal(5000), np.nan)
    prediction = mcbn.RegressionPrediction(0 * std, 0.0, std**2)
    threshold = conformal.fit_abstention(
        prediction, y, max_error=0.1, tolerance=1.0, where=np.isfinite(y)
    )
    accepted = std[conformal.accepts(prediction, threshold)]
    assert 0.06 < 2 * special.ndtr(-1 / accepted).mean() < 0.1


def test_too_few_rows_accept_nothing_and_bad_input_is_refused():
    prediction, y = doubting(np.full(20, 1e-9)), np.zeros(20)
    with pytest.warns(UserWarning, match="no row will be accepted"):
        threshold = conformal.fit_abstention(prediction, y, max_error=0.05)
    assert not conformal.accepts(prediction, threshold).any()
    assert conformal.fit_abstention(prediction, y, max_error=0.2) == np.inf
    with pytest.raises(ValueError, match="max_error must lie between"):
        conformal.fit_abstention(prediction, y, max_error=5)
    with pytest.raises(ValueError, match="holds NaN"):
        conformal.fit_abstention(doubting(np.full(20, np.nan)), y, max_error=0.2)
    with pytest.raises(TypeError, match="tolerance="):
        conformal.fit_abstention(mcbn.RegressionPrediction(y, 0.0, 1.0), y, max_error=0.2)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda y: conformal.fit_abstention(prediction, y, max_error=0.2))(y)

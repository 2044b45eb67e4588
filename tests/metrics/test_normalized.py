import jax
import numpy as np
import pytest
from scipy import optimize, stats

import mcbn_jax as mcbn
from mcbn_jax import metrics
from tests.helpers import close, draw, normal
from tests.metrics.samples import MEAN, NOISE, STD, F, Y, crps


def test_the_baseline_the_optima_and_the_normalized_scores():
    prediction, errors = mcbn.summarize(F, NOISE), Y - MEAN
    baseline = metrics.constant_baseline(prediction, prediction, Y, where=np.arange(40) < 20)

    def least(score):
        return optimize.minimize_scalar(score, bounds=(1e-3, 20), options={"xatol": 1e-9})

    std = [least(lambda s, d=d: crps(errors[:20, :, d], 0, s)).x for d in range(2)]
    close(baseline.std, np.broadcast_to(std, Y.shape), 1e-3)
    upper, lower = (
        least(lambda s: crps(1.0, 0, s)).fun * np.abs(errors).mean(),
        crps(errors, 0, np.array(std)),
    )
    close(metrics.optimal_crps(prediction, Y), upper)
    expected = 100 * (crps(Y, MEAN, STD) - lower) / (upper - lower)
    close(metrics.normalized_crps(prediction, baseline, Y), expected, 1e-3)
    score, lower, upper = (
        stats.norm.logpdf(errors, 0, s).mean() for s in (STD, std, np.abs(errors))
    )
    close(metrics.optimal_log_likelihood(prediction, Y), upper)
    expected = 100 * (score - lower) / (upper - lower)
    close(metrics.normalized_log_likelihood(prediction, baseline, Y), expected, 1e-3)
    assert np.isfinite(metrics.optimal_log_likelihood(prediction, prediction.mean))


@pytest.mark.parametrize("score", [metrics.normalized_crps, metrics.normalized_log_likelihood])
def test_a_worse_model_never_scores_above_its_baseline(score):
    def gaussian(mean, std):
        return mcbn.summarize(np.full((1, 2000), mean), mcbn.Gaussian(std**-2))

    y, baseline = normal(2000), gaussian(0.0, 1.0)
    assert score(gaussian(0.3, 1.1), baseline, y) < 0
    with pytest.raises(ValueError, match="no scale from one to the other"):
        score(gaussian(1.5, 1.8), baseline, y)
    assert np.isnan(jax.jit(score)(gaussian(1.5, 1.8), baseline, y))


def test_a_baseline_that_cannot_be_fitted_is_refused():
    prediction = mcbn.summarize(F, NOISE)
    for bad in (np.nan, np.inf):
        mean = MEAN.copy()
        mean[3, 0, 1] = bad
        spoiled = mcbn.RegressionPrediction(mean, 0, 1)
        with pytest.raises(ValueError, match="val_prediction has a mean that is NaN"):
            metrics.constant_baseline(prediction, spoiled, Y)
    masked = metrics.constant_baseline(draw(prediction, slice(5)), spoiled, Y, where=mean < np.inf)
    assert np.isfinite(masked.var).all()
    with pytest.raises(ValueError, match="an output has no target"):
        metrics.constant_baseline(prediction, prediction, Y, where=np.indices(Y.shape)[-1] == 0)

import numpy as np
from scipy import optimize, stats

import mcbn_jax as mcbn
from mcbn_jax import metrics
from tests.helpers import close, draw
from tests.metrics.samples import MEAN, NOISE, STD, F, Y, crps


def test_the_baseline_the_optima_and_the_normalized_scores():
    prediction, errors = mcbn.summarize(F, NOISE), Y - MEAN
    baseline = metrics.constant_baseline(prediction, draw(prediction, slice(20)), Y[:20])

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

import numpy as np
from scipy import stats

import mcbn_jax as mcbn
from mcbn_jax import metrics
from tests.helpers import close
from tests.metrics.samples import MEAN, NOISE, STD, F, Y


def test_intervals():
    prediction, levels = mcbn.summarize(F, NOISE), np.arange(1, 20) / 20
    covered = np.array(
        [np.mean(np.abs(Y - MEAN) <= STD * stats.norm.ppf(0.5 + p / 2)) for p in levels]
    )
    close(metrics.coverage(prediction.interval(0.9), Y), covered[17])
    close(metrics.interval_width(prediction.interval(0.9)), 2 * 1.644854 * STD.mean())
    close(metrics.calibration_error(prediction, Y), np.abs(covered - levels).mean())

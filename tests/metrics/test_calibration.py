import numpy as np
import pandas as pd
import pytest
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


@pytest.mark.filterwarnings("error")
def test_intervals_in_float64():
    middle = np.linspace(1e3, 1e4, 16) + 0.123
    low, high = middle - 0.1, middle + 0.1
    low[0] = high[0] = np.inf
    close(metrics.interval_width((low, high), where=np.isfinite(low)), 0.2)
    one_sided = np.full(2, np.finfo(float).min), np.ones(2)
    close(metrics.coverage(one_sided, [0.0, 2.0]), 0.5)


def test_label_sets_as_a_list_or_a_frame():
    sets = [[True, False], [True, False]]
    for region in (sets, pd.DataFrame(sets)):
        close(metrics.coverage(region, [0, 1]), 0.5)

"""Outputs and targets that the tests of the metrics share."""

import numpy as np
import scoringrules

import mcbn_jax as mcbn
from tests.helpers import normal

F, Y = normal(5, 40, 3, 2), 2 * normal(40, 3, 2, seed=1)
NOISE = mcbn.Gaussian(2.0, 1.5)
MEAN, STD = F.mean(0).astype(float), np.sqrt(1.5 * F.var(0) + 0.5)
LOGITS, LABELS = 3 * normal(2, 40, 3, 4), np.random.default_rng(0).integers(0, 4, (40, 3))


def crps(y, mean, std):
    return scoringrules.crps_normal(y, mean, std).mean()

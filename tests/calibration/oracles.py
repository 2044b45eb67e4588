"""Regression outputs, and SciPy's fit of their noise and their spread."""

import numpy as np
import scoringrules
from scipy import optimize, special, stats

from tests.helpers import normal

OBJECTIVES = ["nll", "crps", "mixture"]
SPREAD = np.exp(normal(300, seed=1))
F = 5 + SPREAD * normal(20, 300, seed=2)
Y = F.mean(0) + np.sqrt(2 * F.var(0) + 0.5) * normal(300, seed=3)


def oracle(noise, scale, objective, f=F, y=Y):
    f = f.astype(float)
    mean = f.mean(0)
    if objective == "mixture":
        logs = stats.norm.logpdf(y, mean + np.sqrt(scale) * (f - mean), np.sqrt(noise))
        return np.log(len(f)) - special.logsumexp(logs, 0).mean()
    std = np.sqrt(scale * f.var(0) + (noise.mean(0) if np.ndim(noise) else noise))
    if objective == "crps":
        return scoringrules.crps_normal(y, mean, std).mean()
    return -stats.norm.logpdf(y, mean, std).mean()


def best(loss):
    """From a grid's best point, since a mixture's loss has several minima."""
    start = optimize.brute(lambda p: loss(*np.exp(p)), [(-1.5, 1.5)] * 2, Ns=13, finish=None)
    result = optimize.minimize(lambda p: loss(*np.exp(p)), start, method="Nelder-Mead", tol=1e-9)
    return np.exp(result.x), result.fun

"""Scores of predictions. Each is a mean over the elements that `where=` keeps.

`where` has the shape of `y` or of its leading axes. What it leaves out is not checked, so it may
be a void label or NaN. All work on dense outputs, and under `jit` unless they say otherwise.
"""

from mcbn_jax.metrics._calibration import (
    Reliability,
    calibration_error,
    coverage,
    ece,
    interval_width,
    reliability,
)
from mcbn_jax.metrics._compare import Comparison, ScoreComparison, compare
from mcbn_jax.metrics._normalized import (
    constant_baseline,
    normalized_crps,
    normalized_log_likelihood,
    optimal_crps,
    optimal_log_likelihood,
)
from mcbn_jax.metrics._ranking import aurc, auroc, risk_coverage
from mcbn_jax.metrics._scores import (
    accuracy,
    brier,
    crps,
    log_likelihood,
    mixture_log_likelihood,
    nll,
    rmse,
)

__all__ = [
    "Comparison",
    "Reliability",
    "ScoreComparison",
    "accuracy",
    "aurc",
    "auroc",
    "brier",
    "calibration_error",
    "compare",
    "constant_baseline",
    "coverage",
    "crps",
    "ece",
    "interval_width",
    "log_likelihood",
    "mixture_log_likelihood",
    "nll",
    "normalized_crps",
    "normalized_log_likelihood",
    "optimal_crps",
    "optimal_log_likelihood",
    "reliability",
    "risk_coverage",
    "rmse",
]

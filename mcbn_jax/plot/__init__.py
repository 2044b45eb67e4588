"""Pictures of predictions. Each function draws on `ax`, or on a new one, and returns it.

They need the `plot` extra, and import matplotlib on use.
"""

from mcbn_jax.plot._curves import reliability, risk_coverage, score_against_draws
from mcbn_jax.plot._regression import bands, sorted_errors
from mcbn_jax.plot._segmentation import segmentation
from mcbn_jax.plot._shift import p_values, shift_by_layer
from mcbn_jax.plot._statistics import statistics

__all__ = [
    "bands",
    "p_values",
    "reliability",
    "risk_coverage",
    "score_against_draws",
    "segmentation",
    "shift_by_layer",
    "sorted_errors",
    "statistics",
]

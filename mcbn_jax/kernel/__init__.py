"""Evaluating a query under every draw, in one compiled call."""

from mcbn_jax.kernel._functions import sample_functions
from mcbn_jax.kernel._linearize import (
    LinearizationError,
    Linearized,
    linearization_error,
    linearize,
)
from mcbn_jax.kernel._predict import predict
from mcbn_jax.kernel._row_stats import row_stats
from mcbn_jax.kernel._samples import sample_outputs, summarize
from mcbn_jax.kernel._standard_error import standard_error
from mcbn_jax.kernel._warm_up import warm_up

__all__ = [
    "LinearizationError",
    "Linearized",
    "linearization_error",
    "linearize",
    "predict",
    "row_stats",
    "sample_functions",
    "sample_outputs",
    "standard_error",
    "summarize",
    "warm_up",
]

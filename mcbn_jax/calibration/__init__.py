"""Fits on validation data: conditioning, temperatures, variance scales and the batch size."""

from mcbn_jax._fitting import FitInfo
from mcbn_jax.calibration._batch_size import BatchSizeChoice, choose_batch_size
from mcbn_jax.calibration._condition import condition
from mcbn_jax.calibration._cross_fit import CrossFit, cross_fit
from mcbn_jax.calibration._scales import fit_scales
from mcbn_jax.calibration._temperature import fit_temperature, fit_temperature_streaming

__all__ = [
    "BatchSizeChoice",
    "CrossFit",
    "FitInfo",
    "choose_batch_size",
    "condition",
    "cross_fit",
    "fit_scales",
    "fit_temperature",
    "fit_temperature_streaming",
]

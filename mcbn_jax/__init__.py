"""Monte Carlo Batch Normalization: uncertainty from a trained network, with no retraining."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from mcbn_jax import calibration, conformal, metrics, neighbors, plot, prior, shift, tau
from mcbn_jax.adapters import from_equinox, from_haiku, from_keras, from_linen, from_nnx, from_torch
from mcbn_jax.adapters._check import Report, check
from mcbn_jax.centering import recenter, running_stats
from mcbn_jax.kernel import (
    LinearizationError,
    Linearized,
    linearization_error,
    linearize,
    predict,
    row_stats,
    sample_functions,
    sample_outputs,
    standard_error,
    summarize,
    warm_up,
)
from mcbn_jax.likelihoods import (
    Bernoulli,
    Categorical,
    Conditioned,
    Gaussian,
    Heteroscedastic,
    Likelihood,
)
from mcbn_jax.likelihoods._reducers import AllDraws, LogMeanExp, Mean, MeanAndVariance
from mcbn_jax.network import LayerStats, Network, Stats, from_functions
from mcbn_jax.predictions import ClassificationPrediction, Prediction, RegressionPrediction, mix
from mcbn_jax.predictor import FitReport, Predictor, fit
from mcbn_jax.sampling import collect_stats, sample_and_predict, sample_stats
from mcbn_jax.storage import load, save
from mcbn_jax.streaming import predict_batches
from mcbn_jax.thinning import thin

if TYPE_CHECKING:
    from mcbn_jax import models as models
    from mcbn_jax import training as training

__version__ = "0.1.0"

__all__ = [
    "AllDraws",
    "Bernoulli",
    "Categorical",
    "ClassificationPrediction",
    "Conditioned",
    "FitReport",
    "Gaussian",
    "Heteroscedastic",
    "LayerStats",
    "Likelihood",
    "LinearizationError",
    "Linearized",
    "LogMeanExp",
    "Mean",
    "MeanAndVariance",
    "Network",
    "Prediction",
    "Predictor",
    "RegressionPrediction",
    "Report",
    "Stats",
    "calibration",
    "check",
    "collect_stats",
    "conformal",
    "fit",
    "from_equinox",
    "from_functions",
    "from_haiku",
    "from_keras",
    "from_linen",
    "from_nnx",
    "from_torch",
    "linearization_error",
    "linearize",
    "load",
    "metrics",
    "mix",
    "neighbors",
    "plot",
    "predict",
    "predict_batches",
    "prior",
    "recenter",
    "row_stats",
    "running_stats",
    "sample_and_predict",
    "sample_functions",
    "sample_outputs",
    "sample_stats",
    "save",
    "shift",
    "standard_error",
    "summarize",
    "tau",
    "thin",
    "warm_up",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> ModuleType:
        """`models` and `training` import linen and optax, so they load on first use."""
        if name in ("models", "training"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""The scores of `_scores.py` for each element, in float64 on the host. Nothing is compiled."""

import jax
import numpy as np

from mcbn_jax._math import densities
from mcbn_jax.predictions import ClassificationPrediction, Prediction, RegressionPrediction


def element_scores(prediction: Prediction, y: np.ndarray) -> dict[str, np.ndarray]:
    """Arrays with the shape of `y`. Under "rmse" are the squared errors."""
    with np.errstate(all="ignore"):  # Masked elements may hold anything.
        if isinstance(prediction, RegressionPrediction):
            return _regression(prediction, y)
        return _classification(prediction, y)


def _regression(prediction: RegressionPrediction, y: np.ndarray) -> dict[str, np.ndarray]:
    error = y - np.asarray(prediction.mean, float)
    var = np.asarray(prediction.epistemic_var, float) + np.asarray(prediction.aleatoric_var)
    return {
        "nll": -densities.normal_log_density(error, var),
        "crps": densities.normal_crps(error, var),
        "rmse": error**2,
    }


def _classification(prediction: ClassificationPrediction, y: np.ndarray) -> dict[str, np.ndarray]:
    log_probs = np.asarray(jax.device_get(prediction)._by_class, float)
    is_binary = prediction.log_complement is not None
    return {
        "nll": -densities.pick(log_probs, y),
        "brier": densities.brier(log_probs, y, is_binary=is_binary),
        "accuracy": densities.hits(log_probs, y),
    }

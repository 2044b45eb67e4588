"""The scores of `_scores.py` for each element, in float64 on the host. Nothing is compiled."""

import jax
import numpy as np

from mcbn_jax._fitting.shares import losses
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
    point_mass = np.where(error == 0, -np.inf, np.inf * np.abs(error))
    return {
        "nll": np.where(var == 0, point_mass, losses(error, var, "nll")),
        "crps": np.where(var == 0, np.abs(error), losses(error, var, "crps")),
        "rmse": error**2,
    }


def _classification(prediction: ClassificationPrediction, y: np.ndarray) -> dict[str, np.ndarray]:
    log_probs = np.asarray(jax.device_get(prediction)._by_class, float)
    is_binary = prediction.log_complement is not None
    picked = np.take_along_axis(log_probs, y[..., None], axis=-1)[..., 0]
    brier = np.expm1(picked) ** 2
    if not is_binary:
        is_label = np.arange(log_probs.shape[-1]) == y[..., None]
        brier += np.where(is_label, 0, np.exp(2 * log_probs)).sum(-1)
    is_unknown = np.isnan(log_probs).any(-1)
    accuracy = np.where(is_unknown, np.nan, log_probs.argmax(-1) == y)
    return {"nll": -picked, "brier": brier, "accuracy": accuracy}

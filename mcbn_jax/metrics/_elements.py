"""A prediction and its targets as aligned elements. What is masked is replaced, even for `grad`."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from mcbn_jax._checks.targets import as_labels, as_values
from mcbn_jax.predictions import ClassificationPrediction, RegressionPrediction


def check_kind(prediction: Any, kind: type, name: str = "prediction") -> None:
    if not isinstance(prediction, kind):
        raise TypeError(
            f"{name} must be a {kind.__name__} here, but got {type(prediction).__name__}. Make "
            "one with `predict` or `summarize`, and use a metric for its task."
        )


def regression(prediction: Any, y: Any, where: Any) -> tuple[Array, Array, Array]:
    """Errors, predictive variances and the mask."""
    check_kind(prediction, RegressionPrediction)
    y, mask = as_values(y, prediction.mean.shape, where)
    return jnp.where(mask, y - prediction.mean, 0), jnp.where(mask, prediction.var, 1), mask


def classification(prediction: Any, y: Any, where: Any) -> tuple[Array, Array, Array]:
    """Log probabilities with a class axis, labels and the mask."""
    check_kind(prediction, ClassificationPrediction)
    log_probs = prediction._by_class
    labels, mask = as_labels(y, log_probs.shape[:-1], log_probs.shape[-1], where)
    return jnp.where(mask[..., None], log_probs, 0), labels, mask


def hits(log_probs: Array, labels: Array) -> Array:
    """1 where the most probable label is right, 0 where not, and NaN where that is unknown."""
    unknown = jnp.isnan(log_probs).any(-1) | (labels >= log_probs.shape[-1])
    return jnp.where(unknown, jnp.nan, (log_probs.argmax(-1) == labels).astype(log_probs.dtype))

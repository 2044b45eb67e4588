"""A prediction and its targets as aligned elements. What is masked is replaced, even for `grad`."""

from typing import NamedTuple, Self, TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mcbn_jax._base.types import ArrayLike
from mcbn_jax._checks.targets import Masked, as_labels, as_values
from mcbn_jax.predictions import ClassificationPrediction, Prediction, RegressionPrediction

_Kind = TypeVar("_Kind", bound=Prediction)


class RegressionElements(NamedTuple):
    """Each target less its predictive mean, the predictive variance, and whether it counts."""

    error: Float[Array, "..."]
    var: Float[Array, "..."]
    mask: Bool[Array, "..."]

    @classmethod
    def of(cls, prediction: RegressionPrediction, targets: Masked) -> Self:
        values, mask = targets
        error = jnp.where(mask, values - prediction.mean, 0)
        return cls(error, jnp.where(mask, prediction.var, 1), mask)

    @property
    def distance(self) -> Float[Array, "..."]:
        """`|error| / std`. An exact hit is 0 even without variance, unless that is NaN."""
        return jnp.where(self.error == 0, 0 * self.var, jnp.abs(self.error) / jnp.sqrt(self.var))


class ClassificationElements(NamedTuple):
    """Log probabilities with a class axis, each label, and whether it counts."""

    log_probs: Float[Array, "... C"]
    labels: Int[Array, "..."]
    mask: Bool[Array, "..."]


def check_kind(prediction: object, kind: type[_Kind], name: str = "prediction") -> _Kind:
    if not isinstance(prediction, kind):
        raise TypeError(
            f"{name} must be a {kind.__name__} here, but got {type(prediction).__name__}. Make "
            "one with `predict` or `summarize`, and use a metric for its task."
        )
    return prediction


def regression(prediction: Prediction, y: ArrayLike, where: ArrayLike | None) -> RegressionElements:
    prediction = check_kind(prediction, RegressionPrediction)
    return RegressionElements.of(prediction, as_values(y, prediction.mean.shape, where))


def classification(
    prediction: Prediction, y: ArrayLike, where: ArrayLike | None
) -> ClassificationElements:
    log_probs = check_kind(prediction, ClassificationPrediction)._by_class
    labels, mask = as_labels(y, log_probs.shape[:-1], log_probs.shape[-1], where)
    return ClassificationElements(jnp.where(mask[..., None], log_probs, 0), labels, mask)


def hits(log_probs: Array, labels: Array) -> Array:
    """1 where the most probable label is right, 0 where not, and NaN where that is unknown."""
    unknown = jnp.isnan(log_probs).any(-1) | (labels >= log_probs.shape[-1])
    return jnp.where(unknown, jnp.nan, (log_probs.argmax(-1) == labels).astype(log_probs.dtype))

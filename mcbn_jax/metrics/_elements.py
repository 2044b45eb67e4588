"""A prediction and its targets as aligned elements. What is masked cannot reach a gradient.

A metric checks its arguments with `targets_for`, and makes the elements inside its one program.
"""

from typing import NamedTuple, Self, TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mcbn_jax._base.types import ArrayLike
from mcbn_jax._data.targets import Targets, read_labels, read_values
from mcbn_jax.predictions import ClassificationPrediction, Prediction, RegressionPrediction

_Kind = TypeVar("_Kind", bound=Prediction)


class RegressionElements(NamedTuple):
    """Each target less its predictive mean, the predictive variance, and whether it counts."""

    error: Float[Array, "..."]
    var: Float[Array, "..."]
    mask: Bool[Array, "..."]

    @classmethod
    def of(cls, prediction: RegressionPrediction, targets: Targets) -> Self:
        values, mask = targets.as_values(prediction.mean.shape)
        error = jnp.where(mask, values - prediction.mean, 0)
        return cls(error, jnp.where(mask, prediction.var, 1), mask)

    def distance(self, std: Float[Array, "..."]) -> Float[Array, "..."]:
        """`|error| / std`, given the root of `var`. An exact hit is 0 unless `var` is NaN."""
        return jnp.where(self.error == 0, 0 * self.var, jnp.abs(self.error) / std)


class ClassificationElements(NamedTuple):
    """Log probabilities with a class axis, each label, and whether it counts."""

    log_probs: Float[Array, "... C"]
    labels: Int[Array, "..."]
    mask: Bool[Array, "..."]

    @classmethod
    def of(cls, prediction: ClassificationPrediction, targets: Targets) -> Self:
        labels, mask = targets.as_labels(prediction._label_shape, prediction._num_classes)
        return cls(jnp.where(mask[..., None], prediction._by_class, 0), labels, mask)


def check_kind(prediction: object, kind: type[_Kind], name: str = "prediction") -> _Kind:
    """Returns the prediction if it is of this kind, and otherwise refuses it."""
    if not isinstance(prediction, kind):
        raise TypeError(
            f"{name} must be a {kind.__name__} here, but got {type(prediction).__name__}. Make "
            "one with `predict`, `summarize` or that class, and use a metric for its task."
        )
    return prediction


def values_for(prediction: Prediction, y: ArrayLike, where: ArrayLike | None) -> Targets:
    """The checked targets of what must be a regression."""
    return read_values(y, check_kind(prediction, RegressionPrediction).mean.shape, where)


def labels_for(prediction: Prediction, y: ArrayLike, where: ArrayLike | None) -> Targets:
    """The checked labels of what must be a classification."""
    prediction = check_kind(prediction, ClassificationPrediction)
    return read_labels(y, prediction._label_shape, prediction._num_classes, where)


def targets_for(prediction: Prediction, y: ArrayLike, where: ArrayLike | None) -> Targets:
    """The checked targets of either kind of prediction."""
    read = labels_for if isinstance(prediction, ClassificationPrediction) else values_for
    return read(prediction, y, where)

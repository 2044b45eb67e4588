"""How far a target lies from a prediction, and the regions of all that lie no further."""

import math
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mcbn_jax._base.programs import jit
from mcbn_jax._base.types import AnyArray, ArrayLike, Shape
from mcbn_jax._checks.settings import as_positive, num_outputs, per_output
from mcbn_jax._data.arrays import as_float
from mcbn_jax._data.targets import Targets
from mcbn_jax._math.densities import binary_unit, pick
from mcbn_jax.metrics._calibration import Interval, as_interval, narrowed_end
from mcbn_jax.metrics._elements import ClassificationElements, RegressionElements, check_kind
from mcbn_jax.predictions import ClassificationPrediction, Prediction, RegressionPrediction

_ROUNDINGS = 8  # The error that a few operations can add up to, in units of a float's `eps`.
# How far a network's outputs may differ between two programs, such as those for requests of two
# sizes, in the same units.
_LOGIT_ROUNDINGS = 512
_MEAN_ROUNDINGS = 48
# A score of the form `-log p` is above this at any precision. A threshold between 1 and this
# admits every label, and so does a larger one in code that tests `1 - probs <= threshold` itself.
_LEAST_LOG_SCORE = 13

Predicted: TypeAlias = Prediction | tuple[AnyArray, AnyArray]
"""A prediction, or the checked `(low, high)` of a quantile head."""


class Scores(NamedTuple):
    """For each target: its score, whether it counts, and how another program may round it.

    `label_sets` allows for rounding by itself, so labels have None.
    """

    values: Float[Array, "N ..."]
    mask: Bool[Array, "N ..."]
    rounding: Float[Array, "N ..."] | None

    @classmethod
    def of(cls, prediction: Predicted, targets: Targets) -> "Scores":
        if isinstance(prediction, RegressionPrediction):
            return _interval_scores(prediction, targets)
        if isinstance(prediction, tuple):
            return _quantile_scores(*prediction, targets)
        log_probs, labels, mask = ClassificationElements.of(prediction, targets)
        return cls(_label_scores(pick(log_probs, labels)), mask, None)

    def worst_of_each_row(self) -> "Scores":
        def worst(values: Array) -> Array:
            return jnp.where(self.mask, values, -jnp.inf).max(range(1, values.ndim))

        values, rounding = jax.tree.map(worst, (self.values, self.rounding))
        return Scores(values, self.mask.any(range(1, self.mask.ndim)), rounding)


def class_shape(prediction: ClassificationPrediction) -> Shape:
    """That of a value for each class: [C], or [D, 2] for several binary outputs."""
    width = 1 if prediction.log_complement is None else num_outputs(prediction._label_shape)
    return (prediction._num_classes,) if width == 1 else (width, 2)


def complement(log_probs: Array) -> Array:
    """`1 - p`, accurate where p is near 1."""
    return jnp.maximum(-jnp.expm1(log_probs), 0)


def _label_scores(log_probs: Array) -> Array:
    """`1 - p`, and `-log p` where that comes within a few roundings of 1. Both rise as p falls."""
    saturation = math.log(_ROUNDINGS * jnp.finfo(log_probs.dtype).eps)
    return jnp.where(log_probs < saturation, -log_probs, complement(log_probs))


def _interval_scores(prediction: RegressionPrediction, targets: Targets) -> Scores:
    """`|y - mean| / std`, rounded up so that the interval at this threshold does hold y.

    Rounding to the nearest could leave y just outside, and with it every target that ties with y.
    """
    y, mask = targets.as_values(prediction.mean.shape)
    elements = RegressionElements.of(prediction, targets)
    # The barrier keeps the compiler from cancelling `mean + (y - mean)`, whose rounding matters.
    error = jax.lax.optimization_barrier(jax.lax.stop_gradient(elements.error))
    # This one keeps it from multiplying by an inverse root, which is inexact even for a power of 2.
    std = jax.lax.optimization_barrier(jnp.sqrt(elements.var))
    is_exact = (std == binary_unit(std)) & (prediction.mean + error == y)
    slack = _ROUNDINGS * jnp.finfo(error.dtype).eps
    scores = elements.distance(std) * jnp.where(is_exact, 1, 1 + slack)
    return Scores(
        scores, mask, _rounding(*jax.lax.stop_gradient((scores, prediction.mean, std)), mask)
    )


def _rounding(scores: Array, mean: Array, std: Array, mask: Array) -> Float[Array, "N ..."]:
    eps, of_an_output = jnp.finfo(scores.dtype).eps, range(max(mean.ndim - 1, 1))
    # A mean is a sum of terms as large as the means' spread. The cap is for a spread from outliers.
    spread = mean.std(of_an_output, keepdims=True, where=mask & jnp.isfinite(scores))
    of_terms = jnp.fmin(_MEAN_ROUNDINGS * eps * spread / std, 1e-3 * scores)
    return of_terms + eps * (_MEAN_ROUNDINGS * scores + jnp.abs(mean) / std)


def _quantile_scores(low: AnyArray, high: AnyArray, targets: Targets) -> Scores:
    """How far y is outside the interval, or if negative inside it (Romano et al., 2019)."""
    y, mask = targets.as_values(low.shape)
    below, above = low - y, y - high
    scores, end = jnp.maximum(below, above), jnp.where(below > above, low, high)
    step = jnp.finfo(scores.dtype).eps * jax.lax.stop_gradient(jnp.abs(end) + jnp.abs(y))
    step = jnp.where(jnp.isfinite(step), step, 0)
    return Scores(scores + step, mask, _MEAN_ROUNDINGS * step)


def as_quantiles(interval: object) -> tuple[AnyArray, AnyArray]:
    low, high = (as_float(narrowed_end(end), "interval") for end in as_interval(interval))
    return low, high


def interval(
    prediction: RegressionPrediction | Interval, threshold: ArrayLike
) -> tuple[Float[Array, "N ..."], Float[Array, "N ..."]]:
    """The conformal interval `mean ± threshold * std`, or `(low - threshold, high + threshold)`.

    Args:
        prediction: A regression's prediction on the queries, or a quantile head's `(low, high)`.
        threshold: From `fit`: a scalar, or one for each output.

    Returns:
        `(low, high)`, each with the shape of the mean. A negative threshold narrows a quantile
        head's interval, which is empty where its ends then cross.
    """
    if isinstance(prediction, tuple):
        return _widened(*as_quantiles(prediction), as_float(threshold, "threshold"))
    check_kind(prediction, RegressionPrediction)
    return _interval(prediction, as_positive(threshold, "threshold", zero=True, infinite=True))


@jit()
def _widened(
    low: AnyArray, high: AnyArray, threshold: AnyArray
) -> tuple[Float[Array, "N ..."], Float[Array, "N ..."]]:
    margin = per_output(threshold, "threshold", low.shape)
    return jnp.subtract(low, margin), jnp.add(high, margin)


@jit()
def _interval(
    prediction: RegressionPrediction, threshold: AnyArray
) -> tuple[Float[Array, "N ..."], Float[Array, "N ..."]]:
    factor = per_output(threshold, "threshold", prediction.mean.shape)
    half_width = jnp.where(jnp.isinf(factor), jnp.inf, factor * prediction.std)
    return prediction.mean - half_width, prediction.mean + half_width


def label_sets(
    prediction: ClassificationPrediction, threshold: ArrayLike
) -> Bool[Array, "N ... C"]:
    """The labels with `1 - probs <= threshold`. A set may be empty.

    A label within the network's rounding of the threshold is in, so that the labels which tie with
    it are in whatever the size of the request.

    A threshold above 13, which `fit` gives where `1 - probs` saturates, bounds `-log probs`.
    `Bernoulli` gains a last axis for the labels 0 and 1. A NaN probability rules nothing out.

    Args:
        prediction: A classifier's prediction on the queries.
        threshold: From `fit`: a scalar, or one for each class.

    Returns:
        Whether each label is in its set, with shape [N, ..., C].
    """
    check_kind(prediction, ClassificationPrediction)
    threshold = as_positive(threshold, "threshold", zero=True, infinite=True)
    if threshold.shape not in ((), class_shape(prediction)):
        raise ValueError(
            f"threshold must be a scalar, or for each class of shape {class_shape(prediction)}, "
            f"but has shape {threshold.shape}."
        )
    return _label_sets(prediction, threshold)


@jit()
def _label_sets(
    prediction: ClassificationPrediction, threshold: AnyArray
) -> Bool[Array, "N ... C"]:
    eps = jnp.finfo(jnp.result_type(prediction.log_probs, jnp.float32)).eps
    log_probs = prediction._by_class * (1 - _LOGIT_ROUNDINGS * eps) + _ROUNDINGS * eps
    threshold = jnp.broadcast_to(threshold, log_probs.shape)
    scores = jnp.where(threshold > _LEAST_LOG_SCORE, -log_probs, complement(log_probs))
    return ~(scores > threshold)

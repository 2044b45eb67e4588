"""Split-conformal intervals and label sets (Lei et al., 2018; Sadinle et al., 2019)."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import AnyArray, ArrayLike, Scalar, Shape
from mcbn_jax._checks.settings import as_positive, check_level, num_outputs, per_output
from mcbn_jax._data.targets import Masked, Targets, as_mask, spread_mask
from mcbn_jax._fitting.outliers import Outliers, warn_of
from mcbn_jax._math.densities import binary_unit, pick
from mcbn_jax.metrics._elements import (
    ClassificationElements,
    RegressionElements,
    check_kind,
    targets_for,
)
from mcbn_jax.predictions import ClassificationPrediction, Prediction, RegressionPrediction

RUNGS = 1000
"""A `ladder` has a threshold for each level that is a multiple of 1 / RUNGS."""

_ROUNDINGS = 8  # The error that a few operations can add up to, in units of a float's `eps`.
# How far a network's outputs may differ between two programs, such as those for requests of two
# sizes, in the same units.
_LOGIT_ROUNDINGS = 512
_MEAN_ROUNDINGS = 48
# A score of the form `-log p` is above this at any precision. A threshold between 1 and this
# admits every label, and so does a larger one in code that tests `1 - probs <= threshold` itself.
_LEAST_LOG_SCORE = 13
_LARGEST_USUAL_SCORE = 10  # In standard deviations. Only a larger threshold is looked into.


def fit(
    prediction: Prediction,
    y: ArrayLike,
    *,
    level: float,
    where: ArrayLike | None = None,
    per_class: bool = False,
) -> Float[Array, "..."]:
    """The `ceil((n + 1) * level)`-th smallest of n calibration scores, or infinity if n is too few.

    The score is `|y - mean| / std` for regression, and `1 - probs[y]` for classification. Where
    a probability is too small for that to rank it, below about 1e-6 in float32, the score is
    `-log probs[y]`, which is above 13. `label_sets` reads both kinds of threshold. Where targets
    of a regression tie with the threshold, it rises by the network's rounding, to hold them all.

    Args:
        prediction: The prediction on the calibration rows.
        y: Their targets.
        level: The coverage wanted, such as 0.9.
        where: Which targets to use, with the shape of `y` or of its leading axes.
        per_class: Whether to cover each class at `level`, by a threshold from its own labels. By
            default only their average is covered, and a rare class may nearly always be left out.

    Returns:
        The threshold: a scalar, or one for each output of a regression with several. With
        `per_class` its shape is [C], and for D binary outputs [D, 2]. A class with too few labels
        gets infinity, and so is in every set.

    Examples:
        >>> standard_normals = mcbn.summarize(jnp.zeros((1, 19)), mcbn.Gaussian(tau=1.0))
        >>> mcbn.conformal.fit(standard_normals, jnp.arange(1, 20), level=0.9).item()
        18.0
    """
    check_level(level)
    targets = targets_for(prediction, y, where)
    rank = _rank(_counts(prediction, targets, per_class), np.size(targets.y), level)
    threshold, has_nan = _score_at(rank, prediction, targets, per_class)
    if is_concrete(has_nan) and has_nan:
        raise ValueError("prediction holds NaN. Drop those rows, or mask them with `where=`.")
    if is_concrete(threshold) and isinstance(prediction, RegressionPrediction):
        _warn_of_outliers(prediction, targets, np.asarray(threshold))
    return threshold


def ladder(
    prediction: Prediction, y: ArrayLike, where: ArrayLike | None, per_class: bool
) -> Float[Array, "rungs ..."]:
    """What `fit` gives for each of the levels 0.001, 0.002, ..., 0.999, from one sort."""
    targets = targets_for(prediction, y, where)
    counts = np.asarray(_counts(prediction, targets, per_class), np.int64)
    ranks = -(-np.outer(np.arange(1, RUNGS), counts + 1) // RUNGS)
    return _score_at(ranks.astype(np.int32), prediction, targets, per_class)[0]


def _warn_of_outliers(
    prediction: RegressionPrediction, targets: Targets, threshold: np.ndarray
) -> None:
    """Warns of outliers that are so many as to set the threshold. A few do not move it."""
    if not (np.isfinite(threshold) & (threshold > _LARGEST_USUAL_SCORE)).any():
        return
    mean, y = np.asarray(prediction.mean), np.asarray(targets.y)
    with np.errstate(all="ignore"):  # What is masked may hold anything.
        errors = np.where(as_mask(targets.where, mean.shape), y.reshape(mean.shape) - mean, 0)
    by_row = errors.reshape(len(np.atleast_1d(errors)), -1, threshold.size)
    warn_of(Outliers.of(by_row).rows, "y")


def _counts(prediction: Prediction, targets: Targets, per_class: bool) -> Int[AnyArray, " width"]:
    """How many scores each threshold has. They are counted where the mask is."""
    if isinstance(prediction, RegressionPrediction):
        if per_class:
            raise TypeError("per_class is for classifiers. A regression has a threshold by output.")
        shape, width = prediction.mean.shape, num_outputs(prediction.mean.shape)
    elif per_class:
        return _class_counts(prediction, targets)
    else:
        shape, width = prediction._label_shape, 1
    where = targets.where
    if where is None:
        return np.full(width, math.prod(shape) // width)
    if isinstance(where, np.ndarray):
        return as_mask(where, shape).reshape(-1, width).sum(0)
    return _counts_on_device(where, shape, width)


@jit(1, 2)
def _counts_on_device(where: Array, shape: Shape, width: int) -> Int[Array, " width"]:
    return spread_mask(where, shape).reshape(-1, width).sum(0)


def class_shape(prediction: ClassificationPrediction) -> Shape:
    """That of a value for each class: [C], or [D, 2] for several binary outputs."""
    width = 1 if prediction.log_complement is None else num_outputs(prediction._label_shape)
    return (prediction._num_classes,) if width == 1 else (width, 2)


def _classes(prediction: ClassificationPrediction, targets: Targets) -> Int[Array, " n"]:
    """Each label's place among the classes of all outputs. One that is masked comes after them."""
    labels, mask = targets.as_labels(prediction._label_shape, prediction._num_classes)
    count, size = prediction._num_classes, math.prod(class_shape(prediction))
    places = labels.reshape(-1, size // count) + jnp.arange(0, size, count)[None]
    return jnp.where(mask.reshape(-1), places.reshape(-1), size)


@jit()
def _class_counts(prediction: ClassificationPrediction, targets: Targets) -> Int[Array, " width"]:
    return jnp.bincount(_classes(prediction, targets), length=math.prod(class_shape(prediction)))


def _rank(counts: AnyArray, most: int, level: float | Scalar) -> AnyArray:
    """`ceil((n + 1) * level)` for each count, exactly: in floats 0.07 * 100 is more than 7."""
    if not is_concrete(level):
        return _traced_rank(jnp.asarray(counts), jnp.asarray(level, float))
    exact = Fraction(str(np.asarray(level)[()])).limit_denominator(10**9)
    if is_concrete(counts):
        return np.array([math.ceil((n + 1) * exact) for n in counts.tolist()])
    ranks = -(-np.arange(1, most + 2) * exact.numerator // exact.denominator)
    return jnp.asarray(ranks)[counts]


def _traced_rank(counts: Int[Array, " width"], level: Scalar) -> Int[Array, " width"]:
    """The rank in integers: exact for a level of up to six decimals, and never too low."""
    # The barrier keeps the compiler from multiplying by an inverse, which is inexact.
    million = jax.lax.optimization_barrier(jnp.asarray(1e6))
    nearest = jnp.round(level * million)
    millionths = nearest.astype(int) + (level > nearest / million)
    # Three digits at a time, so that no product passes 2³¹.
    thousands, ones = jnp.divmod(counts + 1, 1000)
    millions, thousands = jnp.divmod(thousands, 1000)
    carried = (ones * millionths + 999) // 1000
    return millions * millionths + (thousands * millionths + carried + 999) // 1000


@jit(3)
def _score_at(
    rank: Int[AnyArray, "... width"], prediction: Prediction, targets: Targets, per_class: bool
) -> tuple[Float[Array, "..."], Bool[Array, ""]]:
    """Each threshold's score of that rank, or NaN if any of its scores is, and whether any is."""
    *levels, width = rank.shape
    if isinstance(prediction, ClassificationPrediction):
        log_probs, labels, mask = ClassificationElements.of(prediction, targets)
        scores = _label_scores(pick(log_probs, labels))
    else:
        scores, mask = _interval_scores(prediction, targets)
    scores = jnp.where(mask, scores, jnp.inf).reshape(-1, 1 if per_class else width)
    if isinstance(prediction, ClassificationPrediction) and per_class:
        shape = class_shape(prediction)
        threshold = _within_classes(rank, scores[:, 0], _classes(prediction, targets))
    else:
        shape = () if width == 1 else (width,)
        ordered = jnp.concatenate([jnp.sort(scores, axis=0), jnp.full((1, width), jnp.inf)])
        threshold = jnp.take_along_axis(ordered, jnp.maximum(rank, 1).reshape(-1, width) - 1, 0)
    if isinstance(prediction, RegressionPrediction):
        threshold = jax.lax.map(lambda each: _past_ties(each, scores, prediction), threshold)
    threshold = jnp.where(jnp.isnan(scores).any(0, keepdims=True), jnp.nan, threshold)
    return threshold.reshape((*levels, *shape)), jnp.isnan(threshold).any()


def _within_classes(
    rank: Int[AnyArray, "... width"], scores: Float[Array, " n"], classes: Int[Array, " n"]
) -> Float[Array, "levels width"]:
    """The score of each rank among those of its own class, or infinity if they are too few."""
    width = rank.shape[-1]
    classes, scores = jax.lax.sort((classes, scores), num_keys=2)
    edges = jnp.searchsorted(classes, jnp.arange(width + 1))[None]
    places = edges[:, :-1] + jnp.maximum(rank, 1).reshape(-1, width) - 1
    return jnp.where(places < edges[:, 1:], jnp.append(scores, jnp.inf)[places], jnp.inf)


def _past_ties(
    threshold: Float[Array, " width"],
    scores: Float[Array, "n width"],
    prediction: RegressionPrediction,
) -> Float[Array, " width"]:
    """The threshold, raised so that a group which ties with it stays inside in any program."""
    fields = prediction.mean, prediction.std, scores
    mean, std, fixed = (jax.lax.stop_gradient(each).reshape(scores.shape) for each in fields)
    eps = jnp.finfo(scores.dtype).eps
    # A mean is a sum of terms as large as the means' spread. The cap is for a spread from outliers.
    spread = mean.std(0, keepdims=True, where=jnp.isfinite(fixed))
    of_terms = jnp.fmin(_MEAN_ROUNDINGS * eps * spread / std, 1e-3 * fixed)
    rounding = of_terms + eps * (_MEAN_ROUNDINGS * fixed + jnp.abs(mean) / std)
    is_tied = jnp.isfinite(rounding) & (jnp.abs(fixed - threshold[None]) <= rounding)
    return threshold + jnp.where(is_tied.sum(0) > 1, rounding.max(0, where=is_tied, initial=0), 0)


def _complement(log_probs: Array) -> Array:
    """`1 - p`, accurate where p is near 1."""
    return jnp.maximum(-jnp.expm1(log_probs), 0)


def _label_scores(log_probs: Array) -> Array:
    """`1 - p`, and `-log p` where that comes within a few roundings of 1. Both rise as p falls."""
    saturation = math.log(_ROUNDINGS * jnp.finfo(log_probs.dtype).eps)
    return jnp.where(log_probs < saturation, -log_probs, _complement(log_probs))


def _interval_scores(prediction: RegressionPrediction, targets: Targets) -> Masked:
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
    return Masked(elements.distance(std) * jnp.where(is_exact, 1, 1 + slack), mask)


def interval(
    prediction: RegressionPrediction, threshold: ArrayLike
) -> tuple[Float[Array, "N ..."], Float[Array, "N ..."]]:
    """The conformal interval `mean ± threshold * std`.

    Args:
        prediction: A regression's prediction on the queries.
        threshold: From `fit`: a scalar, or one for each output.

    Returns:
        `(low, high)`, each with the shape of the mean.
    """
    check_kind(prediction, RegressionPrediction)
    return _interval(prediction, as_positive(threshold, "threshold", zero=True, infinite=True))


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
    scores = jnp.where(threshold > _LEAST_LOG_SCORE, -log_probs, _complement(log_probs))
    return ~(scores > threshold)

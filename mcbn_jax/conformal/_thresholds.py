"""Split-conformal thresholds: a rank among the scores (Lei et al., 2018; Sadinle et al., 2019)."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import AnyArray, ArrayLike, Scalar, Shape
from mcbn_jax._base.warn import warn
from mcbn_jax._checks.settings import check_level, num_outputs
from mcbn_jax._data.targets import Targets, as_mask, read_values, spread_mask
from mcbn_jax._fitting.outliers import Outliers, warn_of
from mcbn_jax.conformal._regions import Predicted, Scores, as_quantiles, class_shape
from mcbn_jax.metrics._calibration import Interval
from mcbn_jax.metrics._elements import targets_for
from mcbn_jax.predictions import ClassificationPrediction, Prediction, RegressionPrediction

RUNGS = 1000
"""A `ladder` has a threshold for each level that is a multiple of 1 / RUNGS."""

_LARGEST_USUAL_SCORE = 10  # In standard deviations. Only a larger threshold is looked into.


def fit(
    prediction: Prediction | Interval,
    y: ArrayLike,
    *,
    level: float,
    where: ArrayLike | None = None,
    per_class: bool = False,
    joint: bool = False,
) -> Float[Array, "..."]:
    """The `ceil((n + 1) * level)`-th smallest of n calibration scores, or infinity if n is too few.

    The score is `|y - mean| / std` for regression, and `1 - probs[y]` for classification. Where
    a probability is too small for that to rank it, below about 1e-6 in float32, the score is
    `-log probs[y]`, which is above 13. `label_sets` reads both kinds of threshold. Where targets
    of a regression tie with the threshold, it rises by the network's rounding, to hold them all.
    For a quantile head the score is `max(low - y, y - high)`.

    Args:
        prediction: The prediction on the calibration rows, or a tuple `(low, high)` of quantiles.
        y: Their targets.
        level: The coverage wanted, such as 0.9.
        where: Which targets to use, with the shape of `y` or of its leading axes.
        per_class: Whether to cover each class at `level`, by a threshold from its own labels. By
            default only their average is covered, and a rare class may nearly always be left out.
        joint: Whether to cover all of a row's targets at once, such as a forecast's whole path. A
            row's score is then the largest that `where` leaves, and the threshold is a scalar.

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
    check_grouping(isinstance(prediction, ClassificationPrediction), per_class, joint)
    predicted: Predicted
    if isinstance(prediction, tuple):
        predicted = as_quantiles(prediction)
        targets = read_values(y, predicted[0].shape, where)
    elif isinstance(prediction, Prediction):
        predicted, targets = prediction, targets_for(prediction, y, where)
    else:
        raise TypeError(
            "prediction must be a RegressionPrediction, a ClassificationPrediction or a tuple "
            f"(low, high), but got {type(prediction).__name__}. Make one with `predict`."
        )
    if joint and not isinstance(prediction, ClassificationPrediction):
        warn_of_gaps(targets.where)
    rank = _rank(_counts(predicted, targets, per_class, joint), np.size(targets.y), level)
    threshold, has_nan = _score_at(rank, predicted, targets, bool(per_class), bool(joint))
    if is_concrete(has_nan) and has_nan:
        raise ValueError("prediction holds NaN. Drop those rows, or mask them with `where=`.")
    if is_concrete(threshold) and isinstance(prediction, RegressionPrediction):
        _warn_of_outliers(prediction, targets, np.asarray(threshold))
    if is_concrete(threshold) and isinstance(prediction, ClassificationPrediction):
        _warn_of_columns(prediction, threshold)
    return threshold


def check_grouping(is_classifier: bool, per_class: bool, joint: bool) -> None:
    if per_class and not is_classifier:
        raise ValueError("per_class is for classifiers. A regression has a threshold by output.")
    if per_class and joint:
        raise ValueError("per_class and joint are different promises. Ask for one of them.")


def ladder(
    prediction: Prediction, y: ArrayLike, where: ArrayLike | None, per_class: bool, joint: bool
) -> Float[Array, "rungs ..."]:
    """What `fit` gives for each of the levels 0.001, 0.002, ..., 0.999, from one sort."""
    targets = targets_for(prediction, y, where)
    counts = np.asarray(_counts(prediction, targets, per_class, joint), np.int64)
    ranks = -(-np.outer(np.arange(1, RUNGS), counts + 1) // RUNGS)
    return _score_at(ranks.astype(np.int32), prediction, targets, per_class, joint)[0]


def is_on_ladder(rungs: np.ndarray, threshold: np.ndarray, level: np.ndarray) -> bool:
    """Whether a threshold lies between the rungs about its level, as one of the same rows does."""
    if np.shape(threshold) != rungs.shape[1:]:
        return False
    place = round(float(level) * RUNGS, 3)
    below = rungs[: math.floor(place)].max(0, initial=0)
    above = rungs[math.ceil(place) - 1 :].min(0, initial=np.inf)
    return bool(np.all((0.999 * below <= threshold) & (threshold <= 1.001 * above)))


def warn_of_gaps(where: AnyArray | None) -> None:
    """For the joint threshold of a regression."""
    if where is None or not is_concrete(where) or where.ndim < 2:
        return
    within_rows = tuple(range(1, where.ndim))
    if jax.device_get((where.any(within_rows) & ~where.all(within_rows)).any()):
        warn(
            "Some rows lack a part of their targets, so a joint band holds as many as they have, "
            "and covers whole rows less often. For whole rows, mask each that has a gap."
        )


def _warn_of_columns(prediction: ClassificationPrediction, threshold: Array) -> None:
    is_dense = threshold.ndim == 2 and len(prediction._label_shape) > 2
    if is_dense and np.isinf(jax.device_get(threshold)).any():
        warn(
            f"The last axis counts as {len(threshold)} binary outputs, of which some have too few "
            "labels for a threshold. If it is an axis of the image, add one: logits[..., None]."
        )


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


def _counts(
    prediction: Predicted, targets: Targets, per_class: bool, joint: bool
) -> Int[AnyArray, " width"]:
    """How many scores each threshold has. They are counted where the mask is."""
    if not isinstance(prediction, ClassificationPrediction):
        shape = (prediction[0] if isinstance(prediction, tuple) else prediction.mean).shape
        width = 1 if joint else num_outputs(shape)
    elif per_class:
        return _class_counts(prediction, targets)
    else:
        shape, width = prediction._label_shape, 1
    if targets.where is None:
        return np.full(width, math.prod(shape[:1] if joint else shape) // width)
    if isinstance(targets.where, np.ndarray):
        return _counted(as_mask(targets.where, shape), width, joint)
    return _counts_on_device(targets.where, shape, width, bool(joint))


def _counted(mask: AnyArray, width: int, joint: bool) -> Int[AnyArray, " width"]:
    return mask.any(tuple(range(1, mask.ndim)) if joint else ()).reshape(-1, width).sum(0)


@jit(1, 2, 3)
def _counts_on_device(where: Array, shape: Shape, width: int, joint: bool) -> AnyArray:
    return _counted(spread_mask(where, shape), width, joint)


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


@jit(3, 4)
def _score_at(
    rank: Int[AnyArray, "... width"],
    prediction: Predicted,
    targets: Targets,
    per_class: bool,
    joint: bool,
) -> tuple[Float[Array, "..."], Bool[Array, ""]]:
    """Each threshold's score of that rank, or NaN if any of its scores is, and whether any is."""
    *levels, width = rank.shape
    found = Scores.of(prediction, targets)
    values, mask, rounding = found.worst_of_each_row() if joint else found
    scores = jnp.where(mask, values, jnp.inf).reshape(-1, 1 if per_class else width)
    if isinstance(prediction, ClassificationPrediction) and per_class:
        shape = class_shape(prediction)
        threshold = _within_classes(rank, scores[:, 0], _classes(prediction, targets))
    else:
        shape = () if width == 1 else (width,)
        ordered = jnp.concatenate([jnp.sort(scores, axis=0), jnp.full((1, width), jnp.inf)])
        threshold = jnp.take_along_axis(ordered, jnp.maximum(rank, 1).reshape(-1, width) - 1, 0)
    if rounding is not None:
        margins = rounding.reshape(scores.shape)
        threshold = jax.lax.map(lambda each: _past_ties(each, scores, margins), threshold)
    threshold = jnp.where(jnp.isnan(scores).any(0, keepdims=True), jnp.nan, threshold)
    return threshold.reshape((*levels, *shape)), jnp.isnan(threshold).any()


def _past_ties(
    threshold: Float[Array, " width"],
    scores: Float[Array, "n width"],
    rounding: Float[Array, "n width"],
) -> Float[Array, " width"]:
    """The threshold, raised so that a group which ties with it stays inside in any program."""
    is_tied = jnp.isfinite(rounding) & (jnp.abs(scores - threshold[None]) <= rounding)
    return threshold + jnp.where(is_tied.sum(0) > 1, rounding.max(0, where=is_tied, initial=0), 0)


def _within_classes(
    rank: Int[AnyArray, "... width"], scores: Float[Array, " n"], classes: Int[Array, " n"]
) -> Float[Array, "levels width"]:
    """The score of each rank among those of its own class, or infinity if they are too few."""
    width = rank.shape[-1]
    classes, scores = jax.lax.sort((classes, scores), num_keys=2)
    edges = jnp.searchsorted(classes, jnp.arange(width + 1))[None]
    places = edges[:, :-1] + jnp.maximum(rank, 1).reshape(-1, width) - 1
    return jnp.where(places < edges[:, 1:], jnp.append(scores, jnp.inf)[places], jnp.inf)

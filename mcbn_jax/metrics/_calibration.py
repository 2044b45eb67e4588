"""Whether stated probabilities come true."""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jaxtyping import Array, Float

from mcbn_jax._base.display import named_tuple
from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import copy_host_arrays
from mcbn_jax._base.types import AnyArray, ArrayLike, Scalar
from mcbn_jax._checks.limits import MAX_GRID_POINTS
from mcbn_jax._checks.settings import as_count
from mcbn_jax._data.arrays import as_array, as_float, host_floats, is_wide
from mcbn_jax._data.targets import (
    Targets,
    divided,
    masked_mean,
    read_labels,
    read_mask,
    read_values,
    spread_mask,
)
from mcbn_jax._math.densities import hits, pick
from mcbn_jax.metrics._elements import (
    ClassificationElements,
    RegressionElements,
    labels_for,
    targets_for,
    values_for,
)
from mcbn_jax.predictions import ClassificationPrediction, Prediction, RegressionPrediction

Interval: TypeAlias = tuple[ArrayLike, ArrayLike]


def as_interval(interval: object) -> tuple[AnyArray, AnyArray]:
    if not isinstance(interval, tuple) or len(interval) != 2:
        raise TypeError(
            f"Expected an interval (low, high), but got {type(interval).__name__}. Pass "
            "prediction.interval(level), or the result of `conformal.interval`."
        )
    low, high = (as_array(end, "interval") for end in interval)
    if low.shape != high.shape:
        raise ValueError(f"The interval's ends differ in shape: {low.shape} and {high.shape}.")
    return copy_host_arrays((low, high))


def coverage(
    region: Interval | AnyArray,
    y: ArrayLike,
    *,
    where: ArrayLike | None = None,
    joint: bool = False,
) -> Scalar:
    """The share of targets inside an interval `(low, high)`, or in boolean label sets.

    Args:
        region: A tuple `(low, high)`, or label sets of shape [N, ..., C].
        y: The targets or labels.
        where: Which elements count.
        joint: Whether to count the rows whose targets are all inside.

    Returns:
        A scalar from 0 to 1.

    Examples:
        >>> mcbn.metrics.coverage(([0.0, 0.0], [1.0, 1.0]), [0.5, 2.0]).item()
        0.5
    """
    if isinstance(region, list) or hasattr(region, "__array__"):
        sets = copy_host_arrays(as_array(region, "region"))
        if sets.dtype == bool:
            return _in_sets(
                sets, read_labels(y, sets.shape[:-1], sets.shape[-1], where), bool(joint)
            )
    low, high = map(narrowed_end, as_interval(region))
    return _in_interval(low, high, read_values(y, low.shape, where), bool(joint))


def narrowed_end(end: AnyArray) -> AnyArray:
    """An interval's end in JAX's float type. One beyond its range becomes infinite."""
    if not is_wide(end):
        return end
    is_beyond = np.abs(end) > np.finfo(np.float32).max
    return host_floats(np.where(is_beyond, np.copysign(np.inf, end), end), "interval")


@jit(2)
def _in_sets(sets: AnyArray, targets: Targets, joint: bool) -> Scalar:
    labels, mask = targets.as_labels(sets.shape[:-1], sets.shape[-1])
    return _share(pick(jnp.asarray(sets, float), labels), mask, joint)


@jit(3)
def _in_interval(low: AnyArray, high: AnyArray, targets: Targets, joint: bool) -> Scalar:
    low, high = as_float(low, "interval"), as_float(high, "interval")
    y, mask = targets.as_values(low.shape)
    unknown = jnp.isnan(low) | jnp.isnan(high) | jnp.isnan(y)
    return _share(jnp.where(unknown, jnp.nan, (low <= y) & (y <= high)), mask, joint)


def _share(inside: Float[Array, "N ..."], mask: Array, joint: bool) -> Scalar:
    within_rows = range(1, inside.ndim) if joint else ()
    return masked_mean(jnp.where(mask, inside, 1).min(within_rows), mask.any(within_rows))


def interval_width(interval: Interval, *, where: ArrayLike | None = None) -> Scalar:
    """The mean width of an interval `(low, high)`.

    Args:
        interval: A tuple of its ends, as from `prediction.interval(level)`.
        where: Which elements count.

    Returns:
        A scalar in the units of the interval.
    """
    low, high = as_interval(interval)
    if is_wide(low) or is_wide(high):  # Subtracting first keeps the digits in which they differ.
        with np.errstate(over="ignore", invalid="ignore"):
            high = (high.astype(float) - low.astype(float)).astype(np.float32)
        low = np.zeros(high.shape, high.dtype)
    return _mean_width(low, high, read_mask(where, low.shape, beside=low))


@jit()
def _mean_width(low: AnyArray, high: AnyArray, where: AnyArray | None) -> Scalar:
    widths = as_float(high, "interval") - as_float(low, "interval")
    return masked_mean(widths, spread_mask(where, widths.shape))


class Reliability(NamedTuple):
    """The points of a reliability diagram.

    Attributes:
        expected: Each bin's mean confidence, or each interval's level.
        observed: Its accuracy, or its coverage. An empty bin has NaN in both.
        weight: Its share of the elements, or an equal share for every level.
    """

    expected: Float[Array, " K"]
    observed: Float[Array, " K"]
    weight: Float[Array, " K"]

    def __repr__(self) -> str:
        return named_tuple(self)


def reliability(
    prediction: Prediction, y: ArrayLike, *, num_bins: int = 15, where: ArrayLike | None = None
) -> Reliability:
    """Stated probabilities against the frequencies with which they came true.

    Classification bins the confidence of the predicted label, into equal bins that are closed on
    the right. Regression takes central intervals at the levels `k / (num_bins + 1)`.

    Args:
        prediction: A prediction of either kind.
        y: Its targets or labels.
        num_bins: The number of bins, or of levels.
        where: Which elements count.

    Returns:
        The `num_bins` points of the diagram.
    """
    return _reliability(_as_num_bins(num_bins), prediction, targets_for(prediction, y, where))


def _as_num_bins(num_bins: int) -> int:
    return as_count(num_bins, "num_bins", maximum=MAX_GRID_POINTS)


@jit(0)
def _reliability(num_bins: int, prediction: Prediction, targets: Targets) -> Reliability:
    if not isinstance(prediction, ClassificationPrediction):
        elements = RegressionElements.of(prediction, targets)
        distance, mask = elements.distance(jnp.sqrt(elements.var)), elements.mask
        levels = divided(jnp.arange(1, num_bins + 1), num_bins + 1)
        observed = jax.lax.map(
            lambda z: masked_mean(jnp.where(jnp.isnan(distance), jnp.nan, distance <= z), mask),
            ndtri((1 + levels) / 2),
        )
        return Reliability(levels, observed, jnp.full(num_bins, 1 / num_bins))

    log_probs, labels, mask = ClassificationElements.of(prediction, targets)
    confidence, right = jnp.exp(log_probs.max(-1)), hits(log_probs, labels)
    bins = jnp.clip(jnp.ceil(jnp.nan_to_num(confidence) * num_bins) - 1, 0, num_bins - 1)

    # A sum for each bin: one scatter-add would lose digits over millions of pixels.
    def one_bin(k: Array) -> Reliability:
        inside = mask & (bins == k)
        share = divided(inside.sum(), mask.sum())
        return Reliability(masked_mean(confidence, inside), masked_mean(right, inside), share)

    result: Reliability = jax.lax.map(one_bin, jnp.arange(num_bins))
    return result


@jit(0)
def _mean_gap(num_bins: int, prediction: Prediction, targets: Targets) -> Scalar:
    curve = _reliability(num_bins, prediction, targets)
    gaps = jnp.where(curve.weight == 0, 0, jnp.abs(curve.observed - curve.expected))
    return (curve.weight * gaps).sum()


def ece(
    prediction: ClassificationPrediction,
    y: ArrayLike,
    *,
    num_bins: int = 15,
    where: ArrayLike | None = None,
) -> Scalar:
    """The expected calibration error: `Σ_bins share * |accuracy - confidence|`.

    Confidence is that of the predicted label, for `Bernoulli` too.

    Args:
        prediction: A classifier's prediction.
        y: Its labels.
        num_bins: The number of equal bins of confidence.
        where: Which elements count.

    Returns:
        A scalar from 0 to 1. Lower is better.
    """
    return _mean_gap(_as_num_bins(num_bins), prediction, labels_for(prediction, y, where))


def calibration_error(
    prediction: RegressionPrediction,
    y: ArrayLike,
    *,
    num_bins: int = 19,
    where: ArrayLike | None = None,
) -> Scalar:
    """The mean of `|coverage - level|` over central intervals, by default of 5%, 10%, ..., 95%.

    Args:
        prediction: A regression's prediction.
        y: Its targets.
        num_bins: The number of levels, which are `k / (num_bins + 1)`.
        where: Which elements count.

    Returns:
        A scalar from 0 to 1. Lower is better.
    """
    return _mean_gap(_as_num_bins(num_bins), prediction, values_for(prediction, y, where))

"""Whether stated probabilities come true."""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri
from jaxtyping import Array, Float

from mcbn_jax._base.display import named_tuple
from mcbn_jax._base.types import AnyArray, ArrayLike, Scalar
from mcbn_jax._checks.inputs import as_array, as_float
from mcbn_jax._checks.limits import MAX_GRID_POINTS
from mcbn_jax._checks.narrowing import is_wide
from mcbn_jax._checks.settings import as_count
from mcbn_jax._checks.targets import as_labels, as_mask, as_values, masked_mean, pick
from mcbn_jax.metrics._elements import check_kind, classification, hits, regression
from mcbn_jax.predictions import ClassificationPrediction, Prediction, RegressionPrediction

_Interval: TypeAlias = tuple[ArrayLike, ArrayLike]


def _as_interval(interval: object) -> tuple[AnyArray, AnyArray]:
    if not isinstance(interval, tuple) or len(interval) != 2:
        raise TypeError(
            f"Expected an interval (low, high), but got {type(interval).__name__}. Pass "
            "prediction.interval(level), or the result of `conformal.interval`."
        )
    low, high = (as_array(end, "interval") for end in interval)
    if low.shape != high.shape:
        raise ValueError(f"The interval's ends differ in shape: {low.shape} and {high.shape}.")
    return low, high


def coverage(
    region: _Interval | AnyArray, y: ArrayLike, *, where: ArrayLike | None = None
) -> Scalar:
    """The share of targets inside an interval `(low, high)`, or in boolean label sets.

    Examples:
        >>> mcbn.metrics.coverage(([0.0, 0.0], [1.0, 1.0]), [0.5, 2.0]).item()
        0.5
    """
    if getattr(region, "dtype", None) == bool:  # noqa: E721
        sets = jnp.asarray(as_array(region, "region"), float)
        labels, mask = as_labels(y, sets.shape[:-1], sets.shape[-1], where)
        return masked_mean(pick(sets, labels), mask)
    low, high = (as_float(end, "interval") for end in _as_interval(region))
    y, mask = as_values(y, low.shape, where)
    unknown = jnp.isnan(low) | jnp.isnan(high) | jnp.isnan(y)
    return masked_mean(jnp.where(unknown, jnp.nan, (low <= y) & (y <= high)), mask)


def interval_width(interval: _Interval, *, where: ArrayLike | None = None) -> Scalar:
    """The mean width of an interval `(low, high)`."""
    low, high = _as_interval(interval)
    if is_wide(low) or is_wide(high):  # Subtracting first keeps the digits in which they differ.
        widths = as_float(high.astype(float) - low.astype(float), "interval")
    else:
        widths = as_float(high, "interval") - as_float(low, "interval")
    return masked_mean(widths, as_mask(where, widths.shape))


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
    """What was promised against what came true.

    Classification bins the confidence of the predicted label, into equal bins that are closed on
    the right. Regression takes central intervals at the levels `k / (num_bins + 1)`.
    """
    num_bins = as_count(num_bins, "num_bins", maximum=MAX_GRID_POINTS)
    if not isinstance(prediction, ClassificationPrediction):
        elements = regression(prediction, y, where)
        distance, mask = elements.distance, elements.mask
        levels = jnp.arange(1, num_bins + 1) / (num_bins + 1)
        observed = jax.lax.map(
            lambda z: masked_mean(jnp.where(jnp.isnan(distance), jnp.nan, distance <= z), mask),
            ndtri((1 + levels) / 2),
        )
        return Reliability(levels, observed, jnp.full(num_bins, 1 / num_bins))

    log_probs, labels, mask = classification(prediction, y, where)
    confidence, right = jnp.exp(log_probs.max(-1)), hits(log_probs, labels)
    bins = jnp.clip(jnp.ceil(jnp.nan_to_num(confidence) * num_bins) - 1, 0, num_bins - 1)

    # A sum for each bin: one scatter-add would lose digits over millions of pixels.
    def one_bin(k: Array) -> Reliability:
        inside = mask & (bins == k)
        share = inside.sum() / mask.sum()
        return Reliability(masked_mean(confidence, inside), masked_mean(right, inside), share)

    result: Reliability = jax.lax.map(one_bin, jnp.arange(num_bins))
    return result


def _mean_gap(curve: Reliability) -> Scalar:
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
    """
    check_kind(prediction, ClassificationPrediction)
    return _mean_gap(reliability(prediction, y, num_bins=num_bins, where=where))


def calibration_error(
    prediction: RegressionPrediction,
    y: ArrayLike,
    *,
    num_bins: int = 19,
    where: ArrayLike | None = None,
) -> Scalar:
    """The mean of `|coverage - level|` over central intervals, by default of 5%, 10%, ..., 95%."""
    check_kind(prediction, RegressionPrediction)
    return _mean_gap(reliability(prediction, y, num_bins=num_bins, where=where))

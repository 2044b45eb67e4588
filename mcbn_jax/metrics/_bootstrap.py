"""Paired percentile intervals for the difference of two means, in float64 on the host."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float

from mcbn_jax.metrics._comparison import ScoreComparison

MAX_LEVEL = 0.9999
_FEWEST_RESAMPLES = 2000
_RESAMPLES_OUTSIDE = 20  # A high level takes more resamples, so that this many miss its interval.
_RESAMPLES_AT_ONCE = 250
_NUMBERS_AT_ONCE = 2**21


class Sums(NamedTuple):
    """K scores of two predictions, summed within each of the G units that are resampled.

    Attributes:
        value: The sums for the prediction.
        other: Those for the other one.
        size: How many elements each sum has.
        is_root: Whether a score is the square root of its mean, as RMSE is.
    """

    value: Float[np.ndarray, "G K"]
    other: Float[np.ndarray, "G K"]
    size: Float[np.ndarray, "G K"]
    is_root: Bool[np.ndarray, " K"]

    def columns(self, which: np.ndarray) -> Self:
        return type(self)(*(part[..., which] for part in self))


def compare_means(sums: Sums, level: float, seed: Sequence[int]) -> ScoreComparison:
    """Each of the K scores. All of them see the same resamples."""
    with np.errstate(invalid="ignore"):  # For 0 / 0 and inf - inf, which are NaN.
        value = _score(sums.value.sum(0) / sums.size.sum(0), sums.is_root)
        other = _score(sums.other.sum(0) / sums.size.sum(0), sums.is_root)
        difference = value - other
    # One infinite score makes the expected score infinite, whatever a resample leaves out.
    low = np.where(np.isinf(difference), difference, np.nan)
    high = low.copy()
    has_spread = np.count_nonzero(sums.size, axis=0) > 1
    usable = np.flatnonzero(np.isfinite(difference) & has_spread)
    num_resamples = max(_FEWEST_RESAMPLES, math.ceil(_RESAMPLES_OUTSIDE / (1 - level)))
    width = _NUMBERS_AT_ONCE // max(num_resamples, len(sums.size))
    tail = (1 - level) / 2
    for start in range(0, len(usable), width):
        which = usable[start : start + width]
        resampled = np.concatenate(list(_differences(sums.columns(which), num_resamples, seed)))
        low[which], high[which] = np.nanquantile(resampled, [tail, 1 - tail], axis=0)
    return ScoreComparison(value, other, difference, low, high)


def _score(mean: np.ndarray, is_root: np.ndarray) -> np.ndarray:
    return np.where(is_root, np.sqrt(np.maximum(mean, 0)), mean)


def _differences(sums: Sums, num_resamples: int, seed: Sequence[int]) -> Iterator[np.ndarray]:
    """The difference in each resample, a block at a time. It is NaN where no element counts."""
    generator = np.random.default_rng(seed)
    num_units = len(sums.size)
    gap = sums.value - sums.other  # It is exactly 0 for equal predictions, and so is the result.
    for _ in range(0, num_resamples, _RESAMPLES_AT_ONCE):
        drawn = generator.integers(num_units, size=(_RESAMPLES_AT_ONCE, num_units))
        weights = np.array([np.bincount(units, minlength=num_units) for units in drawn], float)
        count = weights @ sums.size
        count[count == 0] = np.nan
        other = weights @ sums.other / count
        value = other + weights @ gap / count
        yield _score(value, sums.is_root) - _score(other, sums.is_root)

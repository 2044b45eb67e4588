"""Finding the few rows that would decide a fit, as a sentinel for a missing value does.

There is one rule for errors, inputs and logits. The outliers are over 15 times the root mean
square of the other values, are at most a quarter of all, and outweigh those others in the sum of
squares. Student's t with 3 degrees of freedom has some in about 2% of samples, at the worst size.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float

from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import AnyArray
from mcbn_jax._base.warn import Caution, Topic, warn
from mcbn_jax._math.densities import namespace

MOST_NAMED = 5
# A label's loss at these differs by its logit's lead over the row's mean logit, times a constant.
# Only a lead so large that it cannot sway a temperature gives no difference.
HOT_TEMPERATURES = (100**0.8, 100.0)
_FACTOR = 15
_MOST_EXCUSED = 10  # A sentinel among the inputs widens the spread as much as the error.


class Outliers(NamedTuple):
    """Which rows hold an outlier, and whether any does, which is all that a device need send."""

    by_row: Bool[AnyArray, " N"]
    exist: Bool[AnyArray, ""]

    @classmethod
    @np.errstate(all="ignore")
    def of(
        cls,
        values: Float[AnyArray, "N K D"],
        spread: Float[AnyArray, "N K D"] | None = None,
        stride: int = 1,
    ) -> Self:
        """Judges each of D outputs by itself. Values that are 0 or not finite do not count.

        An error is partly excused where `spread`, the draws' standard deviation, foretold it. Of a
        long table, the worst rows and one in every `stride` will do.
        """
        xp = namespace(values)
        counts = xp.isfinite(values) & (values != 0)
        sizes = xp.where(counts, xp.abs(values), 1)

        def total(terms: AnyArray, where: AnyArray) -> AnyArray:
            return xp.where(where, terms, 0).sum((0, 1), keepdims=True)

        def mean(terms: AnyArray, where: AnyArray) -> AnyArray:
            return total(terms, where) / xp.maximum(total(xp.ones_like(terms), where), 1)

        def relative(terms: AnyArray, where: AnyArray) -> AnyArray:
            """Over their geometric mean, which outliers hardly move."""
            return terms / xp.exp(mean(xp.log(terms), where))

        if spread is not None:
            sizes /= xp.fmin(
                xp.fmax(relative(spread, counts & (spread > 0) & (spread < np.inf)), 1),
                _MOST_EXCUSED,
            )
        squares = xp.square(relative(sizes, counts))
        is_usual = counts & (squares <= _FACTOR**2)
        for _ in range(3):  # The bound settles from below, with no need to sort.
            is_usual = counts & (squares <= _FACTOR**2 * mean(squares, is_usual))
        is_far = counts & ~is_usual
        are_few = 4 * total(is_far, counts) <= total(counts, counts)
        outweigh = total(squares, is_far) > stride * total(squares, is_usual)
        by_row = (is_far & are_few & outweigh).any((1, 2))
        return cls(by_row, by_row.any())

    @property
    def rows(self) -> list[int]:
        """Their numbers. There are none under a trace."""
        if not (is_concrete(self) and self.exist):
            return []
        return [int(row) for row in np.flatnonzero(np.asarray(self.by_row))]


def in_words(rows: Sequence[int], name: str) -> str:
    listed = ", ".join(map(str, rows[:MOST_NAMED])) + " and others" * (len(rows) > MOST_NAMED)
    subject = f"Rows {listed} of {name} are" if len(rows) > 1 else f"Row {listed} of {name} is"
    return (
        f"{subject} so far off as to outweigh all other rows, and may decide the result. Look "
        "for a sentinel such as -9999 in the inputs and the targets, and mend or drop such rows."
    )


def warn_of(rows: Sequence[int], name: str) -> None:
    if rows:
        warn(in_words(rows, name), Topic.OUTLIERS, name, rows)


def rows_in(cautions: Iterable[Caution], name: str) -> list[int]:
    """The outliers that these cautions found in one argument."""
    found = (each for each in cautions if each.topic is Topic.OUTLIERS and each.argument == name)
    return [row for each in found for row in each.rows]

"""Reading the usual inputs from arrays or a loader, and splitting their rows."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

_BATCHES_NEEDED = 20
_FEWEST_ROWS = 100  # Half are the reference, and the smallest p-value is then 0.02.


class Split(NamedTuple):
    """The numbers of the rows in three disjoint parts, each in a random order.

    Attributes:
        learning: A third, for the directions of the metric.
        tuning: A sixth, for its shrinkage and its standardization.
        reference: Half. Nothing is fitted to them, so their scores are like those of new rows.
    """

    learning: Int[np.ndarray, " n"]
    tuning: Int[np.ndarray, " n"]
    reference: Int[np.ndarray, " n"]


def rows_needed(batch_size: int) -> int:
    return max(_BATCHES_NEEDED * batch_size, _FEWEST_ROWS)


def split(rng: np.random.Generator, num_rows: int, batch_size: int) -> Split:
    needed = rows_needed(batch_size)
    if num_rows < needed:
        smaller = num_rows // _BATCHES_NEEDED
        remedy = f", or lower batch_size to {smaller}" if num_rows >= _FEWEST_ROWS else ""
        raise ValueError(
            f"x has {num_rows:,} rows, but a monitor for batches of {batch_size:,} needs at least "
            f"{needed:,}, to learn from some and to rank among others. Pass more rows{remedy}."
        )
    return Split(*np.split(rng.permutation(num_rows), [num_rows // 3, num_rows // 2]))

"""Rows that are no fair sample of their source: copies, and a few with extreme values.

Both are found among the rows that will be read anyway, on the host.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from mcbn_jax._base.pytrees import length
from mcbn_jax._base.types import Inputs
from mcbn_jax._base.warn import warn
from mcbn_jax._data.chunks import map_chunks
from mcbn_jax._data.loaders import digests
from mcbn_jax._engine.tiling import ceil_div
from mcbn_jax._math.moments import EPSILON
from mcbn_jax.shift._metric import in_float64
from mcbn_jax.shift._usual import RowNumbers, Usual

_FEW_COPIES = 0.05  # A share that raises the false alarms by about a twentieth of the level.
_BULK = 0.8  # The share of the rows that is taken to be sound.
_FAR = 5  # In squared distances of the bulk's edge.
_FAR_VALUE = 4  # In reaches of the bulk. That is 5 standard deviations of a normal law.


def originals(source: Usual, rows: RowNumbers) -> Int[np.ndarray, " n"] | None:
    """The position of each row's first copy. None if copies are few, or come by nature.

    They come by nature if the columns take so few values that shuffling each by itself often gives
    rows that exist. New rows then repeat these ones, too.
    """
    found = map_chunks(lambda chunk: digests(source.read(chunk)), rows, source.chunk_size(rows))
    _, first, inverse = np.unique(found, return_index=True, return_inverse=True)
    if len(first) > (1 - _FEW_COPIES) * len(rows):
        return None
    shuffle = functools.partial(np.random.default_rng(0).permuted, axis=0)
    mixed = jax.tree.map(shuffle, _examples(source, rows[np.sort(first)]))
    is_by_nature = len(first) > 1 and np.isin(digests(mixed), found).mean() > 1 / 3
    return None if is_by_nature else first[inverse]


class Extremes(NamedTuple):
    """The rows that lie far from the bulk, and whether they inflate some layer's variances.

    The model has the last word on that, since it may take a logarithm, mask a value, or look it up.

    Attributes:
        rows: Their numbers.
        sway_average: Whether they add a quarter to those of the average batch.
        sway_tail: Whether they add a half to those of one batch in twenty.
        overflow: Whether they make any statistics overflow.
    """

    rows: RowNumbers
    sway_average: bool = False
    sway_tail: bool = False
    overflow: bool = False

    def warn(self, consequence: str) -> None:
        others = f" and {len(self.rows) - 1:,} more" if len(self.rows) > 1 else ""
        warn(
            f"x has extreme values in row {self.rows.min()}{others}. {consequence} If they are "
            "errors, or stand for a missing value, drop or impute them."
        )


def find_extremes(source: Usual, rows: RowNumbers) -> Extremes:
    """Those among `rows`, which are in a random order."""
    is_far = _are_far(source, rows)
    if not is_far.any():
        return Extremes(rows[:0])

    def variances(rows: RowNumbers) -> list[Float[np.ndarray, "T U"]]:
        batches = in_batches(rows, source.batch_size)
        stats = map_chunks(source.batch_stats, batches, source.chunk_size(batches))
        return [in_float64(layer)[1] + EPSILON for layer in stats.values()]

    without = np.where(is_far, np.resize(rows[~is_far], len(rows)), rows)
    pairs = zip(variances(rows), variances(without), strict=True)
    with np.errstate(invalid="ignore"):
        gains = np.array([((given - sound) / sound.mean(0)).mean(1) for given, sound in pairs])
    if not np.isfinite(gains).all():
        return Extremes(rows[is_far], sway_average=True, sway_tail=True, overflow=True)
    average, tail = gains.mean(1).max(), np.quantile(gains, 0.95, axis=1).max()
    return Extremes(rows[is_far], sway_average=average > 0.25, sway_tail=tail > 0.5)


def in_batches(rows: RowNumbers, batch_size: int) -> RowNumbers:
    """Batches of that size, or a single smaller one. The first rows fill up the last."""
    size = min(batch_size, len(rows))
    return np.resize(rows, (ceil_div(len(rows), size), size))


def _are_far(source: Usual, rows: RowNumbers) -> Bool[np.ndarray, " n"]:
    """Whether each row lies far from the median, in units of how far each column's bulk reaches."""
    examples = _columns(_examples(source, rows))
    center = np.quantile(examples, 0.5, axis=0, method="lower")
    gaps = np.sort(np.abs(examples - center), axis=0)
    last = len(gaps) - 1
    # Ties with the median do not count, or a rare category would be extreme. A column that hardly
    # ever varies may vary by its errors alone, so the others limit its reach.
    num_tied = (gaps == 0).sum(0).clip(max=last)
    edge = num_tied + (_BULK * (last - num_tied)).astype(int)
    reach = np.take_along_axis(gaps, edge[None], axis=0)[0]
    limit = 10 * gaps[int(_BULK * last)].max() or reach.max() or 1
    reach = np.where(reach > 0, reach.clip(max=limit), limit)

    def measure(chunk: RowNumbers) -> tuple[np.ndarray, np.ndarray]:
        squares = ((_columns(source.read(chunk)) - center) / reach) ** 2
        return squares.sum(1), squares.max(1)

    distances, peaks = map_chunks(measure, rows, min(len(examples), source.chunk_size(rows)))
    margin = (1 + 16 / len(rows)) ** 2  # Few rows hardly tell where the bulk ends.
    bulk = max(np.quantile(distances, _BULK, method="lower"), 1)
    return (distances > _FAR * margin * bulk) & (peaks > _FAR_VALUE**2)


def _examples(source: Usual, rows: RowNumbers) -> Inputs:
    """The first rows: about a million values, and from 32 to 1,024 rows."""
    row_size = sum(leaf.size for leaf in jax.tree.leaves(source.x)) // length(source.x)
    return source.read(rows[: np.clip(2**20 // row_size, 32, 1024)])


def _columns(x: Inputs) -> Float[np.ndarray, "n F"]:
    flat = [leaf.real.reshape(len(leaf), -1).astype(np.float64) for leaf in jax.tree.leaves(x)]
    return np.concatenate(flat, axis=1)

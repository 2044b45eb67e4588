"""The rows that `shift` is given: their roles, reading some, and finding those that are no sample.

Copies and extreme values are found among the rows that will be read anyway, on the host.
"""

import functools
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from mcbn_jax._base.pytrees import length, num_bytes, take_rows
from mcbn_jax._base.types import Inputs, Params
from mcbn_jax._base.warn import warn
from mcbn_jax._data.arrays import narrowed_rows
from mcbn_jax._data.chunks import map_chunks
from mcbn_jax._data.loaders import digests
from mcbn_jax._engine.devices import Options, placed
from mcbn_jax._engine.tiling import ceil_div, tile_size
from mcbn_jax._math.moments import EPSILON
from mcbn_jax.network import Network, Stats
from mcbn_jax.sampling._batch_stats import not_finite, stats_of_batches
from mcbn_jax.shift._metric import in_float64

_BATCHES_NEEDED = 20
_FEWEST_ROWS = 100  # Half are the reference, and the smallest p-value is then 0.02.
_FEW_COPIES = 0.05  # A share that raises the false alarms by about a twentieth of the level.
_BULK = 0.8  # The share of the rows that is taken to be sound.
_FAR = 5  # In squared distances of the bulk's edge.
_FAR_VALUE = 4  # In reaches of the bulk. That is 5 standard deviations of a normal law.

RowNumbers: TypeAlias = Int[np.ndarray, "T ..."]


class Roles(NamedTuple):
    """The numbers of the rows in three disjoint parts, in a random order or as batches [T, M].

    Attributes:
        learning: A third, for the directions of the metric.
        tuning: A sixth, for its shrinkage and its standardization.
        reference: Half. Nothing is fitted to them, so their scores are like those of new rows.
    """

    learning: RowNumbers
    tuning: RowNumbers
    reference: RowNumbers


def fewest_rows(batch_size: int) -> int:
    return max(_BATCHES_NEEDED * batch_size, _FEWEST_ROWS)


def check_enough_rows(num_rows: int, batch_size: int) -> None:
    needed = fewest_rows(batch_size)
    if num_rows < needed:
        smaller = num_rows // _BATCHES_NEEDED
        remedy = f", or lower batch_size to {smaller}" if num_rows >= _FEWEST_ROWS else ""
        raise ValueError(
            f"x has {num_rows:,} rows, but a monitor for batches of {batch_size:,} needs at least "
            f"{needed:,}, to learn from some and to rank among others. Pass more rows{remedy}."
        )


def assign_roles(rng: np.random.Generator, num_rows: int) -> Roles:
    return Roles(*np.split(rng.permutation(num_rows), [num_rows // 3, num_rows // 2]))


def roles_by_group(
    rng: np.random.Generator, rows: RowNumbers, groups: Int[np.ndarray, " n"]
) -> Roles:
    """Parts of about the usual sizes, which split no group. Groups are numbered from 0 to n - 1."""
    groups = rng.permutation(len(rows))[groups]
    starts = np.searchsorted(np.sort(groups), groups)
    role = np.digitize(starts, [len(rows) // 3, len(rows) // 2])
    return Roles(*(rng.permutation(rows[role == number]) for number in range(3)))


def draw_batches(rng: np.random.Generator, rows: Roles, batch_size: int, num_samples: int) -> Roles:
    """Random batches from each part.

    Those from too few rows would be much alike, so there a row may come twice. They then vary more
    than new batches do.
    """
    are_few = sum(map(len, rows)) < fewest_rows(batch_size)

    def draw(part: RowNumbers, count: int) -> RowNumbers:
        return np.stack([rng.choice(part, batch_size, replace=are_few) for _ in range(count)])

    return Roles(
        learning=draw(rows.learning, num_samples),
        tuning=draw(rows.tuning, (num_samples + 1) // 2),
        reference=draw(rows.reference, num_samples),
    )


class Source(NamedTuple):
    """A model and some inputs: the usual ones, or those to adapt to.

    Attributes:
        net: The network.
        params: Its parameters, on the mesh if there is one.
        x: The rows, which may be a memory map.
        options: The mesh and the memory budget.
        batch_size: The rows in a batch.
        draw: Zeros in the shape of one batch's statistics, as a set of one draw.
    """

    net: Network
    params: Params
    x: Inputs
    options: Options
    batch_size: int
    draw: Stats

    def chunk_size(self, rows: RowNumbers) -> int:
        """How many entries of `rows` fit into the budget, with their statistics."""
        row_bytes = num_bytes(self.x) // length(self.x)
        entry_bytes = row_bytes * rows[0].size + num_bytes(self.draw)
        most = self.options.budget // entry_bytes
        return tile_size(len(rows), max(most, self.options.num_devices))

    def read(self, rows: RowNumbers) -> Inputs:
        """Those rows on the host. One that is not finite is refused by its number."""
        values = narrowed_rows(jax.device_get(take_rows(self.x, rows)), "x")
        for leaf in jax.tree.leaves(values):
            is_finite = np.isfinite(leaf).reshape(*rows.shape, -1).all(-1)
            if not is_finite.all():
                raise not_finite(f"Row {rows[~is_finite].min()} of x")
        return values

    def placed(self, rows: RowNumbers) -> Inputs:
        """Those rows, ready for a compiled call."""
        return placed(self.read(rows), self.options.mesh)

    def batch_stats(self, batches: RowNumbers) -> Stats:
        """The statistics of each of those batches, on the host."""
        drawn = stats_of_batches(self.net, self.options, self.params, self.placed(batches))
        return jax.device_get(drawn.stats)


def originals(source: Source, rows: RowNumbers) -> Int[np.ndarray, " n"] | None:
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


def find_extremes(source: Source, rows: RowNumbers) -> Extremes:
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


def _are_far(source: Source, rows: RowNumbers) -> Bool[np.ndarray, " n"]:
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


def _examples(source: Source, rows: RowNumbers) -> Inputs:
    """The first rows: about a million values, and from 32 to 1,024 rows."""
    row_size = sum(leaf.size for leaf in jax.tree.leaves(source.x)) // length(source.x)
    return source.read(rows[: np.clip(2**20 // row_size, 32, 1024)])


def _columns(x: Inputs) -> Float[np.ndarray, "n F"]:
    flat = [leaf.real.reshape(len(leaf), -1).astype(np.float64) for leaf in jax.tree.leaves(x)]
    return np.concatenate(flat, axis=1)

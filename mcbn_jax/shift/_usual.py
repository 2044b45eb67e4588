"""The usual inputs that a monitor is fitted on: the roles of their rows, and reading some."""

from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Int

from mcbn_jax._base.pytrees import length, num_bytes, take_rows
from mcbn_jax._base.types import Inputs, Params
from mcbn_jax._data.arrays import narrowed_rows
from mcbn_jax._engine.devices import Options, placed
from mcbn_jax._engine.tiling import tile_size
from mcbn_jax.network import Network, Stats
from mcbn_jax.sampling._batch_stats import not_finite, stats_of_batches

_BATCHES_NEEDED = 20
_FEWEST_ROWS = 100  # Half are the reference, and the smallest p-value is then 0.02.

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


class Usual(NamedTuple):
    """A model and its usual inputs.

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

"""Running the network on chosen rows of the usual inputs, a chunk at a time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Int

from mcbn_jax._base.pytrees import length, num_bytes, take_rows
from mcbn_jax._base.types import Inputs, Params
from mcbn_jax._data.arrays import narrowed_rows
from mcbn_jax._engine.devices import placed
from mcbn_jax._engine.options import Options
from mcbn_jax._engine.tiling import tile_size
from mcbn_jax.network import Network, Stats
from mcbn_jax.sampling._batch_stats import not_finite

_Result = TypeVar("_Result")


class Source(NamedTuple):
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

    def chunk_size(self, rows: Int[np.ndarray, "T ..."]) -> int:
        """How many entries of `rows` fit into the budget, with their statistics."""
        row_bytes = num_bytes(self.x) // length(self.x)
        entry_bytes = row_bytes * rows[0].size + num_bytes(self.draw)
        most = self.options.budget // entry_bytes
        return tile_size(len(rows), max(most, self.options.num_devices))

    def read(self, rows: Int[np.ndarray, "..."]) -> Inputs:
        """Those rows on the host. One that is not finite is refused by its number."""
        values = narrowed_rows(jax.device_get(take_rows(self.x, rows)), "x")
        for leaf in jax.tree.leaves(values):
            is_finite = np.isfinite(leaf).reshape(*rows.shape, -1).all(-1)
            if not is_finite.all():
                raise not_finite(f"Row {rows[~is_finite].min()} of x")
        return values

    def chunks(
        self, function: Callable[[Inputs], _Result], rows: Int[np.ndarray, "T ..."], size: int
    ) -> Iterator[_Result]:
        """`function` of `size` entries at a time, on the host. Repeats fill the last call."""
        for start in range(0, len(rows), size):
            chunk = rows.take(range(start, start + size), axis=0, mode="clip")
            yield jax.device_get(function(placed(self.read(chunk), self.options.mesh)))

    def map(
        self, function: Callable[[Inputs], _Result], rows: Int[np.ndarray, "T ..."], size: int
    ) -> _Result:
        """`function(x[rows])` on the host. Calls of one size share a program."""
        parts = self.chunks(function, rows, size)
        return jax.tree.map(lambda *leaves: np.concatenate(leaves)[: len(rows)], *parts)

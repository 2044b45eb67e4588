"""The kernel: a `vmap` over draws, tiled over draws and rows, on one device or a mesh.

Everything here runs under `jit`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from mcbn_jax._base.pytrees import length, num_bytes
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.settings import as_count
from mcbn_jax._checks.stats import as_draws
from mcbn_jax._engine import devices, memory, tiling
from mcbn_jax._engine.probe import check_outputs, probe, trace
from mcbn_jax._engine.tiling import Cost
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.network import Network


class Options(NamedTuple):
    """How to run, never what to compute. It is a static argument."""

    mesh: Mesh | None
    memory_budget: int | None
    tile: tuple[int, int] | None


def as_options(net: Any, mesh: Any, memory_budget: Any, tile: Any = None) -> Options:
    check_network(net)
    devices.check_mesh(mesh)
    if memory_budget is not None:
        memory_budget = as_count(memory_budget, "memory_budget", why="It is in bytes.")
    if tile is not None:
        if not isinstance(tile, tuple | list) or len(tile) != 2:
            raise TypeError(f"tile must be a pair (draws, rows), but got {tile!r}.")
        tile = (as_count(tile[0], "tile"), as_count(tile[1], "tile"))
    return Options(mesh, memory_budget, tile)


class Passes:
    """T passes of a network over the rows of `x`, checked and ready to be run."""

    def __init__(self, net: Network, params: Any, stats: Any, x: Any, options: Options) -> None:
        self._net, self._options = net, options
        self._params, stats, self._x = devices.unsharded((params, stats, x))
        self._stats, self.num_draws = as_draws(stats)
        self.num_rows = length(x)
        self._probe = probe(net, self._params, self._stats, self._x)
        self.row = jax.tree.map(
            lambda s: jax.ShapeDtypeStruct(s.shape[1:], s.dtype), self._probe.shapes
        )
        """The shapes of one row's outputs."""
        self.row_bytes = num_bytes(self.row)

    def check(self, likelihood: Likelihood) -> None:
        check_outputs(self._probe, likelihood)

    def _tile(self, num_draws: int, num_rows: int, consumer: Cost) -> tuple[int, int]:
        if self._options.tile:
            return min(self._options.tile[0], num_draws), min(self._options.tile[1], num_rows)
        program, rows = self._probe, self._probe.outputs[0].aval.shape[0]
        cost = Cost(
            max(memory.peak_bytes(program.inner, program.outputs) // rows, consumer.per_pair, 1),
            memory.peak_bytes(program.row_steps, program.by_row) // rows + consumer.per_row,
            consumer.stored,
        )
        platform = devices.platform_of(self._options.mesh)
        budget = tiling.budget_for(self._options.memory_budget, platform)
        return tiling.choose_tile(num_draws, num_rows, cost, platform, budget)

    def _over_rows(
        self,
        consume: Callable[[Callable[[Any], Any], Any, int, Any], Any],
        operands: tuple[Any, Any, Any, Any],
        cost: Cost,
        out_axis: int,
    ) -> Any:
        """Calls `consume(evaluate, draws, draws_per_tile, per_row)` on each tile of rows."""
        params, stats, x, per_row = operands
        num_draws = length(stats)
        draws_per_tile, rows_per_tile = self._tile(num_draws, length(x), cost)
        stages = trace(self._net, params, stats, x, rows_per_tile).staged()
        # The counter keeps the axis of draws, even for a model whose outputs ignore them.
        draws = jnp.arange(num_draws), jax.vmap(stages.prepare_draw)(stats)

        def one_tile(tile: tuple[Any, Any]) -> Any:
            rows = stages.prepare_rows(tile[0])

            def one_draw(draw: Any) -> Any:
                # The reshape restores the row axis where a model squeezed a lone row away.
                return jax.tree.map(
                    lambda output, row: jnp.reshape(output, (rows_per_tile, *row.shape)),
                    stages.combine(draw[1], rows),
                    self.row,
                )

            return consume(jax.vmap(one_draw), draws, draws_per_tile, tile[1])

        return tiling.map_tiles(one_tile, (x, per_row), rows_per_tile, out_axis)

    def _without_rows(self, function: Callable[[Any, Any], Any], per_row: Any) -> Any:
        def outputs(row: Any) -> Any:
            return jnp.zeros((self.num_draws, 0, *row.shape), row.dtype)

        return function(jax.tree.map(outputs, self.row), per_row)

    def _splits_rows(self) -> bool:
        """Rows need no merging, so they are spread unless that leaves more devices idle."""
        mesh = self._options.mesh
        if mesh is None:
            return True
        return (-self.num_rows % mesh.size) * self.num_draws <= max(
            (-self.num_draws % mesh.size) * self.num_rows, self.num_rows * self.num_draws // 8
        )

    def stack(self, select: Callable[[Any, Any], Any] = lambda y, _: y, per_row: Any = None) -> Any:
        """`select(outputs, per_row)` of all draws and rows, with shape [T, N, ...]."""
        if not self.num_rows:
            return self._without_rows(select, per_row)

        def consume(evaluate: Any, draws: Any, size: int, per_row: Any) -> Any:
            return tiling.map_tiles(lambda tile: select(evaluate(tile), per_row), draws, size)

        def run(rows: Any, model: Any) -> Any:
            held = jax.eval_shape(select, *self._one_pair(per_row))
            column = length(model[1]) * num_bytes(held)
            return self._over_rows(
                consume, (*model, *rows), Cost(2 * self.row_bytes, 0, column), out_axis=1
            )

        rows, mesh = (self._x, per_row), self._options.mesh
        if self._splits_rows():
            return devices.spread_map(run, mesh, rows, (self._params, self._stats), out_axis=1)
        return devices.spread_map(
            lambda stats, rest: run(rest[0], (rest[1], stats)),
            mesh,
            self._stats,
            (rows, self._params),
        )

    def _one_pair(self, per_row: Any) -> tuple[Any, Any]:
        """The shapes of the outputs for one draw of one row, and of that row's `per_row`."""
        return (
            jax.tree.map(lambda row: jax.ShapeDtypeStruct((1, 1, *row.shape), row.dtype), self.row),
            jax.tree.map(lambda v: jax.ShapeDtypeStruct((1, *v.shape[1:]), v.dtype), per_row),
        )

    def fold(
        self,
        reduce: Callable[[Any, Any, Any, Any], tuple[Any, ...]],
        finish: Callable[[Any, Any, Any], Any],
        shared: Any,
        per_row: Any = None,
        copies: int = 4,
    ) -> Any:
        """A result with a leading row axis, from summaries that merge over the draws.

        Args:
            reduce: `(outputs, valid, shared, per_row) -> summaries`, for a tile.
            finish: `(summaries, shared, per_row) -> result`, for a tile of rows.
            shared: Arrays that both need. On a mesh they must not come by closure.
            per_row: Arrays with a leading row axis, tiled along with `x`.
            copies: How many arrays the size of the outputs `reduce` holds at once.
        """
        if not self.num_rows:
            return self._without_rows(
                lambda y, rows: finish(reduce(y, None, shared, rows), shared, rows), per_row
            )
        outputs, row = self._one_pair(per_row)
        summary = jax.eval_shape(reduce, outputs, None, shared, row)
        cost = Cost(copies * self.row_bytes, 2 * num_bytes(summary))
        mesh = None if self._splits_rows() else self._options.mesh

        def run(stats: Any, valid: Any, rows: Any, params: Any, shared: Any) -> Any:
            def consume(evaluate: Any, draws: Any, size: int, per_row: Any) -> Any:
                summary = tiling.fold_tiles(
                    lambda tile, mask: reduce(evaluate(tile), mask, shared, per_row),
                    draws,
                    size,
                    valid,
                )
                if mesh is not None:
                    parts = jax.lax.all_gather(summary, mesh.axis_names)
                    summary = tiling.merge_all(parts)
                return finish(summary, shared, per_row)

            return self._over_rows(consume, (params, stats, *rows), cost, out_axis=0)

        rows, rest = (self._x, per_row), (self._params, shared)
        if mesh is None:
            return devices.spread_map(
                lambda rows, rest: run(rest[0], None, rows, *rest[1:]),
                self._options.mesh,
                rows,
                (self._stats, *rest),
            )
        results = devices.spread(
            lambda stats, valid, rest: run(stats, valid, *rest), mesh, self._stats, (rows, *rest)
        )
        return jax.tree.map(lambda same: same[0], results)

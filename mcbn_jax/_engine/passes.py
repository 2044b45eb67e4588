"""T passes of a network: a `vmap` over draws, tiled over draws and rows, on one device or a mesh.

`Passes` runs under `jit`. Its `stack` keeps the outputs of every draw, and its `fold` reduces them
as it goes.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Int

from mcbn_jax._base import jax_internals
from mcbn_jax._base.pytrees import is_symbolic, length, num_bytes, unsharded
from mcbn_jax._base.types import Count, Inputs, Outputs, Params, PyTree, Samples, Shape, Shapes
from mcbn_jax._checks.errors import explained
from mcbn_jax._checks.stats import as_draws, check_keys
from mcbn_jax._data.rows import as_rows
from mcbn_jax._engine import devices
from mcbn_jax._engine.devices import Options
from mcbn_jax._engine.diagnose import final_activation, probe, trace_pass
from mcbn_jax._engine.loops import fold_tiles, map_any_length, map_tiles, merge_all
from mcbn_jax._engine.staging import Stages, partition, peak_bytes, staged, undivided, unstaged
from mcbn_jax._engine.tiling import (
    MIB,
    Cost,
    Tile,
    budget_for,
    ceil_div,
    check_tile,
    choose_tile,
    rows_below,
    rows_per_step,
)
from mcbn_jax._math.moments import SummaryT, Valid
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.network import Network, Stats

# Spreading the rows needs no merging across devices. That is worth repeating up to this share of
# the work, in the rows that are added to give every device equally many.
_TOLERATED_PADDING = 1 / 8
# While a tile's summary is merged into the running one, both are held.
_SUMMARIES_HELD = 2
# `stack` holds a tile's outputs, and what is selected of them.
_OUTPUTS_HELD_BY_STACK = 2
# A likelihood holds the outputs, and up to three arrays that it derives from them.
_OUTPUTS_HELD_BY_A_LIKELIHOOD = 4
_QUICKLY_READ = 64 * MIB
# A program for a symbolic number of rows gets the tile that suits up to this many.
_USUAL_REQUEST = 8

_Result = TypeVar("_Result")


class Query(NamedTuple):
    """The arrays that passes run on: `net.apply(params, stats[t], x)` for every draw t.

    With `num_real`, only that many rows of `x` are real, and the results for the rest mean nothing.
    """

    params: Params
    stats: Stats
    x: Inputs
    num_real: Count | None = None


def as_query(params: Params, stats: Stats, x: Inputs, mesh: Mesh | None) -> Query:
    """The arguments where `jit` will accept them. `x` has been through a `Reader`."""
    check_keys(stats)
    rows, _ = as_rows(x, "x")
    return devices.placed(Query(params, stats, rows), mesh)


def rehearse(run: Callable[[Query], PyTree], params: Params, stats: Stats, x: Inputs) -> None:
    """Traces `run` on a large `x`, so that a refusal of its size comes before `x` is read."""
    if not is_symbolic(length(x)) and num_bytes(x) > _QUICKLY_READ:
        jax.eval_shape(run, Query(params, stats, x))


class Extras(NamedTuple):
    """Further arrays for the callbacks of `fold`. On a mesh they cannot come by closure.

    Attributes:
        shared: Arrays that every tile gets whole, such as a likelihood.
        per_row: Arrays with a leading row axis, such as targets. They are tiled along with `x`.
    """

    shared: PyTree = None
    per_row: PyTree = None


class _Rows(NamedTuple):
    """All that has a leading row axis, and so is cut into the same tiles."""

    x: Inputs
    per_row: PyTree


class _Work(NamedTuple):
    """All that one device needs. `valid` is False for draws that only fill up its share."""

    params: Params
    stats: Stats
    valid: Valid
    rows: _Rows
    num_real: Count | None
    shared: PyTree


class _Draws(NamedTuple):
    """The prepared draws. `number` keeps their axis even where the outputs ignore them all."""

    number: Int[Array, " T"]
    prepared: PyTree


class _RowTile(NamedTuple):
    """One tile of rows, ready to meet the draws.

    Attributes:
        evaluate: Gives the outputs of these rows under any slice of `draws`.
        draws: All of this device's draws.
        draws_per_tile: How many of them to evaluate at once.
        extras: With `per_row` cut to these rows.
    """

    evaluate: Callable[[_Draws], Samples]
    draws: _Draws
    draws_per_tile: int
    extras: Extras


class Passes:
    """A network and a query, checked against each other and ready to be run.

    Attributes:
        num_draws: T.
        num_rows: N, with any padding. Under `jax.export` it may be a symbol.
        program: One pass, traced on a few rows.
        row: The shapes of one row's outputs under one draw.
    """

    def __init__(self, net: Network, query: Query, options: Options) -> None:
        params, stats, x, num_real = unsharded(query)
        stats, self.num_draws = as_draws(stats)
        self.num_rows = length(x)
        if options.mesh is not None and is_symbolic(self.num_rows):
            raise ValueError(
                f"mesh needs a fixed number of rows, but that of x is the symbol {self.num_rows}. "
                "Leave out mesh, or export for a fixed number."
            )
        self.program = probe(net, params, stats, x)
        self.row: Shapes = _with_leading(self.program.shapes, (), drop=1)
        self._net = net
        self._query = Query(params, stats, x, num_real)
        self._options = options

    def check(self, likelihood: Likelihood) -> None:
        """Refuses a likelihood that does not fit what the model returns."""
        likelihood._check_model(self.program.shapes, final_activation(self.program.outputs[0]))

    def without_padding(self, results: _Result, blank: PyTree) -> _Result:
        """`results`, with `blank` in the rows that are not real. It is a prefix of their tree."""
        if self._query.num_real is None:
            return results
        is_real = jnp.arange(self.num_rows) < self._query.num_real

        def fill(value: float, part: PyTree) -> PyTree:
            def on_leaf(leaf: Array) -> Array:
                mask = jnp.expand_dims(is_real, range(1, leaf.ndim))
                return jnp.where(mask, leaf, float(value))

            return jax.tree.map(on_leaf, part)

        return jax.tree.map(fill, blank, results)

    def stack(
        self,
        select: Callable[[Samples, PyTree], PyTree] = lambda outputs, _: outputs,
        per_row: PyTree = None,
    ) -> PyTree:
        """`select(outputs, per_row)` for all draws and rows, with shape [T, N, ...]."""
        if not self.num_rows:
            return select(self._no_outputs(), per_row)
        selected = jax.eval_shape(select, self._one_output(), _with_leading(per_row, (1,), drop=1))

        def on_tile(tile: _RowTile) -> PyTree:
            def on_draws(draws: _Draws) -> PyTree:
                return select(tile.evaluate(draws), tile.extras.per_row)

            return map_tiles(on_draws, tile.draws, tile.draws_per_tile)

        def on_device(work: _Work) -> PyTree:
            cost = Cost(
                per_pair=_OUTPUTS_HELD_BY_STACK * num_bytes(self.row),
                per_row=0,
                stored=length(work.stats) * num_bytes(selected),
            )
            return self._over_row_tiles(on_tile, work, cost, row_axis=1)

        work = self._work(Extras(per_row=per_row))
        draws_mesh = self._mesh_for_draws()
        if draws_mesh is None:
            return _spread_rows(on_device, work, self._options.mesh, row_axis=1)
        return devices.join(_spread_draws(on_device, work, draws_mesh), self.num_draws, axis=0)

    def fold(
        self,
        reduce: Callable[[Samples, Valid, Extras], SummaryT],
        finish: Callable[[SummaryT, Extras], _Result],
        extras: Extras,
        copies: int = _OUTPUTS_HELD_BY_A_LIKELIHOOD,
        all_draws: bool = False,
    ) -> _Result:
        """A result with a leading row axis, from summaries that merge over the draws.

        Args:
            reduce: Summarizes the outputs of a tile of draws and rows.
            finish: Turns the summary of all draws into the result, for a tile of rows.
            extras: Further arrays for both.
            copies: How many arrays the size of the outputs `reduce` holds at once.
            all_draws: Whether `reduce` needs all draws of its rows at once. Nothing then merges.
        """
        if not self.num_rows:
            return finish(reduce(self._no_outputs(), None, extras), extras)
        if all_draws:
            return self._by_rows(lambda out, e: finish(reduce(out, None, e), e), extras, copies)
        one_row = extras._replace(per_row=_with_leading(extras.per_row, (1,), drop=1))
        summary_bytes = num_bytes(jax.eval_shape(reduce, self._one_output(), None, one_row))
        cost = Cost(per_pair=copies * num_bytes(self.row), per_row=_SUMMARIES_HELD * summary_bytes)
        draws_mesh = self._mesh_for_draws()

        def on_device(work: _Work) -> _Result:
            def on_tile(tile: _RowTile) -> _Result:
                def on_draws(draws: _Draws, valid: Valid) -> SummaryT:
                    return reduce(tile.evaluate(draws), valid, tile.extras)

                summary = fold_tiles(on_draws, tile.draws, tile.draws_per_tile, work.valid)
                if draws_mesh is not None:
                    summary = merge_all(jax.lax.all_gather(summary, draws_mesh.axis_names))
                return finish(summary, tile.extras)

            return self._over_row_tiles(on_tile, work, cost, row_axis=0)

        work = self._work(extras)
        if draws_mesh is None:
            return _spread_rows(on_device, work, self._options.mesh, row_axis=0)
        equal_results = _spread_draws(on_device, work, draws_mesh)
        return jax.tree.map(lambda leaf: leaf[0], equal_results)

    def _by_rows(
        self, function: Callable[[Samples, Extras], _Result], extras: Extras, copies: int
    ) -> _Result:
        """`function` of all draws' outputs, for a tile of rows at a time."""
        row_bytes = num_bytes(self.row)
        cost = Cost(per_pair=row_bytes, per_row=0, stored=copies * self.num_draws * row_bytes)

        def on_tile(tile: _RowTile) -> _Result:
            return function(map_tiles(tile.evaluate, tile.draws, tile.draws_per_tile), tile.extras)

        def on_device(work: _Work) -> _Result:
            return self._over_row_tiles(on_tile, work, cost, row_axis=0)

        return _spread_rows(on_device, self._work(extras), self._options.mesh, row_axis=0)

    def _work(self, extras: Extras) -> _Work:
        params, stats, x, num_real = self._query
        return _Work(params, stats, None, _Rows(x, extras.per_row), num_real, extras.shared)

    def _one_output(self) -> Shapes:
        """The outputs for one draw of one row."""
        return _with_leading(self.row, (1, 1))

    def _no_outputs(self) -> Samples:
        """The outputs for all draws of no rows."""
        shapes = _with_leading(self.row, (self.num_draws, 0))
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)

    def _mesh_for_draws(self) -> Mesh | None:
        """The mesh, if it is better to spread the draws over it than the rows."""
        mesh = self._options.mesh
        if mesh is None:
            return None
        num_rows = self._fewest_real_rows()
        wasted_on_rows = devices.padding(num_rows, mesh) * self.num_draws
        wasted_on_draws = devices.padding(self.num_draws, mesh) * num_rows
        tolerated = _TOLERATED_PADDING * num_rows * self.num_draws
        return mesh if wasted_on_rows > max(wasted_on_draws, tolerated) else None

    def _fewest_real_rows(self) -> int:
        return self.num_rows if self._query.num_real is None else rows_below(self.num_rows) + 1

    def _over_row_tiles(
        self, on_tile: Callable[[_RowTile], _Result], work: _Work, cost: Cost, row_axis: int
    ) -> _Result:
        """Joins the results of `on_tile` along `row_axis`. `cost` is the memory that it adds."""
        num_draws = length(work.stats)
        size = self._tile(work, cost)
        stages = self._stages(work, size.rows)
        draws = _Draws(jnp.arange(num_draws), jax.vmap(stages.prepare_draw)(work.stats))

        def with_row_axis(output: Array, row: jax.ShapeDtypeStruct) -> Array:
            """A model that ends in `squeeze()` drops the axis of a lone row."""
            return jnp.reshape(output, (size.rows, *row.shape))

        def on_rows(rows: _Rows) -> _Result:
            prepared_rows = stages.prepare_rows(rows.x)

            def one_draw(draw: _Draws) -> Outputs:
                outputs = stages.combine(draw.prepared, prepared_rows)
                return jax.tree.map(with_row_axis, outputs, self.row)

            extras = Extras(work.shared, rows.per_row)
            return on_tile(_RowTile(jax.vmap(one_draw), draws, size.draws, extras))

        if is_symbolic(self.num_rows):
            return map_any_length(on_rows, work.rows, size.rows, row_axis)
        return map_tiles(on_rows, work.rows, size.rows, row_axis, work.num_real)

    def _stages(self, work: _Work, num_rows: int) -> Stages:
        if not jax_internals.can_run_equations():
            return unstaged(functools.partial(self._net.apply, work.params))
        with explained("x", self._query.x):
            program = trace_pass(self._net, work.params, work.stats, work.rows.x, num_rows)
        return staged(program, partition(program))

    def _cost(self, added: Cost) -> Cost:
        divide = partition if jax_internals.can_run_equations() else undivided
        parts = divide(self.program)
        probed_rows = length(self.program.shapes)
        pair, row = parts.per_pair, parts.per_row
        per_row = peak_bytes(row.steps, row.outputs) // probed_rows
        prepared = sum(num_bytes(value.type) for value in row.outputs) // probed_rows
        per_pair = peak_bytes(pair.steps, pair.outputs, besides=row.outputs) // probed_rows
        if per_pair >= prepared:  # The draws do more than read it, and XLA may copy it for each.
            per_pair = peak_bytes(pair.steps, pair.outputs) // probed_rows
        return Cost(
            per_pair=max(per_pair, added.per_pair, 1),
            per_row=per_row + added.per_row,
            stored=added.stored,
            weights=num_bytes(self._query.params),
            prepared=prepared,
        )

    def _tile(self, work: _Work, added: Cost) -> Tile:
        cost = self._cost(added)
        num_draws, num_rows = length(work.stats), length(work.rows.x)
        platform = self._options.platform
        budget = budget_for(self._options.memory_budget, platform, cost.weights)
        chosen = self._options.tile
        if chosen:
            rows = chosen.rows if is_symbolic(num_rows) else min(chosen.rows, num_rows)
            tile = Tile(min(chosen.draws, num_draws), rows)
            if work.num_real is not None and tile.bytes(cost) > budget:  # Padding must not add.
                tile = tile._replace(rows=min(rows, self._fewest_real_rows()))
            check_tile(tile, cost, platform, budget)
            return tile
        if is_symbolic(num_rows):
            span = _USUAL_REQUEST
        elif work.num_real is not None:
            # Twice the fewest real rows, or of this device's share of them.
            span = ceil_div(2 * rows_below(self.num_rows) * num_rows, self.num_rows)
        else:
            return choose_tile(num_draws, num_rows, cost, platform, budget)
        most_rows = rows_per_step(num_draws, span, cost, platform)
        return choose_tile(num_draws, most_rows, cost, platform, budget)


def _with_leading(tree: PyTree, axes: Shape, drop: int = 0) -> Shapes:
    """The leaves' shapes, with `axes` in the place of their first `drop` axes."""
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((*axes, *leaf.shape[drop:]), leaf.dtype), tree
    )


def _spread_rows(
    run: Callable[[_Work], _Result], work: _Work, mesh: Mesh | None, row_axis: int
) -> _Result:
    """`run(work)`, with a share of the rows on each device."""

    def on_device(rows: _Rows, whole: _Work) -> _Result:
        return run(whole._replace(rows=rows))

    without_rows = work._replace(rows=_Rows(None, None))
    if mesh is None or work.num_real is None:
        return devices.spread_map(on_device, mesh, work.rows, without_rows, row_axis)
    # The padding comes last, so the rows are dealt like cards to give every device real ones.
    most_real = (work.num_real + mesh.size - 1) // mesh.size
    without_rows = without_rows._replace(num_real=most_real)
    return devices.deal_map(on_device, mesh, work.rows, without_rows, row_axis)


def _spread_draws(run: Callable[[_Work], _Result], work: _Work, mesh: Mesh) -> _Result:
    """`run` on each device's share of the draws, stacked along a new leading axis."""

    def on_device(stats: Stats, valid: Valid, whole: _Work) -> _Result:
        return run(whole._replace(stats=stats, valid=valid))

    return devices.spread(on_device, mesh, work.stats, work._replace(stats={}))

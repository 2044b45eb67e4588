"""Compiled loops over tiles, and the choice of a tile.

A last tile that would be short steps back to overlap the one before it. Nothing is padded or
copied, every tile holds real data, and one loop body serves any length.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mcbn_jax._base.pytrees import length

MIB = 2**20
# On a CPU, a dense net is fastest near this many rows; a convolutional one takes all that fit.
_CPU_MAX_ROWS = 8192
# Draws fill a tile up to here: enough for XLA to use every core, and little enough for the cache.
_CPU_WORKING_SET = 5 * MIB


class Cost(NamedTuple):
    """Bytes of working memory."""

    per_pair: int  # For each draw of each row.
    per_row: int  # For the work that no draw affects, and the running summary.
    stored: int = 0  # For each row's finished outputs, which need not stay in a cache.


def budget_for(memory_budget: int | None, platform: str) -> int:
    return memory_budget or (64 if platform == "cpu" else 1024) * MIB


def even(size: int, most: int) -> int:
    """The tile of at most `most` that covers `size` in the fewest steps with the least overlap."""
    return -(-size // -(-size // max(1, most))) if size else 0


def choose_tile(
    num_draws: int, num_rows: int, cost: Cost, platform: str, budget: int
) -> tuple[int, int]:
    """Draws and rows to a tile. It is never less than one of each, whatever the budget."""
    room = budget // 3  # XLA's buffers can be twice the estimate. The last third is for `stored`.
    # Rows come first. They enlarge the model's own products, where draws add an axis to all else.
    most = min(room // (cost.per_pair + cost.per_row), room // max(cost.stored, 1))
    if platform == "cpu":
        most, room = min(most, _CPU_MAX_ROWS), min(room, _CPU_WORKING_SET)
    rows = even(num_rows, most)
    return even(num_draws, (room // rows - cost.per_row) // cost.per_pair), rows


def _window(tree: Any, start: Any, size: int) -> Any:
    return jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, size), tree)


def zeros(kind: Any, shape: tuple[int, ...] | None = None) -> Any:
    """Zeros of a `jax.typeof`: on its mesh, and varying over the same axes of a `shard_map`."""
    mesh, axes = kind.sharding.mesh, kind.manual_axis_type.varying
    array = jnp.zeros(kind.shape if shape is None else shape, kind.dtype)
    if mesh.explicit_axes:
        array = jax.sharding.reshard(array, jax.NamedSharding(mesh, jax.P()))
    return jax.lax.pcast(array, tuple(axes), to="varying") if axes else array


def _result_types(function: Callable[[Any], Any], argument: Any) -> Any:
    """Like `jax.eval_shape`, which forgets the mesh."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)(argument)
    return jax.tree.unflatten(jax.tree.structure(shapes), program.out_avals)


def map_tiles(function: Callable[[Any], Any], xs: Any, size: int, out_axis: int = 0) -> Any:
    """`function(xs)`, computed for `size` of the leading axis at a time."""
    total = length(xs)
    if size >= total:
        return function(xs)
    # A gradient computes each tile again, and so keeps to the budget too.
    function = jax.checkpoint(function, prevent_cse=False)

    def step(i: Any, results: Any) -> Any:
        start = jnp.minimum(i * size, total - size)
        return jax.tree.map(
            lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, start, out_axis),
            results,
            function(_window(xs, start, size)),
        )

    empty = jax.tree.map(
        lambda part: zeros(part, (*part.shape[:out_axis], total, *part.shape[out_axis + 1 :])),
        _result_types(function, _window(xs, 0, size)),
    )
    return jax.lax.fori_loop(0, -(-total // size), step, empty)


def _merge(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(a.merge(b) for a, b in zip(first, second, strict=True))


def merge_all(stacked: tuple[Any, ...]) -> tuple[Any, ...]:
    """Merges summaries that are stacked on a leading axis, in order."""
    first, rest = jax.tree.map(lambda s: s[0], stacked), jax.tree.map(lambda s: s[1:], stacked)
    return jax.lax.scan(lambda so_far, new: (_merge(so_far, new), None), first, rest)[0]


def fold_tiles(function: Callable[[Any, Any], Any], xs: Any, size: int, valid: Any = None) -> Any:
    """Merges the summaries `function(tile, valid)`. `valid` is False where tiles overlap."""
    total = length(xs)
    if size >= total:
        return function(xs, valid)
    function = jax.checkpoint(function, prevent_cse=False)

    def summary(i: Any) -> Any:
        start = jnp.minimum(i * size, total - size)
        mask = _window(valid, start, size)
        if total % size:
            fresh = start + jnp.arange(size) >= i * size
            mask = fresh if mask is None else mask & fresh
        return function(_window(xs, start, size), mask)

    def step(i: Any, so_far: Any) -> Any:
        new = summary(i)
        return jax.tree.map(lambda a, b: jnp.where(i == 0, a, b), new, _merge(so_far, new))

    empty = jax.tree.map(zeros, _result_types(summary, 0))
    return jax.lax.fori_loop(0, -(-total // size), step, empty)

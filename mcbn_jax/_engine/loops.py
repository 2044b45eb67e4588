"""Compiled loops over the tiles of a leading axis.

A last tile that would be short steps back to overlap the one before it. Nothing is padded or
copied, every tile holds real data, and one loop body serves any length.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mcbn_jax._base import jax_internals
from mcbn_jax._base.jax_internals import ArrayType
from mcbn_jax._base.pytrees import is_symbolic, length
from mcbn_jax._base.types import Count, PyTree, Shape
from mcbn_jax._engine.tiling import ceil_div
from mcbn_jax._math.moments import SummaryT, Valid


def zeros(like: ArrayType, shape: Shape | None = None) -> Array:
    """Zeros of a `jax.typeof`: on its mesh, and varying over the same axes of a `shard_map`."""
    mesh = like.sharding.mesh
    array = jnp.zeros(like.shape if shape is None else shape, like.dtype)
    if mesh.explicit_axes:
        array = jax.sharding.reshard(array, jax.NamedSharding(mesh, jax.P()))
    axes = jax_internals.varying_axes(like)
    return jax.lax.pcast(array, axes, to="varying") if axes else array


def _window(tree: PyTree, start: Array | int, size: int) -> PyTree:
    return jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, size), tree)


def map_tiles(
    function: Callable[[PyTree], PyTree],
    xs: PyTree,
    size: int,
    out_axis: int = 0,
    count: Count | None = None,
) -> PyTree:
    """`function(xs)`, computed for `size` of the leading axis at a time.

    With `count`, the loop stops after that many entries, and the results for the others mean
    nothing. JAX has no reverse-mode gradient of such a loop.
    """
    total = length(xs)
    if not is_symbolic(total) and size >= total:
        return function(xs)
    num_steps = ceil_div(total, size) if count is None else (count + size - 1) // size
    last_start = total - size if count is None else jnp.maximum(count - size, 0)
    # A gradient computes each tile again, and so keeps to the budget too.
    function = jax.checkpoint(function, prevent_cse=False)

    def step(i: Array, results: PyTree) -> PyTree:
        start = jnp.minimum(i * size, last_start)
        return jax.tree.map(
            lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, start, out_axis),
            results,
            function(_window(xs, start, size)),
        )

    def room_for_all(part: ArrayType) -> Array:
        return zeros(part, (*part.shape[:out_axis], total, *part.shape[out_axis + 1 :]))

    one_tile = jax_internals.trace(function, _window(xs, 0, size)).types
    return jax.lax.fori_loop(0, num_steps, step, jax.tree.map(room_for_all, one_tile))


def map_any_length(
    function: Callable[[PyTree], PyTree], xs: PyTree, size: int, out_axis: int
) -> PyTree:
    """`map_tiles` for a symbolic length. It may be less than a tile, so here `xs` is padded."""
    total = length(xs)

    def extended(leaf: Array) -> Array:
        return jnp.concatenate([leaf, jnp.repeat(leaf[:1], size - 1, axis=0)])

    results = map_tiles(function, jax.tree.map(extended, xs), size, out_axis, jnp.asarray(total))
    return jax.tree.map(lambda leaf: jax.lax.slice_in_dim(leaf, 0, total, axis=out_axis), results)


def fold_tiles(
    summarize: Callable[[PyTree, Valid], SummaryT], xs: PyTree, size: int, valid: Valid = None
) -> SummaryT:
    """Merges `summarize(tile, valid)` over the tiles. `valid` turns False where they overlap."""
    total = length(xs)
    if size >= total:
        return summarize(xs, valid)
    summarize = jax.checkpoint(summarize, prevent_cse=False)

    def summary_of(i: Array) -> SummaryT:
        start = jnp.minimum(i * size, total - size)
        mask = _window(valid, start, size)
        if total % size:
            fresh = start + jnp.arange(size) >= i * size
            mask = fresh if mask is None else mask & fresh
        return summarize(_window(xs, start, size), mask)

    def step(i: Array, so_far: SummaryT) -> SummaryT:
        # The first tile replaces the zeros, since a summary has no value that stands for no draws.
        new = summary_of(i)
        return jax.tree.map(lambda a, b: jnp.where(i == 0, a, b), new, so_far.merge(new))

    empty = jax.tree.map(zeros, jax_internals.trace(summary_of, 0).types)
    return jax.lax.fori_loop(0, ceil_div(total, size), step, empty)


def merge_all(stacked: SummaryT) -> SummaryT:
    """Merges summaries that are stacked on a leading axis, in order."""
    first = jax.tree.map(lambda leaf: leaf[0], stacked)
    others = jax.tree.map(lambda leaf: leaf[1:], stacked)
    merged, _ = jax.lax.scan(lambda so_far, new: (so_far.merge(new), None), first, others)
    return merged

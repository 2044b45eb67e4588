"""Reading and writing parts of an array. In-place operations arrive as the writing ones."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mcbn_jax.adapters._adapter import stats_dtype
from mcbn_jax.adapters._torch.operators.registry import NotCovered, Operand, implements


def _on_axis(x: Array, dim: int, index: int | slice | Array) -> tuple[int | slice | Array, ...]:
    return (*[slice(None)] * (dim % x.ndim), index)


@implements("select.int")
def select(x: Array, dim: int, index: int) -> Array:
    return jax.lax.index_in_dim(x, index, dim % x.ndim, keepdims=False)


@implements("slice.Tensor")
def take_slice(
    x: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Array:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return jax.lax.slice_in_dim(x, start, max(start, end), step, dim % x.ndim)


@implements("select_scatter")
def put_entry(x: Array, src: Array, dim: int, index: int) -> Array:
    return x.at[_on_axis(x, dim, index)].set(src.astype(x.dtype))


@implements("slice_scatter")
def put_slice(
    x: Array,
    src: Array,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Array:
    if src.shape == x.shape:
        return src
    part = slice(*slice(start, end, step).indices(x.shape[dim]))
    return x.at[_on_axis(x, dim, part)].set(src.astype(x.dtype))


def _take(x: Array, key: tuple[int | slice | Array, ...]) -> Array:
    """`x[key]`, with NaN where PyTorch would raise: for an index that is negative or too large."""
    return x.at[key].get(mode="fill", wrap_negative_indices=False)


@implements("index_select")
def index_select(x: Array, dim: int, index: Array) -> Array:
    return _take(x, _on_axis(x, dim, jnp.atleast_1d(index)))


@implements("embedding")
def embedding(
    weight: Array,
    indices: Array,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    return _take(weight, (indices,))


def _is_mask(index: Array | None) -> bool:
    return index is not None and index.dtype in (jnp.bool_, jnp.uint8)


def _as_key(indices: Sequence[Array | None]) -> tuple[Array | slice, ...]:
    if any(map(_is_mask, indices)):
        raise NotCovered("a boolean mask, whose number of entries depends on the data")
    return tuple(slice(None) if index is None else index for index in indices)


@implements("index.Tensor")
def take_indices(x: Array, indices: Sequence[Array | None]) -> Array:
    return x.at[_as_key(indices)].get(mode="fill")


@implements("index_put")
def put_indices(
    x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False
) -> Array:
    values = values.astype(x.dtype)
    *before, last = indices
    is_one_mask = _is_mask(last) and all(index is None for index in before)
    if last is not None and is_one_mask and values.size == 1:  # As in `x[x < 0] = 0`.
        num_after = x.ndim - len(before) - last.ndim
        mask = last.reshape((1,) * len(before) + last.shape + (1,) * num_after)
        value = values.reshape(())
        return jnp.where(mask, x + value if accumulate else value, x)
    part = x.at[_as_key(indices)]
    return part.add(values) if accumulate else part.set(values)


def _positions(index: Array, dim: int) -> tuple[Array, ...]:
    """Each entry's own position in `index`, but along `dim` the one that it holds."""
    positions = list(jnp.indices(index.shape, sparse=True))
    positions[dim] = index
    return tuple(positions)


def _cut_like(src: Operand, index: Array) -> Operand:
    return src[tuple(map(slice, index.shape))] if isinstance(src, jax.Array) else src


@implements("gather")
def gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    return _take(x, _positions(index, dim))


@implements("scatter.src", "scatter.value")
def scatter(x: Array, dim: int, index: Array, src: Operand) -> Array:
    return x.at[_positions(index, dim)].set(_cut_like(src, index), wrap_negative_indices=False)


def _combined(
    x: Array, key: tuple[int | slice | Array, ...], src: Operand, reduce: str, include_self: bool
) -> Array:
    """`x`, with each entry of `src` reduced into the place that `key` gives it."""
    if reduce == "mean":
        sums = _combined(x, key, src, "sum", include_self)
        counts = _combined(jnp.ones(x.shape, int), key, 1, "sum", include_self).astype(x.dtype)
        return sums / counts if jnp.issubdtype(x.dtype, jnp.inexact) else sums // counts
    if not include_self:
        # An extreme may start from any of its own entries.
        start = {"sum": 0, "prod": 1}.get(reduce, src)
        x = x.at[key].set(start, wrap_negative_indices=False)
    part = x.at[key]
    updates: dict[str, Callable[..., Array]]
    updates = {"sum": part.add, "prod": part.multiply, "amax": part.max, "amin": part.min}
    return updates[reduce](src, wrap_negative_indices=False)


@implements("scatter_add", "scatter_reduce.two")
def scatter_reduce(
    x: Array, dim: int, index: Array, src: Array, reduce: str = "sum", include_self: bool = True
) -> Array:
    return _combined(x, _positions(index, dim), _cut_like(src, index), reduce, include_self)


@implements("index_reduce")
def index_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str, include_self: bool = True
) -> Array:
    return _combined(x, _on_axis(x, dim, index), source, reduce, include_self)


@implements("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    weight: Array,
    indices: Array,
    offsets: Array,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Array | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Array]:
    """Only the first result. The others serve PyTorch's backward pass."""
    vectors = embedding(weight, indices).astype(stats_dtype(weight.dtype))
    if per_sample_weights is not None:
        vectors = vectors * per_sample_weights[:, None]
    num_bags = len(offsets) - include_last_offset
    bags = jnp.searchsorted(offsets, jnp.arange(len(indices)), side="right") - 1
    if padding_idx >= 0:
        bags = jnp.where(indices == padding_idx, num_bags, bags)  # A write there is dropped.
    empty = jnp.zeros((num_bags, weight.shape[1]), vectors.dtype)
    return (_combined(empty, (bags,), vectors, ("sum", "mean", "amax")[mode], include_self=False),)


@implements("searchsorted.Tensor")
def search_sorted(
    edges: Array,
    x: Array,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Array | None = None,
) -> Array:
    if sorter is not None:
        edges = jnp.take_along_axis(edges, sorter, -1)
    search = functools.partial(jnp.searchsorted, side=side or ("right" if right else "left"))
    for _ in edges.shape[:-1]:
        search = jax.vmap(search)
    return search(edges, x)


@implements("bucketize.Tensor")
def bucketize(x: Array, boundaries: Array, out_int32: bool = False, right: bool = False) -> Array:
    return search_sorted(boundaries, x, right=right)

"""Reading and writing parts of an array. In-place operations arrive as the writing ones."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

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


@implements("scatter_add")
def scatter_add(x: Array, dim: int, index: Array, src: Array) -> Array:
    return x.at[_positions(index, dim)].add(_cut_like(src, index), wrap_negative_indices=False)

"""Cutting rows into chunks of one size, padding them, and joining the results.

In JAX each of those is a small program, compiled for each size. For arrays on a CPU, NumPy does the
work in its place. On an accelerator the small programs run, except for requests, which come in
every size. Those go to NumPy and back, by explicit transfers.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mcbn_jax._base.jax_internals import put_like
from mcbn_jax._base.pytrees import is_concrete, is_in_host_memory, length, survives_numpy, take_rows
from mcbn_jax._base.types import AnyArray

_Tree = TypeVar("_Tree")
_Other = TypeVar("_Other")


class Padded(NamedTuple, Generic[_Tree]):
    """Arrays that may end in padding.

    Attributes:
        arrays: Any pytree.
        num_real: How many of its rows are real, or None if the request was not padded.
        axis: That of the rows.
    """

    arrays: _Tree
    num_real: int | None
    axis: int = 0

    def holding(self, arrays: _Other) -> "Padded[_Other]":
        """Other arrays for the same rows."""
        return Padded(arrays, self.num_real, self.axis)

    def trimmed(self, *, via_host: bool = True) -> _Tree:
        """The arrays without the padding. With `via_host`, a new size compiles nothing."""
        if self.num_real is None:
            return self.arrays
        leaves, structure = jax.tree.flatten(self.arrays)
        if leaves[0].shape[self.axis] == self.num_real:
            return self.arrays
        values = _on_host(leaves, via_host)
        if values is None:
            return _trimmed_on_device(self.arrays, self.num_real, self.axis)
        real = (slice(None),) * self.axis + (slice(self.num_real),)
        return jax.tree.unflatten(structure, map(_like, leaves, (each[real] for each in values)))


def chunks(rows: _Tree, size: int) -> Iterator[Padded[_Tree]]:
    """`size` rows at a time, so that calls on them share a program. Repeats fill the last chunk."""
    for start in range(0, length(rows), size):
        part = take_rows(rows, slice(start, start + size))
        yield Padded(resized(part, size), length(part))


def regrouped(parts: Iterable[_Tree], size: int) -> Iterator[Padded[_Tree]]:
    """`chunks` of the rows of many trees on the host. It holds about one chunk at a time."""
    held: list[_Tree] = []
    count = 0
    for part in parts:
        held.append(part)
        count += length(part)
        if count >= size:
            rows, count = joined(held, count), count % size
            whole = length(rows) - count
            yield from chunks(take_rows(rows, slice(whole)), size)
            held = [take_rows(rows, slice(whole, None))]
    if count:
        yield from chunks(joined(held, count), size)


def map_chunks(function: Callable[[_Tree], _Other], rows: _Tree, size: int) -> _Other:
    """`function(rows)` as from `joined`, for a function that maps each row by itself."""
    parts: list[_Other] = []
    for chunk in chunks(rows, size):
        started = function(chunk.arrays)
        jax.block_until_ready(parts[-1:])  # Or queued chunks would pile up in memory.
        parts.append(started)
    return joined(parts, length(rows))


def joined(parts: Sequence[_Tree], total: int) -> _Tree:
    """The first `total` entries of trees laid end to end: on the host, unless they are traced."""
    concatenate = np.concatenate if is_concrete(parts) else jnp.concatenate
    return jax.tree.map(lambda *leaves: concatenate(leaves)[:total], *parts)


def resized(rows: _Tree, num_rows: int, *, via_host: bool = False) -> _Tree:
    """The first `num_rows` rows, or all and repeats of the last. `via_host` is as in `trimmed`."""

    def resize(leaf: AnyArray) -> AnyArray:
        if leaf.shape[0] == num_rows:
            return leaf
        values = _on_host([leaf], via_host)
        if values is None:
            return _resized_on_device(leaf, num_rows)
        return _like(leaf, _resized_on_host(values[0], num_rows))

    return jax.tree.map(resize, rows)


def _on_host(arrays: list[AnyArray], may_transfer: bool) -> list[np.ndarray] | None:
    """Their values for NumPy, or None if they are to stay where they are."""
    if all(map(is_in_host_memory, arrays)):
        return list(map(np.asarray, arrays))
    return jax.device_get(arrays) if may_transfer and all(map(survives_numpy, arrays)) else None


def _like(array: AnyArray, values: np.ndarray) -> AnyArray:
    return values if isinstance(array, np.ndarray) else put_like(values, array)


def _resized_on_host(rows: np.ndarray, num_rows: int) -> np.ndarray:
    result = np.empty((num_rows, *rows.shape[1:]), rows.dtype)
    result[: len(rows)] = rows[:num_rows]
    result[len(rows) :] = rows[-1]
    return result


@functools.partial(jax.jit, static_argnums=1)
def _resized_on_device(rows: Array, num_rows: int) -> Array:
    return rows[jnp.minimum(jnp.arange(num_rows), len(rows) - 1)]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _trimmed_on_device(arrays: _Tree, num_rows: int, axis: int) -> _Tree:
    return jax.tree.map(lambda leaf: jax.lax.slice_in_dim(leaf, 0, num_rows, axis=axis), arrays)

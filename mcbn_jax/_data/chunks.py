"""Adding rows to arrays and cutting them off, outside any compiled program.

In JAX either is a small program, compiled for each size. For arrays on a CPU, NumPy does the work
in its place. On an accelerator the small programs run, so that the arrays stay where they are.
"""

import functools
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mcbn_jax._base.jax_internals import put_like
from mcbn_jax._base.pytrees import is_in_host_memory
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

    def trimmed(self) -> _Tree:
        """The arrays without the padding."""
        if self.num_real is None:
            return self.arrays
        leaves, structure = jax.tree.flatten(self.arrays)
        if leaves[0].shape[self.axis] == self.num_real:
            return self.arrays
        if not all(map(is_in_host_memory, leaves)):
            return _trimmed_on_device(self.arrays, self.num_real, self.axis)
        real = (slice(None),) * self.axis + (slice(self.num_real),)
        cut = [put_like(np.asarray(leaf)[real], leaf) for leaf in leaves]
        return jax.tree.unflatten(structure, cut)


def resized(rows: _Tree, num_rows: int) -> _Tree:
    """The first `num_rows` rows. If there are fewer, the last one is repeated."""

    def resize(leaf: AnyArray) -> AnyArray:
        if leaf.shape[0] == num_rows:
            return leaf
        if isinstance(leaf, np.ndarray):
            return _resized_on_host(leaf, num_rows)
        if is_in_host_memory(leaf):
            return put_like(_resized_on_host(np.asarray(leaf), num_rows), leaf)
        return _resized_on_device(leaf, num_rows)

    return jax.tree.map(resize, rows)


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

"""Operators that only rearrange an array."""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mcbn_jax.adapters._torch.operators.registry import Ints, implements

implements("view", "_unsafe_view")(jnp.reshape)
implements("permute")(jnp.transpose)
implements("unsqueeze")(jnp.expand_dims)
implements("repeat")(jnp.tile)
implements("flip")(jnp.flip)


@implements("squeeze.dims")
def squeeze(x: Array, dim: Ints) -> Array:
    return jnp.squeeze(x, [axis for axis in dim if x.ndim and x.shape[axis] == 1])


@implements("expand")
def expand(x: Array, size: Ints, implicit: bool = False) -> Array:
    present = (1,) * (len(size) - x.ndim) + x.shape
    shape = [old if new == -1 else new for old, new in zip(present, size, strict=True)]
    return jnp.broadcast_to(x, shape)


@implements("cat")
def concatenate(arrays: Sequence[Array], dim: int = 0) -> Array:
    """PyTorch skips an array of shape (0,), whatever the rank of the others."""
    kept = [array for array in arrays if array.shape != (0,)]
    return jnp.concatenate(kept or arrays, dim)


@implements("split_with_sizes")
def split(x: Array, split_sizes: Ints, dim: int = 0) -> list[Array]:
    return jnp.split(x, list(itertools.accumulate(split_sizes))[:-1], dim)


@implements("diagonal")
def diagonal(x: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    return jnp.diagonal(x, offset, dim1, dim2)


@implements("unfold")
def unfold(x: Array, dimension: int, size: int, step: int) -> Array:
    axis = dimension % x.ndim
    starts = np.arange(0, x.shape[axis] - size + 1, step)
    windows = jnp.take(x, starts[:, None] + np.arange(size), axis, mode="clip")
    return jnp.moveaxis(windows, axis + 1, -1)

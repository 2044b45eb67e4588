"""New arrays, copies and casts."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, DTypeLike

from mcbn_jax.adapters._torch.operators.registry import Ints, Number, implements

_LARGEST = float(jnp.finfo(jnp.float32).max)

implements("detach")(jax.lax.stop_gradient)


@implements("alias", "clone", "_to_copy")
def same(x: Array, dtype: DTypeLike | None = None) -> Array:
    """Every result is cast to its dtype, so a cast has nothing left to do."""
    return x


@implements("copy")
def copy(x: Array, src: Array, non_blocking: bool = False) -> Array:
    return jnp.broadcast_to(src, x.shape)


def _held(value: Number, dtype: DTypeLike | None) -> Number:
    """It refuses a float that PyTorch holds in 64 bits, and that would be infinite in 32."""
    is_narrow = jax.dtypes.canonicalize_dtype(dtype or float) == jnp.float32
    if is_narrow and isinstance(value, float) and _LARGEST < abs(value) < math.inf:
        raise OverflowError(f"{value:.3g} would be infinite")
    return value


@implements("full")
def full(size: Ints, fill_value: Number, dtype: DTypeLike | None = None) -> Array:
    return jnp.full(size, _held(fill_value, dtype), dtype)


@implements("full_like", "fill.Scalar")
def full_like(x: Array, fill_value: Number, dtype: DTypeLike | None = None) -> Array:
    return full(x.shape, fill_value, dtype or x.dtype)


@implements("empty.memory_format")
def empty(size: Ints, dtype: DTypeLike | None = None) -> Array:
    return jnp.zeros(size, dtype)


@implements("empty_like")
def empty_like(x: Array, dtype: DTypeLike | None = None) -> Array:
    return jnp.zeros(x.shape, dtype)


@implements("scalar_tensor")
def scalar(value: Number, dtype: DTypeLike | None = None) -> Array:
    return full((), value, dtype)


@implements("arange.start_step")
def arange(start: Number, end: Number, step: Number = 1, dtype: DTypeLike | None = None) -> Array:
    return jnp.arange(start, end, step)

"""Reading what is not data: counts, keys, positive numbers and levels."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import AnyArray, ArrayLike, Shape
from mcbn_jax._data.arrays import USE_64_BITS, RangeError, as_array


def as_count(
    value: int, name: str, minimum: int = 1, why: str = "", *, maximum: int | None = None
) -> int:
    if not is_concrete(value):
        raise TypeError(f"{name} sets a shape, so it cannot be traced. Make it a static argument.")
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, but got {value!r}.")
    count = operator.index(value)
    if count < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but got {count}. {why}".strip())
    if maximum is not None and count > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, but got {count:,}.")
    return count


def as_key(key: PRNGKeyArray) -> PRNGKeyArray:
    dtype = getattr(key, "dtype", None)
    if dtype == jnp.uint32 and key.ndim == 1:
        return jax.random.wrap_key_data(key)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and key.ndim == 0:
        return key
    raise TypeError(
        f"key must be a single JAX random key, but got a {type(key).__name__} of shape "
        f"{getattr(key, 'shape', ())}. Make one with jax.random.key(seed)."
    )


def as_positive(
    value: ArrayLike, name: str, *, zero: bool = False, infinite: bool = False
) -> AnyArray:
    """A float array of one fixed dtype, so that a new value never recompiles."""
    array, dtype = as_array(value, name), jax.dtypes.canonicalize_dtype(float)
    if is_concrete(array):
        host = _held_by(dtype, np.asarray(array), name, zero)
        if not np.all((host >= 0 if zero else host > 0) & (infinite | np.isfinite(host))):
            wanted = ("zero or " if zero else "") + "positive" + ("" if infinite else " and finite")
            raise ValueError(f"{name} must be {wanted}, but got {value!s}.")
        is_settled = isinstance(array, jax.Array) and array.dtype == dtype and not array.weak_type
        return array if is_settled else host
    array = jnp.asarray(array, dtype)
    return jnp.where(array >= 0 if zero else array > 0, array, jnp.nan)


def _held_by(dtype: np.dtype, given: np.ndarray, name: str, zero: bool) -> np.ndarray:
    """A copy in `dtype`, unless a value would turn infinite, or zero where that is not allowed."""
    with np.errstate(over="ignore", under="ignore"):
        held = np.array(given, dtype)
    precision = np.finfo(dtype)
    is_lost = np.isposinf(held) & np.isfinite(given)
    if not zero:
        is_lost |= (given > 0) & (held < precision.tiny)
    if is_lost.any():
        raise RangeError(
            f"{name} is {given[is_lost][0]:.3g}, but {dtype} holds sizes from {precision.tiny:.0e} "
            f"to {precision.max:.0e} only. Work in units nearer to 1, or {USE_64_BITS}."
        )
    return held


def check_level(level: ArrayLike, name: str = "level") -> None:
    if is_concrete(level) and not np.all((np.asarray(level) > 0) & (np.asarray(level) < 1)):
        raise ValueError(f"{name} must lie between 0 and 1, but got {level!s}. For 90% pass 0.9.")


def num_outputs(shape: Shape) -> int:
    """D, for outputs of shape [N], or [N, ..., D]."""
    return shape[-1] if len(shape) > 1 else 1


def per_output(value: AnyArray, name: str, shape: Shape) -> Array:
    """A likelihood's parameter, with the rank of outputs that have `shape` [N, ...]."""
    value = jnp.asarray(value)
    count = num_outputs(shape)
    if value.size not in (1, count):
        raise ValueError(
            f"{name} has {value.size} values, but the model has {count} output(s). Pass a "
            "scalar, or one value per output."
        )
    return value.reshape((1,) * (len(shape) - 1) + (-1,) if shape else ())


def for_each_output(values: np.ndarray) -> np.ndarray:
    """A scalar for a single output, as the fits give it."""
    return values.reshape(()) if values.size == 1 else values

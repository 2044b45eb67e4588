"""Reading one array, and bringing it to the 32 bits that JAX computes in without losing a value.

Left to itself, JAX wraps a large integer around and makes a large float infinite. In its 64-bit
mode nothing is narrowed, and nothing here refuses.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mcbn_jax._base.pytrees import copy_host_arrays, is_concrete
from mcbn_jax._base.types import AnyArray, ArrayLike, Inputs
from mcbn_jax._base.warn import warn
from mcbn_jax._data import frames

USE_64_BITS = 'turn on 64-bit mode with jax.config.update("jax_enable_x64", True)'
# Values that span fewer steps of their float type than this have lost most of their differences.
_FEWEST_STEPS = 100
# Values that differ by less than this share of their size are equal but for float64's rounding.
_FLOAT64_NOISE = 1e-13


class RangeError(ValueError):
    """A value that is sound, but that JAX's present precision cannot hold."""


def as_array(value: Any, name: str) -> AnyArray:
    """A numeric array, left on the host or the device where it lives and not copied if possible."""
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list | tuple) and not is_concrete(value):
        return jnp.asarray(value)
    try:
        array = _on_the_host(value)
        if array.dtype == object and value is not None:
            array = array.astype(float)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a rectangular array of numbers, but the {type(value).__name__} given "
            f"is not ({error}). Encode or drop what is not numeric, and pad rows to one length."
        ) from error
    if array.dtype.kind in "OUSMm" or array.dtype.names:
        raise TypeError(f"{name} must hold numbers, not {array.dtype}. Encode it as numbers first.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _on_the_host(value: Any) -> np.ndarray:
    """What is missing becomes NaN."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        return np.ma.filled(value.astype(float), np.nan)
    if isinstance(value, np.ndarray | list):
        return np.asarray(value)
    if hasattr(value, "detach"):  # A torch tensor. NumPy cannot read its bfloat16.
        value = value.detach().cpu()
        return np.asarray(value.float() if "bfloat16" in str(value.dtype) else value)
    return frames.to_numpy(value)


def as_float(value: ArrayLike, name: str) -> Array:
    """A JAX array of at least float32."""
    array = as_array(value, name)
    has_64_bits = array.dtype.kind in "iuf" and array.dtype.itemsize >= 8
    if has_64_bits:
        array = host_floats(array, name) if isinstance(array, np.ndarray) else array.astype(float)
    array = jnp.asarray(copy_host_arrays(array))
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


def owned(array: AnyArray, name: str) -> AnyArray:
    """`narrowed`, and on the host never the user's own buffer."""
    if not isinstance(array, np.ndarray):
        return array
    return narrowed(array, name) if is_wide(array) else array.copy()


def is_wide(array: object) -> bool:
    """Whether it is a host array of numbers that JAX would narrow."""
    if not isinstance(array, np.ndarray) or array.itemsize < 8 or array.dtype.kind not in "iuf":
        return False
    return jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype


def narrowed(array: AnyArray, name: str) -> AnyArray:
    """The array in the type that JAX would give it. A value that does not fit is refused."""
    if not is_wide(array):
        return array
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype.kind == "f":
        return _narrowed_floats(np.asarray(array), dtype, name)
    return _narrowed_integers(np.asarray(array), dtype, name)


def narrowed_rows(rows: Inputs, name: str) -> Inputs:
    return jax.tree.map(lambda leaf: narrowed(leaf, name), rows)


def _narrowed_floats(array: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    try:
        with np.errstate(over="raise", under="ignore"):
            return array.astype(dtype)
    except FloatingPointError:
        largest = np.abs(array[np.isfinite(array)]).max()
        raise RangeError(
            f"{name} holds a value of size {largest:.3g}, which would be infinite in {dtype}. "
            f"Rescale {name}, or {USE_64_BITS}."
        ) from None


def _narrowed_integers(array: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """They are not made floats, since a model may use them as indices."""
    limits = np.iinfo(dtype)
    for extreme in (int(array.min(initial=0)), int(array.max(initial=0))):
        if not limits.min <= extreme <= limits.max:
            raise RangeError(
                f"{name} holds the integer {extreme:,}, which would wrap around in {dtype}. "
                f"Convert quantities with .astype(float), renumber identifiers, or {USE_64_BITS}."
            )
    return array.astype(dtype)


def host_floats(array: np.ndarray, name: str) -> np.ndarray:
    """Quantities of 64 bits, integers too, in JAX's float type. It warns if that blurs them."""
    wide = array.astype(np.float64, copy=False)
    result = np.asarray(narrowed(wide, name))
    if result.dtype != wide.dtype and _is_blurred(wide, result):
        warn(
            f"The values of {name} differ by too little for {result.dtype} to tell them apart. "
            f"Subtract their offset and rescale them, or {USE_64_BITS}."
        )
    return result


def _is_blurred(wide: np.ndarray, narrow: np.ndarray) -> bool:
    is_finite = np.isfinite(wide)
    if not is_finite.any():
        return False
    low = wide.min(where=is_finite, initial=np.inf)
    high = wide.max(where=is_finite, initial=-np.inf)
    size = max(abs(low), abs(high))
    precision = np.finfo(narrow.dtype)
    step = max(float(precision.eps) * size, float(precision.tiny))
    is_crowded = _FLOAT64_NOISE * size < high - low < _FEWEST_STEPS * step
    return bool(is_crowded and (narrow != wide).any(where=is_finite))

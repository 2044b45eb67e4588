"""Bringing 64-bit host arrays to the 32 bits that JAX computes in, without losing a value.

Left to itself, JAX wraps a large integer around and makes a large float infinite. In its 64-bit
mode nothing is narrowed, and nothing here refuses.
"""

import jax
import numpy as np

from mcbn_jax._base.types import AnyArray, Inputs
from mcbn_jax._checks.warn import warn

USE_64_BITS = 'turn on 64-bit mode with jax.config.update("jax_enable_x64", True)'
# Values that span fewer steps of their float type than this have lost most of their differences.
_FEWEST_STEPS = 100
# Values that differ by less than this share of their size are equal but for float64's rounding.
_FLOAT64_NOISE = 1e-13


class RangeError(ValueError):
    """A value that is sound, but that JAX's present precision cannot hold."""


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

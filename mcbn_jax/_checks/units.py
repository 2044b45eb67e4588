"""The units that JAX's float type can hold: of a variance, and of a rescaled prediction."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import AnyArray, ArrayLike
from mcbn_jax._checks.settings import num_outputs
from mcbn_jax._data.arrays import USE_64_BITS, RangeError, as_array, narrowed


def _smallest(dtype: np.dtype, room: float) -> float:
    """About `room` times 1e-19 for float32. The largest size is its inverse."""
    return room * math.sqrt(jnp.finfo(dtype).tiny)


def is_out_of_range(size: Float[AnyArray, "..."], room: float) -> Bool[AnyArray, "..."]:
    """Whether values within a factor `room` of this size cannot be squared. 0, inf and NaN pass."""
    smallest = _smallest(size.dtype, room)
    is_ordinary = (size > 0) & (size < np.inf)
    return is_ordinary & ((size < smallest) | (size > 1 / smallest))


def check_unit(size: Float[AnyArray, "..."], what: str, remedy: str, room: float = 100) -> None:
    if not is_concrete(size):
        return
    size = np.asarray(size)
    found = size[is_out_of_range(size, room)]
    if found.size:
        smallest = _smallest(size.dtype, room)
        raise RangeError(
            f"{what} have a size of about {found[0]:.0e}, but {size.dtype} holds variances only "
            f"for sizes from {smallest:.0e} to {1 / smallest:.0e}. {remedy}, or {USE_64_BITS}."
        )


# A standard deviation must span this many steps of the mean's float type. Rounding then moves the
# mean by at most a twentieth of it.
_FEWEST_STEPS = 10
_MARGIN = 2  # The factor by which `is_far_from_limits` keeps clear, for its own rounding.
_OTHER_UNITS = f"Choose units nearer to 1, or {USE_64_BITS}."


def as_coefficient(value: ArrayLike, name: str, *, zero: bool) -> AnyArray:
    """`scale` or `offset` in JAX's float type. A bad value is refused, or is NaN if traced."""
    array = as_array(value, name)
    if array.ndim > 1:
        raise ValueError(
            f"{name} must be a scalar or one value per output, but has shape {array.shape}."
        )
    if not is_concrete(array):
        array = array.astype(float)
        return jnp.where(jnp.isfinite(array) & (zero | (array != 0)), array, jnp.nan)
    wide = np.asarray(array, np.float64)
    if not np.all(np.isfinite(wide) & (zero | (wide != 0))):
        wanted = "finite" if zero else "finite and not zero"
        raise ValueError(f"{name} must be {wanted}, but got {value!s}.")
    narrow = narrowed(wide, name)
    if not zero and np.any(np.abs(narrow) < np.finfo(narrow.dtype).tiny):
        raise RangeError(
            f"{name} is {value!s}, which is too small for {narrow.dtype}. {_OTHER_UNITS}"
        )
    return narrow


def is_far_from_limits(new_mean: Array, new_var: Array, offset: Array) -> Bool[Array, "N ..."]:
    """A quick test of rescaled values on their device. If all pass, so would `check_rescaling`."""
    precision = jnp.finfo(new_mean.dtype)
    new_var = new_var.astype(new_mean.dtype)
    least_var = jnp.maximum(jnp.square(_FEWEST_STEPS * precision.eps * offset), precision.tiny)
    largest = jnp.maximum(jnp.abs(new_mean), new_var)
    return (new_var > _MARGIN * least_var) & (largest < precision.max / _MARGIN)


def check_rescaling(
    mean: np.ndarray, var: np.ndarray, scale: np.ndarray, offset: np.ndarray, dtype: np.dtype
) -> None:
    """Refuses units in which `dtype` cannot hold the result, from float64 `mean` and `var`.

    An overflow is the fault of its larger factor. If that is a row's own value, the row is left to
    come out infinite.
    """
    if not mean.size:
        return
    width = num_outputs(mean.shape)
    mean, var = mean.reshape(-1, width), var.reshape(-1, width)
    precision = np.finfo(dtype)
    with np.errstate(over="ignore", under="ignore"):
        new_mean = mean * scale
        new_var = var * scale * scale
    overflows = (np.abs(new_mean + offset) > precision.max) & (np.abs(mean) <= np.abs(scale))
    overflows |= (new_var > precision.max) & (np.sqrt(np.abs(var)) <= np.abs(scale))
    underflows = (var >= precision.tiny) & (new_var < precision.tiny)
    if overflows.any() or underflows.any():
        fate = "a mean or a variance infinite" if overflows.any() else "a variance zero"
        raise RangeError(f"scale is {scale}, which would make {fate} in {dtype}. {_OTHER_UNITS}")
    for output, one_offset in enumerate(np.broadcast_to(offset, width)):
        _check_offset(new_mean[:, output], new_var[:, output], float(one_offset), dtype)


def _check_offset(mean: np.ndarray, var: np.ndarray, offset: float, dtype: np.dtype) -> None:
    """Refuses an offset whose rounding blurs one output's typical standard deviation."""
    mean = mean[np.isfinite(mean)]
    if not mean.size or abs(offset) <= np.abs(mean).max():
        return  # The means were about as coarse before.
    var = var[var > 0]
    # A prediction without any variance still has the differences between its rows to lose.
    spread = np.sqrt(np.median(var)) if var.size else mean.std()
    step = abs(offset) * float(np.finfo(dtype).eps)
    if 0 < spread < _FEWEST_STEPS * step:
        raise RangeError(
            f"offset is {offset:.3g}, where {dtype} has steps of about {step:.2g}. That is too "
            f"coarse for a prediction with a spread of {spread:.2g}. Leave out the offset and "
            f"subtract it from the targets, or {USE_64_BITS}."
        )

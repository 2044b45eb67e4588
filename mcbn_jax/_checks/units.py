"""The units in which a variance can be held: its square root must not be too far from 1."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import AnyArray
from mcbn_jax._checks.narrowing import USE_64_BITS, RangeError

_MARGIN = 100  # Room for values that are smaller or larger than the typical one.


def _smallest(dtype: np.dtype) -> float:
    """About 1e-17 for float32. The largest size is its inverse."""
    return _MARGIN * math.sqrt(jnp.finfo(dtype).tiny)


def is_out_of_range(size: Float[AnyArray, "..."]) -> Bool[AnyArray, "..."]:
    """Whether values of this typical size cannot be squared. It is False for 0, inf and NaN."""
    smallest = _smallest(size.dtype)
    is_ordinary = (size > 0) & (size < np.inf)
    return is_ordinary & ((size < smallest) | (size > 1 / smallest))


def check_unit(size: Float[AnyArray, "..."], what: str, remedy: str) -> None:
    if not is_concrete(size):
        return
    size = np.asarray(size)
    found = size[is_out_of_range(size)]
    if found.size:
        smallest = _smallest(size.dtype)
        raise RangeError(
            f"{what} have a size of about {found[0]:.0e}, but {size.dtype} holds variances only "
            f"for sizes from {smallest:.0e} to {1 / smallest:.0e}. {remedy}, or {USE_64_BITS}."
        )

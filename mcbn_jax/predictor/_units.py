"""The targets' own units: `outputs * scale + offset`."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mcbn_jax._base.display import named_tuple
from mcbn_jax._base.types import AnyArray, ArrayLike
from mcbn_jax._checks.settings import as_positive, for_each_output
from mcbn_jax._data.arrays import as_array, narrowed


class Units(NamedTuple):
    """Each is a scalar or has one value per output."""

    scale: AnyArray
    offset: AnyArray

    def __repr__(self) -> str:
        return named_tuple(self)

    @property
    def is_identity(self) -> bool:
        """Every request asks, and on so few values Python is quicker than NumPy."""
        return set(np.asarray(self.scale).flat) == {1} and not any(np.asarray(self.offset).flat)

    def undo(self, y: np.ndarray) -> Float[np.ndarray, "N ..."]:
        """Targets in the units of the model's outputs, in float64."""
        return (y.astype(np.float64) - np.asarray(self.offset)) / np.asarray(self.scale)

    def for_jax(self) -> "Units":
        return Units(narrowed(self.scale, "target_scale"), narrowed(self.offset, "target_offset"))


def as_units(scale: ArrayLike, offset: ArrayLike, count: int) -> Units:
    """Float64 values for each of `count` outputs."""
    units = Units(_read(scale, "target_scale", count), _read(offset, "target_offset", count))
    as_positive(units.scale, "target_scale")
    if not np.isfinite(units.offset).all():
        raise ValueError(f"target_offset must be finite, but got {units.offset}.")
    return units


def _read(value: ArrayLike, name: str, count: int) -> np.ndarray:
    array = np.asarray(as_array(value, name), np.float64)
    if array.size not in (1, count) or array.squeeze().ndim > 1:
        raise ValueError(
            f"{name} has shape {array.shape}, but the model has {count} output(s). Pass a scalar, "
            "or one value per output."
        )
    return for_each_output(np.broadcast_to(array.reshape(-1), count).copy())

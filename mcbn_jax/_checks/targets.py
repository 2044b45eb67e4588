"""Lining targets and masks up with a prediction. What a mask leaves out is never checked."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import AnyArray, ArrayLike, Shape
from mcbn_jax._checks.inputs import as_array, as_float
from mcbn_jax._checks.narrowing import is_wide


class Masked(NamedTuple):
    """An array, and which of its elements count."""

    values: Array
    mask: Bool[Array, "..."]


def aligned(y: ArrayLike, shape: Shape, name: str, hint: str = "") -> AnyArray:
    """Adds or drops a last axis of one element, and never broadcasts."""
    array = as_array(y, name)
    if shape not in (array.shape, (*array.shape, 1)) and array.shape != (*shape, 1):
        raise ValueError(
            f"{name} has shape {array.shape}, but the prediction calls for {shape}. "
            "Pass one for each row and output. If the prediction comes from stored samples and "
            f"lacks the rows, give them a leading axis of draws.{hint}"
        )
    return array.reshape(shape)


def as_mask(where: ArrayLike | None, shape: Shape, name: str = "where") -> AnyArray:
    """`where`, which covers `shape` or its leading axes, broadcast to `shape`."""
    if where is None:
        return np.broadcast_to(True, shape)
    mask = as_array(where, name)
    if mask.shape == (*shape, 1):
        mask = mask.reshape(shape)
    if mask.shape != shape[: mask.ndim]:
        raise ValueError(
            f"{name} has shape {mask.shape}, but must have the shape of y, {shape}, or of its "
            "leading axes."
        )
    if not is_concrete(mask):
        mask = mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim))
        return jnp.broadcast_to(mask != 0, shape)
    host = np.asarray(mask)
    if host.dtype != bool and not np.isin(host, (0, 1)).all():
        raise ValueError(f"{name} must be a boolean mask, not weights or indices.")
    if host.size and not host.any():
        raise ValueError(f"{name} leaves out every element. It is True for the ones to keep.")
    return np.broadcast_to(host.reshape(host.shape + (1,) * (len(shape) - host.ndim)) != 0, shape)


def _mask(where: ArrayLike | None, shape: Shape) -> Bool[Array, "..."]:
    """Without `where`, a traced program gets a broadcast and not a constant of full size."""
    return jnp.ones(shape, bool) if where is None else jnp.asarray(as_mask(where, shape))


def _refuse(invalid: AnyArray, values: np.ndarray, message: str) -> None:
    if invalid.any():
        index = tuple(int(i) for i in np.argwhere(invalid)[0])
        raise ValueError(f"{message} Found {values[index]} at index {index}.")


def _or_mask(maskable: bool) -> str:
    return ", or mask them with `where=`" if maskable else ""


def as_values(
    y: ArrayLike,
    shape: Shape,
    where: ArrayLike | None = None,
    name: str = "y",
    *,
    maskable: bool = True,
) -> Masked:
    """Finite real targets of `shape`, zero where they are left out, and the mask.

    `maskable` says whether the user's call takes `where`, so that a refusal may suggest it.
    """
    array = aligned(y, shape, name)
    if is_concrete(array, where):
        host = np.asarray(array)
        kept = as_mask(where, shape)
        _refuse(
            ~np.isfinite(host) & kept,
            host,
            f"{name} must be finite. Drop the NaN and infinite ones{_or_mask(maskable)}.",
        )
        if is_wide(array) and not kept.all():
            array = np.where(kept, host, host[kept][0])  # What is left out may be of any size.
    elif is_wide(array):
        array = jnp.asarray(array.astype(float))  # The mask is traced, so nothing can be refused.
    mask = _mask(where, shape)
    return Masked(jnp.where(mask, as_float(array, name), 0), mask)


def as_labels(
    y: ArrayLike,
    shape: Shape,
    num_classes: int,
    where: ArrayLike | None = None,
    name: str = "y",
    *,
    maskable: bool = True,
) -> Masked:
    """Labels of `shape`, zero where they are left out, and the mask.

    A traced label that is out of range becomes `num_classes`, which `pick` turns into NaN.
    """
    array = aligned(y, shape, name, " For one-hot labels pass y.argmax(-1).")

    def invalid(labels: AnyArray) -> AnyArray:
        with np.errstate(over="ignore"):
            labels = labels.astype(np.float32)
        return ~((labels >= 0) & (labels < num_classes) & (labels == labels.round()))

    if is_concrete(array, where):
        host = np.asarray(array)
        _refuse(
            invalid(host) & as_mask(where, shape),
            host,
            f"{name} has labels out of range: they must be whole numbers from 0 to "
            f"{num_classes - 1}. Renumber or drop the others{_or_mask(maskable)}.",
        )
    if is_wide(array):  # A large label must not wrap around into the range.
        array = np.where(invalid(array), num_classes, array)
    mask = _mask(where, shape)
    labels = jnp.asarray(array)
    labels = jnp.where(invalid(labels), num_classes, labels.astype(jnp.int32))
    return Masked(jnp.where(mask, labels, 0), mask)


def pick(values: Float[Array, "... C"], labels: Int[Array, "..."]) -> Float[Array, "..."]:
    """Each label's entry on the last axis, or NaN for a label past its end."""
    picked = jnp.take_along_axis(values, labels[..., None], -1, mode="fill", fill_value=jnp.nan)
    return picked[..., 0]


def masked_mean(values: Array, mask: AnyArray) -> Float[Array, ""]:
    if not values.size:
        raise ValueError("y has no rows, so there is nothing to score or fit. Pass at least one.")
    return jnp.where(mask, values, 0).sum() / mask.sum()

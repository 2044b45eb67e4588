"""Lining targets and masks up with a prediction. What a mask leaves out is never checked."""

import reprlib
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import copy_host_arrays, is_concrete, unsharded
from mcbn_jax._base.types import AnyArray, ArrayLike, Shape
from mcbn_jax._data import frames
from mcbn_jax._data.arrays import as_array, as_float, host_floats, is_wide


class Masked(NamedTuple):
    """An array, and which of its elements count."""

    values: Array
    mask: Bool[Array, "..."]


class Targets(NamedTuple):
    """What `read_values` or `read_labels` has checked, ready to be passed to a compiled function.

    The arrays are still where the user had them, and in their own shapes. The methods line them up
    with a prediction, and inside that function they add no program.
    """

    y: AnyArray
    where: AnyArray | None

    @jit(1)
    def as_values(self, shape: Shape) -> Masked:
        """Floats, which are zero where they are left out."""
        mask = spread_mask(self.where, shape)
        values = unsharded(as_float(self.y, "y")).reshape(shape)
        return Masked(jnp.where(mask, values, 0), mask)

    @jit(1, 2)
    def as_labels(self, shape: Shape, num_classes: int) -> Masked:
        """Zero where they are left out. One out of range becomes `num_classes`, NaN to `pick`."""
        mask = spread_mask(self.where, shape)
        labels = unsharded(jnp.asarray(self.y)).reshape(shape)
        labels = jnp.where(_is_label(labels, num_classes), labels.astype(jnp.int32), num_classes)
        return Masked(jnp.where(mask, labels, 0), mask)


def aligned(y: ArrayLike, shape: Shape, name: str) -> AnyArray:
    """Adds or drops a last axis of one element, and never broadcasts."""
    return _of_shape(y, shape, name).reshape(shape)


def _of_shape(y: ArrayLike, shape: Shape, name: str, hint: str = "") -> AnyArray:
    """An array that has `shape`, but for a last axis of one element."""
    array = as_array(y, name)
    if shape not in (array.shape, (*array.shape, 1)) and array.shape != (*shape, 1):
        raise ValueError(
            f"{name} has shape {array.shape}, but the prediction calls for {shape}. "
            "Pass one for each row and output. If the prediction comes from stored samples and "
            f"lacks the rows, give them a leading axis of draws.{hint}"
        )
    return array


def as_mask(where: ArrayLike | None, shape: Shape, name: str = "where") -> AnyArray:
    """`where`, which covers `shape` or its leading axes, broadcast to `shape`.

    It is on the host, unless it is traced.
    """
    if where is None:
        return np.broadcast_to(True, shape)
    mask = _covering(where, shape, name)
    if not is_concrete(mask):
        return spread_mask(mask, shape)
    return np.broadcast_to(_with_rank_of(shape, _checked_mask(mask, name)), shape)


def targets_per_output(mask: Bool[AnyArray, "N ..."]) -> Int[np.ndarray, " D"]:
    """How many targets each output has. A broadcast mask is not copied."""
    num_row_axes = max(mask.ndim - 1, 1)
    return np.atleast_1d(mask.sum(tuple(range(num_row_axes))))


def read_mask(where: ArrayLike | None, shape: Shape, beside: AnyArray) -> AnyArray | None:
    """`where`, checked and ready for `spread_mask`.

    One on a device stays there, if a program can take both it and the array `beside`.
    """
    if where is None:
        return None
    mask = _covering(where, shape, "where")
    if not is_concrete(mask):
        return mask
    may_stay = isinstance(mask, jax.Array) and _place(mask) in (None, _place(beside))
    return mask if may_stay and _holds(_is_mask(mask)) else _checked_mask(mask, "where")


def _place(array: AnyArray) -> Hashable:
    """The mesh or the device that an array is tied to, or None if `jit` may move it."""
    if not (isinstance(array, jax.Array) and is_concrete(array) and array.committed):
        return None
    return getattr(array.sharding, "mesh", array.sharding)


def _read_targets(array: AnyArray, where: ArrayLike | None, shape: Shape) -> Targets:
    """Host targets are copied, since a program may read them after the user's call has returned."""
    return Targets(copy_host_arrays(array), read_mask(where, shape, beside=array))


def spread_mask(where: AnyArray | None, shape: Shape) -> Bool[Array, "..."]:
    """Without `where`, a traced program gets a broadcast and not a constant of full size."""
    if where is None:
        return jnp.ones(shape, bool)
    mask = unsharded(jnp.asarray(where))
    return jnp.broadcast_to(_with_rank_of(shape, mask != 0), shape)


def _covering(where: ArrayLike, shape: Shape, name: str) -> AnyArray:
    mask = as_array(where, name)
    if mask.shape not in ((*shape, 1), shape[: mask.ndim]):
        raise ValueError(
            f"{name} has shape {mask.shape}, but must have the shape of y, {shape}, or of its "
            "leading axes."
        )
    return mask


def _with_rank_of(shape: Shape, mask: AnyArray) -> AnyArray:
    return mask.reshape(mask.shape[: len(shape)] + (1,) * (len(shape) - mask.ndim))


def _checked_mask(mask: AnyArray, name: str) -> Bool[np.ndarray, "..."]:
    host = np.asarray(mask)
    if host.dtype != bool and not np.isin(host, (0, 1)).all():
        raise ValueError(f"{name} must be a boolean mask, not weights or indices.")
    if host.size and not host.any():
        raise ValueError(f"{name} leaves out every element. It is True for the ones to keep.")
    return np.asarray(host != 0)


@jit()
def _is_mask(mask: AnyArray) -> Bool[Array, ""]:
    return jnp.all((mask == 0) | (mask == 1)) & jnp.any(mask)


def _holds(verdict: Bool[Array, ""]) -> bool:
    """A device's verdict spares the host its own look, which alone can say what is wrong."""
    return is_concrete(verdict) and bool(verdict)


def _refuse(invalid: AnyArray, values: np.ndarray, message: str) -> None:
    if invalid.any():
        index = tuple(int(i) for i in np.argwhere(invalid)[0])
        raise ValueError(f"{message} Found {values[index]} at index {index}.")


def _or_mask(maskable: bool) -> str:
    return ", or mask them with `where=`" if maskable else ""


def read_values(
    y: ArrayLike,
    shape: Shape,
    where: ArrayLike | None = None,
    name: str = "y",
    *,
    maskable: bool = True,
) -> Targets:
    """Finite real targets of `shape`. Checking those on the host compiles nothing.

    `maskable` says whether the user's call takes `where`, so that a refusal may suggest it.
    """
    where = frames.mask_in_order(where, frames.names_of(y))
    targets = _read_targets(_of_shape(y, shape, name), where, shape)
    array, where = targets
    if not is_concrete(targets):  # Nothing can be refused.
        return Targets(jnp.asarray(array.astype(float)), where) if is_wide(array) else targets
    if isinstance(array, jax.Array) and _holds(_are_finite(targets, shape)):
        return targets
    host, kept = np.asarray(array).reshape(shape), as_mask(where, shape)
    check_finite_targets(host, kept, name, maskable=maskable)
    if isinstance(array, jax.Array) or host.dtype.kind not in "iuf" or host.itemsize < 8:
        return targets
    if not kept.all():
        host = np.where(kept, host, host[kept][0])  # What is left out may be of any size.
    return Targets(host_floats(host, name), where)


def check_finite_targets(
    y: np.ndarray, mask: AnyArray, name: str, *, maskable: bool = True
) -> None:
    message = f"{name} must be finite. Drop the NaN and infinite ones{_or_mask(maskable)}."
    _refuse(~np.isfinite(y) & mask, y, message)


@jit(1)
def _are_finite(targets: Targets, shape: Shape) -> Bool[Array, ""]:
    return jnp.isfinite(targets.as_values(shape).values).all()


def read_labels(
    y: ArrayLike,
    shape: Shape,
    num_classes: int,
    where: ArrayLike | None = None,
    name: str = "y",
    *,
    maskable: bool = True,
) -> Targets:
    """Like `read_values`, for whole numbers below `num_classes`."""
    where = frames.mask_in_order(where, frames.names_of(y))
    y = label_codes(y, num_classes, where, name)
    array = _of_shape(y, shape, name, " For one-hot labels pass y.argmax(-1).")
    targets = _read_targets(array, where, shape)
    if is_concrete(targets):
        if isinstance(array, jax.Array) and _holds(_are_labels(targets, shape, num_classes)):
            return targets
        host = np.asarray(array).reshape(shape)
        _refuse(
            ~_is_label(host, num_classes) & as_mask(targets.where, shape),
            host,
            f"{name} has labels out of range: they must be whole numbers from 0 to "
            f"{num_classes - 1}. Renumber or drop the others{_or_mask(maskable)}.",
        )
    if is_wide(array):  # A large label must not wrap around into the range.
        array = np.where(_is_label(array, num_classes), array, num_classes).astype(np.int32)
    return Targets(array, targets.where)


def label_codes(y: ArrayLike, num_classes: int, where: ArrayLike | None, name: str) -> ArrayLike:
    """A categorical column's codes, unless its categories may be labels. Any other `y` as it is."""
    categories = frames.as_categories(y)
    if categories is None:
        return y
    has_one_for_each_class = len(categories.values) == num_classes
    if categories.numbers is not None:
        # Beside a mask, a number out of range may be the void label that it leaves out.
        are_labels = where is not None or _is_label(categories.numbers, num_classes).all()
        return categories.codes if has_one_for_each_class and not are_labels else y
    if not has_one_for_each_class:
        raise ValueError(
            f"{name} has the categories {reprlib.repr(categories.values)}, but the model has "
            f"{num_classes} classes. Give it a category for each, in the order of the outputs."
        )
    return categories.codes


def _is_label(labels: AnyArray, num_classes: int) -> Bool[AnyArray, "..."]:
    with np.errstate(over="ignore"):
        labels = labels.astype(np.float32)
    return (labels >= 0) & (labels < num_classes) & (labels == labels.round())


@jit(1, 2)
def _are_labels(targets: Targets, shape: Shape, num_classes: int) -> Bool[Array, ""]:
    return (targets.as_labels(shape, num_classes).values < num_classes).all()


def masked_mean(values: Array, mask: AnyArray) -> Float[Array, ""]:
    if not values.size:
        raise ValueError(
            "The arrays have no rows, so there is nothing to score. Pass at least one."
        )
    return divided(jnp.where(mask, values, 0).sum(), mask.sum())


def divided(total: Array, count: AnyArray | int) -> Float[Array, "..."]:
    """`total / count`. XLA would multiply by a known count's inverse, and n / n could miss 1."""
    counts: Array = jax.lax.optimization_barrier(jnp.broadcast_to(count, total.shape))
    return total / counts

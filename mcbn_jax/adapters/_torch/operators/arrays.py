"""Making, copying, rearranging and padding arrays."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike

from mcbn_jax.adapters._torch.operators.registry import Ints, NotCovered, Number, implements

_NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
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
    """The value, unless PyTorch holds it in 64 bits and it would be lost in 32."""
    dtype = jax.dtypes.canonicalize_dtype(dtype or type(value))
    if dtype == jnp.float32 and isinstance(value, float) and _LARGEST < abs(value) < math.inf:
        raise OverflowError(f"{value:.3g} would be infinite")
    if dtype == jnp.int32 and isinstance(value, int | float) and not -(2**31) <= value < 2**31:
        raise OverflowError(f"{value} would wrap around")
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
    if isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
        entries = range(start, end, step)
        for extreme in (*entries[:1], *entries[-1:]):
            _held(extreme, int)
    return jnp.arange(start, end, step)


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


@implements("unfold_backward")
def put_windows(windows: Array, input_sizes: Ints, dim: int, size: int, step: int) -> Array:
    """Stands for a write to `unfold`'s view. The export loses the entries outside the windows."""
    axis = dim % len(input_sizes)
    if windows.shape[axis] * size != input_sizes[axis]:
        raise NotCovered(
            "an in-place write to windows of `unfold` that leave entries out (write to a clone of "
            "the windows, or to a slice of the tensor)"
        )
    return jnp.moveaxis(windows, -1, axis + 1).reshape(input_sizes)


@implements("constant_pad_nd")
def pad_with_constant(x: Array, pad: Ints, value: float = 0) -> Array:
    edges = [(before, after, 0) for before, after in _by_axis(pad, x.ndim)]
    return jax.lax.pad(x, jnp.asarray(value, x.dtype), edges)


@implements("pad")
def pad_in_any_mode(
    x: Array, pad: Ints, mode: str = "constant", value: float | None = None
) -> Array:
    """A negative width crops."""
    if mode == "constant":
        return pad_with_constant(x, pad, value or 0)
    added = _by_axis([max(width, 0) for width in pad], x.ndim)
    cropped = [min(width, 0) for width in pad]
    if mode == "circular":  # Only this mode crops first.
        return jnp.pad(pad_with_constant(x, cropped), added, _NUMPY_MODES[mode])
    return pad_with_constant(jnp.pad(x, added, _NUMPY_MODES[mode]), cropped)


def _by_axis(pad: Ints, ndim: int) -> list[tuple[int, int]]:
    """The widths for each axis. PyTorch lists them in pairs, from the last axis backwards."""
    pairs = list(zip(pad[::2], pad[1::2], strict=True))
    return [(0, 0)] * (ndim - len(pairs)) + pairs[::-1]

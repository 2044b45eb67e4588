"""Pooling, resizing and sampling at a grid, over the last one to three axes."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mcbn_jax._base.types import AnyArray, PyTree
from mcbn_jax.adapters._torch.operators.registry import (
    Ints,
    NotCovered,
    along,
    for_each_axis,
    implements,
)

_CUBIC_A = -0.75  # PyTorch's choice of the parameter in Keys's kernel.


class _Windows(NamedTuple):
    """The windows that slide along an axis of `length` entries."""

    length: int
    size: int
    stride: int
    padding: int
    dilation: int
    ceil_mode: bool

    @property
    def span(self) -> int:
        return self.dilation * (self.size - 1) + 1

    @property
    def starts(self) -> np.ndarray:
        """Where each starts, negative in the padding. `ceil_mode` may add one within the input."""
        room = self.length + 2 * self.padding - self.span
        num_steps = math.ceil(room / self.stride) if self.ceil_mode else room // self.stride
        starts = np.arange(num_steps + 1) * self.stride - self.padding
        return starts[:-1] if self.ceil_mode and starts[-1] >= self.length else starts

    @property
    def edges(self) -> tuple[int, int]:
        """The padding that gives just these windows."""
        return self.padding, max(0, int(self.starts[-1]) + self.span - self.length)

    def num_entries(self, with_padding: bool) -> np.ndarray:
        """The entries in each window. What `ceil_mode` adds beyond the padding never counts."""
        margin = self.padding if with_padding else 0
        ends = np.minimum(self.starts + self.size, self.length + margin)
        return ends - np.maximum(self.starts, -margin)

    def positions(self) -> np.ndarray:
        """Each window's entries, as [windows, size]. The nearest real one stands for padding."""
        places = self.starts[:, None] + self.dilation * np.arange(self.size)
        first = np.where(places >= 0, places, self.length).min(1, keepdims=True)
        last = np.where(places < self.length, places, 0).max(1, keepdims=True)
        return np.clip(places, first, last)


def _windows(
    lengths: Ints,
    size: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> list[_Windows]:
    """The windows along each pooled axis. The options are those of `max_pool`'s schema."""
    options = (size, stride or size, padding, dilation)
    sizes, strides, paddings, dilations = (for_each_axis(each, len(lengths)) for each in options)
    return [
        _Windows(length, sizes[axis], strides[axis], paddings[axis], dilations[axis], ceil_mode)
        for axis, length in enumerate(lengths)
    ]


def _slide(x: Array, windows: list[_Windows], is_max: bool) -> Array:
    """The maximum or the sum of each window. It works with the channels last, like convolutions."""
    channel_axis = x.ndim - len(windows) - 1
    *rows, channels = [_Windows(n, 1, 1, 0, 1, False) for n in x.shape[: channel_axis + 1]]
    windows = [*rows, *windows, channels]
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    lowest = -np.inf if is_float else jnp.iinfo(x.dtype).min
    pooled = jax.lax.reduce_window(
        jnp.moveaxis(x, channel_axis, -1),
        np.array(lowest if is_max else 0, x.dtype),
        jax.lax.max if is_max else jax.lax.add,
        window_dimensions=[each.size for each in windows],
        window_strides=[each.stride for each in windows],
        padding=[each.edges for each in windows],
        window_dilation=[each.dilation for each in windows],
    )
    return jnp.moveaxis(pooled, -1, channel_axis)


def max_pool(num_axes: int, x: Array, *options: PyTree) -> Array:
    windows = _windows(x.shape[-num_axes:], *options)
    if all(each.dilation == 1 for each in windows):
        return _slide(x, windows, is_max=True)
    return max_pool_with_indices(num_axes, x, *options)[0]  # JAX has no gradient for dilated ones.


def max_pool_with_indices(num_axes: int, x: Array, *options: PyTree) -> tuple[Array, Array]:
    windows = _windows(x.shape[-num_axes:], *options)
    return _max_and_index(x, [each.positions() for each in windows])


def average_pool(
    num_axes: int,
    x: Array,
    kernel_size: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    windows = _windows(x.shape[-num_axes:], kernel_size, stride, padding, (1,), ceil_mode)
    sums = _slide(x, windows, is_max=False)
    if divisor_override:
        return sums / divisor_override
    counts = [each.num_entries(with_padding=count_include_pad) for each in windows]
    divisors = jnp.asarray(functools.reduce(np.multiply.outer, counts), x.dtype)
    return sums / jax.lax.broadcast_to_rank(divisors, x.ndim)


def _adaptive_bounds(length: int, num_windows: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each window starts and ends. They overlap if their number does not divide `length`."""
    cuts = np.arange(num_windows + 1) * length
    return cuts[:-1] // num_windows, (cuts[1:] + num_windows - 1) // num_windows


def _adaptive_positions(length: int, num_windows: int) -> np.ndarray:
    """Each window's entries, as [windows, size]. A shorter window repeats its last."""
    starts, ends = _adaptive_bounds(length, num_windows)
    return np.minimum(starts[:, None] + np.arange((ends - starts).max()), ends[:, None] - 1)


def adaptive_average_pool(num_axes: int, x: Array, output_size: Ints) -> Array:
    sizes = for_each_axis(output_size, num_axes)
    first_axis = x.ndim - num_axes
    if set(sizes) == {1}:
        return x.mean(tuple(range(first_axis, x.ndim)), keepdims=True)
    for axis, num_windows in enumerate(sizes, first_axis):
        x = _adaptive_average(x, axis, num_windows)
    return x


def _adaptive_average(x: Array, axis: int, num_windows: int) -> Array:
    length = x.shape[axis]
    if length % num_windows == 0:
        split = (*x.shape[:axis], num_windows, length // num_windows, *x.shape[axis + 1 :])
        return x.reshape(split).mean(axis + 1)
    starts, ends = _adaptive_bounds(length, num_windows)
    sums = [
        jax.lax.slice_in_dim(x, start, end, axis=axis).sum(axis)
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True)
    ]
    return jnp.stack(sums, axis) / along(jnp.asarray(ends - starts, x.dtype), axis, x.ndim)


def adaptive_max_pool(num_axes: int, x: Array, output_size: Ints) -> tuple[Array, Array]:
    sizes = for_each_axis(output_size, num_axes)
    return _max_and_index(x, list(map(_adaptive_positions, x.shape[-num_axes:], sizes)))


def _max_and_index(x: Array, positions: list[np.ndarray]) -> tuple[Array, Array]:
    """Each window's maximum, and its index into the flattened pooled axes.

    Args:
        x: The input.
        positions: For each pooled axis, the entries of each window, as [windows, size].
    """
    leading, lengths = x.shape[: -len(positions)], x.shape[-len(positions) :]
    index = jnp.broadcast_to(jnp.arange(math.prod(lengths)).reshape(lengths), x.shape)
    # The last axis goes first, so that of equal entries the earliest wins, as in PyTorch.
    for axis, places in reversed(list(enumerate(positions, len(leading)))):
        values, indices = (jnp.take(each, places, axis, mode="clip") for each in (x, index))
        best = jnp.argmax(values, axis + 1, keepdims=True)
        x = values.max(axis + 1)
        index = jnp.take_along_axis(indices, best, axis + 1).squeeze(axis + 1)
    return x, index


class _Resize(NamedTuple):
    """One axis, from `length` entries to `new_length`, which lie `step` old entries apart."""

    axis: int
    length: int
    new_length: int
    step: float


class _Tap(NamedTuple):
    """For each new entry, one old entry that it is made from, and that entry's weight."""

    position: AnyArray
    weight: AnyArray


def _resizes(
    x: Array, output_size: Ints | None, scale_factors: Sequence[float] | None, shortcuts: Ints
) -> Iterator[_Resize]:
    """How each axis is resized. A factor sets the step even where the length is rounded down.

    `shortcuts` are the ratios of lengths for which some of PyTorch's kernels ignore the factor.
    """
    for axis, new_length in enumerate(output_size or (), 2):
        yield _Resize(axis, x.shape[axis], new_length, x.shape[axis] / new_length)
    for axis, factor in enumerate(scale_factors or (), 2):
        length, new_length = x.shape[axis], int(x.shape[axis] * factor)
        is_special = new_length in [length * each for each in shortcuts]
        if is_special and new_length != length * factor and length > 1:
            raise NotCovered(
                f"scale_factor={factor} on {length} entries, which some of PyTorch's kernels take "
                f"for {new_length // length} and others do not (pass size= instead)"
            )
        yield _Resize(axis, length, new_length, 1 / factor)


def nearest(
    offset: float, x: Array, output_size: Ints | None, scale_factors: Sequence[float] | None
) -> Array:
    """`offset` is 0 for the mode `nearest`, and a half for `nearest-exact`."""
    resizes = list(_resizes(x, output_size, scale_factors, shortcuts=(1, 2)))
    # PyTorch's rounding decides which entry is nearest. Its kernel for small images has 32 bits.
    is_small_image = len(resizes) == 2 and sum(each.new_length for each in resizes) <= 128
    real: type[np.floating] = (
        np.float64 if x.dtype == np.float64 and not is_small_image else np.float32
    )
    for axis, length, new_length, step in resizes:
        places = ((np.arange(new_length, dtype=real) + offset) * real(step)).astype(np.float32)
        positions = np.minimum(places.astype(int), length - 1)
        times = new_length // length
        if np.array_equal(positions, np.arange(length).repeat(times)):
            x = jnp.repeat(x, times, axis)
        else:
            x = jnp.take(x, positions, axis, mode="clip")
    return x


def _places(resize: _Resize, align_corners: bool) -> np.ndarray:
    """Where the new entries lie among the old."""
    if align_corners:
        return np.linspace(0, resize.length - 1, resize.new_length)
    return (np.arange(resize.new_length) + 0.5) * resize.step - 0.5


def _linear_taps(places: AnyArray) -> list[_Tap]:
    left = places // 1
    return [_Tap(left, 1 - (places - left)), _Tap(left + 1, places - left)]


def _cubic_taps(places: AnyArray) -> list[_Tap]:
    def near(distance: AnyArray) -> AnyArray:
        return (_CUBIC_A + 2) * distance**3 - (_CUBIC_A + 3) * distance**2 + 1

    def far(distance: AnyArray) -> AnyArray:
        return _CUBIC_A * (distance**3 - 5 * distance**2 + 8 * distance - 4)

    left = places // 1
    past = places - left
    weights = far(1 + past), near(past), near(1 - past), far(2 - past)
    return [_Tap(left + shift, weight) for shift, weight in enumerate(weights, -1)]


def interpolate(
    taps: Callable[[AnyArray], list[_Tap]],
    x: Array,
    output_size: Ints | None,
    align_corners: bool,
    scale_factors: Sequence[float] | None,
) -> Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise NotCovered(f"{x.dtype} images, which PyTorch rounds in its own way (cast to float)")
    for resize in _resizes(x, output_size, scale_factors, shortcuts=() if align_corners else (1,)):
        terms = [_weighted(x, resize.axis, tap) for tap in taps(_places(resize, align_corners))]
        x = functools.reduce(jnp.add, terms)
    return x


def _weighted(x: Array, axis: int, tap: _Tap) -> Array:
    positions = np.clip(tap.position, 0, x.shape[axis] - 1).astype(int)
    weights = along(jnp.asarray(tap.weight, jnp.result_type(x, jnp.float32)), axis, x.ndim)
    return weights * jnp.take(x, positions, axis, mode="clip")


@implements("grid_sampler_2d", "grid_sampler_3d", promotes=True)
def grid_sample(
    x: Array, grid: Array, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Array:
    """The last axis of `grid` holds a place from -1 to 1 for each spatial axis, the last first."""
    mode = ("linear", "nearest", "cubic")[interpolation_mode]
    padding = ("zeros", "border", "reflection")[padding_mode]
    margin = 0.0 if align_corners else 0.5  # From the outermost entries to -1 and 1.

    def taps_along(unit: Array, length: int) -> list[_Tap]:
        span = length - 1 + 2 * margin

        def padded(places: AnyArray) -> AnyArray:
            if padding == "reflection" and span:
                places = span - jnp.abs((places + margin) % (2 * span) - span) - margin
            return places if padding == "zeros" else jnp.clip(places, 0, length - 1)

        places = (unit + 1) * (span / 2) - margin
        if mode == "cubic":  # Only this mode pads each tap, and not the place.
            return [_Tap(padded(tap.position), tap.weight) for tap in _cubic_taps(places)]
        if mode == "nearest":
            return [_Tap(jnp.round(padded(places)), jnp.ones_like(places))]
        return _linear_taps(padded(places))

    def sample(image: Array, units: Array) -> Array:
        def term(taps: tuple[_Tap, ...]) -> Array:
            entries = image.at[:, *(tap.position.astype(int) for tap in taps)]
            values = entries.get(mode="fill", fill_value=0, wrap_negative_indices=False)
            return values * functools.reduce(jnp.multiply, [tap.weight for tap in taps])[None]

        by_axis = map(taps_along, jnp.unstack(units, axis=-1)[::-1], image.shape[1:])
        return functools.reduce(jnp.add, map(term, itertools.product(*by_axis)))

    return jax.vmap(sample)(x, grid)


for _n in (1, 2, 3):
    implements(f"max_pool{_n}d")(functools.partial(max_pool, _n))
    implements(f"max_pool{_n}d_with_indices")(functools.partial(max_pool_with_indices, _n))
    implements(f"adaptive_max_pool{_n}d")(functools.partial(adaptive_max_pool, _n))
    implements(f"avg_pool{_n}d", promotes=True)(functools.partial(average_pool, _n))
    implements(f"adaptive_avg_pool{_n}d", promotes=True)(
        functools.partial(adaptive_average_pool, _n)
    )
    implements(f"upsample_nearest{_n}d.vec")(functools.partial(nearest, 0.0))
    implements(f"_upsample_nearest_exact{_n}d.vec")(functools.partial(nearest, 0.5))
for _mode in ("linear1d", "bilinear2d", "trilinear3d"):
    implements(f"upsample_{_mode}.vec", promotes=True)(functools.partial(interpolate, _linear_taps))
implements("upsample_bicubic2d.vec", promotes=True)(functools.partial(interpolate, _cubic_taps))

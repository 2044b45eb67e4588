"""`interpolate`: nearest, linear and cubic, one axis at a time."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mcbn_jax.adapters._torch.operators.registry import Ints, NotCovered, along, implements

_CUBIC_A = -0.75  # PyTorch's choice of the parameter in Keys's kernel.


class _Resize(NamedTuple):
    """One axis, from `length` entries to `new_length`, which lie `step` old entries apart."""

    axis: int
    length: int
    new_length: int
    step: float


class _Tap(NamedTuple):
    """For each new entry, one old entry that it is made from, and that entry's weight."""

    position: np.ndarray
    weight: np.ndarray


def _resizes(
    x: Array, output_size: Ints | None, scale_factors: Sequence[float] | None
) -> Iterator[_Resize]:
    """A scale factor sets the step itself, even where the new length is rounded down."""
    for axis, new_length in enumerate(output_size or (), 2):
        yield _Resize(axis, x.shape[axis], new_length, x.shape[axis] / new_length)
    for axis, factor in enumerate(scale_factors or (), 2):
        length, new_length = x.shape[axis], int(x.shape[axis] * factor)
        if new_length != length * factor and new_length in (length, 2 * length) and length > 1:
            raise NotCovered(
                f"scale_factor={factor} on {length} entries, which some of PyTorch's kernels take "
                f"for {new_length // length} and others do not (pass size= instead)"
            )
        yield _Resize(axis, length, new_length, 1 / factor)


def nearest(
    offset: float, x: Array, output_size: Ints | None, scale_factors: Sequence[float] | None
) -> Array:
    """`offset` is 0 for the mode `nearest`, and a half for `nearest-exact`."""
    for axis, length, new_length, step in _resizes(x, output_size, scale_factors):
        # In float32, since PyTorch's rounding decides which entry is nearest.
        places = (np.arange(new_length, dtype=np.float32) + offset) * np.float32(step)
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


def _linear_taps(resize: _Resize, align_corners: bool) -> list[_Tap]:
    places = np.maximum(_places(resize, align_corners), 0)
    left = np.floor(places)
    return [_Tap(left, 1 - (places - left)), _Tap(left + 1, places - left)]


def _cubic_taps(resize: _Resize, align_corners: bool) -> list[_Tap]:
    places = _places(resize, align_corners)
    positions = [np.floor(places) + shift for shift in (-1, 0, 1, 2)]
    return [_Tap(position, _cubic_kernel(np.abs(places - position))) for position in positions]


def _cubic_kernel(distance: np.ndarray) -> np.ndarray:
    near = (_CUBIC_A + 2) * distance**3 - (_CUBIC_A + 3) * distance**2 + 1
    far = _CUBIC_A * (distance**3 - 5 * distance**2 + 8 * distance - 4)
    return np.where(distance <= 1, near, far)


def interpolate(
    taps: Callable[[_Resize, bool], list[_Tap]],
    x: Array,
    output_size: Ints | None,
    align_corners: bool,
    scale_factors: Sequence[float] | None,
) -> Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise NotCovered(f"{x.dtype} images, which PyTorch rounds in its own way (cast to float)")
    for resize in _resizes(x, output_size, scale_factors):
        terms = [_weighted(x, resize.axis, tap) for tap in taps(resize, align_corners)]
        x = functools.reduce(jnp.add, terms)
    return x


def _weighted(x: Array, axis: int, tap: _Tap) -> Array:
    positions = np.clip(tap.position, 0, x.shape[axis] - 1).astype(int)
    weights = along(jnp.asarray(tap.weight, jnp.result_type(x, jnp.float32)), axis, x.ndim)
    return weights * jnp.take(x, positions, axis, mode="clip")


for _n in (1, 2, 3):
    implements(f"upsample_nearest{_n}d.vec")(functools.partial(nearest, 0.0))
    implements(f"_upsample_nearest_exact{_n}d.vec")(functools.partial(nearest, 0.5))
for _mode in ("linear1d", "bilinear2d", "trilinear3d"):
    implements(f"upsample_{_mode}.vec", promotes=True)(functools.partial(interpolate, _linear_taps))
implements("upsample_bicubic2d.vec", promotes=True)(functools.partial(interpolate, _cubic_taps))

"""Padding in its four modes. A negative width crops."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mcbn_jax.adapters._torch.operators.registry import Ints, implements

_NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@implements("constant_pad_nd")
def pad_with_constant(x: Array, pad: Ints, value: float = 0) -> Array:
    edges = [(before, after, 0) for before, after in _by_axis(pad, x.ndim)]
    return jax.lax.pad(x, jnp.asarray(value, x.dtype), edges)


@implements("pad")
def pad_in_any_mode(
    x: Array, pad: Ints, mode: str = "constant", value: float | None = None
) -> Array:
    if mode == "constant":
        return pad_with_constant(x, pad, value or 0)
    added = _by_axis([max(width, 0) for width in pad], x.ndim)
    cropped = [min(width, 0) for width in pad]
    if mode == "circular":  # Only this mode crops first.
        return jnp.pad(pad_with_constant(x, cropped), added, _NUMPY_MODES[mode])
    return pad_with_constant(jnp.pad(x, added, _NUMPY_MODES[mode]), cropped)


def _by_axis(pad: Ints, ndim: int) -> list[tuple[int, int]]:
    """PyTorch lists the widths in pairs, from the last axis backwards."""
    pairs = list(zip(pad[::2], pad[1::2], strict=True))
    return [(0, 0)] * (ndim - len(pairs)) + pairs[::-1]

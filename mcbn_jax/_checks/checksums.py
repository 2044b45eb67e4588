"""Telling the draws and the weights that something was fitted for from any others."""

import math
import weakref
import zlib
from collections.abc import Callable, Hashable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt32

from mcbn_jax._base.jax_internals import is_eager
from mcbn_jax._base.pytrees import is_concrete, unsharded
from mcbn_jax._base.types import AnyArray, Params
from mcbn_jax._checks.stats import as_draws
from mcbn_jax._math.moments import EPSILON
from mcbn_jax.network import Stats

_Unary: TypeAlias = Callable[[Array], Array]

_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))  # Its multiples never repeat.
_TOLERANCE = 1e-4  # Of a checksum. Two random draws differ by about 0.1.

# The draws that each owner last accepted. Device arrays cannot change, so one check will do.
_ACCEPTED = weakref.WeakKeyDictionary[Hashable, list[weakref.ref[Array]]]()
_CRCS: dict[int, int] = {}  # By the `id` of a JAX array, for as long as it lives.


def are_its_draws(
    owner: Hashable, wanted: Float[AnyArray, "T 2"], stats: Stats
) -> Bool[AnyArray, ""]:
    """Whether the draws have the `checksums` that `owner` holds."""
    arrays = jax.tree.leaves(stats)
    if _are_the_same(_ACCEPTED.get(owner, []), arrays):
        return np.asarray(True)
    stats, count = as_draws(stats)
    matches = _match(stats, wanted) if count == len(wanted) else np.asarray(False)
    if is_concrete(matches) and matches and all(isinstance(each, jax.Array) for each in arrays):
        _ACCEPTED[owner] = list(map(weakref.ref, arrays))
    return matches


def _are_the_same(known: list[weakref.ref[Array]], arrays: list[AnyArray]) -> bool:
    if not known or len(known) != len(arrays):
        return False
    return all(reference() is array for reference, array in zip(known, arrays, strict=True))


@jax.jit
def checksums(stats: Stats) -> Float[Array, "T 2"]:
    """Two numbers that tell each draw from any other, and that no platform's rounding moves much.

    A TPU's logarithm is off by more than draws may differ, so they come from arithmetic alone.
    """
    return _mixed(stats, _sqrt, _log, _arcsinh)


@jax.jit
def _match(stats: Stats, wanted: Float[Array, "T 2"]) -> Bool[Array, ""]:
    """Files of version 2 hold what the functions of their own platform gave."""
    both = jnp.stack([checksums(stats), _mixed(stats, jnp.sqrt, jnp.log, jnp.arcsinh)])
    return (jnp.abs(both - wanted[None]) <= _TOLERANCE).all((1, 2)).any()


def _mixed(stats: Stats, sqrt: _Unary, log: _Unary, arcsinh: _Unary) -> Float[Array, "T 2"]:
    """Fixed mixtures of each unit's mean and variance, on scales that are free of units."""
    layers = jax.lax.stop_gradient(unsharded([stats[path] for path in sorted(stats)]))
    means = jnp.concatenate([each.mean.reshape(len(each.mean), -1) for each in layers], axis=1)
    var = jnp.concatenate([each.var.reshape(len(each.var), -1) for each in layers], axis=1)
    var += EPSILON
    num_units = means.shape[1]
    signs = np.cos(_GOLDEN_ANGLE * np.arange(num_units) ** 2) / math.sqrt(num_units)
    parts = jnp.stack([arcsinh(means / sqrt(var)), log(var)], axis=1)
    return jnp.matmul(parts, signs.astype(parts.dtype), precision="highest")


def _sqrt(x: Array) -> Array:
    """The platform's, after a step of Newton's method, which squares its error."""
    root = jnp.sqrt(x)
    return (root + x / root) / 2


def _log(x: Array) -> Array:
    """By `log m = 2 (z + z³/3 + ...)` for the mantissa m, where `|z| = |m - 1| / (m + 1) ≤ 1/3`."""
    mantissa, exponent = jnp.frexp(x)
    z = (mantissa - 1) / (mantissa + 1)
    series = sum(z**power / power for power in range(1, 17, 2))
    return 2 * series + math.log(2) * exponent.astype(x.dtype)


def _arcsinh(x: Array) -> Array:
    scale = jnp.maximum(jnp.abs(x), 1)  # So that no square overflows.
    return jnp.sign(x) * _log(jnp.abs(x) + scale * _sqrt((x / scale) ** 2 + (1 / scale) ** 2))


def are_its_weights(
    its_checksum: UInt32[AnyArray, ""], its_crc: UInt32[AnyArray, ""] | None, params: Params
) -> Bool[AnyArray, ""]:
    """By `crc` in an eager call, and else by `checksum`."""
    if its_crc is not None and is_eager() and is_concrete(its_crc, params):
        return np.asarray(crc(params) == jax.device_get(its_crc))
    return checksum(params) == its_checksum


def _weights(params: Params) -> list[AnyArray]:
    """The arrays of `params`. Like a file's fingerprint, it leaves out random state."""
    arrays = (
        leaf if hasattr(leaf, "dtype") else np.array(leaf) for leaf in jax.tree.leaves(params)
    )
    numbers = (leaf for leaf in arrays if not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))
    return [leaf for leaf in numbers if leaf.dtype != jnp.uint32]


def crc(params: Params) -> UInt32[np.ndarray, ""]:
    """Tells weights apart by every value. A JAX array cannot change, so it is read only once."""

    def of(array: AnyArray) -> int:
        if id(array) in _CRCS:
            return _CRCS[id(array)]
        found = zlib.crc32(np.ascontiguousarray(jax.device_get(array).real, np.float32).data)
        if isinstance(array, jax.Array):
            _CRCS[id(array)] = found
            weakref.finalize(array, _CRCS.pop, id(array), None)
        return found

    return np.array(
        zlib.crc32(np.array(list(map(of, _weights(params))), np.uint32).data), np.uint32
    )


@jax.jit
def checksum(params: Params) -> UInt32[Array, ""]:
    """Tells weights apart inside a compiled call, by about 64 evenly spaced values of each array.

    Training changes nearly all of them. It is exact on any hardware.
    """
    samples: list[AnyArray] = [jnp.zeros(1, jnp.float32)]
    for leaf in _weights(unsharded(params)):
        stride = (leaf.size // 64) | 1  # An even one might stay in one column.
        samples.append(leaf.reshape(-1)[::stride].real.astype(jnp.float32))
    bits = jax.lax.bitcast_convert_type(jnp.concatenate(samples), jnp.uint32)
    odd_factors = 2 * jnp.arange(len(bits), dtype=jnp.uint32) + 1
    # Without the shift, an even number of flipped signs would cancel.
    return ((bits ^ (bits >> 16)) * odd_factors).sum(dtype=jnp.uint32)

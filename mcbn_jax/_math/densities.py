"""Every score's formula, element by element, finite in value and gradient wherever it can be.

Given NumPy arrays, a score computes on the host in their precision, and compiles nothing.
"""

import math
from types import ModuleType
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import special

from mcbn_jax._base.types import AnyArray

_Array = TypeVar("_Array", bound=AnyArray)


def namespace(*arrays: AnyArray) -> ModuleType:
    """`jax.numpy` if any of the arrays is JAX's, and otherwise NumPy."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def safe_sqrt(x: _Array) -> _Array:
    """A square root whose gradient at 0 is 0."""
    xp = namespace(x)
    return xp.where(x == 0, 0, xp.sqrt(xp.where(x == 0, 1, x)))


def binary_unit(size: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The largest power of 2 up to `size`, or 1 where that is 0 or not finite.

    Dividing by it changes no digit, and brings values to where their squares stay in range.
    """
    size = jax.lax.stop_gradient(size)
    size = jnp.where(jnp.isfinite(size) & (size > 0), size, 1)
    fraction, _ = jnp.frexp(size)  # From 1/2 up to 1.
    return size / (2 * fraction)


class Losses(NamedTuple, Generic[_Array]):
    """Each element's loss, and its derivative in the log of the variance."""

    values: _Array
    slopes: _Array


def normal_losses(error: _Array, var: AnyArray, objective: str) -> Losses[_Array]:
    """The `"nll"` or the `"crps"` of a normal distribution whose variance is positive."""
    xp = namespace(error, var)
    std = xp.sqrt(var)
    z = error / std  # The square of the error itself may be out of range.
    if objective == "nll":
        return Losses(0.5 * (z**2 + xp.log(var) + math.log(2 * math.pi)), 0.5 * (1 - z**2))
    erf = special.erf if xp is np else jax.lax.erf
    spread = std * (math.sqrt(2 / math.pi) * xp.exp(-0.5 * z**2) - 1 / math.sqrt(math.pi))
    return Losses(error * erf(z / math.sqrt(2)) + spread, 0.5 * spread)


def normal_log_density(error: _Array, var: AnyArray) -> _Array:
    """The log density of a normal distribution, which at a variance of 0 is a point mass."""
    xp = namespace(error, var)
    nll = normal_losses(error, xp.where(var == 0, 1, var), "nll").values
    point_mass = xp.where(error == 0, math.inf, -math.inf)
    return xp.where((var == 0) & ~xp.isnan(error), point_mass, -nll)


def normal_crps(error: _Array, var: AnyArray) -> _Array:
    """The CRPS of a normal distribution, which at a variance of 0 is the absolute error."""
    xp = namespace(error, var)
    crps = normal_losses(error, xp.where(var == 0, 1, var), "crps").values
    return xp.where(var == 0, xp.abs(error), crps)


def mixture_log_density(error: Float[Array, "T ..."], var: Array) -> Float[Array, "..."]:
    """The log density of an equal mixture of normals, given each one's error and variance."""
    return jax.nn.logsumexp(normal_log_density(error, var), axis=0) - math.log(len(error))


def entropy(log_probs: _Array) -> _Array:
    """The entropy over the last axis, in nats."""
    xp = namespace(log_probs)
    finite = xp.where(xp.isneginf(log_probs), 0, log_probs)
    return 0.0 - (xp.exp(log_probs) * finite).sum(-1)


def pick(values: _Array, labels: AnyArray) -> _Array:
    """Each label's entry on the last axis, or NaN for a label past its end."""
    xp, last = namespace(values, labels), values.shape[-1] - 1
    picked = xp.take_along_axis(values, xp.minimum(labels, last)[..., None], -1)
    return xp.where(labels > last, math.nan, picked[..., 0])


def hits(log_probs: _Array, labels: AnyArray) -> _Array:
    """1 where the most probable label is right, 0 where not, and NaN where that is unknown."""
    xp = namespace(log_probs, labels)
    is_unknown = xp.isnan(log_probs).any(-1) | (labels >= log_probs.shape[-1])
    is_right = log_probs.argmax(-1) == labels
    return xp.where(is_unknown, math.nan, is_right.astype(log_probs.dtype))


def brier(log_probs: _Array, labels: AnyArray, *, is_binary: bool) -> _Array:
    """`Σ_c (p_c - [label = c])²`. A binary label counts only one of its two equal terms."""
    xp = namespace(log_probs, labels)
    missing = xp.expm1(pick(log_probs, labels)) ** 2
    if is_binary:
        return missing
    classes = xp.broadcast_to(xp.arange(log_probs.shape[-1]), log_probs.shape)
    return missing + xp.where(classes == labels[..., None], 0, xp.exp(2 * log_probs)).sum(-1)

"""Elementwise scores of distributions, finite in value and gradient wherever they can be."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def safe_sqrt(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """A square root whose gradient at 0 is 0. NumPy computes it for an array of its own."""
    xp = x.__array_namespace__()
    return xp.where(x == 0, 0, xp.sqrt(xp.where(x == 0, 1, x)))


def normal_log_density(error: Float[Array, "..."], var: Float[Array, "..."]) -> Float[Array, "..."]:
    safe = jnp.where(var == 0, 1, var)
    z = error / jnp.sqrt(safe)  # The square of the error itself may be out of range.
    density = -0.5 * (z**2 + jnp.log(safe) + math.log(2 * math.pi))
    point_mass = jnp.where(error == 0, jnp.inf, -jnp.inf * jax.lax.stop_gradient(jnp.abs(error)))
    return jnp.where(var == 0, point_mass, density)


def normal_crps(error: Float[Array, "..."], var: Float[Array, "..."]) -> Float[Array, "..."]:
    std = jnp.sqrt(jnp.where(var == 0, 1, var))
    z = error / std
    spread = math.sqrt(2 / math.pi) * jnp.exp(-0.5 * z**2) - 1 / math.sqrt(math.pi)
    crps = error * jax.lax.erf(z / math.sqrt(2)) + std * spread
    return jnp.where(var == 0, jnp.abs(error), crps)


def mixture_log_density(error: Float[Array, "T ..."], var: Array) -> Float[Array, "..."]:
    """Of an equal mixture of normals, given each component's error and variance."""
    return jax.nn.logsumexp(normal_log_density(error, var), axis=0) - math.log(len(error))


def entropy(log_probs: Float[Array, "... C"]) -> Float[Array, "..."]:
    """NumPy computes it for an array of its own."""
    xp = log_probs.__array_namespace__()
    finite = xp.where(xp.isneginf(log_probs), 0, log_probs)
    return 0.0 - (xp.exp(log_probs) * finite).sum(-1)


def binary_unit(size: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The largest power of 2 up to `size`, or 1 where that is 0 or not finite.

    Dividing by it changes no digit, and brings values to where their squares stay in range.
    """
    size = jax.lax.stop_gradient(size)
    size = jnp.where(jnp.isfinite(size) & (size > 0), size, 1)
    fraction, _ = jnp.frexp(size)  # From 1/2 up to 1.
    return size / (2 * fraction)

"""Activations. PyTorch decomposes the others into these and arithmetic."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mcbn_jax.adapters._torch.operators.registry import NotCovered, implements

implements("relu")(jax.nn.relu)
implements("tanh", promotes=True)(jnp.tanh)
implements("sigmoid", promotes=True)(jax.nn.sigmoid)
implements("silu", promotes=True)(jax.nn.silu)
implements("mish", promotes=True)(jax.nn.mish)
implements("log_sigmoid", promotes=True)(jax.nn.log_sigmoid)
implements("hardsigmoid", promotes=True)(jax.nn.hard_sigmoid)
implements("hardswish", promotes=True)(jax.nn.hard_swish)


@implements("hardtanh")
def hardtanh(x: Array, min_val: float = -1, max_val: float = 1) -> Array:
    return jnp.clip(x, min_val, max_val)


@implements("leaky_relu", promotes=True)
def leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    return jax.nn.leaky_relu(x, negative_slope)


@implements("rrelu_with_noise_functional", promotes=True)
def randomized_leaky_relu(
    x: Array, noise: Array, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> tuple[Array, Array]:
    if training:
        raise NotCovered("training=True, which is random")
    return jax.nn.leaky_relu(x, (lower + upper) / 2), noise


@implements("elu", promotes=True)
def elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    negative_part = jnp.where(x > 0, 0, x)  # Or the unused branch overflows, and its gradient too.
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(input_scale * negative_part))


@implements("gelu", promotes=True)
def gelu(x: Array, approximate: str = "none") -> Array:
    return jax.nn.gelu(x, approximate=approximate == "tanh")


@implements("softplus", promotes=True)
def softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    return jnp.where(beta * x > threshold, x, jax.nn.softplus(beta * x) / beta)


@implements("_softmax", promotes=True)
def softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    return jax.nn.softmax(x, dim)


@implements("_log_softmax", promotes=True)
def log_softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    return jax.nn.log_softmax(x, dim)

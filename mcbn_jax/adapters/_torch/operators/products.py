"""Matrix products. They are the model's own, so they have JAX's default precision."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mcbn_jax.adapters._torch.operators.registry import implements

implements("mm", "bmm")(jnp.matmul)


@implements("linear")
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    y = jnp.inner(x, weight)
    return y if bias is None else y + jax.lax.broadcast_to_rank(bias, y.ndim)


@implements("addmm")
def add_product(x: Array, mat1: Array, mat2: Array, beta: float = 1, alpha: float = 1) -> Array:
    product = alpha * (mat1 @ mat2)
    return product if beta == 0 else product + beta * jax.lax.broadcast_to_rank(x, 2)

"""Choosing draws whose outputs have the pool's mean and variance."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mcbn_jax._base.types import Samples
from mcbn_jax._engine.passes import Passes
from mcbn_jax._math.densities import binary_unit
from mcbn_jax._math.moments import Moments
from mcbn_jax.thinning._search import MAX_ELEMENTS, Choice, check_pool, exchange


def by_moments(passes: Passes, count: int, budget: int) -> Choice:
    size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(passes.row))
    kept = min(size, MAX_ELEMENTS // passes.num_rows)
    check_pool(passes.num_draws, passes.num_rows * kept, budget)
    rng = np.random.default_rng(0)
    elements = np.stack([rng.choice(size, kept, replace=False) for _ in range(passes.num_rows)])

    def select(outputs: Samples, elements: Int[Array, "N E"]) -> Array:
        flat = jnp.concatenate([y.reshape(*y.shape[:2], -1) for y in jax.tree.leaves(outputs)], -1)
        return jnp.take_along_axis(flat, elements[None], -1).astype(float)

    outputs = jax.lax.stop_gradient(passes.stack(select, jnp.asarray(elements)))
    chosen = _herd(_features(outputs.reshape(len(outputs), -1)), count)
    return Choice(chosen, is_finite=~jnp.isnan(outputs).any())


def _features(outputs: Float[Array, "T E"]) -> Float[Array, "T F"]:
    """A subset's mean feature is its error in each mean and each standard deviation, in stds."""
    outputs = jnp.where(jnp.isfinite(outputs).all(0, keepdims=True), outputs, 0)  # Masked logits.
    outputs /= binary_unit(jnp.abs(outputs).max(0, keepdims=True))
    moments = Moments.of(outputs, None)
    varies = (moments.var > 0)[None]
    z = (outputs - moments.mean[None]) / jnp.sqrt(jnp.where(varies, moments.var[None], 1))
    return jnp.concatenate([z / 4, jnp.where(varies, z**2 - 1, 0) / 2], axis=1)


def _herd(features: Float[Array, "T F"], count: int) -> Int[Array, " count"]:
    """Rows whose sum is near 0."""
    pool = len(features)
    norms = (features**2).sum(1)

    def costs(others: Int[Array, " count"]) -> Float[Array, " T"]:
        total = features.at[others].get(mode="fill", fill_value=0).sum(0)
        return norms + 2 * jnp.matmul(features, total, precision="highest")

    return exchange(costs, jnp.full(count, pool, int), pool)

"""The form in which statistics are compared."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from mcbn_jax.network import LayerStats

EPSILON = 1e-5
"""Batch normalization adds about this to a variance, so a unit that varies less counts as dead."""


def features(layer: LayerStats) -> Float[Array, "T F"]:
    """Each unit's mean, and then each unit's log standard deviation, for each draw."""
    shape = (len(layer.mean), -1)
    log_std = 0.5 * jnp.log(layer.var + EPSILON)
    return jnp.concatenate([layer.mean.reshape(shape), log_std.reshape(shape)], axis=-1)

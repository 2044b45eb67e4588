"""Scoring a batch by the directions in which its rows deviate, where each has its own statistics.

A batch's own variances are ruled by its few most contrasted rows. Directions give every row the
same weight, and so show a mild shift of all of them about twice as often. This is the spatial sign
test, in the row metric's units.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mcbn_jax._base.types import AnyArray
from mcbn_jax.network import Stats
from mcbn_jax.shift._metric import Metric, whitened


class LayerPool(NamedTuple):
    """The usual law of a batch's mean direction in one layer.

    Attributes:
        center: The mean direction of usual rows.
        location: The mean of `log_distance` over batches of other rows.
        spread: Its standard deviation there.
    """

    center: Float[AnyArray, " F"]
    location: Float[AnyArray, ""]
    spread: Float[AnyArray, ""]


@jax.jit
def directions(metric: Metric, stats: Stats) -> dict[str, Float[Array, "N F"]]:
    """Each row's whitened deviation, shortened to just under unit length."""

    def shortened(deviations: Float[Array, "N F"]) -> Float[Array, "N F"]:
        squared = (deviations**2).sum(-1, keepdims=True)
        return jnp.where(jnp.isfinite(squared), deviations / jnp.sqrt(1 + squared), jnp.nan)

    return {path: shortened(whitened(layer, stats[path])) for path, layer in metric.items()}


@jax.jit
def log_distance(
    center: Float[AnyArray, " F"], means: Float[AnyArray, "T F"], batch_size: int
) -> Float[Array, " T"]:
    """`log(1 + d²)`, where d² is about F for usual batches, and infinite after an overflow."""
    squared = batch_size * len(center) * ((means - center[None]) ** 2).sum(-1)
    return jnp.log1p(jnp.where(jnp.isnan(squared), jnp.inf, squared))


@jax.jit
def pooled_scores(
    pools: dict[str, LayerPool], means: dict[str, Float[AnyArray, "T F"]], batch_size: int
) -> dict[str, Float[Array, " T"]]:
    """Each layer's standardized log distance, for the mean directions of T batches."""
    return {
        path: (log_distance(pool.center, means[path], batch_size) - pool.location) / pool.spread
        for path, pool in pools.items()
    }

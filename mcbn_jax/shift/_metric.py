"""How far statistics lie from the usual ones: a Mahalanobis distance in each layer."""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mcbn_jax._base.types import AnyArray
from mcbn_jax.network import LayerStats, Stats
from mcbn_jax.shift._features import features

_SHARPNESS = 2  # Of the soft maximum over the layers. Saved monitors rely on it.


class LayerMetric(NamedTuple):
    """The usual law of one layer's F features: R principal directions, and all the others.

    It covers all the features, or only their first half: the means.

    Attributes:
        center: Each feature's mean.
        scale: Each feature's standard deviation. The fields below are in these units.
        basis: The principal directions, as orthonormal columns. A column may be zero.
        variances: The variance along each.
        residual: The variance along any other direction.
        location: The mean of `log_distance` on rows that the fields above did not see.
        spread: Its standard deviation there.
    """

    center: Float[AnyArray, " F"]
    scale: Float[AnyArray, " F"]
    basis: Float[AnyArray, "F R"]
    variances: Float[AnyArray, " R"]
    residual: Float[AnyArray, ""]
    location: Float[AnyArray, ""]
    spread: Float[AnyArray, ""]


Metric: TypeAlias = dict[str, LayerMetric]


def whitened(metric: LayerMetric, layer: LayerStats) -> Float[Array, "T F"]:
    """The deviations of T sets of statistics, in units in which the usual covariance is I."""
    covered = features(layer)[:, : len(metric.center)]
    deviations = (covered - metric.center[None]) / metric.scale[None]
    along = jnp.matmul(deviations, metric.basis, precision="highest")
    unit = 1 / jnp.sqrt(metric.residual)
    # All is scaled as the residual is, and the principal directions are then put right.
    corrections = along * (1 / jnp.sqrt(metric.variances) - unit)[None]
    return unit * deviations + jnp.matmul(corrections, metric.basis.T, precision="highest")


def log_distance(metric: LayerMetric, layer: LayerStats) -> Float[Array, " T"]:
    """`log(1 + d²)` for each of T sets of statistics. It is infinite for those that overflowed."""
    squared = (whitened(metric, layer) ** 2).sum(-1)
    return jnp.log1p(jnp.where(jnp.isnan(squared), jnp.inf, squared))


def layer_scores(metric: Metric, stats: Stats) -> dict[str, Float[Array, " T"]]:
    """Each layer's standardized log distance: about 0 ± 1 for usual statistics."""
    return {
        path: (log_distance(layer, stats[path]) - layer.location) / layer.spread
        for path, layer in metric.items()
    }


def larger_scores(first: Metric, second: Metric, stats: Stats) -> dict[str, Float[Array, " T"]]:
    return jax.tree.map(jnp.maximum, layer_scores(first, stats), layer_scores(second, stats))


def combined(by_layer: dict[str, Float[Array, " T"]]) -> Float[Array, " T"]:
    """A soft maximum: it follows one layer that stands out, or all of them if they rise alike."""
    scores = jnp.stack([by_layer[path] for path in sorted(by_layer)])
    return jax.nn.logsumexp(_SHARPNESS * scores, axis=0) / _SHARPNESS


@jax.jit
def score(metric: Metric, stats: Stats) -> Float[Array, " T"]:
    return combined(layer_scores(metric, stats))

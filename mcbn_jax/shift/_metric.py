"""How far statistics lie from the usual ones: a Mahalanobis distance in each layer, and its rank.

A layer's features are each unit's mean, and then each unit's log standard deviation. Scoring runs
in JAX. Learning runs on the host, in float64.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mcbn_jax._base.types import AnyArray
from mcbn_jax._engine.tiling import MIB
from mcbn_jax._math.moments import EPSILON
from mcbn_jax.network import LayerStats, Stats
from mcbn_jax.storage._codec import stored

TIE = 1e-3
"""Closer scores count as tied, so that rounding cannot lift one above its equals in a reference."""

_SHARPNESS = 2  # Of the soft maximum over the layers. Saved monitors rely on it.
_MAX_RANK = 256
_MAX_BASIS_BYTES = 72 * MIB  # Of all layers together. A monitor holds up to three metrics.
# A feature's scale is at least this share of the numbers that it is computed from. Their rounding
# in float32, 1e-7, then stays far below the smallest standard deviation that a shrinkage leaves.
_LEAST_SCALE = 1e-3
_LEAST_SPREAD = 0.01  # Of the log distance, which does not vary at all in a dead layer.
_NEGLIGIBLE = 1e-9  # A variance in standard units, whose direction float64 no longer resolves.


@stored("layer_metric")
class LayerMetric(NamedTuple):
    """The usual law of one layer's F features: R principal directions, and all the others.

    It covers all the features, or only their first half: the means.

    Attributes:
        center: Each feature's mean.
        scale: Each feature's standard deviation. The fields below are in these units.
        basis: The principal directions, as orthonormal columns. A column may be zero.
        variances: The variance along each.
        residual: The variance along any other direction.
        location: The mean of `log(1 + d²)` on rows that the fields above did not see.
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


def _features(layer: LayerStats) -> Float[Array, "T F"]:
    shape = (len(layer.mean), -1)
    log_std = 0.5 * jnp.log(layer.var + EPSILON)
    return jnp.concatenate([layer.mean.reshape(shape), log_std.reshape(shape)], axis=-1)


def whitened(metric: LayerMetric, layer: LayerStats) -> Float[Array, "T F"]:
    """The deviations of T sets of statistics, in units in which the usual covariance is I."""
    covered = _features(layer)[:, : len(metric.center)]
    deviations = (covered - metric.center[None]) / metric.scale[None]
    along = jnp.matmul(deviations, metric.basis, precision="highest")
    unit = 1 / jnp.sqrt(metric.residual)
    # All is scaled as the residual is, and the principal directions are then put right.
    corrections = along * (1 / jnp.sqrt(metric.variances) - unit)[None]
    return unit * deviations + jnp.matmul(corrections, metric.basis.T, precision="highest")


def log_distance(squared: Float[Array, " T"]) -> Float[Array, " T"]:
    """`log(1 + d²)`. It is infinite for statistics that overflowed."""
    return jnp.log1p(jnp.where(jnp.isnan(squared), jnp.inf, squared))


def layer_scores(metric: Metric, stats: Stats) -> dict[str, Float[Array, " T"]]:
    """Each layer's standardized log distance: about 0 ± 1 for usual statistics."""
    scores = {}
    for path, layer in metric.items():
        squared = (whitened(layer, stats[path]) ** 2).sum(-1)
        scores[path] = (log_distance(squared) - layer.location) / layer.spread
    return scores


def soft_maximum(by_layer: dict[str, Float[Array, " T"]]) -> Float[Array, " T"]:
    """One score, which follows one layer that stands out, or all of them if they rise alike."""
    scores = jnp.stack([by_layer[path] for path in sorted(by_layer)])
    return jax.nn.logsumexp(_SHARPNESS * scores, axis=0) / _SHARPNESS


@jax.jit
def score(metric: Metric, stats: Stats) -> Float[Array, " T"]:
    return soft_maximum(layer_scores(metric, stats))


def p_values(reference: Float[AnyArray, " n"], scores: Float[Array, " N"]) -> Float[Array, " N"]:
    """`(1 + #{reference >= score}) / (1 + n)`, for a sorted reference. NaN stays NaN."""
    num_below = jnp.searchsorted(reference, scores - TIE, side="left")
    p = (1 + len(reference) - num_below).astype(scores.dtype) / (1 + len(reference))
    return jnp.where(jnp.isnan(scores), jnp.nan, p)


def in_float64(layer: LayerStats) -> tuple[Float[np.ndarray, "T U"], Float[np.ndarray, "T U"]]:
    """The means and the variances on the host, with one axis of units."""
    mean, var = (np.asarray(part, np.float64).reshape(len(part), -1) for part in layer)
    return mean, var


class Spectrum(NamedTuple):
    """The principal directions, the variance along each, and the mean variance along the rest."""

    basis: Float[np.ndarray, "F R"]
    variances: Float[np.ndarray, " R"]
    residual: Float[np.ndarray, ""]

    @classmethod
    def of(cls, deviations: Float[np.ndarray, "T F"], rank: int) -> Self:
        """The first `rank` directions, from the smaller product of `deviations` with itself."""
        count, num_features = deviations.shape
        rows = deviations / np.sqrt(count)
        is_wide = num_features > count
        values, vectors = np.linalg.eigh(rows @ rows.T if is_wide else rows.T @ rows)
        values, vectors = values[::-1].clip(0), vectors[:, ::-1][:, :rank]
        variances = values[:rank]
        if is_wide:
            lengths = np.where(variances > _NEGLIGIBLE, np.sqrt(variances), np.inf)
            vectors = rows.T @ vectors / lengths
        return cls(vectors, variances, values[rank:].sum() / max(num_features - rank, 1))

    def shrunk(self, share: float) -> "Spectrum":
        """Moved towards features that are uncorrelated."""
        kept = 1 - share
        return Spectrum(self.basis, kept * self.variances + share, kept * self.residual + share)

    def squares(self, deviations: Float[np.ndarray, "V F"]) -> Float[np.ndarray, "V R+1"]:
        """The squared length along each direction, and last that along all the others."""
        along = deviations @ self.basis
        across = deviations - along @ self.basis.T
        return np.column_stack([along**2, (across**2).sum(-1)])

    def squared_distances(self, squares: Float[np.ndarray, "V R+1"]) -> Float[np.ndarray, " V"]:
        """Mahalanobis distances, from `squares`, which are the same for every shrinkage."""
        return squares @ (1 / np.append(self.variances, self.residual))

    @property
    def log_determinant(self) -> float:
        num_features, rank = self.basis.shape
        return float(np.log(self.variances).sum() + (num_features - rank) * np.log(self.residual))


def ranks(num_features: Mapping[str, int], num_samples: int, itemsize: int) -> dict[str, int]:
    """How many directions each layer keeps."""
    affordable = _MAX_BASIS_BYTES // (itemsize * sum(num_features.values()))
    most = max(1, min(_MAX_RANK, num_samples - 1, affordable))
    return {path: min(count, most) for path, count in num_features.items()}


def learn(learning: Stats, tuning: Stats, *, means_only: bool = False) -> Metric:
    """A metric whose directions come from `learning`, and its shrinkage from other rows."""
    seen, unseen = jax.device_get((_features_by_layer(learning), _features_by_layer(tuning)))
    least = {path: _least_scale(layer) for path, layer in learning.items()}
    if means_only:
        seen, unseen, least = jax.tree.map(_first_half, (seen, unseen, least))
    first = next(iter(seen.values()))
    rank = ranks({path: each.shape[1] for path, each in seen.items()}, len(first), first.itemsize)
    metric = {
        path: _layer_metric(seen[path], unseen[path], least[path], rank[path]) for path in seen
    }
    return jax.device_put(jax.tree.map(lambda leaf: np.asarray(leaf, first.dtype), metric))


@jax.jit
def _features_by_layer(stats: Stats) -> dict[str, Float[Array, "T F"]]:
    return {path: _features(layer) for path, layer in stats.items()}


def _first_half(values: np.ndarray) -> np.ndarray:
    return values[..., : values.shape[-1] // 2]


def _least_scale(layer: LayerStats) -> Float[np.ndarray, " F"]:
    """Each feature's floor. A variance computed as `E[x²] - E[x]²` is as exact as `E[x²]`."""
    mean, var = in_float64(layer)
    variance = var.mean(0) + EPSILON
    mean_square = (mean**2).mean(0) + variance
    return _LEAST_SCALE * np.concatenate([np.sqrt(mean_square), mean_square / variance])


def _layer_metric(
    seen: Float[np.ndarray, "T F"],
    unseen: Float[np.ndarray, "V F"],
    least_scale: Float[np.ndarray, " F"],
    rank: int,
) -> LayerMetric:
    center = seen.mean(0, dtype=np.float64)
    scale = np.maximum(seen.std(0, dtype=np.float64), least_scale)
    spectrum = Spectrum.of((seen - center) / scale, rank)
    squares = spectrum.squares((unseen - center) / scale)

    def loss(candidate: Spectrum) -> float:
        """The negative log-likelihood of a Cauchy law, which a few odd rows do not sway."""
        log_distances = np.log1p(candidate.squared_distances(squares))
        return candidate.log_determinant + (len(center) + 1) * log_distances.mean()

    best = min(map(spectrum.shrunk, np.logspace(-5, 0, 21)), key=loss)
    location, spread = standardization(np.log1p(best.squared_distances(squares)))
    return LayerMetric(center, scale, *best, location, spread)


def standardization(usual: Float[np.ndarray, " V"]) -> tuple[np.ndarray, np.ndarray]:
    """The location and the spread of log distances."""
    spread = max(usual.std(ddof=1), _LEAST_SPREAD)
    return np.asarray(usual.mean()), np.asarray(spread, usual.dtype)

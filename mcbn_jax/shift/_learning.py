"""Learning a `Metric` from usual statistics, on the host and in float64."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from mcbn_jax._engine.tiling import MIB
from mcbn_jax.network import LayerStats, Stats
from mcbn_jax.shift._features import EPSILON, features
from mcbn_jax.shift._metric import LayerMetric, Metric

_MAX_RANK = 256
_MAX_BASIS_BYTES = 72 * MIB  # Of all layers together. A monitor holds up to three metrics.
_SHRINKAGES = np.logspace(-5, 0, 21)
# A feature's scale is at least this share of the numbers that it is computed from. Their rounding
# in float32, 1e-7, then stays far below the smallest standard deviation that a shrinkage leaves.
_LEAST_SCALE = 1e-3
_LEAST_SPREAD = 0.01  # Of the log distance, which does not vary at all in a dead layer.
_NEGLIGIBLE = 1e-9  # A variance in standard units, whose direction float64 no longer resolves.

_features = jax.jit(lambda stats: {path: features(layer) for path, layer in stats.items()})


class _Spectrum(NamedTuple):
    """The principal directions, the variance along each, and the mean variance along the rest."""

    basis: Float[np.ndarray, "F R"]
    variances: Float[np.ndarray, " R"]
    residual: float

    def shrunk(self, share: float) -> "_Spectrum":
        """Moved towards features that are uncorrelated."""
        kept = 1 - share
        return _Spectrum(self.basis, kept * self.variances + share, kept * self.residual + share)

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
    """The directions come from `learning`. `tuning`, of other rows, sets what they overfit."""
    seen, unseen = jax.device_get((_features(learning), _features(tuning)))
    least = {path: _least_scale(layer) for path, layer in learning.items()}
    if means_only:
        seen, unseen, least = jax.tree.map(_first_half, (seen, unseen, least))
    first = next(iter(seen.values()))
    rank = ranks({path: each.shape[1] for path, each in seen.items()}, len(first), first.itemsize)
    metric = {
        path: _layer_metric(seen[path], unseen[path], least[path], rank[path]) for path in seen
    }
    return jax.device_put(jax.tree.map(lambda leaf: np.asarray(leaf, first.dtype), metric))


def _first_half(values: np.ndarray) -> np.ndarray:
    return values[..., : values.shape[-1] // 2]


def _least_scale(layer: LayerStats) -> Float[np.ndarray, " F"]:
    """A variance may be computed as `E[x²] - E[x]²`, so it is as exact as the mean square."""
    mean, var = (np.asarray(part, np.float64).reshape(len(part), -1) for part in layer)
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
    spectrum = _spectrum((seen - center) / scale, rank)

    deviations = (unseen - center) / scale
    along = deviations @ spectrum.basis
    across = ((deviations - along @ spectrum.basis.T) ** 2).sum(-1)

    def log_distances(candidate: _Spectrum) -> Float[np.ndarray, " V"]:
        return np.log1p(along**2 @ (1 / candidate.variances) + across / candidate.residual)

    def loss(candidate: _Spectrum) -> float:
        """The negative log-likelihood of a Cauchy law, which a few odd rows do not sway."""
        return candidate.log_determinant + (len(center) + 1) * log_distances(candidate).mean()

    best = min(map(spectrum.shrunk, _SHRINKAGES), key=loss)
    location, spread = standardization(log_distances(best))
    residual = np.asarray(best.residual)
    return LayerMetric(center, scale, best.basis, best.variances, residual, location, spread)


def standardization(usual: Float[np.ndarray, " V"]) -> tuple[np.ndarray, np.ndarray]:
    """The location and the spread of log distances."""
    spread = max(usual.std(ddof=1), _LEAST_SPREAD)
    return np.asarray(usual.mean()), np.asarray(spread, usual.dtype)


def _spectrum(deviations: Float[np.ndarray, "T F"], rank: int) -> _Spectrum:
    """It decomposes the smaller of the two products of `deviations` with itself."""
    count, num_features = deviations.shape
    rows = deviations / np.sqrt(count)
    is_wide = num_features > count
    values, vectors = np.linalg.eigh(rows @ rows.T if is_wide else rows.T @ rows)
    values, vectors = values[::-1].clip(0), vectors[:, ::-1][:, :rank]
    variances = values[:rank]
    if is_wide:
        lengths = np.where(variances > _NEGLIGIBLE, np.sqrt(variances), np.inf)
        vectors = rows.T @ vectors / lengths
    residual = values[rank:].sum() / max(num_features - rank, 1)
    return _Spectrum(vectors, variances, residual)

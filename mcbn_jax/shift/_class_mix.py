"""Whether a shift is too large for a new mix of classes to explain. It runs on the host.

Rows of one class are usual rows, picked with a probability of 1 / C. So whatever is measured on
them, its mean lies within a squared Mahalanobis distance of C - 1 from the usual one, under the
covariance of single rows. A corruption knows no such bound.
"""

import numpy as np
from jaxtyping import Float

from mcbn_jax.network import LayerStats
from mcbn_jax.shift._evidence import Sizes
from mcbn_jax.shift._features import EPSILON

_FEWEST_CLASSES = 10  # Few classes are seldom equally frequent, so allow for one as rare as this.
# The covariance of T draws overstates the distance. In trials, by less than a share of 48 / T.
_MARGIN_IN_DRAWS = 48
_FEWEST_DRAWS = 32
_SHRINKAGE = 0.1
_ROUNDING = 1e-4
_HELD_OUT_EVERY = 4

_Features = Float[np.ndarray, "T F"]


def is_beyond_any_mix(draws: LayerStats, new: LayerStats, sizes: Sizes, num_classes: int) -> bool:
    """Ask it of early layers. Later ones also show how the earlier were normalized."""
    num_draws = len(draws.mean)
    if num_draws < _FEWEST_DRAWS:
        return False
    bound = max(num_classes, _FEWEST_CLASSES) - 1
    margin = 1 + _MARGIN_IN_DRAWS / num_draws
    return _distance_in_rows(_features(draws), _features(new), sizes) > margin * bound


def _features(layer: LayerStats) -> _Features:
    mean, var = (np.asarray(part, np.float64).reshape(len(part), -1) for part in layer)
    return np.concatenate([mean, np.log(var + EPSILON)], axis=1)


def _distance_in_rows(draws: _Features, new: _Features, sizes: Sizes) -> float:
    """The squared distance, less what chance adds. Held-out draws say how much that is."""
    is_held_out = np.arange(len(draws)) % _HELD_OUT_EVERY == 0
    center, scale = draws.mean(0), draws.std(0) + _ROUNDING
    usual = (draws - center) / scale
    gap = (new.mean(0, keepdims=True) - center) / scale
    distances = _squared_distances(usual[~is_held_out], np.concatenate([gap, usual[is_held_out]]))
    of_gap, of_a_draw = distances[0], distances[1:].mean()
    # Few draws miss directions, which makes every distance too long.
    inflation = max(1, of_a_draw / draws.shape[1])
    return float(of_gap - sizes.chance(len(draws)) * of_a_draw) / inflation / sizes.batch


def _squared_distances(usual: _Features, points: _Features) -> Float[np.ndarray, " T"]:
    """Under the correlations of `usual`, shrunk towards none."""
    _, singular, directions = np.linalg.svd(usual, full_matrices=False)
    variances = (1 - _SHRINKAGE) * singular**2 / len(usual) + _SHRINKAGE
    along = points @ directions.T
    across = points - along @ directions
    return (along**2 / variances).sum(1) + (across**2).sum(1) / _SHRINKAGE

"""How far one layer's statistics should move towards those of new rows. It runs on the host.

The draws are the noise model. A difference that is z times what chance gives, in squares, is
followed by the share `max(0, 1 - z₀ / z)`, where usual rows pass z₀ one time in twenty.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from mcbn_jax.network import LayerStats
from mcbn_jax.shift._features import EPSILON

_FALSE_MOVES = 0.05
# The draws come from finitely many rows, whose own mean is uncertain. Assume this many batches.
_TRAINING_BATCHES = 32
_DRAWS_PER_DIRECTION = 3  # With fewer, the draws cannot tell how much each direction varies.
_ROUNDING = 1e-4  # A spread below this share of a unit's standard deviation may be all rounding.

_Units = Float[np.ndarray, " U"]
_Draws = Float[np.ndarray, "T U"]


class Sizes(NamedTuple):
    """The rows behind one draw, and the number of new rows."""

    batch: int
    new: int

    def chance(self, num_draws: int) -> float:
        """The variance of the new statistics about the draws' average, over that of one draw."""
        return self.batch / self.new + 1 / num_draws + 1 / _TRAINING_BATCHES


class Move(NamedTuple):
    """What to add to the average of a layer's draws.

    Attributes:
        mean: For each unit's mean.
        log_var: For the log of each unit's variance.
        share: The larger of the two, as a share of the way to the new statistics.
    """

    mean: _Units
    log_var: _Units
    share: float

    def limited(self, most: float) -> "Move":
        factor = most / self.share if self.share > most else 1.0
        return Move(factor * self.mean, factor * self.log_var, factor * self.share)


def weigh(draws: LayerStats, new: LayerStats, sizes: Sizes) -> Move:
    """`new` holds batches of the draws' size, or a single smaller one."""
    means, variances, new_means, new_variances = (
        np.asarray(part, np.float64).reshape(len(part), -1) for part in (*draws, *new)
    )
    chance = sizes.chance(len(means))
    usual_var, new_var = variances.mean(0) + EPSILON, new_variances.mean(0) + EPSILON
    # A batch of n rows misses 1 / n of the variance between rows.
    between_rows = np.minimum(sizes.batch * means.var(0), usual_var)
    missed = between_rows * max(0, 1 / sizes.new - 1 / sizes.batch)

    log_variances = np.log(variances + EPSILON)
    log_gap = np.log(new_variances + EPSILON + missed).mean(0) - log_variances.mean(0)
    var_share = _share_by_unit(log_variances - log_variances.mean(0), log_gap, chance)
    log_var_step = var_share * np.log((new_var + missed) / usual_var)

    std = np.sqrt(usual_var)
    mean_gap = (new_means.mean(0) - means.mean(0)) / std
    stretch = np.exp(log_var_step.mean())  # Rows that vary less have a surer mean.
    mean_step = _mean_step((means - means.mean(0)) / std, mean_gap, stretch * chance)

    mean_share = float(np.linalg.norm(mean_step) / (np.linalg.norm(mean_gap) or 1))
    return Move(
        mean=mean_step * std,
        log_var=log_var_step,
        share=max(mean_share, var_share),
    )


def _mean_step(deviations: _Draws, gap: _Units, chance: float) -> _Units:
    """Direction by direction, if the draws vary in few enough of them.

    Redundant sensors hardly ever differ, so a drift of one shows there long before any unit does.
    """
    num_draws = len(deviations)
    _, singular, directions = np.linalg.svd(deviations, full_matrices=False)
    spreads = singular / np.sqrt(num_draws - 1)
    rank = int((spreads > _ROUNDING).sum())
    if not 0 < rank <= num_draws / _DRAWS_PER_DIRECTION:
        return _share_by_unit(deviations, gap, chance) * gap
    directions, spreads = directions[:rank], spreads[:rank]
    along = directions @ gap
    freedom = num_draws - rank
    z = (along / spreads) ** 2 / chance * freedom / (num_draws - 1)
    shares = _share(z, special.fdtri(1, freedom, 1 - _FALSE_MOVES / rank))
    rest = shares == 0
    if rest.any():
        shares[rest] = _share(z[rest].mean(), special.fdtri(rest.sum(), freedom, 1 - _FALSE_MOVES))
    unseen = gap - along @ directions  # Such as a sensor that was constant in training.
    unseen_share = _share(unseen @ unseen / chance, len(gap) * (10 * _ROUNDING) ** 2)
    return (shares * along) @ directions + unseen_share * unseen


def _share_by_unit(deviations: _Draws, gap: _Units, chance: float) -> float:
    """One share for all units. z₀ comes from scoring each draw against the others."""
    num_draws = len(deviations)
    squares = (deviations**2).sum(0)
    left_out = deviations**2 * num_draws / (num_draws - 1)
    own = left_out / ((squares - left_out) / (num_draws - 2) + _ROUNDING**2)
    z = gap**2 / chance / (squares / (num_draws - 1) + _ROUNDING**2)
    return float(_share(z.mean(), max(1, np.quantile(own.mean(1), 1 - _FALSE_MOVES))))


def _share(z: np.ndarray | float, threshold: float) -> np.ndarray:
    return 1 - threshold / np.maximum(z, threshold)

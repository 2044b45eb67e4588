"""How far each layer's statistics should move towards those of new rows. It runs on the host.

The draws are the noise model. A difference that is z times what chance gives, in squares, is
followed by the share `max(0, 1 - z₀ / z)`, where usual rows pass z₀ one time in twenty.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Float
from scipy import special

from mcbn_jax._base.types import AnyArray
from mcbn_jax._math.moments import EPSILON
from mcbn_jax.network import LayerStats, Stats
from mcbn_jax.shift._metric import in_float64

_FALSE_MOVES = 0.05
# The draws come from finitely many rows, whose own mean is uncertain. Assume this many batches.
_TRAINING_BATCHES = 32
_DRAWS_PER_DIRECTION = 3  # With fewer, the draws cannot tell how much each direction varies.
_ROUNDING = 1e-4  # A spread below this share of a unit's standard deviation may be all rounding.
# A step below this share of the standard deviation may be an accelerator's rounding of the weights.
_LEAST_STEP = 0.01
_FEWEST_POSITIONS = 8  # A layer counts as dense if a row gives each unit fewer values.

_Units = Float[np.ndarray, " U"]
_Draws = Float[np.ndarray, "T U"]


class Call(NamedTuple):
    """One call of a layer. Only one in a loop, such as a `scan`, has more than the number 0."""

    path: str
    number: int


def _by_call(part: AnyArray) -> Float[np.ndarray, "T calls U"]:
    """A layer's means or variances. The units are the last axis that is longer than 1."""
    num_units = next((size for size in reversed(part.shape[1:]) if size > 1), 1)
    return np.asarray(part).reshape(len(part), -1, num_units)


def split_calls(stats: Stats, layers: tuple[str, ...]) -> dict[Call, LayerStats]:
    """Each call's statistics, in the order of the pass."""
    parts: Stats = jax.tree.map(_by_call, stats)
    counts = {path: parts[path].mean.shape[1] for path in layers}
    return {
        call: LayerStats(*(part[:, call.number] for part in parts[call.path]))
        for call in _in_order(counts)
    }


def _in_order(counts: dict[str, int]) -> Iterator[Call]:
    """The calls in order. Neighbours with equally many are taken for the body of one loop."""
    for count, neighbours in itertools.groupby(counts, key=counts.__getitem__):
        for number, path in itertools.product(range(count), neighbours):
            yield Call(path, number)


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


Moves: TypeAlias = dict[Call, Move]


def find_moves(
    usual: dict[Call, LayerStats],
    new: dict[Call, LayerStats],
    sizes: Sizes,
    row_sizes: dict[str, int],
) -> Moves:
    """Each call's move, in the order of the pass.

    Behind the first layer, a small batch's statistics are also distorted by its own normalization.
    So there n rows move them by a share of at most 1 - 2 / n, unless the first layer moves further,
    and from a dense layer on not at all.
    """
    moves = {call: _move(usual[call], new[call], sizes) for call in usual}
    if sizes.new >= sizes.batch:
        return moves
    first = next(iter(moves.values()))
    most = max(first.share, 1 - 2 / sizes.new)
    limited = {}
    for call, move in moves.items():
        if row_sizes[call.path] < _FEWEST_POSITIONS * len(move.mean):
            most = 0
        limited[call] = move if move is first else move.limited(most)
    return limited


def _move(draws: LayerStats, new: LayerStats, sizes: Sizes) -> Move:
    """One call's move. `new` holds batches of the draws' size, or a single smaller one."""
    means, variances = in_float64(draws)
    new_means, new_variances = in_float64(new)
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
    """The means' move: direction by direction, if the draws vary in few enough of them.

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
    step: _Units = (shares * along) @ directions + unseen_share * unseen
    return step if (step**2).mean() > _LEAST_STEP**2 else np.zeros_like(step)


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


def squared_length(usual: dict[Call, LayerStats], moves: Moves) -> float:
    """How far all calls move together, with the means in standard deviations."""
    variances = {call: layer.var.mean(0) + EPSILON for call, layer in usual.items()}
    return sum((m.mean**2 / variances[call] + m.log_var**2).mean() for call, m in moves.items())


def may_be_rounding(usual: dict[Call, LayerStats], moves: Moves) -> bool:
    """Whether something moves, but the first layer by no more than a few steps of bfloat16."""
    call, first = next(iter(moves.items()))
    mean, var = in_float64(usual[call])
    is_small = (first.mean**2).mean() < 2**-10 * (mean**2 + var).mean()
    return bool(is_small) and any(move.share > 0 for move in moves.values())


def moved_center(stats: Stats, moves: Moves) -> Stats:
    """The average of the draws after these moves, as one draw."""
    center = jax.tree.map(lambda part: _by_call(part).mean(0), stats)
    for call, move in moves.items():
        mean, var = center[call.path]
        mean[call.number] += move.mean
        var[call.number] += (var[call.number] + EPSILON) * np.expm1(move.log_var)
        var.clip(0, out=var)
    as_draw = jax.tree.map(lambda part, like: part.reshape(1, *like.shape[1:]), center, stats)
    return jax.device_put(as_draw)

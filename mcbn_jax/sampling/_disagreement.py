"""Warning, on the host, when draws disagree with the running statistics by more than chance.

Each sign is a test at a nominal level of one in 10,000. A network's features are correlated, and an
MLP of one input has a single direction to vary in, so no test takes them to be independent.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import AnyArray, Inputs, Params
from mcbn_jax._base.warn import Topic, warn
from mcbn_jax._math.moments import EPSILON
from mcbn_jax.centering import running_stats
from mcbn_jax.network import Network, Stats

_SIGMAS = 3.7  # A normal variable exceeds this once in 10,000 times.
_MOST_DRAWS = 256  # More would add time and no power.
# Running statistics are noisy themselves. At a momentum of 0.9 they have a nineteenth of the
# variance of a training batch, and twice that is allowed for. That batch is taken to have the
# draws' size, or the usual one if that is smaller.
_RUNNING_NOISE = 0.1
_USUAL_BATCH = 32
_VARIANCE_FACTOR = 2  # A variance must be off by this factor, beyond chance.
_HEAVY_TAILS = 1.3  # Activations are not normal, which makes their variances noisier by this much.
_LEAST_OFFSET = 1.5  # In spreads. Ordinary training, with some lag or dropout, leaves up to this.
_LEAST_BATCH = 8  # A smaller one shifts the means of later layers by itself.
_MANY_LAYERS = 16  # With fewer, a few draws lie close together by chance too often.
_LEAST_LIKENESS = 0.2  # The mean cosine from which consecutive batches count as alike.


class Batches(NamedTuple):
    """How the draws were made.

    Attributes:
        size: The rows in each batch.
        num_rows: How many rows they were drawn from. None for a loader, whose order may matter.
    """

    size: int
    num_rows: int | None


class _Layer(NamedTuple):
    """A layer's draws, [T, features], in units in which its running statistics are 0 and 1."""

    path: str
    mean: np.ndarray
    var: np.ndarray


def warn_of_disagreement(
    net: Network, params: Params, x: Inputs, stats: Stats, batches: Batches
) -> None:
    """Does nothing under a trace, or for a model that has never updated its running statistics."""
    if net.running_stats is None or not is_concrete(stats):
        return
    sign = disagreement(stats, running_stats(net, params, x), batches)
    if sign:
        warn(
            f"The draws disagree with the model's running statistics: {sign}. That can cost "
            "accuracy. The likely causes are other preprocessing, augmentation or data than in "
            "training, dropout ahead of a layer, or a sorted loader. Draw from shuffled training "
            "data if you have it, or else use mcbn.recenter(stats, mcbn.running_stats(net, params, "
            "x)). If instead the running statistics lag behind the weights, as after a short "
            "training, the draws are the better of the two.",
            Topic.DRAWS_DISAGREE,
        )


def disagreement(stats: Stats, running: Stats, batches: Batches) -> str | None:
    """The first sign of it, in words."""
    layers = list(_standardized(stats, running))
    if not layers:
        return None
    signs = [_other_means, _other_variances, _small_shared_bias]
    if batches.num_rows is None:
        signs += [_too_much_spread, _alike_neighbours]
    return next(filter(None, (sign(layers, batches) for sign in signs)), None)


def _standardized(stats: Stats, running: Stats) -> Iterator[_Layer]:
    for path in filter(running.__contains__, stats):
        mean, var = (_first_draws(part) for part in stats[path])
        stored_mean, stored_var = (_first_draws(part) for part in running[path])
        is_initial = not stored_mean.any() and np.isin(stored_var, (0, 1)).all()
        is_usable = np.isfinite(stored_mean + stored_var).all() and (stored_var >= 0).all()
        if is_usable and not is_initial and mean.size and mean.shape[1] == stored_mean.shape[1]:
            unit = stored_var + EPSILON
            yield _Layer(path, (mean - stored_mean) / np.sqrt(unit), (var + EPSILON) / unit)


def _first_draws(array: AnyArray) -> np.ndarray:
    first = np.asarray(array)[:_MOST_DRAWS]
    return first.reshape(len(first), -1).astype(np.float64)


def _lasting_noise(batches: Batches) -> float:
    """The variance of an offset that more draws do not reduce, over that of one batch's mean."""
    from_few_rows = batches.size / batches.num_rows if batches.num_rows else 0
    return max(from_few_rows, _RUNNING_NOISE * max(1, batches.size / _USUAL_BATCH))


def _other_means(layers: list[_Layer], batches: Batches) -> str | None:
    """A batch's mean has a variance of at most 1 / size, so this works for a single draw too."""
    for layer in layers:
        off = np.median(np.abs(layer.mean.mean(0)))
        by_chance = (1 / len(layer.mean) + _lasting_noise(batches)) / batches.size
        if off > _SIGMAS * math.sqrt(by_chance):
            return f"the means of layer {layer.path!r} are off by {off:.2g} standard deviations"
    return None


def _other_variances(layers: list[_Layer], batches: Batches) -> str | None:
    # A small batch has a biased variance, and passes rougher activations on to the next layer.
    small_batch = 2 * math.log(batches.size / (batches.size - 1))
    for layer in layers:
        noise = _HEAVY_TAILS * math.sqrt(2 / (batches.size - 1) / len(layer.var))
        off = np.median(np.abs(np.log(np.maximum(layer.var.mean(0), np.finfo(float).tiny))))
        if off > math.log(_VARIANCE_FACTOR) + small_batch + _SIGMAS * noise:
            return f"the variances of layer {layer.path!r} are off by a factor of {np.exp(off):.3g}"
    return None


def _small_shared_bias(layers: list[_Layer], batches: Batches) -> str | None:
    """Means over many pixels vary far less than that bound, so this uses the draws' own spread."""
    # Each layer in units of its own spread, or a few that vary widely would drown the others.
    spreads = [math.sqrt(layer.mean.var(0).mean()) or math.inf for layer in layers]
    scaled = [layer.mean / spread for layer, spread in zip(layers, spreads, strict=True)]
    means = np.concatenate(scaled, axis=1)
    num_draws = len(means)
    # Batches that hold much of the data overlap, and so vary less than fresh ones would.
    fresh = 1 - batches.size / batches.num_rows if batches.num_rows else 1
    deviations = means - means.mean(0)
    fewest = 4 if len(layers) >= _MANY_LAYERS else 6
    if num_draws < fewest or batches.size < _LEAST_BATCH or fresh < 0.5 or not deviations.any():
        return None
    ratio = (means.mean(0) ** 2).sum() / (means.var(0, ddof=1).sum() / fresh)
    directions = _num_directions(deviations)
    from_the_draws = _f_quantile(directions, directions * (num_draws - 1)) / num_draws
    # Dividing by an estimated spread widens a variance by this factor, as in Student's t.
    within = np.median([_num_directions(layer.mean - layer.mean.mean(0)) for layer in layers])
    from_the_draws /= 1 - 2 / (within * (num_draws - 1))
    lasting = _f_quantile(directions, math.inf) * _lasting_noise(batches)
    if ratio > max(from_the_draws + max(lasting, 1), _LEAST_OFFSET**2):
        return f"their average is off by {math.sqrt(ratio):.2g} times their own spread"
    return None


def _too_much_spread(layers: list[_Layer], batches: Batches) -> str | None:
    """The analysis of variance: do batches differ more than the rows within them explain?"""
    num_draws = len(layers[0].mean)
    if num_draws < 2:
        return None
    for layer in layers:
        between = _num_directions(layer.mean - layer.mean.mean(0)) * (num_draws - 1)
        by_chance = _HEAVY_TAILS * _f_quantile(between, num_draws * (batches.size - 1))
        ratio = np.mean(layer.mean.var(0, ddof=1) * (batches.size - 1) / layer.var.mean(0))
        if ratio > by_chance:
            return (
                f"the means of layer {layer.path!r} vary at least {math.sqrt(ratio):.2g} times as "
                "much as those of shuffled batches"
            )
    return None


def _alike_neighbours(layers: list[_Layer], batches: Batches) -> str | None:
    """Of shuffled batches, consecutive ones are no more alike than any other two."""
    means = np.concatenate([layer.mean for layer in layers], axis=1)
    num_draws = len(means)
    deviations = means - means.mean(0)
    lengths = np.linalg.norm(deviations, axis=1, keepdims=True)
    if num_draws < 3 or not lengths.all():
        return None
    cosines = (deviations / lengths) @ (deviations / lengths).T
    any_two = cosines[np.triu_indices(num_draws, 1)]
    likeness = np.diagonal(cosines, 1).mean() - any_two.mean()
    if likeness > max(_LEAST_LIKENESS, _SIGMAS * any_two.std() / math.sqrt(num_draws - 1)):
        return "each batch resembles the one before it, which shuffled batches do not"
    return None


def _num_directions(deviations: np.ndarray) -> float:
    """In how many independent directions the draws vary: `tr(Σ)² / tr(Σ²)` of their covariance.

    Few draws cannot show many directions, so `tr(Σ²)` is estimated without the bias from
    their number. It is then noisy, and is capped at the number of pairs of draws, doubled.
    """
    n = len(deviations) - 1
    gram = deviations @ deviations.T / n
    trace = np.trace(gram)
    if n < 3 or not trace:
        return 1.0
    trace_of_square = ((gram**2).sum() - trace**2 / n) * n**2 / ((n - 1) * (n + 2))
    most = n * (n + 1)
    return float(np.clip(trace**2 / max(trace_of_square, trace**2 / most), 1, most))


def _f_quantile(numerator: float, denominator: float) -> float:
    """The value that F with these degrees of freedom exceeds as seldom as a normal does `_SIGMAS`.

    The cube roots of its two chi-squares are nearly normal, with the variances a and b. With very
    few degrees of freedom that gives no bound, and the result is infinite.
    """
    a, b = 2 / (9 * numerator), 2 / (9 * denominator)
    leading = (1 - b) ** 2 - _SIGMAS**2 * b
    if leading <= 0:
        return math.inf
    half_linear = (1 - a) * (1 - b)
    constant = (1 - a) ** 2 - _SIGMAS**2 * a
    return ((half_linear + math.sqrt(half_linear**2 - leading * constant)) / leading) ** 3

"""Telling, without labels, whether a classifier should follow a shift. It runs on the host.

Rows of a few classes have unusual statistics too, and normalizing by those ruins the accuracy. But
their statistics are the usual ones of the classes that the network sees in them, while those of
corrupted rows are not.
"""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import special

from mcbn_jax._base.identity import Watched
from mcbn_jax._base.pytrees import length, num_bytes, take_rows
from mcbn_jax._base.types import AnyArray, Inputs, Outputs, Params
from mcbn_jax._data.chunks import map_chunks
from mcbn_jax._engine.devices import Options
from mcbn_jax._engine.tiling import MIB, ceil_div, tile_size
from mcbn_jax._math.moments import EPSILON
from mcbn_jax.kernel._predict import predict_padded
from mcbn_jax.kernel._row_stats import outputs_and_row_stats
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._heads import Averaged, as_likelihood
from mcbn_jax.likelihoods._protocol import LikelihoodTree
from mcbn_jax.network import LayerStats, Network, Stats
from mcbn_jax.predictions import ClassificationPrediction
from mcbn_jax.shift._metric import Spectrum, in_float64
from mcbn_jax.shift._model import heads_of
from mcbn_jax.shift._moves import Sizes
from mcbn_jax.storage._codec import stored

_MOST_USUAL_ROWS = 2048
_CHUNK_BYTES = 4 * MIB
_UNITS = 512  # Of all layers together. Units vary together, so more would tell no more.
_MOST_CLASSES = 1024  # Further ones share their places.
# What the classes leave unexplained must exceed this share of the shift, plus this many times what
# chance gives. In trials on five networks, no mix of classes reached that.
_UNEXPLAINED_SHARE = 1 / 3
_TIMES_CHANCE = 2.5
_INFORMATION_KEPT = 0.9


class Objection(enum.Enum):
    """Why not to follow a shift, and what the user can do."""

    CLASSES = (
        "a new mix of classes may explain it, and adapting to that would ruin the accuracy. More "
        "rows tell the two apart better"
    )
    UNKNOWN_CLASSES = (
        "a new mix of classes may explain it, and adapting to that would ruin the accuracy. Usual "
        "rows as `x_usual=` tell the two apart far better, if the network has `row_stats`"
    )
    INFORMATION = (
        "adapting would make the predictions less informative, as it does for a model that was "
        "trained with heavy augmentation"
    )


class Seen(NamedTuple):
    """What one pass shows of some rows. K counts the classes of all heads and binary outputs.

    Attributes:
        shares: Each predicted class's share of the row's labels.
        probs: Each class's mean probability.
        entropy: The mean entropy of the row's labels, summed over the heads and binary outputs.
        features: Of the layers' inputs. None without `row_stats`.
    """

    shares: Float[np.ndarray, "N K"]
    probs: Float[np.ndarray, "N K"]
    entropy: Float[np.ndarray, " N"]
    features: Float[np.ndarray, "N F"] | None

    @classmethod
    def of(cls, heads: list[ClassificationPrediction], features: np.ndarray | None) -> Self:
        shares, probs, entropy = [], [], 0
        for head in heads:
            by_class = np.exp(head._by_class)
            # Each binary output is a question of its own, while the pixels of an image share one.
            is_binary = head.log_complement is not None and by_class.ndim > 2
            count = by_class.shape[-2] if is_binary else 1
            by_class = by_class.reshape(len(by_class), -1, count, by_class.shape[-1])
            is_first = by_class.argmax(-1)[..., None] == np.arange(by_class.shape[-1])
            shares.append(is_first.mean(1).reshape(len(by_class), -1))
            probs.append(by_class.mean(1).reshape(len(by_class), -1))
            entropy += special.entr(by_class).sum((2, 3)).mean(1)
        return cls(np.hstack(shares), np.hstack(probs), np.asarray(entropy), features)

    @property
    def information(self) -> float:
        """`H(mean of p) - mean of H(p)`. It is high if the answers are sure, and also varied."""
        return float(special.entr(self.probs.mean(0)).sum() - self.entropy.mean())

    @property
    def mix(self) -> Float[np.ndarray, "N K"]:
        """`shares`, in a bounded number of columns."""
        count = self.shares.shape[1]
        width = min(count, _MOST_CLASSES)
        padded = np.pad(self.shares, [(0, 0), (0, -count % width)])
        return padded.reshape(len(padded), -1, width).sum(1)


def look(
    net: Network,
    params: Params,
    center: Stats,
    x: Inputs,
    classifiers: Likelihood | LikelihoodTree,
    options: Options,
) -> Seen:
    """One pass under the single draw `center`."""
    described = Network(net.batch_stats, _Described(net))
    heads = as_likelihood((classifiers, net.row_stats and Averaged()))

    def of_chunk(rows: Inputs) -> Seen:
        launched = predict_padded(
            described, params, center, rows, heads, options, checks_values=False
        )
        predictions, features = jax.device_get(launched.trimmed().prediction)
        return Seen.of(heads_of(predictions), features)

    most = _CHUNK_BYTES * length(x) // num_bytes(x)
    return map_chunks(of_chunk, x, tile_size(length(x), max(most, 1)))


@dataclass(frozen=True)
class _Described(Watched):
    """Gives the outputs, and the features of each row."""

    net: Network
    checks_its_stats: ClassVar[bool] = True

    def __call__(self, params: Params, stats: Stats, x: Inputs) -> tuple[Outputs, Array | None]:
        if self.net.row_stats is None:
            return self.net.apply(params, stats, x), None
        outputs, own = outputs_and_row_stats(self.net, params, stats, x)
        count = int(np.clip(_UNITS // len(stats), 4, 32))
        # By their order, since a PyTorch wrapper may have put a prefix before the keys of one.
        pairs = zip(*([each[path] for path in sorted(each)] for each in (own, stats)), strict=True)
        return outputs, jnp.hstack([_features(rows, layer, count) for rows, layer in pairs])


def _features(rows: LayerStats, layer: LayerStats, count: int) -> Float[Array, "N 2*count"]:
    """For some units, each row's mean and log root mean square after the normalization."""
    units = np.linspace(0, layer.mean.size - 1, count).round().astype(int)
    mean, var = (part.reshape(len(part), -1)[:, units] for part in rows)
    center, spread = (part.reshape(1, -1)[:, units] for part in layer)
    offset = (mean - center) / jnp.sqrt(spread + EPSILON)
    size = jnp.log(offset**2 + var / (spread + EPSILON) + 0.01) / 2
    return jnp.hstack([4 * jnp.arcsinh(offset / 4), size])  # No sentinel then sets the scale.


@stored("classes")
class Classes(NamedTuple):
    """How the features of usual rows follow their predicted classes: a ridge regression.

    Attributes:
        center: Each feature's mean.
        scale: Its standard deviation. `effects` are in these units.
        effects: What each class adds.
        doubt: The covariance of a feature's effects. It is 1 for a class that was never seen.
    """

    center: Float[AnyArray, " F"]
    scale: Float[AnyArray, " F"]
    effects: Float[AnyArray, "K F"]
    doubt: Float[AnyArray, "K K"]

    def explain(self, seen: Seen) -> bool:
        """Whether the rows' mix of classes, and chance, account for their mean features."""
        center, scale, effects, doubt = jax.device_get(self)
        shift, mix = (seen.features - center).mean(0) / scale, seen.mix.mean(0)
        unexplained = np.mean((shift - mix @ effects) ** 2)
        chance = 1 / length(seen) + mix @ doubt @ mix
        return not unexplained > _UNEXPLAINED_SHARE * np.mean(shift**2) + _TIMES_CHANCE * chance


def learn_classes(
    net: Network,
    params: Params,
    center: Stats,
    x: Inputs,
    classifiers: Likelihood | LikelihoodTree,
    options: Options,
) -> Classes | None:
    """From usual rows. None for a network that cannot describe single rows."""
    if net.row_stats is None:
        return None
    some = np.sort(np.random.default_rng(0).permutation(length(x))[:_MOST_USUAL_ROWS])
    seen = look(net, params, center, take_rows(x, some), classifiers, options)
    assert seen.features is not None
    is_finite = np.isfinite(seen.features).all(1)
    features, mix = seen.features[is_finite].astype(np.float64), seen.mix[is_finite]
    mean, scale = features.mean(0), np.hypot(features.std(0), 0.01)
    doubt = np.linalg.inv(mix.T @ mix + np.eye(mix.shape[1]))
    classes = Classes(mean, scale, doubt @ mix.T @ ((features - mean) / scale), doubt)
    return jax.tree.map(functools.partial(np.asarray, dtype=np.float32), classes)


def objection(
    before: Seen, after: Seen, classes: Classes | None, distance: Callable[[], float]
) -> Objection | None:
    """What speaks against a move, given the new rows as seen before and after it.

    Without `classes` a shift must raise the confidence, or be too large for any class. Rows of one
    class in C lie within a squared Mahalanobis distance of C - 1 from all rows, whatever is
    measured on them. Few classes are seldom equally frequent, so C counts as at least 10.
    """
    if classes is None:
        gains = before.entropy - after.entropy
        is_surer = gains.mean() > 2 * gains.std(ddof=1) / np.sqrt(len(gains))
        if not is_surer and distance() <= max(before.shares.shape[1], 10) - 1:
            return Objection.UNKNOWN_CLASSES
    elif classes.explain(before):
        return Objection.CLASSES
    is_kept = after.information >= _INFORMATION_KEPT * before.information
    return None if is_kept else Objection.INFORMATION


def squared_distance(draws: list[LayerStats], new: list[LayerStats], sizes: Sizes) -> float:
    """A low estimate of the largest in any layer, under the covariance of single rows.

    Only the first half of the layers count. Later ones also show how those were normalized.
    """
    num_draws = length(draws)
    if num_draws < 16:  # With fewer, the rows of one class passed the bound in trials.
        return 0
    early = list(zip(draws, new, strict=True))[: ceil_div(len(draws), 2)]
    largest = max(_in_one_layer(usual, moved, sizes) for usual, moved in early)
    return largest / (1 + 48 / num_draws)  # By which so few draws overstated it, at most.


def _mean_and_log_var(layer: LayerStats) -> Float[np.ndarray, "T F"]:
    mean, var = in_float64(layer)
    return np.concatenate([mean, np.log(var + EPSILON)], axis=1)


def _in_one_layer(of_draws: LayerStats, of_new: LayerStats, sizes: Sizes) -> float:
    """The squared distance, less what chance adds. Held-out draws say how much that is."""
    draws, new = _mean_and_log_var(of_draws), _mean_and_log_var(of_new)
    is_held_out = np.arange(len(draws)) % 4 == 0
    center, scale = draws.mean(0), draws.std(0) + 1e-4
    usual = (draws - center) / scale
    gap = (new.mean(0, keepdims=True) - center) / scale
    seen = usual[~is_held_out]
    spectrum = Spectrum.of(seen, min(seen.shape)).shrunk(0.1)
    squares = spectrum.squares(np.concatenate([gap, usual[is_held_out]]))
    distances = spectrum.squared_distances(squares)
    of_gap, of_a_draw = distances[0], distances[1:].mean()
    # Few draws miss directions, which makes every distance too long.
    inflation = max(1, of_a_draw / draws.shape[1])
    return float(of_gap - sizes.chance(len(draws)) * of_a_draw) / inflation / sizes.batch

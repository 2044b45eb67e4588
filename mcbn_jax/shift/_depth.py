"""Choosing, without labels, how many of a classifier's layers to move. It runs on the host."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float
from scipy import special

from mcbn_jax._base.types import PyTree
from mcbn_jax.network import LayerStats
from mcbn_jax.predictions import ClassificationPrediction
from mcbn_jax.shift._metric import EPSILON, Spectrum, in_float64
from mcbn_jax.shift._model import heads_of
from mcbn_jax.shift._moves import Sizes

_SHARES_OF_THE_DEPTH = (1 / 8, 1 / 4, 1 / 2, 1)
_STANDARD_ERRORS = 2  # By which the confidence must rise.
_FEWEST_CLASSES = 10  # Few classes are seldom equally frequent, so allow for one as rare as this.
# The covariance of T draws overstates the distance. In trials, by less than a share of 48 / T.
_MARGIN_IN_DRAWS = 48
_DRAWS_FOR_A_COVARIANCE = 32
_ROUNDING = 1e-4  # Keeps a constant feature's scale above 0.

_Features = Float[np.ndarray, "T F"]


class _Quality(NamedTuple):
    """Signs of good predictions on unlabelled rows.

    Attributes:
        information: `H(mean of p) - mean of H(p)`. It is high if they are sure, and also varied.
        confidence: Each row's largest probability.
        num_classes: The number of answers to one question.
    """

    information: float
    confidence: Float[np.ndarray, " N"]
    num_classes: int

    @classmethod
    def of(cls, prediction: ClassificationPrediction) -> Self:
        is_binary = prediction.log_complement is not None
        probs = np.exp(prediction._by_class)
        confidence = probs.max(-1).reshape(len(probs), -1).mean(1)
        # Each binary label is a question of its own, while the pixels of an image share one.
        num_questions = probs.shape[-2] if is_binary and probs.ndim > 2 else 1
        probs = probs.reshape(-1, num_questions, probs.shape[-1]).astype(np.float64)
        information = special.entr(probs.mean(0)).sum(-1) - special.entr(probs).sum(-1).mean(0)
        return cls(information.mean(), confidence, probs.shape[-1])

    @classmethod
    def of_heads(cls, predictions: PyTree) -> Self:
        """Their average, with the most classes that any has."""
        heads = [cls.of(head) for head in heads_of(predictions)]
        return cls(
            information=float(np.mean([head.information for head in heads])),
            confidence=np.mean([head.confidence for head in heads], axis=0),
            num_classes=max(head.num_classes for head in heads),
        )

    def is_surer_than(self, other: Self) -> bool:
        gains = self.confidence - other.confidence
        return bool(gains.mean() > _STANDARD_ERRORS * gains.std(ddof=1) / np.sqrt(len(gains)))


def choose_depth(
    one_pass: Callable[[int], PyTree],
    shares: Sequence[float],
    is_large: Callable[[int], bool],
) -> int:
    """The number of leading layers to move: the one with the most information.

    Information alone would reward spreading a batch of one class over all classes. So unless the
    shift is too large for a mix of classes, a depth must also raise the confidence.

    Args:
        one_pass: Tries a depth, and gives the prediction of each classifying head.
        shares: How far each layer would move.
        is_large: Whether the shift is beyond any mix of so many classes.
    """
    moving = np.flatnonzero(shares) + 1
    limits = np.ceil(len(shares) * np.array(_SHARES_OF_THE_DEPTH))
    depths = sorted({int(moving[moving <= limit].max(initial=0)) for limit in limits} | {0})
    if depths == [0]:
        return 0
    found = {depth: _Quality.of_heads(one_pass(depth)) for depth in depths}
    if not is_large(found[0].num_classes):
        depths = [0, *(depth for depth in depths if found[depth].is_surer_than(found[0]))]
    return max(depths, key=lambda depth: found[depth].information)


def is_beyond_any_mix(draws: LayerStats, new: LayerStats, sizes: Sizes, num_classes: int) -> bool:
    """Whether the shift exceeds what any mix of classes explains. Valid only for early layers.

    Rows of one class are usual rows, picked with a probability of 1 / C. So whatever is measured on
    them, its mean lies within a squared Mahalanobis distance of C - 1 from the usual one, under the
    covariance of single rows. A corruption knows no such bound. Later layers also show how the
    earlier ones were normalized.
    """
    num_draws = len(draws.mean)
    if num_draws < _DRAWS_FOR_A_COVARIANCE:
        return False
    bound = max(num_classes, _FEWEST_CLASSES) - 1
    margin = 1 + _MARGIN_IN_DRAWS / num_draws
    return _distance_in_rows(_features(draws), _features(new), sizes) > margin * bound


def _features(layer: LayerStats) -> _Features:
    mean, var = in_float64(layer)
    return np.concatenate([mean, np.log(var + EPSILON)], axis=1)


def _distance_in_rows(draws: _Features, new: _Features, sizes: Sizes) -> float:
    """The squared distance, less what chance adds. Held-out draws say how much that is."""
    is_held_out = np.arange(len(draws)) % 4 == 0
    center, scale = draws.mean(0), draws.std(0) + _ROUNDING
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

"""Choosing, without labels, how many of a classifier's layers to move."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float
from scipy import special

from mcbn_jax._base.types import PyTree
from mcbn_jax.predictions import ClassificationPrediction
from mcbn_jax.shift._classifiers import heads_of

_SHARES_OF_THE_DEPTH = (1 / 8, 1 / 4, 1 / 2, 1)
_STANDARD_ERRORS = 2  # By which the confidence must rise.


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
    predict: Callable[[int], PyTree],
    shares: Sequence[float],
    is_beyond_any_mix: Callable[[int], bool],
) -> int:
    """The number of leading layers to move: the one with the most information.

    Information alone would reward spreading a batch of one class over all classes. So unless the
    shift is too large for a mix of classes, a depth must also raise the confidence.

    Args:
        predict: Tries a depth, and gives the prediction of each classifying head.
        shares: How far each layer would move.
        is_beyond_any_mix: Judges the shift, given the number of classes.
    """
    moving = np.flatnonzero(shares) + 1
    limits = np.ceil(len(shares) * np.array(_SHARES_OF_THE_DEPTH))
    depths = sorted({int(moving[moving <= limit].max(initial=0)) for limit in limits} | {0})
    if depths == [0]:
        return 0
    found = {depth: _Quality.of_heads(predict(depth)) for depth in depths}
    if not is_beyond_any_mix(found[0].num_classes):
        depths = [0, *(depth for depth in depths if found[depth].is_surer_than(found[0]))]
    return max(depths, key=lambda depth: found[depth].information)

"""Choosing, without labels, how many of a classifier's layers to move."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from mcbn_jax.predictions import ClassificationPrediction

_SHARES_OF_THE_DEPTH = (1 / 8, 1 / 4, 1 / 2, 1)


class _Quality(NamedTuple):
    """Signs of good predictions on unlabelled rows.

    Attributes:
        information: `H(mean of p) - mean of H(p)`. It is high if they are sure, and also varied.
        confidence: The mean of the largest probability.
    """

    information: float
    confidence: float

    @classmethod
    def of(cls, prediction: ClassificationPrediction) -> Self:
        is_binary = prediction.log_complement is not None
        probs = np.exp(prediction._by_class)
        # Each binary label is a question of its own, while the pixels of an image share one.
        num_questions = probs.shape[-2] if is_binary and probs.ndim > 2 else 1
        probs = probs.reshape(-1, num_questions, probs.shape[-1]).astype(np.float64)
        information = special.entr(probs.mean(0)).sum(-1) - special.entr(probs).sum(-1).mean(0)
        return cls(information.mean(), probs.max(-1).mean())


def choose_depth(
    predict: Callable[[int], ClassificationPrediction], shares: Sequence[float]
) -> int:
    """The number of leading layers to move. `predict` tries one, and `shares` has each layer's.

    Information alone would reward spreading a batch of one class over all classes. That lowers the
    confidence, which mending a corruption raises.
    """
    moving = np.flatnonzero(shares) + 1
    limits = np.ceil(len(shares) * np.array(_SHARES_OF_THE_DEPTH))
    depths = sorted({int(moving[moving <= limit].max(initial=0)) for limit in limits} | {0})
    if depths == [0]:
        return 0
    found = {depth: _Quality.of(predict(depth)) for depth in depths}
    allowed = [depth for depth in depths if found[depth].confidence >= found[0].confidence]
    return max(allowed, key=lambda depth: found[depth].information, default=0)

"""Scoring a classifier by one pass under the average of its draws, which saves T - 1 passes."""

from typing import NamedTuple

import jax
import numpy as np

import mcbn_jax as mcbn


class Quality(NamedTuple):
    """Both in percent."""

    accuracy: float
    ece: float


def average(stats: mcbn.Stats) -> mcbn.Stats:
    """A set of one draw."""
    return jax.tree.map(lambda leaf: np.asarray(leaf).mean(0, keepdims=True), stats)


@jax.jit
def _accuracy_and_ece(logits: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    prediction = mcbn.summarize(logits[None], mcbn.Categorical())
    return mcbn.metrics.accuracy(prediction, y), mcbn.metrics.ece(prediction, y)


def quality(logits: np.ndarray, y: np.ndarray) -> Quality:
    """Of [N, C] logits."""
    accuracy, ece = _accuracy_and_ece(logits, y)
    return Quality(100 * float(accuracy), 100 * float(ece))

"""Scores of each row on the host, and paired differences between two sets of them."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from mcbn_jax._math.densities import hits, pick
from mcbn_jax.predictions import ClassificationPrediction


class Scores(NamedTuple):
    """Sums over each row's targets. Rows are independent, and the targets within one are not.

    Attributes:
        nll: The negative log-likelihood.
        misses: The labels that were misclassified. It is 0 for a regression.
        counts: The number of targets.
    """

    nll: Float[np.ndarray, " N"]
    misses: Float[np.ndarray, " N"]
    counts: Int[np.ndarray, " N"]

    @property
    def mean_nll(self) -> float:
        return float(self.nll.sum() / self.counts.sum())


class Difference(NamedTuple):
    """A mean difference for each target, and its standard error over the rows."""

    mean: float
    error: float

    def exceeds(self, num_errors: float) -> bool:
        return self.mean > num_errors * self.error


def difference(sums: Float[np.ndarray, " N"], counts: Int[np.ndarray, " N"]) -> Difference:
    """The mean difference and its error, from each row's sum and its number of targets."""
    num_rows, total = len(sums), counts.sum()
    mean = float(sums.sum() / total)
    squares = ((sums - mean * counts) ** 2).sum() * num_rows / (num_rows - 1)
    return Difference(mean, math.sqrt(squares) / total)


def by_row(nll: np.ndarray, misses: np.ndarray, mask: np.ndarray) -> Scores:
    """Sums the scores of the elements that `mask` keeps, within each row."""
    within = tuple(range(1, mask.ndim))

    def total(values: np.ndarray) -> np.ndarray:
        return np.where(mask, values, 0).sum(within, np.float64)

    return Scores(total(nll), total(misses), mask.sum(within))


def of_labels(prediction: ClassificationPrediction, y: np.ndarray, mask: np.ndarray) -> Scores:
    """The scores of a classifier, on labels that have been checked."""
    log_probs, labels = np.asarray(jax.device_get(prediction)._by_class), y.astype(np.intp)
    return by_row(-pick(log_probs, labels), hits(log_probs, labels) != 1, mask)


def loses_accuracy(scores: Scores, standard: Scores) -> bool:
    """Whether it misses more labels, by over two standard errors."""
    return difference(scores.misses - standard.misses, scores.counts).exceeds(2)

"""The work on the two quarters: the last word on the choice, the threshold, and the coverage."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from mcbn_jax import conformal, metrics
from mcbn_jax._base.pytrees import length
from mcbn_jax._base.types import AnyArray
from mcbn_jax._base.warn import collecting
from mcbn_jax._checks.settings import num_outputs
from mcbn_jax.predictions import ClassificationPrediction, Prediction, RegressionPrediction
from mcbn_jax.predictor._candidates import NOT_FINITE, Candidate, Tuner
from mcbn_jax.predictor._choice import Choice
from mcbn_jax.predictor._findings import CONFIDENCE
from mcbn_jax.predictor._scores import loses_accuracy, of_labels
from mcbn_jax.predictor._units import Units, for_each_output
from mcbn_jax.predictor._validation import Rows, Split, like_targets, targets_per_output

_FEWEST_TO_OVERRULE = 5  # The interval from fewer rows often leaves out 0 by chance.


class Outcome(NamedTuple):
    """The final choice, and how it does.

    Attributes:
        chosen: The candidate to predict with.
        comparison: It against the standard pass.
        rejected: The challenger against the standard pass, unless it is chosen.
        threshold: The conformal threshold.
        coverage: The share of the held-out targets that it covers.
    """

    chosen: Candidate
    comparison: metrics.Comparison
    rejected: metrics.Comparison | None
    threshold: Float[Array, "..."]
    coverage: Float[np.ndarray, "..."]


def conclude(
    tuner: Tuner, choice: Choice, parts: Split[Rows], units: Units | None, level: float
) -> Outcome:
    """The conformal rows are read only once the choice is final, which keeps their guarantee."""

    def predict(candidate: Candidate, rows: Rows) -> Prediction:
        with collecting():  # The tuning rows have given the same ones.
            prediction = tuner.predict(candidate.stats, candidate.likelihood, rows.x)
        _check_finite(prediction, rows)
        if units is None or units.is_identity:
            return prediction
        assert isinstance(prediction, RegressionPrediction)
        return prediction.rescale(units.scale, units.offset)

    held_out = parts.held_out
    standard = predict(choice.standard, held_out)
    challenger = predict(choice.challenger, held_out)
    contest = _compare(challenger, standard, held_out)
    if choice.is_better and not _is_clearly_worse(contest, challenger, standard, held_out):
        chosen, prediction, comparison, rejected = choice.challenger, challenger, contest, None
    else:
        tie = _compare(standard, standard, held_out)
        chosen, prediction, comparison, rejected = choice.standard, standard, tie, contest

    rows = parts.conformal
    threshold = _threshold(predict(chosen, rows), _targets(rows), rows.mask, level)
    is_covered = np.asarray(_is_covered(prediction, threshold, _targets(held_out)))
    coverage = _share(is_covered, held_out.mask, by_output=units is not None)
    return Outcome(chosen, comparison, rejected, threshold, coverage)


def _compare(prediction: Prediction, standard: Prediction, rows: Rows) -> metrics.Comparison:
    with collecting():  # Of too few rows, on which the report has its own notes.
        return metrics.compare(prediction, standard, rows.y, where=rows.mask, level=CONFIDENCE)


def _check_finite(prediction: Prediction, rows: Rows) -> None:
    if not np.isfinite(like_targets(prediction)).all(where=rows.mask):
        raise ValueError(NOT_FINITE)


def _is_clearly_worse(
    contest: metrics.Comparison, challenger: Prediction, standard: Prediction, rows: Rows
) -> bool:
    if length(rows) < _FEWEST_TO_OVERRULE:
        return False
    if contest.overall.low > 0:
        return True
    pair = [each for each in (challenger, standard) if isinstance(each, ClassificationPrediction)]
    return bool(pair) and loses_accuracy(*(of_labels(each, rows.y, rows.mask) for each in pair))


def _targets(rows: Rows) -> np.ndarray:
    """As floats, since `jit` would let a large integer wrap around."""
    return rows.y.astype(np.float64)


@jax.jit
def _threshold(
    prediction: Prediction, y: AnyArray, mask: AnyArray, level: float
) -> Float[Array, "..."]:
    return conformal.fit(prediction, y, level=level, where=mask)


@jax.jit
def _is_covered(prediction: Prediction, threshold: Array, y: AnyArray) -> Bool[Array, "N ..."]:
    if isinstance(prediction, RegressionPrediction):
        low, high = conformal.interval(prediction, threshold)
        return (low <= y) & (y <= high)
    sets = conformal.label_sets(prediction, threshold)
    return (sets & jax.nn.one_hot(y.astype(int), sets.shape[-1], dtype=bool)).any(-1)


def _share(is_covered: np.ndarray, mask: np.ndarray, *, by_output: bool) -> np.ndarray:
    """NaN for an output without any target."""
    if not by_output:
        return np.asarray(is_covered[mask].mean())
    covered = (is_covered & mask).reshape(-1, num_outputs(mask.shape)).sum(0)
    with np.errstate(invalid="ignore"):
        return for_each_output(covered / targets_per_output(mask))

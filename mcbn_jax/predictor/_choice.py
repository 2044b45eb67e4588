"""Choosing a candidate on the tuning rows, confirming it on others, and setting its threshold."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from mcbn_jax import conformal, metrics
from mcbn_jax._base.pytrees import length, take_rows
from mcbn_jax._base.types import AnyArray
from mcbn_jax._base.warn import collecting
from mcbn_jax._data.targets import targets_per_output
from mcbn_jax._math.densities import pick
from mcbn_jax.centering import recenter, running_stats
from mcbn_jax.network import Stats
from mcbn_jax.predictions import ClassificationPrediction, Prediction, RegressionPrediction
from mcbn_jax.predictor._candidates import (
    NOT_FINITE,
    Candidate,
    Difference,
    Kind,
    RegressionTuner,
    Tuner,
    difference,
    loses_accuracy,
    of_labels,
)
from mcbn_jax.predictor._job import Parts, Rows, target_shaped_field
from mcbn_jax.predictor._report import CONFIDENCE
from mcbn_jax.predictor._units import Units, for_each_output
from mcbn_jax.thinning import thin

_WORTHWHILE_NLL = 0.001  # A smaller gain for each target is not worth more passes, however sure.
_FEW_DRAWS = 16
_THINNING_ROWS = 256
# Thinning may cost the lesser of these: nats for each target, and a share of the draws' gain.
_NEGLIGIBLE_NLL = 0.01
_NEGLIGIBLE_SHARE = 0.1


class Choice(NamedTuple):
    """The result of tuning.

    Attributes:
        tried: Each candidate before thinning, the standard pass first.
        challenger: The best one other than the standard pass, thinned if that costs nothing.
        is_better: Whether it displaces the standard pass.
    """

    tried: list[Candidate]
    challenger: Candidate
    is_better: bool

    @property
    def standard(self) -> Candidate:
        return self.tried[0]


def choose(
    tuner: Tuner, stats: Stats, training: Rows | None, announce: Callable[[str], None]
) -> Choice:
    """Tries each candidate that applies. `announce` hears of each step before it starts."""
    has_running = tuner.model.net.running_stats is not None
    announce(Kind.STANDARD.label)
    center = standard_stats(tuner, stats)
    standard = tuner.calibrate(Kind.STANDARD, center, None)

    announce(Kind.PLAIN.label)
    rivals = [tuner.calibrate(Kind.PLAIN, stats, standard)]
    if has_running:
        announce(Kind.RECENTERED.label)
        rivals.append(tuner.calibrate(Kind.RECENTERED, recenter(stats, center), standard))
    if training is not None and isinstance(tuner, RegressionTuner) and length(stats) > 1:
        announce(Kind.CONDITIONED.label)
        better = min(rivals, key=lambda rival: rival.scores.mean_nll)
        conditioned = tuner.condition(better.stats, training)
        rivals += [conditioned] if conditioned else []

    winners = [rival for rival in rivals if displaces(rival, standard)]
    best = max(winners or rivals, key=lambda rival: gain(rival, standard).mean)
    if winners and best.kind is not Kind.CONDITIONED and length(stats) > _FEW_DRAWS:
        announce("thinning")
        best = _thinned_if_free(tuner, best, standard)
    return Choice([standard, *rivals], best, bool(winners))


def standard_stats(tuner: Tuner, stats: Stats) -> Stats:
    """The running statistics, or for a network without any the average of the draws."""
    net, params, _ = tuner.model
    if net.running_stats is not None:
        return running_stats(net, params, tuner.rows.x)
    one_draw = jax.tree.map(lambda leaf: np.asarray(leaf).mean(0, keepdims=True), stats)
    return jax.device_put(one_draw)


def gain(candidate: Candidate, standard: Candidate) -> Difference:
    """How much lower its NLL is, less what fitting more numbers to these rows accounts for."""
    scores = candidate.scores
    found = difference(standard.scores.nll - scores.nll, scores.counts)
    return found._replace(mean=found.mean - candidate.kind.charge(len(scores.counts)))


def displaces(candidate: Candidate, standard: Candidate) -> bool:
    found = gain(candidate, standard)
    is_lower = found.exceeds(1) and found.mean > _WORTHWHILE_NLL
    return is_lower and not loses_accuracy(candidate.scores, standard.scores)


def _thinned_if_free(tuner: Tuner, full: Candidate, standard: Candidate) -> Candidate:
    net, params, keywords = tuner.model
    num_rows = length(tuner.rows)
    spread_out = np.linspace(0, num_rows - 1, min(num_rows, _THINNING_ROWS)).astype(int)
    x = take_rows(tuner.rows.x, spread_out)
    few = thin(net, params, full.stats, x, num_samples=_FEW_DRAWS, **keywords)
    thinned = tuner.calibrate(full.kind, few, standard)
    cost = thinned.scores.mean_nll - full.scores.mean_nll
    allowed = min(_NEGLIGIBLE_NLL, _NEGLIGIBLE_SHARE * gain(full, standard).mean)
    return thinned if cost <= allowed and displaces(thinned, standard) else full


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
    tuner: Tuner, choice: Choice, parts: Parts[Rows], units: Units | None, level: float
) -> Outcome:
    """The conformal rows are read only once the choice is final, which keeps their guarantee."""

    def predict(candidate: Candidate, rows: Rows) -> Prediction:
        with collecting():  # Tuning has raised the same cautions.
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
    with collecting():  # Reading the targets has raised the same cautions.
        threshold = conformal.fit(predict(chosen, rows), rows.y, level=level, where=rows.mask)
    is_covered = np.asarray(_is_covered(prediction, threshold, _targets(held_out)))
    coverage = _share(is_covered, held_out.mask, by_output=units is not None)
    return Outcome(chosen, comparison, rejected, threshold, coverage)


def _compare(prediction: Prediction, standard: Prediction, rows: Rows) -> metrics.Comparison:
    with collecting():  # Of too few rows, on which the report has its own notes.
        return metrics.compare(prediction, standard, rows.y, where=rows.mask, level=CONFIDENCE)


def _check_finite(prediction: Prediction, rows: Rows) -> None:
    if not np.isfinite(target_shaped_field(prediction)).all(where=rows.mask):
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
def _is_covered(prediction: Prediction, threshold: Array, y: AnyArray) -> Bool[Array, "N ..."]:
    if isinstance(prediction, RegressionPrediction):
        low, high = conformal.interval(prediction, threshold)
        return (low <= y) & (y <= high)
    sets = conformal.label_sets(prediction, threshold)
    return pick(sets, y.astype(int)) == 1


def _share(is_covered: np.ndarray, mask: np.ndarray, *, by_output: bool) -> np.ndarray:
    """NaN for an output without any target."""
    if not by_output:
        return np.asarray(is_covered[mask].mean())
    covered = targets_per_output(is_covered & mask)
    with np.errstate(invalid="ignore"):
        return for_each_output(covered / targets_per_output(mask))

"""From the unseen predictions of the chosen candidate to its thresholds and its report."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mcbn_jax import conformal
from mcbn_jax._base.pytrees import length, take_rows
from mcbn_jax._base.types import AnyArray, ArrayLike
from mcbn_jax._base.warn import Caution, Topic, collecting, warn
from mcbn_jax._checks.settings import for_each_output
from mcbn_jax._data.targets import targets_per_output
from mcbn_jax._fitting import outliers
from mcbn_jax._math.densities import pick
from mcbn_jax.calibration._folds import Fold, folds_of, unseen, without
from mcbn_jax.conformal._regions import class_shape
from mcbn_jax.conformal._thresholds import ladder, warn_of_gaps
from mcbn_jax.predictions import ClassificationPrediction, Prediction, RegressionPrediction
from mcbn_jax.predictor._choice import Candidate, Trials
from mcbn_jax.predictor._job import FEWEST_TO_JUDGE, Job
from mcbn_jax.predictor._report import ByClass, Contest, Findings, FitReport, Kind, Note, in_words

_WARNED = Note.TOO_FEW_ROWS | Note.INFINITE_THRESHOLD | Note.REPEATED_ROWS | Note.TRAINING_ROWS
# These need no action, and so are notes and no warnings.
_NOTED = {Topic.DRAWS_DISAGREE: Note.DRAWS_DISAGREE, Topic.FEW_MISSES: Note.FEW_MISSES}


class Remarks(NamedTuple):
    """What the caller found on the way.

    Attributes:
        notes: Whether each applies.
        cautions: What its own steps warned of.
        far_rows: The outliers in `x_val` and in `x_train`.
        num_drawn: The draws before thinning.
    """

    notes: dict[Note, bool]
    cautions: list[Caution]
    far_rows: list[list[int]]
    num_drawn: int


class Assessment(NamedTuple):
    """The threshold for the level, those for all other levels, and the report."""

    threshold: Float[Array, "..."]
    ladder: Float[np.ndarray, "rungs ..."]
    report: FitReport


def assess(trials: Trials, chosen: Candidate, remarks: Remarks) -> Assessment:
    """Sets the thresholds and writes the report, and warns where the user must act."""
    job, (_, y, mask) = trials.job, trials.job.val
    with collecting():  # Reading the targets has raised the same cautions.
        threshold = _threshold(chosen.prediction, job, mask)
        rungs = np.asarray(
            ladder(chosen.prediction, y, mask, job.promise.per_class, job.promise.joint)
        )
        coverage = _Coverage.of(chosen.prediction, job)
    if job.promise.joint and job.units is not None:
        warn_of_gaps(mask)
    cautions = [*remarks.cautions, *chosen.cautions]
    applies = remarks.notes | _notes(job, chosen, coverage, cautions)
    applies[Note.INFINITE_THRESHOLD] = np.isinf(np.asarray(threshold)).any()
    notes = Note(sum(note for note, is_so in applies.items() if is_so))
    report = _report(trials, chosen, coverage, notes, remarks)
    others = [each.message for each in cautions if each.topic not in (*_NOTED, Topic.OUTLIERS)]
    for message in dict.fromkeys([*others, *in_words(notes & _WARNED, report._findings)]):
        warn(message)
    return Assessment(threshold, rungs, report)


def _threshold(prediction: Prediction, job: Job, mask: np.ndarray) -> Float[Array, "..."]:
    return conformal.fit(prediction, job.val.y, where=mask, **job.promise._asdict())


class _Coverage(NamedTuple):
    """What the other folds' threshold does in each fold.

    Attributes:
        shares: Of the targets, those that it covers, by output for a regression. Or of the rows.
        fewest: The fewest targets that any one threshold has.
        by_class: For a classifier.
    """

    shares: Float[np.ndarray, "..."]
    fewest: int
    by_class: ByClass | None

    @classmethod
    def of(cls, prediction: Prediction, job: Job) -> "_Coverage":
        (_, y, mask), folds = job.val, folds_of(length(job.val))

        def outcome(threshold: Array, fold: Fold) -> _Outcome:
            # As floats, since `jit` would let a large integer wrap around.
            found = _outcome(prediction, threshold, y.astype(np.float64))
            return take_rows(jax.device_get(found), fold)

        fits = [_threshold(prediction, job, without(mask, fold)) for fold in folds]
        is_covered, is_empty = unseen(outcome, fits, folds)
        by_class = None
        if isinstance(prediction, ClassificationPrediction):
            labels, covered = (_by_class(prediction, y, each) for each in (mask, is_covered & mask))
            by_class = ByClass(
                _integers(labels), _integers(covered), _floats(is_empty[mask].mean())
            )
        if job.promise.joint:
            is_whole = (is_covered | ~mask).reshape(len(mask), -1).all(1)
            return cls(np.asarray(is_whole.mean()), len(mask), by_class)
        if by_class is None:
            counts = targets_per_output(mask)
            shares = for_each_output(targets_per_output(is_covered & mask) / counts)
            return cls(shares, counts.min(), None)
        fewest = max(labels.min(), 1) if job.promise.per_class else labels.sum()
        return cls(np.asarray(covered.sum() / labels.sum()), fewest, by_class)


class _Outcome(NamedTuple):
    """For each target. Only a label set can be empty."""

    is_covered: Bool[AnyArray, "N ..."]
    is_empty: Bool[AnyArray, "N ..."]


@jax.jit
def _outcome(prediction: Prediction, threshold: Array, y: AnyArray) -> _Outcome:
    if isinstance(prediction, RegressionPrediction):
        low, high = conformal.interval(prediction, threshold)
        return _Outcome((low <= y) & (y <= high), low > high)
    sets = conformal.label_sets(prediction, threshold)
    return _Outcome(pick(sets, y.astype(int)) == 1, ~sets.any(-1))


def _by_class(
    prediction: ClassificationPrediction, y: np.ndarray, mask: AnyArray
) -> Int[np.ndarray, "..."]:
    """How many of the labels under the mask each class has."""
    shape = class_shape(prediction)
    columns = (each.reshape(-1, math.prod(shape[:-1])).T for each in (y.astype(np.intp), mask))
    counts = [
        np.bincount(labels[kept], minlength=shape[-1])
        for labels, kept in zip(*columns, strict=True)
    ]
    return np.reshape(counts, shape)


def _notes(
    job: Job, chosen: Candidate, coverage: _Coverage, cautions: list[Caution]
) -> dict[Note, bool]:
    are_few, has_rare_class = length(job.val) < FEWEST_TO_JUDGE, False
    by_output = job.val.mask.reshape(length(job.val), -1, np.size(chosen.comparison["nll"].value))
    if coverage.by_class is not None and not job.promise.per_class:
        counts = np.asarray(coverage.by_class.labels)
        has_rare_class = bool((counts.min(-1) < counts.mean(-1) / 4).any())
    return {_NOTED[each.topic]: True for each in cautions if each.topic in _NOTED} | {
        Note.TOO_FEW_ROWS: are_few,
        Note.RARE_OUTPUT: not are_few and by_output.any(1).sum(0).min() < FEWEST_TO_JUDGE // 2,
        Note.RARE_CLASS: has_rare_class,
        Note.NO_RUNNING_STATS: job.model.net.running_stats is None,
        Note.HOLDS_ROWS: chosen.memory is not None,
        Note.PER_CLASS: job.promise.per_class,
        Note.JOINT: job.promise.joint,
    }


def _report(
    trials: Trials, chosen: Candidate, coverage: _Coverage, notes: Note, remarks: Remarks
) -> FitReport:
    job, level, (_, *rivals) = trials.job, trials.job.promise.level, trials.tried.values()
    best_rival = min(rivals, key=lambda rival: (rival.is_idle, rival.nll), default=chosen)
    challenger = best_rival if chosen.kind is Kind.STANDARD else chosen
    fewest_targets = math.ceil(round(level / (1 - level), 6))
    for_threshold = math.ceil(fewest_targets * length(job.val) / coverage.fewest)
    losses, kept = {each.kind: each.nll for each in trials.tried.values()}, outliers.MOST_NAMED + 1
    findings = Findings(
        chosen=_integers(chosen.kind),
        challenger=_integers(challenger.kind),
        num_passes=_integers(chosen.num_passes),
        num_drawn=_integers(remarks.num_drawn),
        tuning_nll=_floats([losses.get(kind, np.inf) for kind in Kind]),
        challenger_nll=_floats(challenger.nll),
        num_rows=_integers([length(job.val)]),
        rows_needed=_integers(max(for_threshold, FEWEST_TO_JUDGE)),
        level=_floats(level),
        coverage=_floats(coverage.shares),
        notes=_integers(notes),
        outliers=_integers([(rows + [-1] * kept)[:kept] for rows in remarks.far_rows]),
        by_class=coverage.by_class,
    )
    of_choice, of_challenger = (
        Contest(each.comparison.scores, each.comparison.overall) for each in (chosen, challenger)
    )
    rejected = None if challenger is chosen else of_challenger
    return FitReport(of_choice, rejected, findings, job.outputs)


def _integers(values: ArrayLike) -> np.ndarray:
    return np.asarray(values, np.int32)


def _floats(values: ArrayLike) -> np.ndarray:
    return np.asarray(values, jax.dtypes.canonicalize_dtype(float))

"""Gathering the results of a fit's steps into its report."""

import jax
import numpy as np

from mcbn_jax._base.pytrees import length
from mcbn_jax._base.types import ArrayLike
from mcbn_jax.metrics import Comparison
from mcbn_jax.predictor._candidates import Kind
from mcbn_jax.predictor._choice import Choice
from mcbn_jax.predictor._findings import Contest, Findings, Note
from mcbn_jax.predictor._held_out import Outcome
from mcbn_jax.predictor._job import Job
from mcbn_jax.predictor._report import FitReport
from mcbn_jax.predictor._scores import loses_accuracy
from mcbn_jax.predictor._validation import FEWEST_HELD_OUT, rows_needed


def report_on(job: Job, choice: Choice, outcome: Outcome, level: float, notes: Note) -> FitReport:
    """`notes` are those that only the caller knows of."""
    losses = {candidate.kind: candidate.scores.mean_nll for candidate in choice.tried}
    findings = Findings(
        chosen=_integers(outcome.chosen.kind),
        challenger=_integers(choice.challenger.kind),
        num_passes=_integers(length(outcome.chosen.stats)),
        num_drawn=_integers(length(choice.tried[Kind.PLAIN].stats)),
        tuning_nll=_floats([losses.get(kind, np.inf) for kind in Kind]),
        challenger_nll=_floats(choice.challenger.scores.mean_nll),
        num_rows=_integers([length(part) for part in job.parts]),
        rows_needed=_integers(rows_needed(job.parts, level, by_output=job.units is not None)),
        level=_floats(level),
        coverage=_floats(outcome.coverage),
        notes=_integers(notes | _notes(job, choice, outcome)),
    )
    rejected = None if outcome.rejected is None else _contest(outcome.rejected)
    return FitReport(_contest(outcome.comparison), rejected, findings, job.outputs)


def _contest(comparison: Comparison) -> Contest:
    return Contest(comparison.scores, comparison.overall)


def _integers(values: ArrayLike) -> np.ndarray:
    return np.asarray(values, np.int32)


def _floats(values: ArrayLike) -> np.ndarray:
    return np.asarray(values, jax.dtypes.canonicalize_dtype(float))


def _notes(job: Job, choice: Choice, outcome: Outcome) -> Note:
    standard = choice.standard.scores
    is_conditioned = any(candidate.kind is Kind.CONDITIONED for candidate in choice.tried)
    is_too_small = length(job.parts.held_out) < FEWEST_HELD_OUT
    applies = {
        Note.TOO_FEW_ROWS: is_too_small,
        Note.RARE_OUTPUT: not is_too_small and _has_rare_output(job, outcome),
        Note.INFINITE_THRESHOLD: np.isinf(np.asarray(outcome.threshold)).any(),
        Note.NO_RUNNING_STATS: job.tuner.model.net.running_stats is None,
        Note.NOT_CONDITIONED: job.labelled is not None and not is_conditioned,
        Note.FEW_MISSES: outcome.chosen.is_restrained,
        Note.LOST_ACCURACY: any(loses_accuracy(each.scores, standard) for each in choice.tried),
        Note.OVERRULED: choice.is_better and outcome.rejected is not None,
    }
    return Note(sum(note for note, is_so in applies.items() if is_so))


def _has_rare_output(job: Job, outcome: Outcome) -> bool:
    mask = job.parts.held_out.mask
    count = np.size(outcome.comparison["nll"].value)
    rows_per_output = mask.reshape(len(mask), -1, count).any(1).sum(0)
    return bool(rows_per_output.min() < FEWEST_HELD_OUT // 2)

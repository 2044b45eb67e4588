"""Renewing a predictor where it is served: adapting it to new rows, and calibrating it again."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from mcbn_jax._base.pytrees import is_concrete, length, num_bytes, take_rows, with_values
from mcbn_jax._base.types import ArrayLike, Inputs
from mcbn_jax._base.warn import warn
from mcbn_jax._checks.checksums import checksum, checksums, crc
from mcbn_jax._checks.settings import as_key
from mcbn_jax._engine.devices import Options, as_options
from mcbn_jax._engine.tiling import MIB
from mcbn_jax._fitting import outliers
from mcbn_jax._math.moments import average
from mcbn_jax.calibration._labelled import Model, RunOptions
from mcbn_jax.likelihoods import Conditioned
from mcbn_jax.network import Stats
from mcbn_jax.predictor import _job
from mcbn_jax.predictor._assessment import Remarks, assess
from mcbn_jax.predictor._choice import Trials
from mcbn_jax.predictor._job import Job
from mcbn_jax.predictor._report import Kind, Note
from mcbn_jax.sampling._batch_stats import check_model
from mcbn_jax.shift._adapt import FEWEST_DRAWS, FEWEST_USUAL_ROWS, Baseline, follow
from mcbn_jax.shift._fit import refit
from mcbn_jax.shift._guard import learn_classes
from mcbn_jax.shift._model import only_classifiers

if TYPE_CHECKING:
    from mcbn_jax.predictor._predictor import Predictor

_Predictor = TypeVar("_Predictor", bound="Predictor[Any]")

_BASELINE_BYTES = 4 * MIB
_FEWEST_KEPT = 32  # Draws, even if they take more than that.


def baseline_for(job: Job, stats: Stats, draws: Stats, batch_size: int) -> Baseline:
    """For a predictor with these `stats`, from the batches that `fit` drew."""
    count = max(_FEWEST_KEPT, _BASELINE_BYTES * length(draws) // num_bytes(draws))
    (net, params, keywords), classes = job.model, None
    if job.units is None:
        center, options = average(stats), as_options(**keywords)
        classes = learn_classes(net, params, center, job.val.x, job.template, options)
    kept = take_rows(jax.device_get(draws), slice(count))
    return jax.device_put(Baseline(kept, np.array(batch_size, np.int32), classes))


def adapt(predictor: _Predictor, x: Inputs, same_classes: bool, options: Options) -> _Predictor:
    net, params, baseline = predictor.net, predictor.params, predictor._baseline
    if not is_concrete(predictor, x):
        raise TypeError("adapt makes choices by the values that it finds. Call it outside jit.")
    if baseline is None or length(baseline.draws) < FEWEST_DRAWS:
        raise ValueError(
            f"To adapt, a predictor needs the statistics of {FEWEST_DRAWS} usual batches or more. "
            "This one was fitted with fewer, or saved in a file of version 2. Call `fit` again."
        )
    check_model(net, params, x, "x", int(baseline.batch_size))
    classifiers = None if same_classes else only_classifiers(predictor.likelihood)
    moved = follow(net, params, predictor.stats, baseline, x, classifiers, options)
    if not moved.adaptation.num_moved:
        return predictor

    if len(moved.left_out):
        x = take_rows(x, np.delete(np.arange(length(x)), moved.left_out))
    monitor = predictor.monitor
    if monitor is not None and length(x) >= FEWEST_USUAL_ROWS:
        monitor = refit(net, params, monitor, x, options)
    elif monitor is not None:
        monitor = None
        warn(
            f"x has {length(x)} rows, and a monitor needs {FEWEST_USUAL_ROWS} to learn what is "
            "usual now, so the adapted predictor has none. Adapt to more rows."
        )
    report = predictor.report._noting(Note.STALE)
    return _with_stats(
        replace(predictor, report=report, monitor=monitor, _baseline=moved.baseline), moved.stats
    )


def _with_stats(predictor: _Predictor, stats: Stats) -> _Predictor:
    """What belongs to the draws suits the moved ones too, since it sees only normalized values."""
    likelihood, memory = predictor.likelihood, predictor.memory
    if isinstance(likelihood, Conditioned):
        likelihood = with_values(likelihood, draw_checksums=checksums(stats))
    center = None if predictor.center is None else average(stats)
    predictor = replace(predictor, stats=stats, likelihood=likelihood, center=center)
    if memory is None:
        return predictor
    _, params = predictor._model
    marks = {
        "_draw_checksums": checksums(stats),
        "_checksum": checksum(params),
        "_crc": crc(params),
    }
    return replace(
        predictor, memory=replace(memory, likelihood=likelihood, **jax.device_put(marks))
    )


def recalibrate(
    predictor: _Predictor,
    key: PRNGKeyArray,
    x: Inputs,
    y: ArrayLike | None,
    where: ArrayLike | None,
    keywords: RunOptions,
) -> _Predictor:
    key, old = as_key(key), predictor.report
    _job.check_eager(key, predictor, x, y, where)
    stats, baseline = predictor.stats, predictor._baseline
    job = _job.read_for(predictor, key, x, y, where, keywords)
    trials = Trials(job, announce=lambda step: None, progress=False)
    trials.standard_pass(stats if baseline is None else baseline.draws)
    chosen = trials.recalibrated(
        Kind(int(old._findings.chosen)),
        Model(*predictor._model, keywords),
        stats,
        predictor.likelihood,
        predictor.memory,
        old.num_passes,
    )

    far_rows = sorted(job.numbers[outliers.rows_in(chosen.cautions, "y_val")].tolist())
    outliers.warn_of(far_rows, "x")
    notes = {
        Note.RECALIBRATED: True,
        Note.ADAPTED: bool(old._notes & (Note.ADAPTED | Note.STALE)),
        Note.LOADER_ORDER: Note.LOADER_ORDER in old._notes,
    }
    remarks = Remarks(notes, [], [far_rows, []], int(old._findings.num_drawn))
    threshold, ladder, report = assess(trials, chosen, remarks)
    if getattr(predictor.likelihood, "correlation", None) is not None:
        chosen = trials.correlated(chosen)
    if baseline is not None:
        baseline = baseline_for(job, stats, baseline.draws, int(baseline.batch_size))
    return replace(
        predictor,
        likelihood=chosen.fit.likelihood,
        threshold=threshold,
        report=report,
        memory=chosen.memory,
        _ladder=ladder,
        _baseline=baseline,
    )

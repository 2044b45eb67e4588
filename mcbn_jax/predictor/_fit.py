"""One call from a trained network to a calibrated predictor."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import cast

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray
from tqdm.auto import tqdm

from mcbn_jax._base.pytrees import length
from mcbn_jax._base.types import ArrayLike, Inputs, Params
from mcbn_jax._base.warn import Caution, Topic, collecting, warn
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.limits import ResultSizeError
from mcbn_jax._checks.settings import as_count, as_key
from mcbn_jax._data.made_up import made_up_rows
from mcbn_jax._engine.devices import as_options
from mcbn_jax._fitting import outliers
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._protocol import PredictionT
from mcbn_jax.metrics import Comparison
from mcbn_jax.network import Network
from mcbn_jax.predictor import _job, _screening
from mcbn_jax.predictor._candidates import Kind, loses_accuracy, tuner_for
from mcbn_jax.predictor._choice import Choice, Outcome, choose, conclude
from mcbn_jax.predictor._job import FEWEST_HELD_OUT, Job, Model, RunOptions, rows_needed
from mcbn_jax.predictor._predictor import Predictor
from mcbn_jax.predictor._report import Contest, Findings, FitReport, Note, in_words
from mcbn_jax.sampling._batch_stats import NO_VARIANCE

_WARNED = Note.TOO_FEW_ROWS | Note.INFINITE_THRESHOLD | Note.REPEATED_ROWS | Note.TRAINING_ROWS


def fit(
    key: PRNGKeyArray,
    net: Network,
    params: Params,
    x_train: Inputs | Iterable[Inputs],
    x_val: Inputs,
    y_val: ArrayLike | None,
    likelihood: Likelihood[PredictionT] | type[Likelihood[PredictionT]],
    *,
    batch_size: int,
    y_train: ArrayLike | None = None,
    num_samples: int | None = None,
    level: float = 0.9,
    where: ArrayLike | None = None,
    where_train: ArrayLike | None = None,
    target_scale: ArrayLike = 1.0,
    target_offset: ArrayLike = 0.0,
    progress: bool = True,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
) -> Predictor[PredictionT]:
    """Chooses and calibrates the best way to predict with a trained network, and reports on it.

    The candidates are the standard pass, plain draws, recentered draws and, given `y_train`, draws
    conditioned on it. The standard pass stays unless one of the others beats it beyond noise.
    Half of the validation rows choose and calibrate, a quarter sets the conformal threshold, and a
    quarter is held out for the report. It is an extension to the paper, and cannot be traced.

    It warns of outliers and of copied rows, and refuses a model whose rows affect each other.

    Args:
        key: A random key, for the draws and for splitting the validation rows.
        net: The network.
        params: Its parameters, which stay as they are.
        x_train: The training inputs, as for `sample_stats`, or a loader of shuffled batches.
        x_val: Inputs that the model was not trained on. Several hundred rows do well. A frame's
            columns are taken by the names in `x_train`.
        y_val: Their targets or labels. With None, `x_val` is a loader of `(inputs, targets)`, which
            is read whole. If `x_train` is a loader, it then yields such pairs too, and a regression
            takes up to 2²⁰ rows or 1 GiB of them for its training inputs and `y_train`.
        likelihood: `Gaussian`, `Heteroscedastic`, `Categorical` or `Bernoulli`, as a class or an
            instance. Of an instance only `from_logits` is kept.
        batch_size: The size used in training.
        y_train: For a regression, the training targets. They often help most of all.
        num_samples: The number of draws before any thinning. By default 128, or as many as a
            shorter loader yields.
        level: The coverage of `interval` and `label_sets`.
        where: Which of `y_val` to use, with its shape or that of its leading axes.
        where_train: The same for `y_train`.
        target_scale: For a regression, the targets and all results are in the units
            `outputs * target_scale + target_offset`. A scalar, or one value per output.
        target_offset: See `target_scale`.
        progress: Whether to show a progress bar.
        mesh: As in `predict`.
        memory_budget: As in `predict`.

    Returns:
        The calibrated `Predictor`. Its `report` says what was chosen, and whether that helps.

    Examples:
        >>> key = jax.random.key(0)
        >>> x_val = jax.random.normal(key, (100, 3))
        >>> predictor = mcbn.fit(
        ...     key, net, params, x_train, x_val, x_val[:, 0], mcbn.Gaussian,
        ...     batch_size=32, num_samples=16, progress=False,
        ... )
        >>> low, high = predictor.interval(x_test)
        >>> low.shape, predictor.report.comparison.num_rows
        ((5, 1), 25)
    """
    key = as_key(key)
    check_network(net)
    as_options(mesh, memory_budget)
    template = _job.as_template(likelihood)
    given = _job.Given(
        x_train, y_train, where_train, x_val, y_val, where, target_scale, target_offset
    )
    _job.check_eager(key, params, given, level)
    level = _job.as_level(level)
    batch_size = as_count(batch_size, "batch_size", 2, NO_VARIANCE)
    if num_samples is not None:
        num_samples = as_count(num_samples, "num_samples", 2, "One draw has no spread.")
    model = Model(net, params, RunOptions(mesh=mesh, memory_budget=memory_budget))
    job = _job.read(key, model, given, template, batch_size)
    tuner = tuner_for(job)
    units = None if job.units is None else job.units.for_jax()

    with _shown_steps(progress) as announce, _own_remedies():
        announce("drawing")
        with collecting() as of_drawing:
            stats, survey = _screening.draw(key, job, batch_size, num_samples)
        _screening.check_independence(model, stats, job.parts.tuning.x)
        in_val, notes = _screening.screen(job, tuner, stats, survey)
        outliers.warn_of(in_val, "x_val")  # At once, since they may be why a later step refuses.
        with collecting() as of_choosing:
            choice = choose(tuner, stats, job.labelled, announce)
        in_train = sorted({*survey.outliers, *outliers.rows_in(of_choosing, "y_train")})
        outliers.warn_of(in_train, "x_train")
        announce("scoring")
        outcome = conclude(tuner, choice, job.parts, units, level)

    if any(caution.topic is Topic.DRAWS_DISAGREE for caution in of_drawing):
        notes |= Note.DRAWS_DISAGREE
    if num_samples is None and length(stats) < _job.DEFAULT_DRAWS:
        notes |= Note.SHORT_LOADER
    if y_train is not None and units is None:
        notes |= Note.Y_TRAIN_UNUSED
    report = _report_on(job, choice, outcome, level, notes, (in_val, in_train))
    _pass_on([*of_drawing, *of_choosing, *outcome.chosen.cautions], report)

    real_rows = [job.training.data.x, *(part.x for part in job.parts)]
    return Predictor(
        net=net,
        params=params,
        stats=outcome.chosen.stats,
        likelihood=cast(Likelihood[PredictionT], outcome.chosen.likelihood),
        threshold=outcome.threshold,
        level=report._findings.level,
        units=units,
        report=report,
        _probe=made_up_rows(job.parts.tuning.x, real_rows, count=4),
        columns=job.columns,
    )


@contextmanager
def _shown_steps(progress: bool) -> Iterator[Callable[[str], None]]:
    """Gives a function that announces the next step. How many there are depends on the results."""
    layout = "fitting: step {n}{postfix} [{elapsed}]"
    with tqdm(bar_format=layout, disable=not progress) as bar:

        def announce(step: str) -> None:
            bar.n += 1
            bar.set_postfix_str(step)

        yield announce
        bar.set_postfix_str("done", refresh=False)


@contextmanager
def _own_remedies() -> Iterator[None]:
    """Gives a step's refusal of a size the remedies that `fit` has."""
    try:
        yield
    except ResultSizeError as error:
        raise ValueError(
            f"{error.finding}, which is more than fit holds. Lower num_samples or batch_size, or "
            "leave out any y_train. The functions in docs/guide/calibration.md can go further."
        ) from None


def _pass_on(cautions: list[Caution], report: FitReport) -> None:
    """Warns of each thing once.

    That the draws disagree needs no action, and is only a note. The report names the outliers
    itself, since a step knows only the numbers of the tuning rows.
    """
    noted = in_words(report._notes & _WARNED, report._findings)
    silent = Topic.DRAWS_DISAGREE, Topic.OUTLIERS
    others = [each.message for each in cautions if each.topic not in silent]
    for message in dict.fromkeys([*others, *noted]):
        warn(message)


def _report_on(
    job: Job,
    choice: Choice,
    outcome: Outcome,
    level: float,
    notes: Note,
    far_rows: tuple[list[int], list[int]],
) -> FitReport:
    """`notes` are those that only the caller knows of. `far_rows` are in `x_val` and `x_train`."""
    kept = outliers.MOST_NAMED + 1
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
        outliers=_integers([(rows + [-1] * kept)[:kept] for rows in far_rows]),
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
        Note.NO_RUNNING_STATS: job.model.net.running_stats is None,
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

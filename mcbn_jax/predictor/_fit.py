"""One call from a trained network to a calibrated predictor."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import cast

import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray
from tqdm.auto import tqdm

from mcbn_jax._base.pytrees import length
from mcbn_jax._base.types import ArrayLike, Inputs, Params
from mcbn_jax._base.warn import collecting
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.limits import ResultSizeError
from mcbn_jax._checks.settings import as_count, as_key
from mcbn_jax._data.loaders import is_loader
from mcbn_jax._data.made_up import made_up_rows
from mcbn_jax._engine.devices import as_options
from mcbn_jax._fitting import outliers
from mcbn_jax._fitting.correlation import check_outputs
from mcbn_jax.calibration._folds import loses_accuracy
from mcbn_jax.calibration._labelled import Model, RunOptions, as_template, check_correlated
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._protocol import PredictionT
from mcbn_jax.network import Network
from mcbn_jax.predictor import _job, _screening
from mcbn_jax.predictor._assessment import Remarks, assess
from mcbn_jax.predictor._choice import Candidate, Trials
from mcbn_jax.predictor._predictor import Predictor
from mcbn_jax.predictor._renewal import baseline_for
from mcbn_jax.predictor._report import Kind, Note
from mcbn_jax.sampling._batch_stats import NO_VARIANCE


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
    neighbors: bool = False,
    method: str | None = None,
    max_passes: int | None = None,
    num_samples: int | None = None,
    level: float = 0.9,
    per_class: bool = False,
    joint: bool = False,
    correlated: bool = False,
    where: ArrayLike | None = None,
    where_train: ArrayLike | None = None,
    target_scale: ArrayLike = 1.0,
    target_offset: ArrayLike = 0.0,
    progress: bool = True,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
) -> Predictor[PredictionT]:
    """Chooses and calibrates the best way to predict with a trained network, and reports on it.

    The candidates are the standard pass, 16 plain or recentered draws, and for a regression with
    `y_train` all draws conditioned on it. The draws may be linearized, and each candidate may be
    corrected by `neighbors`. A dearer one must be worth its passes. All validation rows calibrate,
    and each is also predicted by a fit that did not see it. Those predictions choose, set the
    conformal threshold and make the report. It is an extension to the paper, and cannot be traced.

    It warns of outliers and of copied rows, and refuses a model whose rows affect each other.

    Args:
        key: A random key, for the draws and for shuffling the validation rows.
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
        y_train: The training targets, for conditioning and for neighbors.
        neighbors: Whether to try a correction by the nearest training rows, which often helps most
            of all. **The predictor and its file then hold features and targets of those rows.** It
            needs `y_train`, or a loader of pairs, which for a classifier is read more than once.
        method: Any value of `report.choice`, to take that whether or not it gains. Draws give an
            epistemic uncertainty, which the standard pass lacks. By default `fit` chooses.
        max_passes: The most passes of the network that a prediction may cost.
        num_samples: The number of draws before any thinning. By default 128, or as many as a
            shorter loader yields.
        level: The coverage of `interval` and `label_sets`.
        per_class: Whether a classifier's label sets are to cover each class at `level`, and not
            only their average. Each class then needs `level / (1 - level)` labels or more.
        joint: Whether a row's intervals or label sets are to hold all its targets at once.
        correlated: Whether to fit a regression's noise correlation too, for `full_cov=True`.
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
        ((5, 1), 100)
    """
    key = as_key(key)
    check_network(net)
    as_options(mesh, memory_budget)
    template = as_template(likelihood)
    wishes = _job.as_wishes(neighbors, method, max_passes)
    given = _job.Given(
        x_train, y_train, where_train, x_val, y_val, where, target_scale, target_offset
    )
    _job.check_eager(key, params, given, level)
    promise = _job.as_promise(level, per_class, joint, template)
    check_correlated(correlated, template)
    batch_size = as_count(batch_size, "batch_size", 2, NO_VARIANCE)
    if num_samples is not None:
        num_samples = as_count(num_samples, "num_samples", 2, "One draw has no spread.")
    model = Model(net, params, RunOptions(mesh=mesh, memory_budget=memory_budget))
    job = _job.read(key, model, given, template, wishes, promise, batch_size)
    if correlated:
        check_outputs(job.val.y.shape)
    units = None if job.units is None else job.units.for_jax()

    with _shown_steps(progress) as announce, _own_remedies():
        announce("drawing")
        with collecting() as of_drawing:
            pool, train_survey = _screening.draw(key, job, batch_size, num_samples)
        _screening.check_independence(model, pool, job.val.x)
        val_survey = _screening.Survey.of(job.val.x, np.arange(length(job.val)))
        trials = Trials(job, announce, progress)
        try:
            chosen = trials.choose(pool)
        finally:  # Outliers may be why a step refuses.
            far_rows = _outliers(trials, val_survey, train_survey)
        if correlated:
            chosen = trials.correlated(chosen)

    repeats = _screening.repeats(job.val, val_survey, train_survey)
    notes = dict.fromkeys(repeats, True) | _notes_on_the_choice(trials, chosen)
    notes[Note.SHORT_LOADER] = num_samples is None and length(pool) < _screening.DEFAULT_DRAWS
    notes[Note.LOADER_ORDER] = chosen.memory is not None and is_loader(x_train)
    notes[Note.Y_TRAIN_UNUSED] = y_train is not None and job.examples is None
    remarks = Remarks(notes, of_drawing, far_rows, num_drawn=length(pool))
    threshold, ladder, report = assess(trials, chosen, remarks)

    return Predictor(
        net=net,
        params=params,
        stats=chosen.stats,
        likelihood=cast(Likelihood[PredictionT], chosen.fit.likelihood),
        threshold=threshold,
        level=report._findings.level,
        units=units,
        report=report,
        _probe=made_up_rows(job.val.x, [job.training.data.x, job.val.x], count=4),
        columns=job.columns,
        memory=chosen.memory,
        center=chosen.model.params.center if chosen.kind.is_linearized else None,
        _ladder=ladder,
        _baseline=baseline_for(job, chosen.stats, pool, batch_size),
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


def _outliers(trials: Trials, val: _screening.Survey, train: _screening.Survey) -> list[list[int]]:
    """Warns of far rows. A target is one only if the standard pass and the draws both miss it."""
    found = [each.cautions for each in trials.tried.values()]
    judges = [trials.tried[kind] for kind in (Kind.STANDARD, Kind.PLAIN) if kind in trials.tried]
    by_errors = [set(outliers.rows_in(each.cautions, "y_val")) for each in judges] or [set()]
    in_val = trials.job.numbers[[*set.intersection(*by_errors), *val.outliers]].tolist()
    in_train = train.outliers + [r for each in found for r in outliers.rows_in(each, "y_train")]
    far_rows = [sorted(set(in_val)), sorted(set(in_train))]
    for rows, name in zip(far_rows, ("x_val", "x_train"), strict=True):
        outliers.warn_of(rows, name)
    return far_rows


def _notes_on_the_choice(trials: Trials, chosen: Candidate) -> dict[Note, bool]:
    wishes, tried = trials.job.wishes, trials.tried.values()
    is_asked = wishes.method is not None
    is_unproven = chosen.kind is not Kind.STANDARD and not chosen.comparison.overall.high < 0
    return {
        Note.NOT_CONDITIONED: any(each.is_idle for each in tried if each.memory is None),
        Note.LOST_ACCURACY: not is_asked and any(loses_accuracy(each.comparison) for each in tried),
        Note.ASKED_FOR: is_asked,
        Note.UNPROVEN: is_unproven and not is_asked,
        Note.NO_NEIGHBORS: wishes.neighbors and chosen.memory is None,
    }

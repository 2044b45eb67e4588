"""Reading the arguments of `fit`. What their form shows to be wrong is refused before any work."""

import functools
import itertools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int, PRNGKeyArray

from mcbn_jax._base.jax_internals import is_tracer
from mcbn_jax._base.pytrees import abstract_rows, length, shapes, take_rows
from mcbn_jax._base.types import ArrayLike, Inputs, Params, PyTree, Shapes
from mcbn_jax._checks.settings import as_count, check_level, num_outputs
from mcbn_jax._data import frames, loaders
from mcbn_jax._data.arrays import narrowed_rows
from mcbn_jax._data.frames import Columns, Names
from mcbn_jax._data.reader import (
    TRAINING,
    VALIDATION,
    ArgumentNames,
    Data,
    Reader,
    check_unaccompanied,
    gathered,
)
from mcbn_jax._data.targets import aligned, as_mask
from mcbn_jax._engine.diagnose import reader_for
from mcbn_jax.calibration._folds import check_spread
from mcbn_jax.calibration._labelled import Model, Rows, RunOptions, target_shape, unfitted
from mcbn_jax.conformal._thresholds import check_grouping
from mcbn_jax.kernel._row_stats import check_describes_rows
from mcbn_jax.likelihoods import Categorical, Likelihood
from mcbn_jax.likelihoods._classification import Classification
from mcbn_jax.neighbors._fit import check_not_dense
from mcbn_jax.network import Stats
from mcbn_jax.predictions import RegressionPrediction
from mcbn_jax.predictor._report import Kind, Note
from mcbn_jax.predictor._units import Units, as_units
from mcbn_jax.sampling._batch_stats import check_model

if TYPE_CHECKING:
    from mcbn_jax.predictor._predictor import Predictor

FEWEST_TO_JUDGE = 20  # An interval from fewer rows cannot be trusted.
_FEWEST_TO_FIT = 8
_MOST_LOADED = 2**20  # The rows of a loader that a regression learns from.


class Given(NamedTuple):
    """The arguments of `fit` that hold or describe data, as the user gave them."""

    x_train: Inputs
    y_train: ArrayLike | None
    where_train: ArrayLike | None
    x_val: Inputs
    y_val: ArrayLike | None
    where: ArrayLike | None
    target_scale: ArrayLike
    target_offset: ArrayLike


class Wishes(NamedTuple):
    """Whether to try neighbors, any method that was asked for, and the most draws to keep."""

    neighbors: bool
    method: Kind | None
    most_draws: int


class Promise(NamedTuple):
    """What the threshold is to cover: the keywords of `conformal.fit`."""

    level: float
    per_class: bool
    joint: bool


class Training(NamedTuple):
    """`x_train`, read.

    Attributes:
        data: All rows with any targets, or a loader's first batch without them.
        batches: All batches of a loader, which have yet to be read. None if `data` has all rows.
    """

    data: Data
    batches: Iterator[Inputs] | None


class Examples(NamedTuple):
    """Training rows with targets in the units of the model's outputs, or a loader of such pairs."""

    x: Inputs | Iterable[Inputs]
    y: ArrayLike | None
    where: ArrayLike | None


class Job(NamedTuple):
    """The arguments of `fit`, read and checked.

    Attributes:
        model: The network.
        template: A likelihood of the kind to fit.
        wishes: What the user asks of the choice.
        promise: What the threshold is to cover.
        training: The training inputs.
        examples: Those with their targets, if conditioning or neighbors can use them.
        val: The validation rows that have a target, shuffled.
        numbers: Their numbers in `x_val`.
        units: Those of a regression's targets, in float64. None for a classifier.
        columns: The names of the inputs' columns.
        outputs: The names of the targets' columns.
    """

    model: Model
    template: Likelihood
    wishes: Wishes
    promise: Promise
    training: Training
    examples: Examples | None
    val: Rows
    numbers: Int[np.ndarray, " n"]
    units: Units | None
    columns: Columns
    outputs: Names | None

    @property
    def val_in_outputs(self) -> Rows:
        return self.val if self.units is None else self.val._replace(y=self.units.undo(self.val.y))


def check_eager(key: PRNGKeyArray, *arguments: PyTree) -> None:
    """Raises a TypeError if `fit` is being traced. There even a concrete key's data is a tracer."""
    leaves = jax.tree.leaves(arguments, is_leaf=loaders.is_loader)
    if any(map(is_tracer, [jax.random.key_data(key), *leaves])):
        raise TypeError(
            "A fit makes choices by the values that it finds, so it cannot be traced. Call it "
            "outside jit, vmap and grad. The Predictor that it returns passes through them."
        )


def as_promise(level: float, per_class: bool, joint: bool, template: Likelihood) -> Promise:
    check_grouping(isinstance(template, Classification), per_class, joint)
    return Promise(as_level(level), bool(per_class), bool(joint))


def as_level(level: float) -> float:
    if np.ndim(level) or np.asarray(level).dtype.kind not in "fiu":
        raise TypeError(f"level must be a single number such as 0.9, but got {level!r}.")
    check_level(level)
    return float(level)


def as_wishes(neighbors: bool, method: str | None, max_passes: int | None) -> Wishes:
    kinds = {kind.label: kind for kind in Kind}
    if method not in [None, *kinds]:
        raise ValueError(f"method must be None or one of {list(kinds)}, but got {method!r}.")
    if not isinstance(neighbors, bool | np.bool_):
        raise TypeError(f"neighbors must be True or False, but got {neighbors!r}.")
    kind = None if method is None else kinds[method]
    neighbors = neighbors or (kind is not None and kind is not kind.base)
    passes = sys.maxsize if max_passes is None else as_count(max_passes, "max_passes")
    if kind is None:
        return Wishes(neighbors, None, passes - neighbors)
    if kind.base is Kind.STANDARD:
        return Wishes(neighbors, kind, 1)
    why = f"method={method!r} takes two draws or more, and neighbors another pass."
    return Wishes(neighbors, kind, as_count(passes, "max_passes", 2 + neighbors, why) - neighbors)


def read(
    key: PRNGKeyArray,
    model: Model,
    given: Given,
    template: Likelihood,
    wishes: Wishes,
    promise: Promise,
    batch_size: int,
) -> Job:
    """Reads and checks the data, and shuffles the validation rows. It runs no pass."""
    is_classifier = isinstance(template, Classification)
    _check_combination(given, is_classifier)
    reader = reader_for(model.net, model.params)
    training = _read_training(reader, given, batch_size, is_classifier, wishes.neighbors)
    # The model learned its columns and its outputs in the order of training, so that order counts.
    val = reader.with_columns_of(training.data).labelled(
        given.x_val, given.y_val, given.where, VALIDATION
    )
    _check_inputs(model, training.data.x, val.x, batch_size)
    prediction = _prediction_shapes(model, val.x, batch_size, template)
    rows, numbers = _validation_rows(key, val, prediction, VALIDATION)

    units, examples = None, None
    if not is_classifier:
        scale = frames.record_in_order(given.target_scale, val.outputs, "target_scale")
        offset = frames.record_in_order(given.target_offset, val.outputs, "target_offset")
        units = as_units(scale, offset, num_outputs(rows.y.shape))
    if training.data.y is not None and (wishes.neighbors or not is_classifier):
        data = training.data._replace(where=frames.mask_in_order(training.data.where, val.outputs))
        examples = _examples(data, _prediction_shapes(model, data.x, batch_size, template), units)
    elif wishes.neighbors and training.batches is not None:
        examples = Examples(given.x_train, None, None)
    columns = val.columns or (None,) * len(jax.tree.leaves(val.x))
    outputs = None if isinstance(template, Categorical) else val.outputs
    job = Job(
        model, template, wishes, promise, training, examples, rows, numbers, units, columns, outputs
    )
    _check_wishes(job, prediction)
    return job


def read_for(
    predictor: "Predictor[Any]",
    key: PRNGKeyArray,
    x: Inputs,
    y: ArrayLike | None,
    where: ArrayLike | None,
    keywords: RunOptions,
) -> Job:
    """The job of calibrating a predictor on new rows, with nothing to choose or to train on."""
    model, report = Model(predictor.net, predictor.params, keywords), predictor.report
    reader = replace(Reader.like(predictor._probe, predictor.columns), outputs=report.outputs)
    val = reader.labelled(x, y, where, ArgumentNames())
    check_model(model.net, model.params, val.x, "x", 2)
    template = unfitted(predictor.likelihood)
    prediction = model.prediction_shapes(predictor.stats, val.x, template)
    rows, numbers = _validation_rows(key, val, prediction, ArgumentNames())
    units = predictor.units and as_units(*predictor.units, num_outputs(rows.y.shape))
    per_class = units is None and np.ndim(predictor.threshold) > 0
    promise = Promise(predictor._level_as_given, per_class, Note.JOINT in report._notes)
    return Job(
        model=model,
        template=template,
        wishes=Wishes(neighbors=False, method=None, most_draws=1),
        promise=promise,
        training=Training(val, None),
        examples=None,
        val=rows,
        numbers=numbers,
        units=units,
        columns=predictor.columns,
        outputs=report.outputs,
    )


def _validation_rows(
    key: PRNGKeyArray, val: Data, prediction: Shapes, names: ArgumentNames
) -> tuple[Rows, Int[np.ndarray, " n"]]:
    """Those with a target, shuffled, and their numbers."""
    rows = Rows.of(val, prediction, names)
    numbers = _shuffled(key, np.flatnonzero(rows.has_target), names.x)
    rows = _finite(take_rows(rows, numbers), numbers, names.x)
    check_spread(rows.mask, by_output=isinstance(prediction, RegressionPrediction))
    return rows, numbers


def _read_training(
    reader: Reader, given: Given, batch_size: int, is_classifier: bool, for_neighbors: bool
) -> Training:
    if reader.holds_batches(given.x_train, "x_train"):
        check_unaccompanied(given.y_train, given.where_train, TRAINING)
        if is_classifier and for_neighbors and isinstance(given.x_train, Iterator):
            raise TypeError(
                "x_train is an iterator, which can be read only once, and neighbors=True reads it "
                "again. Pass the loader itself, or a list of its batches."
            )
        yields_targets = given.y_val is None or for_neighbors
        batches = reader.batches(given.x_train, "x_train", labelled=yields_targets)
        if is_classifier or not yields_targets:
            return _streamed(batches, batch_size)
        data = gathered(batches, "x_train", functools.partial(loaders.sample, wanted=_MOST_LOADED))
    elif given.y_train is None:
        data = reader.data(given.x_train, "x_train")
    else:
        data = reader.labelled(given.x_train, given.y_train, given.where_train, TRAINING)
    if batch_size > length(data.x):
        raise ValueError(
            f"batch_size is {batch_size}, but x_train has only {length(data.x)} rows. Lower "
            "batch_size or pass more rows."
        )
    return Training(data, None)


def _streamed(batches: Iterator[Data], batch_size: int) -> Training:
    """Reads the first batch, and leaves the others for drawing."""
    first = gathered(itertools.islice(batches, 1), "x_train")
    if length(first.x) != batch_size:
        raise ValueError(
            f"x_train yields batches of shape {shapes(first.x)}, but batch_size is {batch_size}. "
            "The batch size sets the spread, so give both the one used in training. Single rows "
            "need stacking into one array."
        )
    return Training(first._replace(y=None), (each.x for each in itertools.chain([first], batches)))


def _prediction_shapes(model: Model, x: Inputs, batch_size: int, likelihood: Likelihood) -> Shapes:
    def one_draw(params: Params, batch: Inputs) -> Stats:
        return jax.tree.map(lambda leaf: leaf[None], model.net.batch_stats(params, batch))

    stats = jax.eval_shape(one_draw, model.params, abstract_rows(x, batch_size))
    return model.prediction_shapes(stats, x, likelihood)


def _shuffled(
    key: PRNGKeyArray, numbers: Int[np.ndarray, " n"], name: str
) -> Int[np.ndarray, " n"]:
    if len(numbers) < _FEWEST_TO_FIT:
        raise ValueError(
            f"{name} has {len(numbers)} rows with a target, too few to fit anything. Pass at least "
            f"{_FEWEST_TO_FIT}, and {FEWEST_TO_JUDGE} for a verdict."
        )
    return np.random.default_rng(np.asarray(jax.random.key_data(key))).permutation(numbers)


def _finite(rows: Rows, numbers: Int[np.ndarray, " n"], name: str) -> Rows:
    for leaf in jax.tree.leaves(rows.x):
        is_finite = np.isfinite(leaf).all(tuple(range(1, leaf.ndim)))
        if not is_finite.all():
            raise ValueError(
                f"Row {numbers[~is_finite].min()} of {name} is not finite. Drop or impute such "
                "rows, or mask all their targets with `where=`."
            )
    return rows._replace(x=narrowed_rows(rows.x, name))


def _examples(data: Data, prediction: Shapes, units: Units | None) -> Examples:
    """Checked. A memory map of values stays on disk, unless they have units."""
    if units is None:
        return Examples(*Rows.of(data, prediction, TRAINING))
    shape = target_shape(prediction, length(data.x))
    y = np.asarray(aligned(data.y, shape, "y_train"))
    mask = np.asarray(as_mask(data.where, shape, "where_train"))
    if not np.isfinite(y).all(where=mask):
        raise ValueError(
            "y_train must be finite. Drop the NaN and infinite ones, or mask them with "
            "`where_train=`."
        )
    return Examples(data.x, y if units.is_identity else units.undo(y), mask)


def _check_combination(given: Given, is_classifier: bool) -> None:
    has_units = np.any(np.asarray(given.target_scale) != 1) or np.any(given.target_offset)
    if is_classifier and has_units:
        raise ValueError(
            "target_scale and target_offset are for regression. Leave them out for a classifier."
        )
    if given.y_train is None and given.where_train is not None:
        raise ValueError("where_train masks y_train, which is missing. Pass both or neither.")


def _check_inputs(model: Model, x_train: Inputs, x_val: Inputs, batch_size: int) -> None:
    if len(jax.tree.leaves(x_train)) != len(jax.tree.leaves(x_val)):
        raise ValueError(
            f"x_train has the form {jax.tree.structure(x_train)}, but x_val has "
            f"{jax.tree.structure(x_val)}. Pass inputs only, and both in one form."
        )
    check_model(model.net, model.params, x_train, "x_train", batch_size)
    check_model(model.net, model.params, x_val, "x_val", batch_size)


def _check_wishes(job: Job, prediction: Shapes) -> None:
    base = None if job.wishes.method is None else job.wishes.method.draws
    if base is Kind.RECENTERED and job.model.net.running_stats is None:
        raise ValueError("net has no running statistics to recenter on. Ask for 'plain draws'.")
    if base is Kind.CONDITIONED and job.units is None:
        raise ValueError("Conditioning is for regression. For a classifier try neighbors=True.")
    if job.examples is None and (job.wishes.neighbors or base is Kind.CONDITIONED):
        raise ValueError(
            "Neighbors and conditioning learn from the training targets. Pass y_train, or loaders "
            "of (inputs, targets) with y_val=None."
        )
    if job.wishes.neighbors:
        check_describes_rows(job.model.net)
        check_not_dense(prediction)

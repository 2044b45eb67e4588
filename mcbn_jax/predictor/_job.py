"""Reading the arguments of `fit`. Whatever can be refused is refused here, before any real work."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Generic, NamedTuple, TypedDict, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from mcbn_jax._base.jax_internals import is_tracer
from mcbn_jax._base.pytrees import abstract_rows, length, num_bytes, shapes, take_rows
from mcbn_jax._base.types import ArrayLike, Inputs, Params, PyTree, Shape, Shapes
from mcbn_jax._base.warn import collecting, warn
from mcbn_jax._checks.settings import check_level, num_outputs
from mcbn_jax._data import frames, loaders
from mcbn_jax._data.arrays import as_array, narrowed_rows
from mcbn_jax._data.frames import Columns, Names
from mcbn_jax._data.reader import TRAINING, VALIDATION, Data, Reader, check_unaccompanied, gathered
from mcbn_jax._data.targets import (
    aligned,
    as_labels,
    as_mask,
    as_values,
    label_codes,
    targets_per_output,
)
from mcbn_jax._engine.diagnose import reader_for
from mcbn_jax._engine.tiling import MIB, tile_size
from mcbn_jax.kernel import predict
from mcbn_jax.likelihoods import Bernoulli, Categorical, Gaussian, Heteroscedastic, Likelihood
from mcbn_jax.likelihoods._classification import Classification
from mcbn_jax.likelihoods._protocol import is_custom
from mcbn_jax.network import Network, Stats
from mcbn_jax.predictions import Prediction, RegressionPrediction
from mcbn_jax.predictor._units import Units, as_units
from mcbn_jax.sampling import collect_stats, sample_stats
from mcbn_jax.sampling._batch_stats import check_model


class RunOptions(TypedDict):
    """What every call that runs the network is given."""

    mesh: Mesh | None
    memory_budget: int | None


class Model(NamedTuple):
    net: Network
    params: Params
    keywords: RunOptions

    def rehearse(self, x: Inputs, batch_size: int, likelihood: Likelihood) -> Shapes:
        """The shapes of the prediction for a batch of rows like `x`. It computes nothing."""

        def on_a_batch(params: Params, batch: Inputs) -> Shapes:
            one_draw = jax.tree.map(lambda leaf: leaf[None], self.net.batch_stats(params, batch))
            return predict(self.net, params, one_draw, batch, likelihood)

        return jax.eval_shape(on_a_batch, self.params, abstract_rows(x, batch_size))


DEFAULT_DRAWS = 128
_MOST_LOADED = 2**20  # The rows of a loader that a regression is conditioned on.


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


class Training(NamedTuple):
    """`x_train`, read.

    Attributes:
        data: All rows with any targets, or a loader's first batch without them.
        batches: All batches of a loader, which have yet to be read. None if `data` has all rows.
    """

    data: Data
    batches: Iterator[Inputs] | None


def _read_training(reader: Reader, given: Given, batch_size: int, is_classifier: bool) -> Training:
    if reader.holds_batches(given.x_train, "x_train"):
        check_unaccompanied(given.y_train, given.where_train, TRAINING)
        yields_targets = given.y_val is None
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
    """Reads the first batch, and leaves the others to `draw`."""
    first = gathered(itertools.islice(batches, 1), "x_train")
    if length(first.x) != batch_size:
        raise ValueError(
            f"x_train yields batches of shape {shapes(first.x)}, but batch_size is {batch_size}. "
            "The batch size sets the spread, so give both the one used in training. Single rows "
            "need stacking into one array."
        )
    return Training(first._replace(y=None), (each.x for each in itertools.chain([first], batches)))


def draw(
    key: PRNGKeyArray, model: Model, training: Training, batch_size: int, num_samples: int | None
) -> Stats:
    """Without `num_samples`, a loader may run out before the default number."""
    if training.batches is None:
        return sample_stats(
            key,
            model.net,
            model.params,
            training.data.x,
            batch_size=batch_size,
            num_samples=num_samples or DEFAULT_DRAWS,
            **model.keywords,
        )
    batches = training.batches
    if num_samples is None:
        batches = itertools.islice(batches, DEFAULT_DRAWS)
    return collect_stats(
        model.net, model.params, batches, num_samples=num_samples, **model.keywords
    )


FEWEST_HELD_OUT = 20  # An interval from fewer rows cannot be trusted.
_QUARTERS = 4
_LEAST_QUARTER = 2
_MAX_PIECE_BYTES = 256 * MIB

_Part = TypeVar("_Part")


class Rows(NamedTuple):
    """Inputs and targets on the host, and which targets count. `mask` has the shape of `y`."""

    x: Inputs
    y: np.ndarray
    mask: Bool[np.ndarray, "N ..."]


class Parts(NamedTuple, Generic[_Part]):
    """The three parts of the validation set.

    Attributes:
        tuning: Half, which chooses and calibrates.
        conformal: A quarter, which sets the threshold and serves nothing else.
        held_out: A quarter, which the report scores.
    """

    tuning: _Part
    conformal: _Part
    held_out: _Part


def target_shaped_field(prediction: Prediction) -> Array:
    """A part of the prediction that has a value for each target."""
    if isinstance(prediction, RegressionPrediction):
        return prediction.mean
    return prediction.expected_entropy


def _target_shape(prediction: Shapes, num_rows: int) -> Shape:
    return (num_rows, *target_shaped_field(prediction).shape[1:])


def _validation_rows(data: Data, prediction: Shapes) -> Rows:
    """Checked rows, with 0 for each target that is left out."""
    x, y, where = data.x, data.y, data.where
    shape = _target_shape(prediction, length(x))
    if not isinstance(prediction, RegressionPrediction):
        y = label_codes(y, prediction._num_classes, where, "y_val")
    y = np.asarray(as_array(y, "y_val"))
    where = None if where is None else np.asarray(as_array(where, "where"))
    # These check concrete values on the host. Tracing them compiles nothing.
    if isinstance(prediction, RegressionPrediction):
        with collecting() as cautions:  # Or they would point at a line of JAX.
            jax.eval_shape(lambda: as_values(y, shape, where, "y_val"))
        for caution in cautions:
            warn(*caution)
    else:
        num_classes = prediction._num_classes
        jax.eval_shape(lambda: as_labels(y, shape, num_classes, where, "y_val"))
    mask = np.asarray(as_mask(where, shape))
    return Rows(jax.tree.map(np.asarray, x), np.where(mask, y.reshape(shape), 0), mask)


def _training_rows(data: Data, prediction: Shapes) -> Rows:
    """Checked rows of a regression. Nothing is copied."""
    shape = _target_shape(prediction, length(data.x))
    y = np.asarray(aligned(data.y, shape, "y_train"))
    mask = np.asarray(as_mask(data.where, shape, "where_train"))
    if not np.isfinite(y).all(where=mask):
        raise ValueError(
            "y_train must be finite. Drop the NaN and infinite ones, or mask them with "
            "`where_train=`."
        )
    return Rows(data.x, y, mask)


def split_rows(key: PRNGKeyArray, mask: np.ndarray) -> Parts[Int[np.ndarray, " n"]]:
    """The numbers of the rows that have a target, shuffled. The two quarters have one size."""
    usable = np.flatnonzero(mask.any(tuple(range(1, mask.ndim))))
    quarter = len(usable) // _QUARTERS
    if quarter < _LEAST_QUARTER:
        raise ValueError(
            f"x_val has {len(usable)} rows with a target, too few to fit anything. Pass at least "
            f"{_QUARTERS * _LEAST_QUARTER}, and {_QUARTERS * FEWEST_HELD_OUT} for a verdict."
        )
    seed = np.asarray(jax.random.key_data(key))
    shuffled = np.random.default_rng(seed).permutation(usable)
    parts = np.split(shuffled, [len(usable) - 2 * quarter, len(usable) - quarter])
    return Parts(*map(np.sort, parts))


def _part(rows: Rows, numbers: Int[np.ndarray, " n"]) -> Rows:
    part = take_rows(rows, numbers)
    for leaf in jax.tree.leaves(part.x):
        is_finite = np.isfinite(leaf).all(tuple(range(1, leaf.ndim)))
        if not is_finite.all():
            raise ValueError(
                f"Row {numbers[~is_finite][0]} of x_val is not finite. Drop or impute such rows, "
                "or mask all their targets with `where=`."
            )
    return part._replace(x=narrowed_rows(part.x, "x_val"))


def _check_every_output(parts: Parts[Rows]) -> None:
    """Each output of a regression has its own noise, which needs some target."""
    counts = targets_per_output(parts.tuning.mask)
    if not counts.all():
        raise ValueError(
            f"where leaves output {counts.argmin()} no target among the half of x_val that "
            "calibrates, so its noise cannot be fitted. Pass more rows with a target for it."
        )


def piece_size(parts: Parts[Rows]) -> int:
    """The rows of one call: about a quarter of all, so that no part needs much padding."""
    quarter = math.ceil(length(parts.tuning) / 2)
    row_bytes = num_bytes(parts.tuning.x) // length(parts.tuning)
    return tile_size(quarter, _MAX_PIECE_BYTES // (row_bytes + 1))


def rows_needed(parts: Parts[Rows], level: float, *, by_output: bool) -> int:
    """The size of a validation set like this one that gives a finite threshold and a verdict."""
    mask = np.concatenate([part.mask for part in parts])
    targets = targets_per_output(mask).min() if by_output else mask.sum()
    fewest_targets = math.ceil(round(level / (1 - level), 6))
    for_threshold = math.ceil(fewest_targets * len(mask) / targets)
    return _QUARTERS * max(for_threshold, FEWEST_HELD_OUT)


class Job(NamedTuple):
    """The arguments of `fit`, read and checked.

    Attributes:
        model: The network.
        template: A likelihood of the kind to fit.
        training: The training inputs.
        labelled: Those with their targets, if there is conditioning to try.
        parts: The validation rows.
        numbers: Their numbers in `x_val`.
        row_bytes: The size of a classifier's outputs for one row. 0 for a regression.
        units: Those of a regression's targets, in float64. None for a classifier.
        columns: The names of the inputs' columns.
        outputs: The names of the targets' columns.
    """

    model: Model
    template: Likelihood
    training: Training
    labelled: Rows | None
    parts: Parts[Rows]
    numbers: Parts[Int[np.ndarray, " n"]]
    row_bytes: int
    units: Units | None
    columns: Columns
    outputs: Names | None


def check_eager(key: PRNGKeyArray, *arguments: PyTree) -> None:
    """Raises a TypeError if `fit` is being traced. Under `jit` even a concrete key shows that."""
    leaves = jax.tree.leaves(arguments, is_leaf=loaders.is_loader)
    if any(map(is_tracer, [jax.random.key_data(key), *leaves])):
        raise TypeError(
            "fit makes choices by the values that it finds, so it cannot be traced. Call it "
            "outside jit, vmap and grad. The Predictor that it returns passes through them."
        )


def as_level(level: float) -> float:
    if np.ndim(level) or np.asarray(level).dtype.kind not in "fiu":
        raise TypeError(f"level must be a single number such as 0.9, but got {level!r}.")
    check_level(level)
    return float(level)


def as_template(likelihood: object) -> Likelihood:
    """An instance of the kind to fit, with neutral values."""
    kind = likelihood if isinstance(likelihood, type) else type(likelihood)
    is_built_in = issubclass(kind, Likelihood) and not is_custom(kind)
    if is_built_in and issubclass(kind, Gaussian):
        return Gaussian(1.0)
    if is_built_in and issubclass(kind, Heteroscedastic):
        return Heteroscedastic()
    if is_built_in and issubclass(kind, Categorical | Bernoulli):
        family = Categorical if issubclass(kind, Categorical) else Bernoulli
        return family(from_logits=getattr(likelihood, "from_logits", True))
    raise TypeError(
        "likelihood must be mcbn.Gaussian, mcbn.Heteroscedastic, mcbn.Categorical or "
        f"mcbn.Bernoulli, as a class or an instance, but got {likelihood!r}. For conditioning pass "
        "one of the first two, and y_train. For several heads fit each by itself, on a network "
        "that returns only that head."
    )


def read(
    key: PRNGKeyArray, model: Model, given: Given, template: Likelihood, batch_size: int
) -> Job:
    """Reads and checks the data, and splits the validation rows. It runs no pass."""
    is_classifier = isinstance(template, Classification)
    _check_combination(given, is_classifier)
    reader = reader_for(model.net, model.params)
    training = _read_training(reader, given, batch_size, is_classifier)
    # The model learned its columns and its outputs in the order of training, so that order counts.
    val = reader.with_columns_of(training.data).labelled(
        given.x_val, given.y_val, given.where, VALIDATION
    )
    _check_inputs(model, training.data.x, val.x, batch_size)

    prediction = model.rehearse(val.x, batch_size, template)
    rows = _validation_rows(val, prediction)
    numbers = split_rows(key, rows.mask)
    parts = Parts(*(_part(rows, each) for each in numbers))
    columns = val.columns or (None,) * len(jax.tree.leaves(val.x))
    job = Job(model, template, training, None, parts, numbers, 0, None, columns, val.outputs)
    if is_classifier:
        outputs = val.outputs if isinstance(template, Bernoulli) else None
        return job._replace(
            row_bytes=num_bytes(prediction.log_probs) // batch_size, outputs=outputs
        )

    _check_every_output(parts)
    scale = frames.record_in_order(given.target_scale, val.outputs, "target_scale")
    offset = frames.record_in_order(given.target_offset, val.outputs, "target_offset")
    job = job._replace(units=as_units(scale, offset, num_outputs(rows.y.shape)))
    if training.data.y is None:
        return job
    of_training = model.rehearse(training.data.x, batch_size, template)
    data = training.data._replace(where=frames.mask_in_order(training.data.where, val.outputs))
    return job._replace(labelled=_training_rows(data, of_training))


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

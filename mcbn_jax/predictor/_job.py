"""Reading the arguments of `fit`. Whatever can be refused is refused here, before any real work."""

import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from mcbn_jax._base.jax_internals import is_tracer
from mcbn_jax._base.types import ArrayLike, Inputs, PyTree, Shapes
from mcbn_jax._checks.settings import check_level, num_outputs
from mcbn_jax._data.rows import as_unread_rows, is_iterable_of_batches
from mcbn_jax.likelihoods import Bernoulli, Categorical, Gaussian, Heteroscedastic, Likelihood
from mcbn_jax.likelihoods._classification import Classification
from mcbn_jax.predictor import _training, _validation
from mcbn_jax.predictor._candidates import Tuner
from mcbn_jax.predictor._classification import ClassificationTuner
from mcbn_jax.predictor._columns import Names, in_order, lined_up, names_of, values_in_order
from mcbn_jax.predictor._model import Model
from mcbn_jax.predictor._regression import RegressionTuner
from mcbn_jax.predictor._training import Training
from mcbn_jax.predictor._units import Units, as_units
from mcbn_jax.predictor._validation import Rows, Split
from mcbn_jax.sampling._batch_stats import check_model


class Data(NamedTuple):
    """The arguments of `fit` that hold or describe data, as the user gave them."""

    x_train: Inputs
    y_train: ArrayLike | None
    where_train: ArrayLike | None
    x_val: Inputs
    y_val: ArrayLike
    where: ArrayLike | None
    target_scale: ArrayLike
    target_offset: ArrayLike


class Job(NamedTuple):
    """The same, read and checked.

    Attributes:
        tuner: Calibrates candidates for the task.
        training: The training inputs.
        labelled: Those with their targets, if there is conditioning to try.
        parts: The validation rows.
        units: Those of a regression's targets, in float64. None for a classifier.
        outputs: The names of the targets' columns.
    """

    tuner: Tuner
    training: Training
    labelled: Rows | None
    parts: Split[Rows]
    units: Units | None
    outputs: Names | None


def check_eager(key: PRNGKeyArray, *arguments: PyTree) -> None:
    """Under `jit` even an operation on a concrete key is traced."""
    leaves = jax.tree.leaves(arguments, is_leaf=is_iterable_of_batches)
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
    if kind is Gaussian:
        return Gaussian(1.0)
    if kind is Heteroscedastic:
        return Heteroscedastic()
    if kind is Categorical or kind is Bernoulli:
        return kind(from_logits=getattr(likelihood, "from_logits", True))
    raise TypeError(
        "likelihood must be mcbn.Gaussian, mcbn.Heteroscedastic, mcbn.Categorical or "
        f"mcbn.Bernoulli, as a class or an instance, but got {likelihood!r}. For conditioning pass "
        "one of the first two, and y_train. For several heads fit each by itself, on a network "
        "that returns only that head."
    )


def read(key: PRNGKeyArray, model: Model, data: Data, template: Likelihood, batch_size: int) -> Job:
    _check_combination(data, isinstance(template, Classification))
    training, x_val = _read_inputs(model, data, batch_size)
    # The model learned its outputs in the order of the training targets, so that order counts.
    outputs = names_of(data.y_train) or names_of(data.y_val)
    prediction = model.rehearse(x_val, batch_size, template)
    y_val = in_order(data.y_val, outputs, "y_val")
    where = in_order(data.where, outputs, "where")
    rows = _validation.read_validation(x_val, y_val, where, prediction)
    parts = _validation.split(key, rows)
    common = model, parts.tuning, _validation.piece_size(parts)

    if isinstance(template, Classification):
        tuner = ClassificationTuner(*common, template, _row_bytes(prediction))
        names = outputs if isinstance(template, Bernoulli) else None
        return Job(tuner, training, None, parts, None, names)

    _validation.check_every_output(parts)
    scale = values_in_order(data.target_scale, outputs, "target_scale")
    offset = values_in_order(data.target_offset, outputs, "target_offset")
    units = as_units(scale, offset, num_outputs(rows.y.shape))
    labelled = None
    if data.y_train is not None:
        where = in_order(data.where_train, outputs, "where_train")
        of_training = model.rehearse(training.rows, batch_size, template)
        labelled = _validation.read_training(training.rows, data.y_train, where, of_training)
    has_variance_head = isinstance(template, Heteroscedastic)
    return Job(
        RegressionTuner(*common, has_variance_head, units),
        training,
        labelled,
        parts,
        units,
        outputs,
    )


def _check_combination(data: Data, is_classifier: bool) -> None:
    if is_iterable_of_batches(data.x_val):
        raise TypeError(
            f"x_val must hold rows, but is a {type(data.x_val).__name__}. Only x_train may be a "
            "loader. Join the validation batches with np.concatenate."
        )
    has_units = np.any(np.asarray(data.target_scale) != 1) or np.any(data.target_offset)
    if is_classifier and has_units:
        raise ValueError(
            "target_scale and target_offset are for regression. Leave them out for a classifier."
        )
    if data.y_train is None and data.where_train is not None:
        raise ValueError("where_train masks y_train, which is missing. Pass both or neither.")
    if data.y_train is not None and _training.is_loader(data.x_train, data.x_val):
        raise ValueError(
            "x_train is a loader, so its rows cannot be lined up with y_train. Pass x_train as "
            "arrays or memory maps, or leave out y_train."
        )


def _read_inputs(model: Model, data: Data, batch_size: int) -> tuple[Training, Inputs]:
    is_loader = _training.is_loader(data.x_train, data.x_val)
    read_training = _training.read_loader if is_loader else _training.read_arrays
    training = read_training(data.x_train, data.x_val, batch_size)
    x_val, _ = as_unread_rows(lined_up(data.x_val, training.columns, "x_val"), "x_val")
    check_model(model.net, model.params, training.rows, "x_train", batch_size)
    check_model(model.net, model.params, x_val, "x_val", batch_size)
    return training, x_val


def _row_bytes(prediction: Shapes) -> int:
    log_probs = prediction.log_probs
    return math.prod(log_probs.shape[1:]) * log_probs.dtype.itemsize

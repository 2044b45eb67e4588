"""Reading the targets, and splitting the validation rows by what they serve."""

import math
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from mcbn_jax._base.pytrees import length, num_bytes, take_rows
from mcbn_jax._base.types import ArrayLike, Inputs, Shape, Shapes
from mcbn_jax._base.warn import collecting, warn
from mcbn_jax._checks.settings import num_outputs
from mcbn_jax._data.arrays import as_array, narrowed_rows
from mcbn_jax._data.targets import aligned, as_labels, as_mask, as_values
from mcbn_jax._engine.tiling import MIB, tile_size
from mcbn_jax.predictions import Prediction, RegressionPrediction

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


class Split(NamedTuple, Generic[_Part]):
    """The three parts of the validation set.

    Attributes:
        tuning: Half, which chooses and calibrates.
        conformal: A quarter, which sets the threshold and serves nothing else.
        held_out: A quarter, which the report scores.
    """

    tuning: _Part
    conformal: _Part
    held_out: _Part


def like_targets(prediction: Prediction) -> Array:
    """A part of the prediction that has a value for each target."""
    if isinstance(prediction, RegressionPrediction):
        return prediction.mean
    return prediction.expected_entropy


def _target_shape(prediction: Shapes, num_rows: int) -> Shape:
    return (num_rows, *like_targets(prediction).shape[1:])


def read_validation(x: Inputs, y: ArrayLike, where: ArrayLike | None, prediction: Shapes) -> Rows:
    """Checked rows, with 0 for each target that is left out."""
    shape = _target_shape(prediction, length(x))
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


def read_training(x: Inputs, y: ArrayLike, where: ArrayLike | None, prediction: Shapes) -> Rows:
    """Checked rows of a regression. Nothing is copied."""
    shape = _target_shape(prediction, length(x))
    y = np.asarray(aligned(y, shape, "y_train"))
    mask = np.asarray(as_mask(where, shape, "where_train"))
    if not np.isfinite(y).all(where=mask):
        raise ValueError(
            "y_train must be finite. Drop the NaN and infinite ones, or mask them with "
            "`where_train=`."
        )
    return Rows(x, y, mask)


def split_rows(key: PRNGKeyArray, mask: np.ndarray) -> Split[Int[np.ndarray, " n"]]:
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
    return Split(*map(np.sort, parts))


def split(key: PRNGKeyArray, rows: Rows) -> Split[Rows]:
    return Split(*(_part(rows, numbers) for numbers in split_rows(key, rows.mask)))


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


def check_every_output(parts: Split[Rows]) -> None:
    """Each output of a regression has its own noise, which needs some target."""
    counts = targets_per_output(parts.tuning.mask)
    if not counts.all():
        raise ValueError(
            f"where leaves output {counts.argmin()} no target among the half of x_val that "
            "calibrates, so its noise cannot be fitted. Pass more rows with a target for it."
        )


def targets_per_output(mask: np.ndarray) -> Int[np.ndarray, " D"]:
    return mask.reshape(-1, num_outputs(mask.shape)).sum(0)


def piece_size(parts: Split[Rows]) -> int:
    """The rows of one call: about a quarter of all, so that no part needs much padding."""
    quarter = math.ceil(length(parts.tuning) / 2)
    row_bytes = num_bytes(parts.tuning.x) // length(parts.tuning)
    return tile_size(quarter, _MAX_PIECE_BYTES // (row_bytes + 1))


def rows_needed(parts: Split[Rows], level: float, *, by_output: bool) -> int:
    """The size of a validation set like this one that gives a finite threshold and a verdict."""
    mask = np.concatenate([part.mask for part in parts])
    targets = targets_per_output(mask).min() if by_output else mask.sum()
    fewest_targets = math.ceil(round(level / (1 - level), 6))
    for_threshold = math.ceil(fewest_targets * len(mask) / targets)
    return _QUARTERS * max(for_threshold, FEWEST_HELD_OUT)

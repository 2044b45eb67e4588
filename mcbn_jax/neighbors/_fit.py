"""Making a `Memory`: reading the arguments, keeping rows, and tuning on the validation rows."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sized
from dataclasses import replace
from typing import Literal, NamedTuple, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial
from jaxtyping import Int
from tqdm.auto import tqdm

from mcbn_jax import calibration
from mcbn_jax._base.pytrees import is_concrete, length, num_bytes, take_rows
from mcbn_jax._base.types import ArrayLike, Inputs, Params, Shapes
from mcbn_jax._base.warn import warn
from mcbn_jax._checks.checksums import checksum, checksums, crc
from mcbn_jax._checks.settings import as_count
from mcbn_jax._checks.stats import as_draws
from mcbn_jax._data.arrays import narrowed_rows
from mcbn_jax._data.reader import TRAINING, VALIDATION, Data, Reader, check_unaccompanied, gathered
from mcbn_jax._engine.devices import as_options
from mcbn_jax._engine.diagnose import reader_for
from mcbn_jax._engine.tiling import MIB, ceil_div
from mcbn_jax._fitting.outliers import Outliers, warn_of
from mcbn_jax.calibration import CrossFit
from mcbn_jax.calibration._folds import check_spread
from mcbn_jax.calibration._labelled import (
    NOT_FINITE,
    Model,
    Rows,
    RunOptions,
    check_correlated,
    in_pieces,
    target_shape,
    target_shaped_field,
    unfitted,
)
from mcbn_jax.kernel._linearize import check_conditioned_on
from mcbn_jax.kernel._row_stats import check_describes_rows
from mcbn_jax.kernel._samples import unchecked_summary
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._classification import Classification
from mcbn_jax.likelihoods._regression import as_one_draw
from mcbn_jax.neighbors._collect import Kept, collect
from mcbn_jax.neighbors._lessons import NUM_NEIGHBORS, LabelLessons, Lessons, ValueLessons
from mcbn_jax.neighbors._memory import Memory
from mcbn_jax.neighbors._space import Found, Sketch, Space, look_at
from mcbn_jax.neighbors._tune import tune
from mcbn_jax.network import Network, Stats
from mcbn_jax.predictions import ClassificationPrediction, Prediction

_MAX_OUTPUTS = 1024
_MOST_RESIDUAL = 3  # Of the training rows, as a multiple of the validation rows'.
_CHUNK_BYTES = 8 * MIB
_CHUNK_ROWS = (16, 512)  # The fewest and the most.
_COLUMNS_PER_DIRECTION = 2


class _Keywords(TypedDict, total=False):
    correlated: bool
    where: ArrayLike | None
    where_train: ArrayLike | None
    max_rows: int
    max_directions: int
    progress: bool
    mesh: Mesh | None
    memory_budget: int | None


@overload
def fit(
    net: Network,
    params: Params,
    stats: Stats,
    x_train: Inputs | Iterable[Inputs],
    y_train: ArrayLike | None,
    x_val: Inputs,
    y_val: ArrayLike | None,
    likelihood: Likelihood | type[Likelihood] | CrossFit,
    *,
    full_output: Literal[False] = ...,
    **keywords: Unpack[_Keywords],
) -> Memory: ...
@overload
def fit(
    net: Network,
    params: Params,
    stats: Stats,
    x_train: Inputs | Iterable[Inputs],
    y_train: ArrayLike | None,
    x_val: Inputs,
    y_val: ArrayLike | None,
    likelihood: Likelihood | type[Likelihood] | CrossFit,
    *,
    full_output: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[Memory, Prediction]: ...
def fit(
    net: Network,
    params: Params,
    stats: Stats,
    x_train: Inputs | Iterable[Inputs],
    y_train: ArrayLike | None,
    x_val: Inputs,
    y_val: ArrayLike | None,
    likelihood: Likelihood | type[Likelihood] | CrossFit,
    *,
    correlated: bool = False,
    where: ArrayLike | None = None,
    where_train: ArrayLike | None = None,
    max_rows: int = 50_000,
    max_directions: int = 384,
    full_output: bool = False,
    progress: bool = True,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
) -> Memory | tuple[Memory, Prediction]:
    """Keeps the training rows as the layers see them, and learns how they correct a prediction.

    A row's features are its `row_stats`, whitened. Its 50 nearest training rows then move a
    classifier's logits by their labels, and a regression's mean and variance by their residuals.
    The validation rows fit a few coefficients, and the correction is dropped unless it gains on
    rows that they were not fitted on. docs/reference/method.md has the formulas.

    The training rows are streamed once. Fitting holds about `6 * max_rows * max_directions` bytes,
    however many rows and layers there are, and the result a third of that, beside the kept rows'
    targets. It runs outside `jit`.

    **The result holds features and targets of training rows, and may reveal those rows.**

    Args:
        net: The network. It gives one label, or up to 1,024 binary labels or values, for each row.
        params: Its parameters, which do not change.
        stats: `running_stats`, for the standard pass, or any draws. The result belongs to them.
        x_train: The training inputs, or a loader of `(inputs, targets)` in any order.
        y_train: Their targets in the units of the model's outputs, or None for a loader.
        x_val: Inputs that were not trained on. A frame's columns are taken by name.
        y_val: Their targets, or None likewise.
        likelihood: A class, which is calibrated on the validation rows first, or an instance, which
            is taken as it is. Or the result of `calibration.cross_fit` on these rows and draws.
        correlated: As in `tau.fit`.
        where: Which of `y_val` to use, with its shape or that of its leading axes.
        where_train: The same for `y_train`.
        max_rows: Of more training rows than this, a fair sample is kept. Copies count once.
        max_directions: The most principal directions of the features that are kept.
        full_output: Whether to also return the prediction of `x_val`, each row by a correction
            that was fitted without it. Score it, or pass it to `conformal.fit`. A likelihood that
            you fitted on these rows yourself has seen them, and flatters that prediction.
        progress: Whether to show a progress bar.
        mesh: As in `predict`.
        memory_budget: As in `predict`.

    Returns:
        The memory, for `neighbors.predict` and `neighbors.nearest`.

    Examples:
        >>> x, y = x_train[:70], x_train[:70, 0]
        >>> x_val, y_val = x_train[70:], x_train[70:, 0]
        >>> memory = mcbn.neighbors.fit(
        ...     net, params, stats, x, y, x_val, y_val, mcbn.Gaussian, progress=False
        ... )
        >>> mcbn.neighbors.predict(net, params, stats, x_test, memory).std.shape
        (5, 1)
        >>> mcbn.neighbors.nearest(net, params, stats, x[3:4], memory, k=1).indices.item()
        3
    """
    check_describes_rows(net)
    as_options(mesh, memory_budget)
    max_rows = as_count(max_rows, "max_rows", 2)
    max_directions = as_count(max_directions, "max_directions")
    model = Model(net, params, RunOptions(mesh=mesh, memory_budget=memory_budget))
    stats, reader = as_draws(stats)[0], reader_for(net, params)
    training = _Training.of(reader, x_train, y_train, where_train)
    val = reader.with_columns_of(training.first).labelled(x_val, y_val, where, VALIDATION)
    if not is_concrete(params, stats, training.first, val):
        raise TypeError("neighbors.fit streams rows through the host. Call it outside jit.")
    template = unfitted(likelihood.likelihood if isinstance(likelihood, CrossFit) else likelihood)
    shapes = model.prediction_shapes(stats, val.x, template)
    check_not_dense(shapes)
    check_correlated(correlated, template)
    rows = Rows.of(val, shapes)
    is_classifier = isinstance(shapes, ClassificationPrediction)
    check_spread(rows.mask, by_output=not is_classifier)
    base = _calibrated(model, stats, rows, likelihood)

    keeper = _Keeper.of(model, stats, base.likelihood, rows, max_directions)
    with tqdm(desc="neighbors", total=training.size, unit="row", disable=not progress) as bar:
        batches = training.in_pieces(shapes, keeper.chunk_size, bar)
        most = min(max_rows, training.size or max_rows)
        indices, sketches, lessons = collect(
            batches, keeper.describe, most, keeper.chunk_size, training.may_be_endless
        )
    space = Space.of(keeper.sketch, sketches, max_directions, by_direction=is_classifier)
    del sketches  # They take twice the memory of the points.
    space = jax.device_put(space)
    if isinstance(lessons, ValueLessons):
        _warn_of_residuals(lessons, indices, ValueLessons.of(base.prediction, rows))

    num_classes = shapes._num_classes if is_classifier else 0
    found = _found(space, lessons, model, stats, rows)
    tuned = tune(lessons, found, base.prediction, rows, num_classes)
    if correlated:
        base = base._replace(
            likelihood=model.correlated(stats, rows, base.likelihood, tuned.prediction)
        )
    memory = Memory(
        likelihood=base.likelihood,
        is_corrected=tuned.is_corrected,
        indices=indices,
        _space=space,
        _lessons=lessons,
        _reach=tuned.setting.reach,
        _coefficients=tuned.setting.coefficients,
        _draw_checksums=checksums(stats),
        _checksum=checksum(params),
        _crc=crc(params),
        _num_classes=num_classes,
        columns=val.columns,
    )
    memory = jax.device_put(memory)
    return (memory, tuned.prediction) if full_output else memory


def retuned(
    memory: Memory, model: Model, stats: Stats, rows: Rows, base: CrossFit
) -> tuple[Memory, Prediction]:
    """The same training rows, with a correction that is fitted on other validation rows."""
    lessons = jax.device_get(memory._lessons)
    found = _found(memory._space, lessons, model, stats, rows)
    tuned = tune(lessons, found, base.prediction, rows, memory._num_classes)
    memory = replace(
        memory,
        likelihood=base.likelihood,
        is_corrected=tuned.is_corrected,
        _reach=tuned.setting.reach,
        _coefficients=tuned.setting.coefficients,
    )
    return jax.device_put(memory), tuned.prediction


def _found(space: Space, lessons: Lessons, model: Model, stats: Stats, rows: Rows) -> Found:
    search = _search_by_direction if isinstance(lessons, LabelLessons) else _search_by_distance
    return in_pieces(lambda x: look_at(model, stats, x, Partial(search, space))[1], rows.x)


_search_by_direction, _search_by_distance = (
    functools.partial(Space.search, count=NUM_NEIGHBORS, by_direction=each, skips_copies=True)
    for each in (True, False)
)


def _warn_of_residuals(training: ValueLessons, indices: np.ndarray, val: ValueLessons) -> None:
    warn_of(sorted(indices[Outliers.of(training.residuals[:, None]).rows].tolist()), "y_train")
    on_training, on_val = (np.nanmedian(np.abs(each.residuals)) for each in (training, val))
    if on_training > _MOST_RESIDUAL * on_val:
        warn(
            "The model misses y_train by far more than y_val. Are both in the same units, and is "
            "y_train in the order of x_train?"
        )


def _calibrated(
    model: Model, stats: Stats, rows: Rows, likelihood: Likelihood | type[Likelihood] | CrossFit
) -> CrossFit:
    """The likelihood, and its checked prediction of the validation rows."""
    if isinstance(likelihood, type):
        net, params, keywords = model
        x, y, mask = rows
        return calibration.cross_fit(net, params, stats, x, y, likelihood, where=mask, **keywords)
    if isinstance(likelihood, Likelihood):
        likelihood = CrossFit(likelihood, model.predict(stats, rows.x, likelihood))
    check_conditioned_on(model.net, likelihood.likelihood)
    values = target_shaped_field(likelihood.prediction)
    if values.shape != rows.y.shape:
        raise ValueError(
            f"likelihood holds a prediction of shape {values.shape}, but y_val has {rows.y.shape}. "
            "Pass the result of `calibration.cross_fit` on the same validation rows."
        )
    if not np.isfinite(values).all(where=rows.mask):
        raise ValueError(NOT_FINITE)
    return likelihood


def check_not_dense(prediction: Shapes) -> None:
    row = target_shape(prediction, 1)[1:]
    is_categorical = getattr(prediction, "log_complement", True) is None
    if len(row) > (0 if is_categorical else 1) or math.prod(row) > _MAX_OUTPUTS:
        raise ValueError(
            f"neighbors compare whole rows, so they cannot correct dense outputs such as pixels or "
            f"time steps, and this model has targets of shape {row} for each row. They take one "
            f"label, or up to {_MAX_OUTPUTS:,} binary labels or values. Fit without neighbors."
        )


class _Training(NamedTuple):
    """`x_train` and its targets: all of them in `first`, or a loader's first batch and the rest.

    Attributes:
        size: The number of rows, if it is known.
    """

    first: Data
    others: Iterable[Data]
    size: int | None
    may_be_endless: bool

    @classmethod
    def of(
        cls, reader: Reader, x: Inputs, y: ArrayLike | None, where: ArrayLike | None
    ) -> "_Training":
        if not reader.holds_batches(x, "x_train"):
            data = reader.labelled(x, y, where, TRAINING)
            return cls(data, (), length(data.x), may_be_endless=False)
        check_unaccompanied(y, where, TRAINING)
        batches = reader.batches(x, "x_train", labelled=True)
        first = gathered(itertools.islice(batches, 1), "x_train")
        return cls(first, batches, None, may_be_endless=not isinstance(x, Sized))

    def in_pieces(self, prediction: Shapes, size: int, bar: tqdm) -> Iterator[Rows]:
        """Checked rows, at most `size` at a time, so that a memory map stays on disk."""
        for data in itertools.chain([self.first], self.others):
            rows = Rows.of(data, prediction, TRAINING)
            for start in range(0, length(rows), size):
                piece = take_rows(rows, slice(start, start + size))
                yield piece._replace(x=narrowed_rows(piece.x, "x_train"))
                bar.update(length(piece))


class _Keeper(NamedTuple):
    """Turns training rows into what is kept of them, `chunk_size` at a time."""

    model: Model
    stats: Stats
    likelihood: Likelihood
    sketch: Sketch
    chunk_size: int

    @classmethod
    def of(
        cls, model: Model, stats: Stats, likelihood: Likelihood, val: Rows, max_directions: int
    ) -> "_Keeper":
        """The inputs of some validation rows set the features' first scale."""
        row_bytes = num_bytes(take_rows((val.x, stats), slice(1)))
        size = int(np.clip(_CHUNK_BYTES // row_bytes, *_CHUNK_ROWS))
        usable = np.flatnonzero(val.has_target)
        some = take_rows(val.x, usable[:: ceil_div(len(usable), size)])
        _, examples = look_at(model, stats, some, Partial(jnp.asarray))
        sketch = Sketch.of(examples, _COLUMNS_PER_DIRECTION * max_directions)
        return cls(model, stats, likelihood, sketch, size)

    def describe(self, rows: Rows, indices: Int[np.ndarray, " n"]) -> Kept:
        """A classifier's answers are those of the features' own pass, whatever the draws."""
        look = Partial(Sketch.__call__, self.sketch)
        outputs, sketches = look_at(self.model, self.stats, rows.x, look)
        if isinstance(self.likelihood, Classification) or length(self.stats) == 1:
            prediction = jax.device_get(unchecked_summary(as_one_draw(outputs), self.likelihood))
        else:
            prediction = self.model.predict(self.stats, rows.x, self.likelihood)
        values = target_shaped_field(prediction).reshape(len(indices), -1)
        is_finite = np.isfinite(sketches).all(1) & np.isfinite(values).all(1)
        if not is_finite.all():
            raise ValueError(
                f"Row {indices[~is_finite][0]} of x_train, or the model's output for it, is not "
                "finite. Drop or impute such rows, or mask them with `where_train=`."
            )
        if isinstance(prediction, ClassificationPrediction):
            return Kept(indices, sketches.astype(np.float16), LabelLessons.of(prediction, rows))
        return Kept(indices, sketches.astype(np.float16), ValueLessons.of(prediction, rows))

"""Conditioning the draws on the training data. It is an extension to the paper."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self, cast

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool, Float
from tqdm.auto import tqdm

from mcbn_jax._base.pytrees import abstract_rows, is_concrete, length, num_bytes, take_rows
from mcbn_jax._base.types import AnyArray, ArrayLike, Inputs, Params, Samples, Shape, Shapes
from mcbn_jax._checks.checksums import checksums
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.limits import MAX_RESULT_BYTES, check_result_size
from mcbn_jax._checks.settings import as_count, num_outputs
from mcbn_jax._checks.stats import as_draws
from mcbn_jax._checks.units import check_unit
from mcbn_jax._data.chunks import chunks
from mcbn_jax._data.reader import TRAINING, VALIDATION, ArgumentNames, Data
from mcbn_jax._data.targets import aligned, as_mask, targets_per_output
from mcbn_jax._engine.devices import as_options
from mcbn_jax._engine.diagnose import reader_for
from mcbn_jax._engine.tiling import ceil_div, tile_size
from mcbn_jax._fitting import outliers
from mcbn_jax._fitting.conditioning import Elements, Search, Sums
from mcbn_jax._fitting.shares import OBJECTIVES
from mcbn_jax._math.posterior import Posterior
from mcbn_jax.calibration._folds import Fold
from mcbn_jax.calibration._labelled import Model, Rows, RunOptions
from mcbn_jax.kernel import sample_outputs
from mcbn_jax.kernel._linearize import check_linear_about, is_linearized
from mcbn_jax.likelihoods import Conditioned
from mcbn_jax.network import Network, Stats

# The search looks at no more than this many elements of each output. The posterior sees all.
_MAX_FOR_NOISE = 8192
_MAX_FOR_VALIDATION = 16384
_MAX_FOR_OUTLIERS = 2048  # Rows, besides the worst of each chunk.
_COPIES_OF_A_CHUNK = 8  # As float32: the outputs, and three arrays in float64.


class _Labelled(NamedTuple):
    """Rows whose values have not been read, so a memory map stays on disk."""

    x: Inputs
    y: AnyArray
    mask: Bool[AnyArray, "N ..."]
    names: ArgumentNames

    @classmethod
    def of(cls, data: Data, row: Shape, names: ArgumentNames) -> Self:
        shape = (length(data.x), *row)
        y, mask = aligned(data.y, shape, names.y), as_mask(data.where, shape, names.where)
        labelled = cls(data.x, y, mask, names)
        if not labelled.counts.all():
            raise ValueError(
                f"{names.y} has no target for output {labelled.counts.argmin()}, so there is "
                f"nothing to fit. Pass rows for every output, and keep some in {names.where}."
            )
        return labelled

    @property
    def counts(self) -> np.ndarray:
        return targets_per_output(self.mask)


def condition(
    net: Network,
    params: Params,
    stats: Stats,
    x_train: Inputs,
    y_train: ArrayLike | None,
    x_val: Inputs,
    y_val: ArrayLike | None,
    *,
    objective: str = "nll",
    correlated: bool = False,
    where: ArrayLike | None = None,
    where_train: ArrayLike | None = None,
    progress: bool = False,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
    max_result_bytes: int = MAX_RESULT_BYTES,
) -> Conditioned:
    """Takes the draws for a Gaussian-process prior, and conditions it on the training data.

    With the features `φ(x) = (f_t(x) - E_t[f_t(x)]) / sqrt(T)`, and Φ those of the training rows,
    each output gets

        A = ΦᵀΦ + k I        mean(x) = E_t[f_t(x)] + φ(x)ᵀ A⁻¹ Φᵀ (y - E_t[f_t])
        var(x) = a φ(x)ᵀ A⁻¹ φ(x) + b noise(x) + c

    where `noise` is a function fitted to the training residuals. The validation rows choose k, a,
    b and c, and how much of the mean's correction to apply. Away from the data the variance is at
    least that of the plain fit, and an output keeps the plain fit if validation shows no gain.

    The rows are streamed once, so the memory follows T², not their number. It runs outside `jit`,
    and warns of a few rows whose errors outweigh all others.

    Args:
        net: The network. It returns one array, or `(mean, variance)`.
        params: Its parameters, which do not change.
        stats: The draws. The result belongs to them, so thin or recenter them first.
        x_train: The training inputs, in any form that `predict` takes, or a memory map.
        y_train: Their targets, in the units of the model's outputs. None if `x_train` is a loader
            of `(inputs, targets)`, which is read into memory.
        x_val: Inputs that were not trained on. A frame's columns are taken by name.
        y_val: Their targets, or None likewise.
        objective: `"nll"` or `"crps"`: the score by which the validation rows choose.
        correlated: As in `tau.fit`.
        where: Which of `y_val` to use, with its shape or that of its leading axes.
        where_train: The same for `y_train`.
        progress: Whether to show a progress bar.
        mesh: As in `predict`.
        memory_budget: As in `predict`. It also bounds the chunks of rows.
        max_result_bytes: A fit that would hold more is refused before any work. By default 2 GiB.

    Returns:
        The likelihood to predict with, under these same draws.

    Examples:
        >>> x, y = x_train[:70], x_train[:70, 0]
        >>> x_val, y_val = x_train[70:], x_train[70:, 0]
        >>> noise = mcbn.calibration.condition(net, params, stats, x, y, x_val, y_val)
        >>> noise
        Conditioned(20 draws, 1 of 1 output(s) conditioned)
        >>> mcbn.predict(net, params, stats, x_test, noise).std.shape
        (5, 1)
    """
    check_network(net)
    as_options(mesh, memory_budget)
    if objective not in OBJECTIVES:
        raise ValueError(f"objective must be one of {OBJECTIVES}, but got {objective!r}.")
    reader = reader_for(net, params)
    training = reader.labelled(x_train, y_train, where_train, TRAINING)
    held_out = reader.with_columns_of(training).labelled(x_val, y_val, where, VALIDATION)
    model = Model(net, params, RunOptions(mesh=mesh, memory_budget=memory_budget))
    limit = as_count(max_result_bytes, "max_result_bytes")
    (fit,) = conditioned_fits(model, stats, training, held_out, [], objective, progress, limit)
    if not correlated:
        return fit
    rows = Rows.of(held_out, model.prediction_shapes(stats, held_out.x, fit))
    return cast(Conditioned, model.correlated(stats, rows, fit))


def conditioned_fits(
    model: Model,
    stats: Stats,
    training: Data,
    held_out: Data,
    folds: list[Fold],
    objective: str = "nll",
    progress: bool = False,
    limit: int = MAX_RESULT_BYTES,
) -> list[Conditioned]:
    """The fit on all validation rows, and then one without each fold, from one set of passes."""
    net, params, keywords = model
    stats, num_draws = as_draws(stats)
    as_count(num_draws, "The number of draws in stats", 2, "Draw more, such as 64.")
    if not is_concrete(params, stats, training, held_out):
        raise TypeError("condition streams rows through the host. Call it outside jit.")
    check_linear_about(net, params, stats)
    num_train, num_val = length(training.x), length(held_out.x)

    evaluate = functools.partial(sample_outputs, net, params, stats, **keywords)
    one_row = jax.eval_shape(evaluate, abstract_rows(training.x, 1))
    row = _row_shape(one_row)
    train = _Labelled.of(training, row, TRAINING)
    val = _Labelled.of(held_out, row, VALIDATION)
    _check_size(train, val, num_draws, limit)
    row_bytes = _COPIES_OF_A_CHUNK * num_bytes(one_row) + num_bytes(take_rows(val.x, slice(1)))
    size = tile_size(max(num_train, num_val), as_options(**keywords).budget // row_bytes)

    validation = _validation(_stream(evaluate, val, size), val)
    stream = tqdm(
        _stream(evaluate, train, size),
        desc="conditioning",
        total=ceil_div(num_train, size),
        unit="chunk",
        disable=not progress,
    )
    by_output = [
        [search.best(), *(search.without(fold).best() for fold in folds)]
        for search in _searches(stream, train, validation, objective)
    ]

    def likelihood(*outputs: Posterior) -> Conditioned:
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *outputs)
        unit = stacked.unit.astype(jax.dtypes.canonicalize_dtype(float))
        check_unit(unit, "The draws' deviations", "Rescale the outputs")
        return Conditioned(
            **vars(stacked),
            draw_checksums=checksums(stats),
            heteroscedastic=validation[0].head is not None,
            columns=held_out.columns,
            is_linearized=is_linearized(net),
        )

    return list(map(likelihood, *by_output))


def _row_shape(one_row: Shapes) -> Shape:
    """The shape of one row's targets."""
    is_pair = isinstance(one_row, tuple | list) and len(one_row) == 2
    parts = one_row if is_pair else [one_row]
    if not all(hasattr(part, "shape") and part.shape == parts[0].shape for part in parts):
        raise TypeError(
            "condition needs a model that returns one array, or (mean, variance) of one shape. For "
            "one head of several, pass from_functions(net.batch_stats, lambda params, stats, x: "
            "net.apply(params, stats, x)[head]) as net."
        )
    return tuple(parts[0].shape[2:])


def _check_size(train: _Labelled, val: _Labelled, num_draws: int, limit: int) -> None:
    kept = np.minimum(train.counts, _MAX_FOR_NOISE) + np.minimum(val.counts, _MAX_FOR_VALIDATION)
    check_result_size(
        int((kept + 2 * num_draws).sum()) * num_draws * np.dtype(np.float64).itemsize,
        limit,
        f"Conditioning {len(kept):,} output(s) on {num_draws:,} draws",
        "Use fewer draws in stats",
    )


def _validation(stream: Iterable[list[Elements]], val: _Labelled) -> list[Elements]:
    subsets = [_Subset(_MAX_FOR_VALIDATION, count) for count in val.counts]
    for chunk in stream:
        for subset, elements in zip(subsets, chunk, strict=True):
            subset.add(elements)
    return [subset.joined() for subset in subsets]


def _searches(
    stream: Iterable[list[Elements]], train: _Labelled, validation: list[Elements], objective: str
) -> Iterator[Search]:
    subsets = [_Subset(_MAX_FOR_NOISE, count) for count in train.counts]
    sums = [Sums.of(take_rows(val, slice(0)), val) for val in validation]
    for chunk in stream:
        for output, elements in enumerate(chunk):
            subsets[output].add(elements)
            sums[output] = sums[output].merge(Sums.of(elements, validation[output]))
    for output, val in enumerate(validation):
        yield Search(sums[output], subsets[output].joined(), val, objective)


def _stream(
    evaluate: Callable[[Inputs], Samples], data: _Labelled, size: int
) -> Iterator[list[Elements]]:
    """The elements of each output, for `size` rows at a time. It ends by warning of outliers."""
    stride = ceil_div(length(data.x), _MAX_FOR_OUTLIERS)
    numbers, sizes = [], []
    for number, chunk in enumerate(chunks(data.x, size)):
        rows = number * size + np.arange(chunk.num_real or size)
        elements, worst = _by_output(jax.device_get(evaluate(chunk.arrays)), data, rows)
        kept = rows % stride == 0
        kept[worst[0].argmax(0)] = True
        numbers += rows[kept].tolist()
        sizes.append(worst[:, kept])
        yield elements
    errors, spread = np.concatenate(sizes, axis=1)
    found = outliers.Outliers.of(errors, spread, stride)
    outliers.warn_of([numbers[row] for row in found.rows], data.names.y)


def _by_output(
    samples: Samples, data: _Labelled, rows: np.ndarray
) -> tuple[list[Elements], Float[np.ndarray, "2 N 1 D"]]:
    """The elements of each output, and each row's largest error and spread for it."""
    means, *variances = (leaf[:, : len(rows)] for leaf in jax.tree.leaves(samples))
    y, mask = np.asarray(data.y[rows], np.float64), np.asarray(data.mask[rows])
    head = variances[0].mean(0, dtype=np.float64) if variances else None
    _check_values(y, means, head, mask, data.names, rows)
    width = num_outputs(y.shape)

    def one_output(output: int) -> Elements:
        kept = mask.reshape(-1, width)[:, output]
        draws = means.reshape(len(means), -1, width)[:, kept, output].T.astype(np.float64)
        mean = draws.mean(1)
        return Elements(
            mean=mean,
            phi=(draws - mean[:, None]) / math.sqrt(len(means)),
            head=None if head is None else head.reshape(-1, width)[kept, output],
            error=y.reshape(-1, width)[kept, output] - mean,
            row=np.repeat(rows, len(kept) // len(rows))[kept],
        )

    with np.errstate(all="ignore"):  # What is masked may hold anything.
        sizes = np.abs([y - means.mean(0), means.std(0)]) / np.sqrt(1 if head is None else head)
    worst = np.where(mask, sizes, 0).reshape(2, len(rows), -1, width).max(2, keepdims=True)
    return [one_output(output) for output in range(width)], worst


def _check_values(
    y: Float[np.ndarray, "N ..."],
    means: Float[np.ndarray, "T N ..."],
    head: Float[np.ndarray, "N ..."] | None,
    mask: Bool[np.ndarray, "N ..."],
    names: ArgumentNames,
    rows: np.ndarray,
) -> None:
    def refuse(is_valid: np.ndarray, finding: str, remedy: str) -> None:
        invalid = np.argwhere(mask & ~is_valid)
        if len(invalid):
            raise ValueError(f"{finding}, in row {rows[invalid[0, 0]]}. {remedy}.")

    drop = f"Drop such rows, or mask them with `{names.where}=`"
    refuse(np.isfinite(y), f"{names.y} is not finite", drop)
    refuse(np.isfinite(means).all(0), f"The model's outputs on {names.x} are not finite", drop)
    if head is not None:
        refuse(
            np.isfinite(head) & (head >= 0),
            f"The model's variance on {names.x} is negative or not finite",
            "If it returns a log-variance, exponentiate that in the model's call",
        )


class _Subset:
    """A random subset of about `most` of one output's `total` elements, or all if they are few."""

    def __init__(self, most: int, total: int) -> None:
        self._share = most / total
        self._rng = np.random.default_rng(0)
        self._parts: list[Elements] = []

    def add(self, elements: Elements) -> None:
        kept = self._rng.random(len(elements.mean)) < self._share
        self._parts.append(take_rows(elements, kept))

    def joined(self) -> Elements:
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *self._parts)

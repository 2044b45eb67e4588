"""Conditioning the draws on the training data. It is an extension to the paper."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool, Float
from tqdm.auto import tqdm

from mcbn_jax._base.pytrees import filled_window, is_concrete, length, num_bytes, take_rows
from mcbn_jax._base.types import AnyArray, ArrayLike, Inputs, Params, Samples, Shape, Shapes
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.limits import MAX_RESULT_BYTES, check_result_size
from mcbn_jax._checks.settings import as_count, num_outputs
from mcbn_jax._checks.stats import as_draws
from mcbn_jax._checks.units import check_unit
from mcbn_jax._data.rows import as_unread_rows, is_iterable_of_batches
from mcbn_jax._data.targets import aligned, as_mask
from mcbn_jax._engine.options import as_options
from mcbn_jax._engine.tiling import ceil_div, tile_size
from mcbn_jax._fitting.conditioning import Elements, Search, Sums
from mcbn_jax._fitting.shares import OBJECTIVES
from mcbn_jax.kernel import sample_outputs
from mcbn_jax.likelihoods import Conditioned
from mcbn_jax.likelihoods._conditioned import checksums
from mcbn_jax.network import Network, Stats

# The search looks at no more than this many elements of each output. The posterior sees all.
_MAX_FOR_NOISE = 8192
_MAX_FOR_VALIDATION = 16384
_COPIES_OF_A_CHUNK = 8  # As float32: the outputs, and three arrays in float64.


class Names(NamedTuple):
    """The user's names for the arguments."""

    x: str
    y: str
    where: str


class Labelled(NamedTuple):
    """Rows whose values have not been read, so a memory map stays on disk."""

    x: Inputs
    y: AnyArray
    mask: Bool[AnyArray, "N ..."]
    names: Names

    @classmethod
    def of(cls, x: Inputs, y: ArrayLike, where: ArrayLike | None, row: Shape, names: Names) -> Self:
        shape = (length(x), *row)
        labelled = cls(x, aligned(y, shape, names.y), as_mask(where, shape, names.where), names)
        if not labelled.counts.all():
            raise ValueError(
                f"{names.y} has no target for output {labelled.counts.argmin()}, so there is "
                f"nothing to fit. Pass rows for every output, and keep some in {names.where}."
            )
        return labelled

    @property
    def counts(self) -> np.ndarray:
        """The number of targets of each output."""
        num_row_axes = max(self.mask.ndim - 1, 1)
        return np.atleast_1d(self.mask.sum(tuple(range(num_row_axes))))


def condition(
    net: Network,
    params: Params,
    stats: Stats,
    x_train: Inputs,
    y_train: ArrayLike,
    x_val: Inputs,
    y_val: ArrayLike,
    *,
    objective: str = "nll",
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

    The rows are streamed once, so the memory follows T², not their number. It runs outside `jit`.

    Args:
        net: The network. It returns one array, or `(mean, variance)`.
        params: Its parameters, which do not change.
        stats: The draws. The result belongs to them, so thin or recenter them first.
        x_train: The training inputs, in any form that `predict` takes, or a memory map.
        y_train: Their targets, in the units of the model's outputs.
        x_val: Inputs that were not trained on.
        y_val: Their targets.
        objective: `"nll"` or `"crps"`: the score by which the validation rows choose.
        where: Which of `y_val` to use, with its shape or that of its leading axes.
        where_train: The same for `y_train`.
        progress: Whether to show a progress bar.
        mesh: As in `predict`.
        memory_budget: As in `predict`. It also bounds the chunks of rows.
        max_result_bytes: A fit that would hold more is refused before any work. By default 2 GiB.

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
    options = as_options(mesh, memory_budget)
    if objective not in OBJECTIVES:
        raise ValueError(f"objective must be one of {OBJECTIVES}, but got {objective!r}.")
    stats, num_draws = as_draws(stats)
    as_count(num_draws, "The number of draws in stats", 2, "Draw more, such as 64.")
    if is_iterable_of_batches(x_train) or is_iterable_of_batches(x_val):
        raise TypeError(
            "x_train and x_val must line up with their targets, so they cannot be loaders. Pass "
            "arrays or memory maps."
        )
    if not is_concrete(params, stats, x_train, y_train, x_val, y_val, where, where_train):
        raise TypeError("condition streams rows through the host. Call it outside jit.")
    x_train, num_train = as_unread_rows(x_train, "x_train")
    x_val, num_val = as_unread_rows(x_val, "x_val")

    evaluate = functools.partial(
        sample_outputs, net, params, stats, mesh=mesh, memory_budget=memory_budget
    )
    one_row = jax.eval_shape(evaluate, take_rows(x_train if num_train else x_val, slice(1)))
    row = _row_shape(one_row)
    train = Labelled.of(
        x_train, y_train, where_train, row, Names("x_train", "y_train", "where_train")
    )
    val = Labelled.of(x_val, y_val, where, row, Names("x_val", "y_val", "where"))
    _check_size(train, val, num_draws, as_count(max_result_bytes, "max_result_bytes"))
    row_bytes = _COPIES_OF_A_CHUNK * num_bytes(one_row) + num_bytes(take_rows(x_val, slice(1)))
    size = tile_size(max(num_train, num_val), options.budget // row_bytes)

    validation = _validation(chunks(evaluate, val, size), val)
    training = tqdm(
        chunks(evaluate, train, size),
        desc="conditioning",
        total=ceil_div(num_train, size),
        unit="chunk",
        disable=not progress,
    )
    fits = [search.best() for search in _searches(training, train, validation, objective)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *fits)
    unit = stacked.unit.astype(jax.dtypes.canonicalize_dtype(float))
    check_unit(unit, "The draws' deviations", "Rescale the outputs")
    return Conditioned(
        **vars(stacked),
        draw_checksums=checksums(stats),
        heteroscedastic=validation[0].head is not None,
    )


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


def _check_size(train: Labelled, val: Labelled, num_draws: int, limit: int) -> None:
    kept = np.minimum(train.counts, _MAX_FOR_NOISE) + np.minimum(val.counts, _MAX_FOR_VALIDATION)
    check_result_size(
        int((kept + 2 * num_draws).sum()) * num_draws * np.dtype(np.float64).itemsize,
        limit,
        f"Conditioning {len(kept):,} output(s) on {num_draws:,} draws",
        "Use fewer draws in stats",
    )


def _validation(stream: Iterable[list[Elements]], val: Labelled) -> list[Elements]:
    subsets = [Subset(_MAX_FOR_VALIDATION, count) for count in val.counts]
    for chunk in stream:
        for subset, elements in zip(subsets, chunk, strict=True):
            subset.add(elements)
    return [subset.joined() for subset in subsets]


def _searches(
    stream: Iterable[list[Elements]], train: Labelled, validation: list[Elements], objective: str
) -> Iterator[Search]:
    subsets = [Subset(_MAX_FOR_NOISE, count) for count in train.counts]
    sums = [Sums.of(take_rows(val, slice(0)), val) for val in validation]
    for chunk in stream:
        for output, elements in enumerate(chunk):
            subsets[output].add(elements)
            sums[output] = sums[output].merge(Sums.of(elements, validation[output]))
    for output, val in enumerate(validation):
        yield Search(sums[output], subsets[output].joined(), val, objective)


def chunks(
    evaluate: Callable[[Inputs], Samples], data: Labelled, size: int
) -> Iterator[list[Elements]]:
    """The elements of each output, for `size` rows at a time. A short chunk is padded to `size`."""
    num_rows = length(data.x)
    for start in range(0, num_rows, size):
        rows = np.arange(start, min(start + size, num_rows))
        samples = jax.device_get(evaluate(filled_window(data.x, start, size)))
        yield _by_output(samples, data, rows)


def _by_output(samples: Samples, data: Labelled, rows: np.ndarray) -> list[Elements]:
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
        )

    return [one_output(output) for output in range(width)]


def _check_values(
    y: Float[np.ndarray, "N ..."],
    means: Float[np.ndarray, "T N ..."],
    head: Float[np.ndarray, "N ..."] | None,
    mask: Bool[np.ndarray, "N ..."],
    names: Names,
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


class Subset:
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

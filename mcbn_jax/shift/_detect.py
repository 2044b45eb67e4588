"""Whether a batch is like the usual ones: the test, and how `fit` learns it.

A `BatchTest` scores a batch's own statistics, which every network has. But their variances are
ruled by the few most contrasted rows. So where each row has statistics of its own, a `PooledTest`
scores the mean direction in which the rows deviate. That gives every row the same weight, and shows
a mild shift of all of them about twice as often. It is the spatial sign test, in the row metric.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mcbn_jax._base import pytrees
from mcbn_jax._base.display import brief
from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import is_concrete, length, unsharded
from mcbn_jax._base.types import AnyArray, Inputs, Params
from mcbn_jax._checks.errors import explained
from mcbn_jax._data.chunks import chunks, map_chunks
from mcbn_jax._engine import convolutions
from mcbn_jax.network import Network, Stats
from mcbn_jax.sampling._batch_stats import are_finite, check_finite, not_finite, stats_of_batch
from mcbn_jax.shift._metric import (
    Metric,
    layer_scores,
    learn,
    log_distance,
    p_values,
    soft_maximum,
    standardization,
    whitened,
)
from mcbn_jax.shift._monitor import (
    BatchTest,
    LayerPool,
    Monitor,
    PooledTest,
    at_its_precision,
    check_architecture,
    check_weights,
    checked_stats_of_row,
    has_its_weights,
    read_rows,
)
from mcbn_jax.shift._novelty import RowView
from mcbn_jax.shift._usual import Roles, RowNumbers, Source

_LAYERS_SHOWN = 12
_Scores: TypeAlias = dict[str, Float[Array, " T"]]
_Directions: TypeAlias = Mapping[str, Float[AnyArray, "T F"]]


@pytrees.register
@dataclass(frozen=True, repr=False, eq=False)
class Detection:
    """What `detect` found in a batch. It is an immutable pytree.

    Attributes:
        p_value: The share of usual batches that look at least as unusual. Small means shifted.
        by_layer: For each layer's path, how far the batch lies from the usual ones there: a
            standardized log distance, about 0 ± 1 for usual batches and larger under a shift. It
            still grows where `p_value` has reached its floor. Each layer normalizes by the new
            inputs themselves, so a shift shows most where it enters and may fade behind that.
        layers: The keys of `by_layer` in the order of the pass, which a pytree's dict forgets.
    """

    p_value: Float[Array, ""]
    by_layer: dict[str, Float[Array, ""]]
    layers: tuple[str, ...] = field(metadata={"static": True})

    def __repr__(self) -> str:
        shown = self.layers
        if len(shown) > _LAYERS_SHOWN and is_concrete(self) and hasattr(self.p_value, "shape"):
            peaks = {path: np.asarray(self.by_layer[path]).max(initial=-np.inf) for path in shown}
            largest = sorted(shown, key=lambda path: -peaks[path])[:_LAYERS_SHOWN]
            shown = tuple(path for path in shown if path in largest)
        width = max(len(str(path)) for path in shown)
        lines = [f"  {path!s:{width}}  {brief(self.by_layer[path])}" for path in shown]
        if len(shown) < len(self.layers):
            lines.append(f"  and {len(self.layers) - len(shown)} layers with lower scores")
        return "\n".join([f"Detection(p_value={brief(self.p_value)})", *lines])


class _Found(NamedTuple):
    """The result, and what an eager call refuses by."""

    detection: Detection
    finite_rows: Bool[Array, " M"]


def detect(net: Network, params: Params, monitor: Monitor, batch: Inputs) -> Detection:
    """Tests whether a batch comes from the distribution that `monitor` was fitted on.

    Each layer scores the batch by its distance from the usual ones. Where every layer gives a row
    statistics of its own, as in a convolutional network, that is the distance of the mean direction
    in which the rows deviate. All rows then weigh the same, so use `novelty` to find a few odd
    ones. In any other network it is the distance of the batch's statistics, or of its means alone
    if that is larger. A soft maximum over the layers is ranked among those of n reference batches:

        p_value = (1 + #{reference scores >= score}) / (1 + n)

    It is one compiled call, costs about one pass over the batch, and runs under `jit` and `vmap`.

    An alarm at `p_value <= α` is false for a share α of usual batches, if a batch's rows are drawn
    independently from the distribution of the rows given to `fit`. Neighbouring frames of a video
    or rows sorted by class are not, and raise alarms. Any change counts, also a harmless one such
    as a new mix of classes. A new relation of inputs to targets does not show at all.

    The reference batches overlap, so the rate is approximate: trust it down to about
    `α = 2 * batch_size / rows`, for the rows given to `fit`. Every test has its own chance of a
    false alarm, so for a stream use `watch`.

    Args:
        net: The network.
        params: The weights that `monitor` was fitted with.
        monitor: From `fit`.
        batch: Exactly `monitor.batch_size` rows, in any form that `predict` takes. After a fit on
            frames, columns are taken by name: from a frame, a dict of columns, or records.

    Returns:
        A `Detection`, with the p-value and each layer's score.

    Raises:
        ValueError: For a batch of another size, or a monitor of another architecture. An eager call
            also refuses a row that is not finite, and other weights. A traced one then gives NaN,
            but compares only about 64 values of each array of weights.

    Examples:
        >>> monitor = mcbn.shift.fit(jax.random.key(0), net, params, x_train, batch_size=5)
        >>> found = mcbn.shift.detect(net, params, monitor, x_test + 10)
        >>> bool(found.p_value < 0.01), bool(found.by_layer["norm_0"] > 3)
        (True, True)
    """
    batch = read_rows(net, params, monitor, batch, "batch")
    num_rows, size = length(batch), monitor.batch_size
    if num_rows != size:
        raise ValueError(
            f"batch has {num_rows} rows, but monitor was fitted for batches of {size}, and the "
            f"usual statistics depend on that number. Pass {size} rows at a time, call `shift.fit` "
            "with another batch_size, or score any number of rows with `shift.novelty`."
        )
    detection, finite_rows = unchecked_detection(net, params, monitor, batch)
    check_weights(has_its_weights(monitor, params))  # All of them. The program compares a sample.
    if is_concrete(finite_rows) and not np.asarray(finite_rows).all():
        raise not_finite(f"Row {np.asarray(finite_rows).argmin()} of batch")
    return detection


@jit(0)
def unchecked_detection(net: Network, params: Params, monitor: Monitor, batch: Inputs) -> _Found:
    params, monitor, batch = unsharded((params, monitor, batch))
    with explained("batch", batch), at_its_precision(monitor):
        scores = _scores(net, params, monitor, batch)
    finite_rows = are_finite(batch)
    is_sound = finite_rows.all() & has_its_weights(monitor, params)

    scores = {path: jnp.where(is_sound, score, jnp.nan) for path, score in scores.items()}
    p_value = p_values(monitor._batches.reference, soft_maximum(scores))[0]
    by_layer = {path: score[0] for path, score in scores.items()}
    return _Found(Detection(p_value, by_layer, monitor.layers), finite_rows)


def _scores(net: Network, params: Params, monitor: Monitor, batch: Inputs) -> _Scores:
    test = monitor._batches
    if isinstance(test, BatchTest):
        stats = convolutions.call(functools.partial(stats_of_batch, net, params), batch)
        check_architecture(monitor, stats)
        return _max_over_metrics(
            test.metric, test.means, jax.tree.map(lambda leaf: leaf[None], stats)
        )
    stats_of = functools.partial(checked_stats_of_row, net, params, monitor)
    by_row = _directions(monitor._rows.metric, jax.vmap(stats_of)(batch))
    means = {path: rows.mean(0, keepdims=True) for path, rows in by_row.items()}
    return _pooled_scores(test.pools, means, monitor.batch_size)


def _max_over_metrics(first: Metric, second: Metric, stats: Stats) -> _Scores:
    return jax.tree.map(jnp.maximum, layer_scores(first, stats), layer_scores(second, stats))


@jax.jit
def _directions(metric: Metric, stats: Stats) -> _Directions:
    """Each row's whitened deviation, shortened to just under unit length."""

    def shortened(deviations: Float[Array, "N F"]) -> Float[Array, "N F"]:
        squared = (deviations**2).sum(-1, keepdims=True)
        return jnp.where(jnp.isfinite(squared), deviations / jnp.sqrt(1 + squared), jnp.nan)

    return {path: shortened(whitened(layer, stats[path])) for path, layer in metric.items()}


@jax.jit
def _pooled_distance(
    center: Float[AnyArray, " F"], means: Float[AnyArray, "T F"], batch_size: int
) -> Float[Array, " T"]:
    """The log distance of T batches' mean directions. Its d² is about F for usual ones."""
    return log_distance(batch_size * len(center) * ((means - center[None]) ** 2).sum(-1))


@jax.jit
def _pooled_scores(pools: dict[str, LayerPool], means: _Directions, batch_size: int) -> _Scores:
    scores = {}
    for path, pool in pools.items():
        distance = _pooled_distance(pool.center, means[path], batch_size)
        scores[path] = (distance - pool.location) / pool.spread
    return scores


def fit_batch_test(usual: Source, batches: Roles) -> BatchTest:
    size = usual.chunk_size(batches.tuning)
    learning = map_chunks(usual.batch_stats, batches.learning, size)
    tuning = map_chunks(usual.batch_stats, batches.tuning, size)
    check_finite(learning)
    check_finite(tuning)
    metric, means = learn(learning, tuning), learn(learning, tuning, means_only=True)

    def score(chunk: RowNumbers) -> Float[Array, " T"]:
        return _score_of_batches(metric, means, usual.batch_stats(chunk))

    return BatchTest(metric, means, np.sort(map_chunks(score, batches.reference, size)))


@jax.jit
def _score_of_batches(metric: Metric, means: Metric, stats: Stats) -> Float[Array, " T"]:
    return soft_maximum(_max_over_metrics(metric, means, stats))


def fit_pooled_test(
    usual: Source, batches: Roles, rows: Roles, view: RowView, metric: Metric
) -> PooledTest:
    """The test on mean directions, for a `metric` that was learnt from `rows` under `view`."""

    def directions_of(chunk: RowNumbers) -> _Directions:
        return jax.device_get(_directions(metric, view.stats(usual, chunk)))

    means_of = functools.partial(_batch_means, directions_of, usual.chunk_size(rows.tuning))
    centers = means_of(rows.learning[None])
    tuning = means_of(batches.tuning)
    pools = {}
    for path, (center,) in centers.items():
        distances = _pooled_distance(center, tuning[path], usual.batch_size)
        pools[path] = LayerPool(center, *standardization(np.asarray(distances)))
    scores = _pooled_scores(pools, means_of(batches.reference), usual.batch_size)
    return PooledTest(pools, np.sort(soft_maximum(scores)))


def _batch_means(
    function: Callable[[RowNumbers], _Directions], size: int, batches: RowNumbers
) -> _Directions:
    """The mean of `function` over each batch. A row that several share is computed once."""
    rows = np.unique(batches)
    positions = np.searchsorted(rows, batches)
    means: _Directions = {}
    for number, chunk in enumerate(chunks(rows, size)):
        is_here = positions // size == number
        weights = np.zeros((len(batches), size), np.float32)
        places = np.nonzero(is_here)[0], positions[is_here] % size
        np.add.at(weights, places, 1 / batches.shape[1])  # A row may come twice in a batch.
        found = function(chunk.arrays)
        means = {path: means.get(path, 0) + weights @ values for path, values in found.items()}
    return means

"""The half of `fit` that serves `detect`."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Float, Int

from mcbn_jax._base.types import Inputs
from mcbn_jax.network import Stats
from mcbn_jax.sampling._batch_stats import check_finite, stats_of_batches
from mcbn_jax.shift._fit_rows import FittedRows
from mcbn_jax.shift._gathering import Source
from mcbn_jax.shift._learning import learn, standardization
from mcbn_jax.shift._metric import Metric, combined, larger_scores
from mcbn_jax.shift._parts import BatchTest, PooledTest
from mcbn_jax.shift._pooling import LayerPool, directions, log_distance, pooled_scores
from mcbn_jax.shift._usual import Split

_AVERAGED = 64  # Batches, for a network without running statistics.
_ByLayer = dict[str, Float[np.ndarray, "T F"]]


def draw_batches(
    rng: np.random.Generator, parts: Split, batch_size: int, num_samples: int
) -> Split:
    """The rows of each part's batches, with shape [T, M]."""

    def draw(rows: Int[np.ndarray, " n"], count: int) -> Int[np.ndarray, "T M"]:
        return np.stack([rng.choice(rows, batch_size, replace=False) for _ in range(count)])

    return Split(
        learning=draw(parts.learning, num_samples),
        tuning=draw(parts.tuning, (num_samples + 1) // 2),
        reference=draw(parts.reference, num_samples),
    )


def _stats(source: Source, batches: Inputs) -> Stats:
    drawn = stats_of_batches(source.net, source.options, source.params, batches)
    return jax.device_get(drawn.stats)


def average_stats(source: Source, batches: Split) -> Stats:
    """The average statistics of usual batches, as a set of one draw."""
    size = source.chunk_size(batches.tuning)
    stats = source.map(functools.partial(_stats, source), batches.learning[:_AVERAGED], size)
    return jax.tree.map(lambda leaf: leaf.mean(0, keepdims=True), stats)


def fit_whole(source: Source, batches: Split) -> BatchTest:
    """The test on a batch's own statistics, which every network has."""
    stats_of = functools.partial(_stats, source)
    size = source.chunk_size(batches.tuning)
    learning = source.map(stats_of, batches.learning, size)
    tuning = source.map(stats_of, batches.tuning, size)
    check_finite(learning)
    check_finite(tuning)
    metric, means = learn(learning, tuning), learn(learning, tuning, means_only=True)
    scores = source.map(lambda x: _score(metric, means, stats_of(x)), batches.reference, size)
    return BatchTest(metric, means, np.sort(scores))


@jax.jit
def _score(metric: Metric, means: Metric, stats: Stats) -> Float[jax.Array, " T"]:
    return combined(larger_scores(metric, means, stats))


def fit_pooled(source: Source, batches: Split, rows: FittedRows) -> PooledTest:
    """The test on the mean direction of a batch's rows."""

    def directions_of(x: Inputs) -> dict[str, jax.Array]:
        return directions(rows.test.metric, rows.stats_of(x))

    means_of = functools.partial(_means, source, directions_of, rows.chunk_size)
    centers = means_of(rows.learning[None])
    tuning = means_of(batches.tuning)
    batch_size = batches.tuning.shape[1]
    pools = {}
    for path, (center,) in centers.items():
        usual = np.asarray(log_distance(center, tuning[path], batch_size))
        pools[path] = LayerPool(center, *standardization(usual))
    scores = combined(pooled_scores(pools, means_of(batches.reference), batch_size))
    return PooledTest(pools, np.sort(scores))


def _means(
    source: Source,
    function: Callable[[Inputs], dict[str, jax.Array]],
    size: int,
    batches: Int[np.ndarray, "T M"],
) -> _ByLayer:
    """The mean of `function` over each batch. A row that several share is computed once."""
    rows = np.unique(batches)
    positions = np.searchsorted(rows, batches)
    means: _ByLayer = {}
    for number, chunk in enumerate(source.chunks(function, rows, size)):
        is_here = positions // size == number
        weights = np.zeros((len(batches), size), np.float32)
        weights[np.nonzero(is_here)[0], positions[is_here] % size] = 1 / batches.shape[1]
        means = {path: means.get(path, 0) + weights @ values for path, values in chunk.items()}
    return means

"""Whether single rows are like the usual ones: the test, and how `fit` learns it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import abstract_rows, length, shapes, take_rows, unsharded
from mcbn_jax._base.types import AnyArray, Inputs, Params, PyTree
from mcbn_jax._checks.errors import explained
from mcbn_jax._data.chunks import Padded, map_chunks
from mcbn_jax._data.made_up import made_up_rows
from mcbn_jax._engine.devices import Options, as_options, spread_map
from mcbn_jax._engine.diagnose import failure_of
from mcbn_jax._engine.loops import map_tiles
from mcbn_jax._engine.padding import run_padded
from mcbn_jax._engine.passes import Query
from mcbn_jax._engine.staging import flatten, peak_bytes
from mcbn_jax._engine.tiling import Cost, rows_below, rows_per_step, tile_size
from mcbn_jax._math.moments import EPSILON
from mcbn_jax.kernel import predict
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._protocol import LikelihoodTree
from mcbn_jax.network import LayerStats, Network, Stats
from mcbn_jax.sampling._batch_stats import are_finite, check_finite, jitted_stats_of_batch
from mcbn_jax.shift._metric import TIE, in_float64, learn, p_values, score
from mcbn_jax.shift._model import heads_of, stats_of_row
from mcbn_jax.shift._monitor import (
    KNOT_TAILS,
    EntropyTest,
    Monitor,
    RowTest,
    at_its_precision,
    check_weights,
    checked_stats_of_row,
    has_its_weights,
    read_rows,
)
from mcbn_jax.shift._usual import Roles, RowNumbers, Source

MAX_ROWS = (2048, 1024, 4096)
"""The most rows that are used in each of the `Roles`."""

_FILLER_ROWS = 15
_EXAMPLES = 32  # The fewest rows that say in which layers a row has a variance.
# Rounding can leave a variance of this share of the squared mean where there is none.
_ROUNDING = 1e-6
_HEADROOM = 3  # XLA's buffers can take twice the estimate of `peak_bytes`, and scoring needs some.


def novelty(
    net: Network,
    params: Params,
    monitor: Monitor,
    x: Inputs,
    *,
    memory_budget: int | None = None,
) -> Float[Array, " N"]:
    """A p-value for each row: the share of usual rows that look at least as unusual.

    An image or a sequence has statistics of its own, over its positions. The layers in which it has
    them are used, and no others. In a network without such a layer, the row joins a fixed batch of
    15 made-up rows. Its score is the distance of those statistics from the usual ones. If `fit` was
    given a classifier's likelihood, the score is `-log P(distance) - log P(entropy)`, with the tail
    probabilities of usual rows. It is ranked among the scores of the n reference rows:

        p = (1 + #{reference scores >= score}) / (1 + n)

    For a row from the distribution of those given to `fit`, `P(p <= α) <= α`, whatever the model.
    That holds on average over the reference rows, and needs rows that the model did not train on.
    A row's p-value does not depend on the other rows of `x`.

    It is one compiled call, and runs under `jit`. It costs one pass for an image, that of 16 rows
    in a dense network, and one more for the entropy.

    Args:
        net: The network.
        params: The weights that `monitor` was fitted with.
        monitor: From `fit`.
        x: Any number of rows, in any form that `detect` takes.
        memory_budget: Bytes of temporary memory, with the default of `predict`.

    Returns:
        The p-values, from `1 / (1 + n)` to 1. Small means unusual. A row that is not finite gets
        NaN, so flag rows by `~(p > α)` to include those.

    Raises:
        ValueError: For a monitor of another architecture. An eager call also refuses other weights.
            A traced one then gives NaN, as in `detect`.

    Examples:
        >>> monitor = mcbn.shift.fit(jax.random.key(0), net, params, x_train, batch_size=5)
        >>> rows = jnp.array([[0.1, -0.2, 0.3], [9.0, 0.0, -9.0]])
        >>> (mcbn.shift.novelty(net, params, monitor, rows) < 0.05).tolist()
        [False, True]
    """
    x = read_rows(net, params, monitor, x, "x")
    p = novelty_padded(net, params, monitor, x, as_options(None, memory_budget))
    check_weights(has_its_weights(monitor, params))
    return p.trimmed()


def novelty_padded(
    net: Network, params: Params, monitor: Monitor, x: Inputs, options: Options
) -> Padded[Float[Array, " N"]]:
    with at_its_precision(monitor):
        return run_padded(_novelty, net, (options,), Query(params, {}, x), monitor)


@jit(0, 1)
def _novelty(net: Network, options: Options, query: Query, monitor: Monitor) -> Float[Array, " N"]:
    (params, _, x, num_real), monitor = unsharded((query, monitor))
    test, entropy = monitor._rows, monitor._rows.entropy
    if length(x) == 0:
        return jnp.zeros(0, test.reference.dtype)
    stats_of = functools.partial(checked_stats_of_row, net, params, monitor)

    def scores_of(rows: Inputs) -> Float[Array, " n"]:
        scores = score(test.metric, jax.vmap(stats_of)(rows))
        if entropy is None:
            return scores
        entropies = _entropies(net, options, params, entropy.stats, entropy.likelihood, rows)
        return _with_entropy(entropy, scores, entropies)

    with explained("x", x):
        size = _rows_per_tile(stats_of, x, options, is_padded=num_real is not None)
        scores = map_tiles(scores_of, x, size, count=num_real)
    is_sound = are_finite(x) & has_its_weights(monitor, params)
    return jnp.where(is_sound, p_values(test.reference, scores), jnp.nan)


def _rows_per_tile(
    stats_of: Callable[[Inputs], Stats], x: Inputs, options: Options, is_padded: bool = False
) -> int:
    """As many as the budget holds, or fewer if the loop is to stop before the padding."""
    program = flatten(lambda _, row: stats_of(row), None, take_rows(x, 0))
    bytes_per_row = peak_bytes(program.steps, program.outputs) + 1
    limit = options.budget // (_HEADROOM * bytes_per_row)
    if is_padded:
        span = 2 * rows_below(length(x))
        limit = min(limit, rows_per_step(1, span, Cost(bytes_per_row, 0), options.platform))
    return tile_size(length(x), limit)


def _entropies(
    net: Network,
    options: Options,
    params: Params,
    stats: Stats,
    likelihood: Likelihood | LikelihoodTree,
    x: Inputs,
) -> Float[Array, " N"]:
    """Each row's entropy, averaged over its labels or pixels, and then over the heads."""
    predictions = predict(
        net, params, stats, x, likelihood, mesh=options.mesh, memory_budget=options.memory_budget
    )
    return _mean_entropy(predictions)


@jax.jit
def _mean_entropy(predictions: PyTree) -> Float[Array, " N"]:
    heads = heads_of(predictions)
    by_head = [head.entropy.reshape(len(head.entropy), -1).mean(-1) for head in heads]
    return jnp.stack(by_head).mean(0)


@jax.jit
def _with_entropy(
    test: EntropyTest, scores: Float[Array, " N"], entropy: Float[Array, " N"]
) -> Float[Array, " N"]:
    """Fisher's combination. Outputs that overflowed have no entropy, and count as most unusual."""
    entropy = jnp.where(jnp.isnan(entropy), jnp.inf, entropy)
    return surprise(test.score_knots, scores) + surprise(test.entropy_knots, entropy)


def surprise(knots: Float[AnyArray, " K"], scores: Float[Array, " N"]) -> Float[Array, " N"]:
    """`-log P(a usual score is as high)`. Past the last knot the tail is taken as exponential."""
    heights = jnp.asarray(-np.log(KNOT_TAILS), scores.dtype)
    median = KNOT_TAILS.tolist().index(0.5)
    slope = (heights[-1] - heights[median]) / (knots[-1] - knots[median])
    within = jnp.interp(jnp.minimum(scores, knots[-1]), knots, heights)
    return within + slope * jnp.maximum(scores - knots[-1], 0)


def knots_of(usual: Float[np.ndarray, " n"]) -> Float[np.ndarray, " K"]:
    """Quantiles for `surprise`, moved apart where scores are tied."""
    gaps = TIE * np.arange(len(KNOT_TAILS))
    quantiles = np.quantile(usual.astype(np.float64), 1 - KNOT_TAILS)
    return (np.maximum.accumulate(quantiles - gaps) + gaps).astype(usual.dtype)


class Classifier(NamedTuple):
    """What gives a row's entropy: a likelihood or a pytree of them, and one draw."""

    likelihood: Likelihood | LikelihoodTree
    stats: Stats


class RowView(NamedTuple):
    """How a single row gets statistics.

    Attributes:
        copies: How often it stands in its batch.
        fillers: The arrays of the made-up rows beside it, if any.
        layers: The layers that count.
    """

    copies: int
    fillers: list[AnyArray]
    layers: list[str]

    def stats(self, usual: Source, rows: RowNumbers) -> Stats:
        """Those of each of these usual rows, on the host."""
        net, params, x = usual.net, usual.params, usual.placed(rows)
        stats = stats_of_each_row(net, usual.options, self.copies, params, self.fillers, x)
        return jax.device_get({path: stats[path] for path in self.layers})


@jit(0, 1, 2)
def stats_of_each_row(
    net: Network,
    options: Options,
    copies: int,
    params: Params,
    fillers: list[AnyArray],
    x: Inputs,
) -> Stats:
    """`stats_of_row` of every row of `x`."""

    def on_device(rows: Inputs, whole: tuple[Params, list[AnyArray]]) -> Stats:
        stats_of = functools.partial(stats_of_row, net, copies, *whole)
        return map_tiles(jax.vmap(stats_of), rows, _rows_per_tile(stats_of, rows, options))

    return spread_map(on_device, options.mesh, unsharded(x), unsharded((params, fillers)))


def choose_view(usual: Source, rows: Roles) -> RowView:
    """A row by itself if it then has a variance in some layer, and else among filler rows."""
    copies = next((count for count in (1, 2) if _takes_a_batch_of(count, usual)), None)
    if copies is None:
        return _view_with_filler_rows(usual, rows)
    size = usual.chunk_size(rows.tuning)
    examples = rows.learning[: max(size, _EXAMPLES)]
    in_all_layers = RowView(copies, [], list(usual.draw))
    stats = map_chunks(functools.partial(in_all_layers.stats, usual), examples, size)
    layers = [path for path in stats if _tells_rows_apart(stats[path])]
    return RowView(copies, [], layers) if layers else _view_with_filler_rows(usual, rows)


def _view_with_filler_rows(usual: Source, rows: Roles) -> RowView:
    """A row among 15 made-up ones, or in a whole batch of them if the model needs that."""
    count = _FILLER_ROWS if _takes_a_batch_of(1 + _FILLER_ROWS, usual) else usual.batch_size - 1
    real = [usual.read(part) for part in rows]
    return RowView(1, jax.tree.leaves(made_up_rows(real[0], real, count)), list(usual.draw))


def _takes_a_batch_of(num_rows: int, usual: Source) -> bool:
    """Whether the model gives its usual layers for so many rows. It computes nothing.

    PyTorch refuses one value for each channel, and a model may need pairs.
    """
    arguments = usual.net, usual.params, abstract_rows(usual.x, num_rows)
    if failure_of(jitted_stats_of_batch, *arguments) is not None:
        return False
    return shapes(jitted_stats_of_batch.eval_shape(*arguments)) == shapes(take_rows(usual.draw, 0))


def _tells_rows_apart(layer: LayerStats) -> bool:
    """Whether rows differ in their own variances. Behind a layer without any, they do not."""
    mean, var = in_float64(layer)
    if not (np.isfinite(mean).all() and np.isfinite(var).all()):
        return False
    has_variance = var > EPSILON + _ROUNDING * mean**2
    differs = np.ptp(var, axis=0) > EPSILON + _ROUNDING * (mean**2 + var).max(0)
    return bool((has_variance & differs).any())


def fit_row_test(
    usual: Source, rows: Roles, view: RowView, classifier: Classifier | None
) -> RowTest:
    size = usual.chunk_size(rows.tuning)
    stats_of = functools.partial(view.stats, usual)
    learning = map_chunks(stats_of, rows.learning, size)
    tuning = map_chunks(stats_of, rows.tuning, size)
    check_finite(learning)
    check_finite(tuning)
    metric = learn(learning, tuning)
    scores = map_chunks(lambda chunk: score(metric, stats_of(chunk)), rows.reference, size)
    if classifier is None:
        return RowTest(metric, np.sort(scores), view.fillers, None)

    entropies_of = functools.partial(_usual_entropies, usual, classifier, size)
    score_knots = knots_of(np.asarray(score(metric, tuning)))
    entropy = EntropyTest(*classifier, score_knots, knots_of(entropies_of(rows.tuning)))
    scores = _with_entropy(entropy, scores, entropies_of(rows.reference))
    return RowTest(metric, np.sort(scores), view.fillers, entropy)


def _usual_entropies(
    usual: Source, classifier: Classifier, size: int, rows: RowNumbers
) -> Float[np.ndarray, " n"]:
    net, params, options = usual.net, usual.params, usual.options
    of = functools.partial(
        _entropies, net, options, params, classifier.stats, classifier.likelihood
    )
    values = np.asarray(map_chunks(lambda chunk: of(usual.placed(chunk)), rows, size))
    if not np.isfinite(values).all():
        raise ValueError(
            f"The model's outputs for row {rows[~np.isfinite(values)].min()} of x are not finite. "
            "Check params and their running statistics for NaN, or leave out likelihood."
        )
    return values

"""What a single row shows: statistics of its own, and a classifier's entropy."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import length, take_rows, unsharded
from mcbn_jax._base.types import AnyArray, Inputs, Params
from mcbn_jax._engine import convolutions
from mcbn_jax._engine.devices import spread_map
from mcbn_jax._engine.loops import map_tiles
from mcbn_jax._engine.memory import peak_bytes
from mcbn_jax._engine.options import Options
from mcbn_jax._engine.staging import flatten
from mcbn_jax._engine.tiling import tile_size
from mcbn_jax.kernel import predict
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._protocol import LikelihoodTree
from mcbn_jax.network import Network, Stats
from mcbn_jax.sampling._batch_stats import _one_batch
from mcbn_jax.shift._classifiers import heads_of
from mcbn_jax.shift._ranking import surprise

_HEADROOM = 3  # XLA's buffers can take twice the estimate of `peak_bytes`, and scoring needs some.
_Result = TypeVar("_Result")


class Doubt(NamedTuple):
    """How a classifier's entropy joins a row's score.

    Attributes:
        likelihood: The classifier's, or a pytree in which only classifiers are left.
        stats: The one draw that the entropy is computed under.
        score_knots: Quantiles of the usual rows' scores under the metric.
        entropy_knots: Quantiles of their entropies.
    """

    likelihood: Likelihood | LikelihoodTree
    stats: Stats
    score_knots: Float[AnyArray, " K"]
    entropy_knots: Float[AnyArray, " K"]


def row_stats(
    net: Network, copies: int, params: Params, companions: list[AnyArray], row: Inputs
) -> Stats:
    """The statistics of a batch of `copies` of one row, and of the companions if there are any."""
    leaves, structure = jax.tree.flatten(row)
    batch = [jnp.broadcast_to(leaf, (copies, *leaf.shape)) for leaf in leaves]
    if companions:
        batch = [jnp.concatenate(pair) for pair in zip(batch, companions, strict=True)]
    stats_of = functools.partial(_one_batch, net, params)
    return convolutions.call(stats_of, jax.tree.unflatten(structure, batch))


def map_rows(
    stats_of: Callable[[Inputs], Stats],
    reduce: Callable[[Stats], _Result],
    x: Inputs,
    options: Options,
) -> _Result:
    """`reduce` of the statistics of all rows, for as many rows at a time as the budget holds."""
    program = flatten(lambda _, row: stats_of(row), None, take_rows(x, 0))
    bytes_per_row = _HEADROOM * peak_bytes(program.steps, program.outputs)
    size = tile_size(length(x), options.budget // (bytes_per_row + 1))
    return map_tiles(lambda rows: reduce(jax.vmap(stats_of)(rows)), x, size)


@jit(0, 1, 2)
def stats_of_rows(
    net: Network,
    options: Options,
    copies: int,
    params: Params,
    companions: list[AnyArray],
    x: Inputs,
) -> Stats:
    """`row_stats` of every row of `x`."""

    def on_device(rows: Inputs, whole: tuple[Params, list[AnyArray]]) -> Stats:
        stats_of = functools.partial(row_stats, net, copies, *whole)
        return map_rows(stats_of, lambda stats: stats, rows, options)

    return spread_map(on_device, options.mesh, unsharded(x), unsharded((params, companions)))


def entropies(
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
def _mean_entropy(predictions: object) -> Float[Array, " N"]:
    heads = heads_of(predictions)
    by_head = [head.entropy.reshape(len(head.entropy), -1).mean(-1) for head in heads]
    return jnp.stack(by_head).mean(0)


@jax.jit
def with_entropy(
    doubt: Doubt, scores: Float[Array, " N"], entropy: Float[Array, " N"]
) -> Float[Array, " N"]:
    """Fisher's combination. Outputs that overflowed have no entropy, and count as most unusual."""
    entropy = jnp.where(jnp.isnan(entropy), jnp.inf, entropy)
    return surprise(doubt.score_knots, scores) + surprise(doubt.entropy_knots, entropy)

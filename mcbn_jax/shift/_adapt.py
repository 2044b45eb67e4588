"""Moving the draws towards unlabelled new rows."""

from dataclasses import dataclass, field
from typing import Literal, overload

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float, Int

from mcbn_jax._base import pytrees
from mcbn_jax._base.pytrees import is_concrete, length, take_rows
from mcbn_jax._base.types import AnyArray, Inputs, Params
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.inputs import as_unread_rows, is_iterable_of_batches
from mcbn_jax._checks.settings import as_count
from mcbn_jax._checks.stats import as_draws
from mcbn_jax._engine.devices import placed
from mcbn_jax._engine.options import Options, as_options
from mcbn_jax._engine.tiling import ceil_div
from mcbn_jax.centering import recenter
from mcbn_jax.kernel import predict
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._classification import Classification
from mcbn_jax.likelihoods._protocol import check_likelihood
from mcbn_jax.network import LayerStats, Network, Stats
from mcbn_jax.predictions import ClassificationPrediction
from mcbn_jax.sampling._batch_stats import NO_VARIANCE, check_finite, check_model, not_finite
from mcbn_jax.sampling._sample import gathered_on_host
from mcbn_jax.shift._class_mix import is_beyond_any_mix
from mcbn_jax.shift._depth import choose_depth
from mcbn_jax.shift._evidence import Move, Sizes, weigh
from mcbn_jax.shift._features import EPSILON
from mcbn_jax.shift._order import layer_order

_FEWEST_DRAWS = 8
_MAX_BATCHES = 1024  # More rows would add no evidence, beside what the draws leave uncertain.
_MAX_JUDGED_ROWS = 256


@pytrees.register
@dataclass(frozen=True, repr=False, eq=False)
class Adaptation:
    """What `adapt` did.

    Attributes:
        shares: For each layer, how far it moved: 0 is not at all, and 1 is all the way.
        layers: The layers, in the order of the pass.
    """

    shares: dict[str, Float[AnyArray, ""]]
    layers: tuple[str, ...] = field(metadata={"static": True})

    @property
    def num_moved(self) -> int:
        """The number of layers that moved."""
        return sum(bool(share > 0) for share in self.shares.values())

    def __repr__(self) -> str:
        if not is_concrete(self):
            return "Adaptation(traced)"
        width = max(map(len, self.layers))
        moved = [path for path in self.layers if self.shares[path] > 0]
        lines = [f"  {path:{width}}  {float(self.shares[path]):4.0%} of the way" for path in moved]
        return "\n".join([f"Adaptation: {len(moved)} of {len(self.layers)} layers moved", *lines])


@overload
def adapt(
    net: Network,
    params: Params,
    stats: Stats,
    x: Inputs,
    *,
    batch_size: int,
    likelihood: Likelihood | None = ...,
    full_output: Literal[False] = ...,
    mesh: Mesh | None = ...,
    memory_budget: int | None = ...,
) -> Stats: ...
@overload
def adapt(
    net: Network,
    params: Params,
    stats: Stats,
    x: Inputs,
    *,
    batch_size: int,
    likelihood: Likelihood | None = ...,
    full_output: Literal[True],
    mesh: Mesh | None = ...,
    memory_budget: int | None = ...,
) -> tuple[Stats, Adaptation]: ...
def adapt(
    net: Network,
    params: Params,
    stats: Stats,
    x: Inputs,
    *,
    batch_size: int,
    likelihood: Likelihood | None = None,
    full_output: bool = False,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
) -> Stats | tuple[Stats, Adaptation]:
    """Moves the draws towards the statistics of new rows, only as far as the evidence goes.

    In each layer, let z be the squared difference from the draws' average, over what chance gives
    for this many rows. The draws are recentered by the share `max(0, 1 - z₀ / z)` of that
    difference, where usual rows pass z₀ one time in twenty. A layer that does not move keeps its
    draws exactly. It is an extension to the paper, and runs outside `jit`.

    It mends a change of the inputs' offset or scale. It cannot mend a stuck sensor, or a changed
    relation of inputs to targets. A conformal threshold and a `Conditioned` do not carry over.

    Args:
        net: The network.
        params: Its parameters, which do not change.
        stats: At least 8 draws. For a later shift, start again from the same ones.
        x: Any number of unlabelled rows, in any order. With fewer than 2, nothing moves.
        batch_size: The batch size that `stats` were drawn with.
        likelihood: Always pass a classifier's. Its predictions on `x` then choose how many of the
            first layers move, if any. Without it, rows of a few classes do great harm. It costs up
            to five passes over at most 256 rows. A regression's changes nothing.
        full_output: Whether to return `(stats, Adaptation)`.
        mesh: As in `predict`.
        memory_budget: As in `predict`.

    Examples:
        >>> drifted = x_train + 2.0
        >>> moved, done = mcbn.shift.adapt(
        ...     net, params, stats, drifted, batch_size=32, full_output=True
        ... )
        >>> bool(done.shares["norm_0"] > 0.9), done.num_moved
        (True, 1)
    """
    check_network(net)
    options = as_options(mesh, memory_budget)
    stats, x = _read(net, params, stats, x, batch_size)
    if likelihood is not None:
        check_likelihood(likelihood)
    layers = layer_order(net, params, stats, x)
    shuffled = np.random.default_rng(0).permutation(length(x))[: _MAX_BATCHES * batch_size]
    sizes = Sizes(batch_size, len(shuffled))

    moves: dict[str, Move] = {}
    if sizes.new >= 2:
        new = _new_stats(net, options, params, x, shuffled, batch_size)
        moves = _moves(stats, new, layers, sizes)
    if isinstance(likelihood, Classification):
        judged = take_rows(x, np.sort(shuffled[:_MAX_JUDGED_ROWS]))

        def one_pass(depth: int) -> ClassificationPrediction:
            center = _center(stats, _first(moves, depth))
            return predict(
                net, params, center, judged, likelihood, mesh=mesh, memory_budget=memory_budget
            )

        def is_large(num_classes: int) -> bool:
            early = layers[: ceil_div(len(layers), 2)]
            return any(is_beyond_any_mix(stats[at], new[at], sizes, num_classes) for at in early)

        depth = choose_depth(one_pass, [move.share for move in moves.values()], is_large)
        moves = _first(moves, depth)

    moved = _moved(stats, moves)
    shares = {path: np.float32(moves[path].share if path in moves else 0) for path in layers}
    return (moved, Adaptation(jax.device_put(shares), layers)) if full_output else moved


def _read(
    net: Network, params: Params, stats: Stats, x: Inputs, batch_size: int
) -> tuple[Stats, Inputs]:
    if is_iterable_of_batches(x):
        raise TypeError("x must hold rows, not batches. Join the batches with np.concatenate.")
    if not is_concrete(params, stats, x):
        raise TypeError(
            "adapt makes choices by the values that it finds, so call it outside jit. The draws "
            "that it returns have the old shapes, so your own programs do not compile again."
        )
    stats, num_draws = as_draws(stats)
    why = "They show how much usual batches vary. Draw some with `sample_stats`."
    as_count(num_draws, "The number of draws in stats", _FEWEST_DRAWS, why)
    x, _ = as_unread_rows(x, "x")
    check_model(net, params, x, "x", batch_size)
    as_count(batch_size, "batch_size", 2, NO_VARIANCE)
    return stats, x


def _new_stats(
    net: Network,
    options: Options,
    params: Params,
    x: Inputs,
    shuffled: Int[np.ndarray, " n"],
    batch_size: int,
) -> Stats:
    """In batches of the draws' size, which have the same law. The first rows fill up the last."""
    size = min(batch_size, len(shuffled))
    rows = np.resize(shuffled, (ceil_div(len(shuffled), size), size))
    drawn = gathered_on_host(net, options, placed(params, options.mesh), x, rows)
    spoiled = rows[~np.asarray(drawn.finite_rows)]
    if spoiled.size:
        raise not_finite(f"Row {spoiled.min()} of x")
    check_finite(drawn.stats)
    return drawn.stats


def _moves(stats: Stats, new: Stats, layers: tuple[str, ...], sizes: Sizes) -> dict[str, Move]:
    """Each layer's move, in the order of the pass.

    Behind the first layer, a small batch's statistics are also distorted by its own normalization.
    So there n rows move them by a share of at most 1 - 2 / n, unless the first layer moves further,
    and behind a dense layer not at all.
    """
    moves = {path: weigh(stats[path], new[path], sizes) for path in layers}
    if sizes.new >= sizes.batch:
        return moves
    first = moves[layers[0]]
    most = 0 if first.is_dense else max(first.share, 1 - 2 / sizes.new)
    return {path: move if move is first else move.limited(most) for path, move in moves.items()}


def _first(moves: dict[str, Move], count: int) -> dict[str, Move]:
    return dict(list(moves.items())[:count])


def _center(stats: Stats, moves: dict[str, Move]) -> Stats:
    """The average of the draws after these moves, as one draw."""

    def of_layer(path: str) -> LayerStats:
        mean, var = (np.asarray(part).mean(0, keepdims=True) for part in stats[path])
        if path in moves:
            mean += moves[path].mean.reshape(mean.shape)
            var += (var + EPSILON) * np.expm1(moves[path].log_var.reshape(var.shape))
        return jax.device_put(LayerStats(mean, var.clip(0)))

    return {path: of_layer(path) for path in stats}


def _moved(stats: Stats, moves: dict[str, Move]) -> Stats:
    moving = {path for path, move in moves.items() if move.share > 0}
    recentered = recenter(stats, _center(stats, moves)) if moving else stats
    return {path: recentered[path] if path in moving else stats[path] for path in stats}

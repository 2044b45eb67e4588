"""Moving the draws towards unlabelled new rows."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, overload

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from mcbn_jax._base import pytrees
from mcbn_jax._base.pytrees import is_concrete, length, take_rows
from mcbn_jax._base.types import AnyArray, Inputs, Params, PyTree
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.settings import as_count
from mcbn_jax._checks.stats import as_draws
from mcbn_jax._engine.devices import as_options, placed
from mcbn_jax._engine.diagnose import reader_for
from mcbn_jax._engine.tiling import ceil_div
from mcbn_jax.kernel import predict
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._protocol import LikelihoodTree
from mcbn_jax.network import LayerStats, Network, Stats
from mcbn_jax.sampling._batch_stats import NO_VARIANCE, check_finite, check_model
from mcbn_jax.sampling._sample import gathered_on_host
from mcbn_jax.shift._depth import choose_depth, is_beyond_any_mix
from mcbn_jax.shift._dirt import find_extremes, in_batches, originals
from mcbn_jax.shift._model import layer_order, only_classifiers
from mcbn_jax.shift._moves import (
    Call,
    Moves,
    Sizes,
    find_moves,
    may_be_rounding,
    moved_center,
    moved_draws,
    split_calls,
    squared_length,
)
from mcbn_jax.shift._usual import RowNumbers, Usual

_FEWEST_DRAWS = 8
_MAX_BATCHES = 1024  # More rows would add no evidence, beside what the draws leave uncertain.
_MAX_JUDGED_ROWS = 256


@pytrees.register
@dataclass(frozen=True, repr=False, eq=False)
class Adaptation:
    """What `adapt` did.

    Attributes:
        shares: For each layer, how far it moved: 0 is not at all, and 1 is all the way. For a
            layer with several calls, that of the call which moved furthest.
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
    likelihood: Likelihood | LikelihoodTree | None = ...,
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
    likelihood: Likelihood | LikelihoodTree | None = ...,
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
    likelihood: Likelihood | LikelihoodTree | None = None,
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
        x: Any number of unlabelled rows, in any order. With fewer than 2, nothing moves. A few
            with extreme values are left out with a warning, and copies of a row make no shift.
        batch_size: The batch size that `stats` were drawn with.
        likelihood: Pass a classifier's. Its predictions on `x` then choose how many of the
            first layers move, if any. Without it, rows of a few classes do great harm. It costs up
            to five passes over at most 256 rows. A regression's changes nothing. For several
            heads, a pytree as for `predict`.
        full_output: Whether to return `(stats, Adaptation)`.
        mesh: As in `predict`.
        memory_budget: As in `predict`.

    Returns:
        The moved draws, in the shapes of `stats`. With `full_output`, an `Adaptation` too.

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
    classifiers = only_classifiers(likelihood)
    row_sizes = layer_order(net, params, stats, x)
    layers = tuple(row_sizes)
    shuffled = np.random.default_rng(0).permutation(length(x))[: _MAX_BATCHES * batch_size]

    moves: Moves = {}
    if len(shuffled) >= 2:
        usual = split_calls(stats, layers)
        draw = jax.tree.map(lambda leaf: np.zeros((1, *leaf.shape[1:]), leaf.dtype), stats)
        source = Usual(net, placed(params, mesh), x, options, batch_size, draw)
        rows, new, moves = _least_moving(source, shuffled, usual, row_sizes)
    if moves and classifiers is not None:
        sizes = Sizes(batch_size, len(rows))
        judged = take_rows(x, np.sort(rows[:_MAX_JUDGED_ROWS]))

        def one_pass(depth: int) -> PyTree:
            center = moved_center(stats, _first(moves, depth))
            return predict(
                net, params, center, judged, classifiers, mesh=mesh, memory_budget=memory_budget
            )

        def is_large(num_classes: int) -> bool:
            early = _first(moves, ceil_div(len(moves), 2))
            return any(is_beyond_any_mix(usual[at], new[at], sizes, num_classes) for at in early)

        depth = choose_depth(one_pass, [move.share for move in moves.values()], is_large)
        moves = _first(moves, depth)

    moved = moved_draws(stats, moves)
    shares = dict.fromkeys(layers, np.float32(0))
    for call, move in moves.items():
        shares[call.path] = max(shares[call.path], np.float32(move.share))
    return (moved, Adaptation(jax.device_put(shares), layers)) if full_output else moved


def _read(
    net: Network, params: Params, stats: Stats, x: Inputs, batch_size: int
) -> tuple[Stats, Inputs]:
    x = reader_for(net, params).uncopied_rows(x, "x")
    if not is_concrete(params, stats, x):
        raise TypeError(
            "adapt makes choices by the values that it finds, so call it outside jit. The draws "
            "that it returns have the old shapes, so your own programs do not compile again."
        )
    stats, num_draws = as_draws(stats)
    why = "They show how much usual batches vary. Draw some with `sample_stats`."
    as_count(num_draws, "The number of draws in stats", _FEWEST_DRAWS, why)
    check_model(net, params, x, "x", batch_size)
    as_count(batch_size, "batch_size", 2, NO_VARIANCE)
    return stats, x


class _Reading(NamedTuple):
    """Some of the new rows, their statistics, and the moves that those call for."""

    rows: RowNumbers
    stats: dict[Call, LayerStats]
    moves: Moves


def _least_moving(
    source: Usual, rows: RowNumbers, usual: dict[Call, LayerStats], row_sizes: dict[str, int]
) -> _Reading:
    """The reading of these rows, unless its moves mostly vanish under another that is as fair.

    Extreme rows may be errors, or the heavy tail that the draws had too. Copies may be no new
    evidence. And the draws may come from a platform with exact products.
    """

    def read(rows: RowNumbers) -> _Reading:
        batches = in_batches(rows, source.batch_size)
        drawn = gathered_on_host(source.net, source.options, source.params, source.x, batches)
        check_finite(drawn.stats)
        new = split_calls(drawn.stats, tuple(row_sizes))
        sizes = Sizes(source.batch_size, len(rows))
        return _Reading(rows, new, find_moves(usual, new, sizes, row_sizes))

    def lesser(first: _Reading, other: _Reading) -> _Reading:
        is_shorter = squared_length(usual, other.moves) < squared_length(usual, first.moves) / 2
        return other if is_shorter else first

    extremes = find_extremes(source, rows)
    reading = read(rows[~np.isin(rows, extremes.rows)] if extremes.sway_average else rows)
    if extremes.sway_average and not extremes.overflow:
        reading = lesser(reading, read(rows))
    if len(reading.rows) < len(rows):
        extremes.warn("They would outweigh the other rows, so `adapt` leaves them out.")
    rows = reading.rows
    firsts = originals(source, rows)
    if firsts is not None:
        different = rows[np.unique(firsts)]
        reading = lesser(reading, read(different) if len(different) > 1 else _Reading(rows, {}, {}))
    if reading.moves and may_be_rounding(usual, reading.moves):
        with jax.default_matmul_precision("highest"):
            reading = lesser(reading, read(reading.rows))
    return reading


def _first(moves: Moves, count: int) -> Moves:
    return dict(list(moves.items())[:count])

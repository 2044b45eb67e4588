"""Moving the draws towards unlabelled new rows."""

import functools
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, overload

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float, Int

from mcbn_jax._base import pytrees
from mcbn_jax._base.pytrees import abstract_rows, is_concrete, length, take_rows
from mcbn_jax._base.types import AnyArray, Inputs, Params
from mcbn_jax._base.warn import warn
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.settings import as_count
from mcbn_jax._checks.stats import as_draws
from mcbn_jax._engine.devices import Options, as_options, placed
from mcbn_jax._engine.diagnose import reader_for
from mcbn_jax._math.moments import average
from mcbn_jax.centering import recenter
from mcbn_jax.kernel import predict
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._protocol import LikelihoodTree
from mcbn_jax.network import LayerStats, Network, Stats
from mcbn_jax.sampling._batch_stats import NO_VARIANCE, check_finite, check_model
from mcbn_jax.sampling._sample import gathered_on_host
from mcbn_jax.shift._guard import Classes, learn_classes, look, objection, squared_distance
from mcbn_jax.shift._model import layer_order, only_classifiers
from mcbn_jax.shift._moves import (
    Call,
    Moves,
    Sizes,
    find_moves,
    may_be_rounding,
    moved_center,
    split_calls,
    squared_length,
)
from mcbn_jax.shift._usual import RowNumbers, Source, find_extremes, in_batches, originals
from mcbn_jax.storage._codec import stored

FEWEST_DRAWS = 8
FEWEST_USUAL_ROWS = 24
_MAX_BATCHES = 1024  # More rows would add no evidence, beside what the draws leave uncertain.
_MAX_JUDGED_ROWS = 256
_CLEAR_SHARE = 0.5  # Of the way. Chance hardly ever moves a layer so far.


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
    x_usual: Inputs = ...,
    same_classes: bool = ...,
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
    x_usual: Inputs = ...,
    same_classes: bool = ...,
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
    x_usual: Inputs = None,
    same_classes: bool = False,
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
        likelihood: Pass a classifier's. Without it, rows of a few classes do great harm. With it,
            nothing moves if a new mix of classes may explain the shift, or if the predictions
            would lose a tenth of their information. A clear shift that is declined draws a
            warning. It costs two passes over at most 256 rows. A regression's changes nothing. For
            several heads, a pytree as for `predict`.
        x_usual: For a classifier, some hundreds of usual rows, such as the validation inputs. They
            show what each class looks like. Without them only a large shift is followed, and rows
            of one very distinct class may pass for one.
        same_classes: Whether you know that the mix of classes is as usual. No shift is then
            declined.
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
    classifiers, classes = None if same_classes else only_classifiers(likelihood), None
    if classifiers is not None:  # It refuses outputs that do not suit them.
        jax.eval_shape(predict, net, params, stats, abstract_rows(x, 2), classifiers)
    if classifiers is not None and x_usual is not None:
        usual = reader_for(net, params).uncopied_rows(x_usual, "x_usual")
        check_model(net, params, usual, "x_usual", batch_size)
        as_count(length(usual), "The number of rows in x_usual", FEWEST_USUAL_ROWS)
        classes = learn_classes(net, params, average(stats), usual, classifiers, options)
    baseline = Baseline(stats, np.array(batch_size), classes)
    followed = follow(net, params, stats, baseline, x, classifiers, options)
    return (followed.stats, followed.adaptation) if full_output else followed.stats


@stored("baseline")
class Baseline(NamedTuple):
    """What is usual: the statistics of some batches, their size, and a classifier's classes."""

    draws: Stats
    batch_size: Int[AnyArray, ""]
    classes: Classes | None


class Followed(NamedTuple):
    """The moved statistics, their baseline, how far they moved, and the extreme rows left out."""

    stats: Stats
    baseline: Baseline
    adaptation: Adaptation
    left_out: RowNumbers


def follow(
    net: Network,
    params: Params,
    stats: Stats,
    baseline: Baseline,
    x: Inputs,
    classifiers: Likelihood | LikelihoodTree | None,
    options: Options,
) -> Followed:
    """Moves any number of draws, even one, as far as `x` differs from the baseline."""
    draws, batch_size = baseline.draws, int(baseline.batch_size)
    row_sizes = layer_order(net, params, draws, x)
    layers = tuple(row_sizes)
    shares = dict.fromkeys(layers, np.float32(0))
    unmoved = Followed(stats, baseline, Adaptation(jax.device_put(shares), layers), np.arange(0))
    shuffled = np.random.default_rng(0).permutation(length(x))[: _MAX_BATCHES * batch_size]
    if len(shuffled) < 2:
        return unmoved

    usual = split_calls(draws, layers)
    draw = jax.tree.map(lambda leaf: np.zeros((1, *leaf.shape[1:]), leaf.dtype), draws)
    source = Source(net, placed(params, options.mesh), x, options, batch_size, draw)
    (rows, new, moves), left_out = _least_moving(source, shuffled, usual, row_sizes)
    for call, move in moves.items():
        shares[call.path] = max(shares[call.path], np.float32(move.share))
    if not any(shares.values()):
        return unmoved
    center = moved_center(draws, moves)
    moved, moved_draws = (_onto(center, each, shares) for each in (stats, draws))

    if classifiers is not None:
        judged = take_rows(x, np.sort(rows[:_MAX_JUDGED_ROWS]))
        before, after = (
            look(net, params, average(each), judged, classifiers, options)
            for each in (stats, moved)
        )
        sizes = Sizes(batch_size, len(rows))
        distance = functools.partial(squared_distance, [*usual.values()], [*new.values()], sizes)
        if found := objection(before, after, baseline.classes, distance):
            if max(shares.values()) > _CLEAR_SHARE:
                warn(
                    f"x differs clearly from the usual rows, but nothing was adapted: {found.value}"
                    ". If its classes are as frequent as usual, `same_classes=True` adapts anyway."
                )
            return unmoved
    adaptation = Adaptation(jax.device_put(shares), layers)
    return Followed(moved, baseline._replace(draws=moved_draws), adaptation, left_out)


def _onto(center: Stats, stats: Stats, shares: dict[str, np.float32]) -> Stats:
    """The draws, recentered in the layers that move and untouched in the others."""
    recentered = recenter(stats, center)
    return {path: recentered[path] if shares[path] else stats[path] for path in stats}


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
    as_count(num_draws, "The number of draws in stats", FEWEST_DRAWS, why)
    check_model(net, params, x, "x", batch_size)
    as_count(batch_size, "batch_size", 2, NO_VARIANCE)
    return stats, x


class _Reading(NamedTuple):
    """Some of the new rows, their statistics, and the moves that those call for."""

    rows: RowNumbers
    stats: dict[Call, LayerStats]
    moves: Moves


def _least_moving(
    source: Source, rows: RowNumbers, usual: dict[Call, LayerStats], row_sizes: dict[str, int]
) -> tuple[_Reading, RowNumbers]:
    """The reading of these rows, unless its moves mostly vanish under another that is as fair.

    Extreme rows may be errors, or the heavy tail that the draws had too. Copies may be no new
    evidence. And the draws may come from a platform with exact products. The extreme rows that it
    leaves out come with it.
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
    left_out = np.setdiff1d(rows, reading.rows)
    if len(left_out):
        extremes.warn("They would outweigh the other rows, so `adapt` leaves them out.")
    rows = reading.rows
    firsts = originals(source, rows)
    if firsts is not None:
        different = rows[np.unique(firsts)]
        reading = lesser(reading, read(different) if len(different) > 1 else _Reading(rows, {}, {}))
    if reading.moves and may_be_rounding(usual, reading.moves):
        with jax.default_matmul_precision("highest"):
            reading = lesser(reading, read(reading.rows))
    return reading, left_out

"""Refusing a network, weights or inputs that a monitor was not fitted for."""

from collections.abc import Mapping

import jax
from jaxtyping import Array, Bool

from mcbn_jax._base.pytrees import is_concrete, shapes
from mcbn_jax._base.types import Inputs, Params, Shape
from mcbn_jax._checks.errors import ModelError, explained
from mcbn_jax.network import Network, Stats
from mcbn_jax.sampling._batch_stats import _cached_batch
from mcbn_jax.shift._monitor import Monitor
from mcbn_jax.shift._rows import row_stats
from mcbn_jax.shift._weights import OTHER_WEIGHTS, checksum


def check_monitor(monitor: object) -> None:
    if not isinstance(monitor, Monitor):
        raise TypeError(
            f"monitor must be a Monitor, but got {type(monitor).__name__}. Make one with "
            "`shift.fit`, and check the order of the arguments: net, params, monitor."
        )


def check_rows(monitor: Monitor, x: Inputs, name: str) -> None:
    wanted = monitor._layout.row
    if tuple(leaf.shape[1:] for leaf in jax.tree.leaves(x)) != wanted:
        raise ValueError(
            f"{name} has shape {shapes(x)}, but monitor was fitted on rows of shape "
            f"{', '.join(map(str, wanted))}. Pass such rows behind a leading row axis (for a "
            f"single row, {name}[None]), or call `shift.fit` on rows like these."
        )


def check_layers(monitor: Monitor, stats: Stats) -> None:
    """`stats` are those of one batch."""
    given: Mapping[str, Shape] = {path: layer.mean.shape for path, layer in stats.items()}
    wanted = dict(monitor._layout.layers)
    if given != wanted:
        path = min(path for path in {*given, *wanted} if given.get(path) != wanted.get(path))
        raise ModelError(
            f"monitor comes from another architecture or another `layers=`: for layer {path!r} it "
            f"holds {wanted.get(path, 'nothing')}, and this network has "
            f"{given.get(path, 'nothing')}. Call `shift.fit` with this network."
        )


def checked_row_stats(net: Network, params: Params, monitor: Monitor, row: Inputs) -> Stats:
    """One row's statistics, taken as `fit` took them."""
    stats = row_stats(net, monitor._layout.copies, params, monitor._rows.companions, row)
    check_layers(monitor, stats)
    return stats


def has_its_weights(monitor: Monitor, params: Params) -> Bool[Array, ""]:
    return checksum(params) == monitor._checksum


def check_weights(matches: Bool[Array, ""]) -> None:
    if is_concrete(matches) and not matches:
        raise ValueError(OTHER_WEIGHTS)


def check_monitor_suits(net: Network, params: Params, monitor: Monitor, example: Inputs) -> None:
    """All the checks above, without a pass."""
    check_monitor(monitor)
    check_rows(monitor, example, "The predictor's input")
    with explained("x", example):
        check_layers(monitor, _cached_batch.eval_shape(net, params, example))
    check_weights(has_its_weights(monitor, params))

"""The model's own statistics, and moving draws onto them. Both are extensions to the paper."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from mcbn_jax._base.identity import Signature
from mcbn_jax._base.pytrees import abstract_rows, copy_host_arrays
from mcbn_jax._base.types import Inputs, Params, PyTree, Shape
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.stats import as_draws, as_stats
from mcbn_jax._data.arrays import as_float
from mcbn_jax._data.loaders import is_loader
from mcbn_jax._engine.diagnose import explaining, reader_for
from mcbn_jax._math.moments import EPSILON, average
from mcbn_jax.network import LayerStats, Network, Stats

_ROWS = 2  # Of zeros, on which the model is traced.


def running_stats(net: Network, params: Params, x: Inputs) -> Stats:
    """The statistics that the model stored in training, as a set of one draw.

    Predicting with it is the standard pass: the framework's own inference call.

    Args:
        net: The network.
        params: Its parameters.
        x: Any rows that the model takes, or their `jax.ShapeDtypeStruct`s. No value is read.

    Returns:
        A `LayerStats` for each layer, with a leading axis of length 1.

    Examples:
        >>> standard = mcbn.running_stats(net, params, x_test)
        >>> standard["norm_0"].mean.shape
        (1, 50)
    """
    check_network(net)
    if net.running_stats is None:
        raise ValueError(
            "net has no running statistics. If the model keeps some, make it with "
            "from_functions(batch_stats, apply, running_stats=...); if it wraps another network, "
            "pass that one's `running_stats`. A PyTorch layer with track_running_stats=False keeps "
            "none."
        )
    x = itertools.islice(x, 1) if is_loader(x) else jax.tree.map(_without_values, x)
    rows = reader_for(net, params).uncopied_rows(x, "x")
    leaves, structure = jax.tree.flatten(abstract_rows(rows, _ROWS))
    with explaining(net, params, "x", rows):
        stats = _running_stats(net, Signature(structure, tuple(leaves)), params)
    return jax.block_until_ready(stats)  # The owner of weights on the host may change them.


def _without_values(leaf: PyTree) -> PyTree:
    """An array in the place of a `ShapeDtypeStruct`, which takes no memory."""
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)
    return leaf


@functools.partial(jax.jit, static_argnums=(0, 1))
def _running_stats(net: Network, x: Signature, params: Params) -> Stats:
    """XLA drops the pass itself, since no result depends on it."""
    assert net.running_stats is not None
    zeros = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), x.arguments)
    stats = as_stats(net.running_stats(params, zeros), "The result of running_stats")
    return jax.tree.map(lambda leaf: as_float(leaf, "running_stats")[None], stats)


def recenter(stats: Stats, center: Stats) -> Stats:
    """Moves draws onto another average, and keeps their spread relative to each feature's scale.

    Use it when the draws come from other data than the model trained on. With `(m, v)` the average
    of the draws and `(M, V)` that of `center`, draw t becomes

        mean = M + (mean_t - m) * sqrt((V + ε) / (v + ε))        var = V * (var_t + ε) / (v + ε)

    with ε = 1e-5. It is differentiable in both arguments.

    Args:
        stats: The draws.
        center: One draw or several of the same layers, usually from `running_stats`.

    Returns:
        The moved draws, with the shapes of `stats`.

    Examples:
        >>> moved = mcbn.recenter(stats, mcbn.running_stats(net, params, x_test))
        >>> round(moved["norm_0"].var.mean().item(), 3)  # An untrained model has stored 1.
        1.0
    """
    stats, _ = as_draws(stats)
    center, _ = as_draws(as_stats(center, "center"))
    for path in sorted(stats | center):
        held, wanted = (_features(each, path) for each in (center, stats))
        if held != wanted:
            raise ValueError(
                f"center does not match stats: for one draw of layer {path!r} it holds {held}, and "
                f"stats hold {wanted}. Take both from one network, as in recenter(stats, "
                "running_stats(net, params, x))."
            )
    return _recenter(*copy_host_arrays((stats, center)))


def _features(stats: Stats, path: str) -> Shape | str:
    return stats[path].mean.shape[1:] if path in stats else "nothing"


@jax.jit
def _recenter(stats: Stats, center: Stats) -> Stats:
    def move(draws: LayerStats, new: LayerStats) -> LayerStats:
        old = average(draws)
        stretch = jnp.sqrt((new.var + EPSILON) / (old.var + EPSILON))
        return LayerStats(
            mean=new.mean + (draws.mean - old.mean) * stretch,
            var=new.var * (draws.var + EPSILON) / (old.var + EPSILON),
        )

    return {path: move(layer, average(center[path])) for path, layer in stats.items()}

"""What each normalization layer says of a single row. It is an extension to the paper."""

from dataclasses import dataclass

import jax
from jax.sharding import Mesh

from mcbn_jax._base.identity import Watched
from mcbn_jax._base.pytrees import copy_host_arrays, length, shapes
from mcbn_jax._base.types import Inputs, Outputs, Params
from mcbn_jax._checks.errors import ModelError, check_network
from mcbn_jax._checks.limits import MAX_RESULT_BYTES
from mcbn_jax._checks.settings import as_count
from mcbn_jax._checks.stats import as_draws, as_stats
from mcbn_jax._engine.devices import as_options
from mcbn_jax._engine.diagnose import reader_for
from mcbn_jax._math.moments import average
from mcbn_jax.kernel._samples import one_pass
from mcbn_jax.network import Network, Stats


def row_stats(
    net: Network,
    params: Params,
    stats: Stats,
    x: Inputs,
    *,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
    max_result_bytes: int = MAX_RESULT_BYTES,
) -> Stats:
    """Each row's own mean and variance at the input of each stochastic layer.

    They are taken over the row's positions, in one inference pass under the average of `stats`. In
    a dense layer a row has one position, so its mean is that input and its variance is 0.

    Args:
        net: The network. One from `from_functions` needs that function's `row_stats=`.
        params: Its parameters.
        stats: `running_stats`, for the standard pass, or any draws.
        x: As in `predict`.
        mesh: As in `predict`.
        memory_budget: As in `predict`.
        max_result_bytes: As in `sample_outputs`.

    Returns:
        A `LayerStats` for each layer of `stats`, with a leading axis of rows.

    Examples:
        >>> mcbn.row_stats(net, params, stats, x_test)["norm_0"].mean.shape
        (5, 50)
    """
    check_describes_rows(net)
    x = reader_for(net, params).uncopied_rows(x, "x")
    describing = Network(net.batch_stats, _OwnStats(net))
    one_draw = average(copy_host_arrays(as_draws(stats)[0]))
    limit = as_count(max_result_bytes, "max_result_bytes")
    return one_pass(describing, params, one_draw, x, as_options(mesh, memory_budget), limit)


def check_describes_rows(net: Network) -> None:
    check_network(net)
    if net.row_stats is None:
        raise ValueError(
            "net cannot describe single rows. Make it with from_functions(batch_stats, apply, "
            "row_stats=...); if it wraps another network, pass that one's `row_stats`."
        )


def outputs_and_row_stats(
    net: Network, params: Params, stats: Stats, x: Inputs
) -> tuple[Outputs, Stats]:
    """Both under one draw. An adapter gives them from one pass, and of others XLA may merge two."""
    assert net.row_stats is not None
    with_outputs = getattr(net.row_stats, "with_outputs", None)
    if with_outputs and getattr(net.row_stats, "replay", None) == net.apply:  # Not a wrapper's.
        return with_outputs(params, stats, x)
    outputs = net.apply(params, stats, x)
    own = as_stats(net.row_stats(params, stats, x), "The result of row_stats")
    wanted = jax.tree.map(lambda leaf: (length(x), *leaf.shape), stats)
    if shapes(own) != wanted:
        raise ModelError(
            f"row_stats must return each layer of stats with a leading row axis, {wanted}, but "
            f"returned {shapes(own)}."
        )
    return outputs, own


@dataclass(frozen=True)
class _OwnStats(Watched):
    net: Network

    def __call__(self, params: Params, stats: Stats, x: Inputs) -> Stats:
        return outputs_and_row_stats(self.net, params, stats, x)[1]

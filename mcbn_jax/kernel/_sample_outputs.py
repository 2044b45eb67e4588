"""The outputs of every draw."""

import functools

from jax.sharding import Mesh

from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import is_symbolic, num_bytes
from mcbn_jax._base.types import Inputs, Params, Samples
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.limits import MAX_RESULT_BYTES, check_result_size
from mcbn_jax._checks.settings import as_count
from mcbn_jax._engine.diagnose import reader_for
from mcbn_jax._engine.options import Options, as_options
from mcbn_jax._engine.padding import is_too_large_to_pad, run_padded
from mcbn_jax._engine.passes import Passes, Query, as_query, rehearse
from mcbn_jax.network import Network, Stats


def sample_outputs(
    net: Network,
    params: Params,
    stats: Stats,
    x: Inputs,
    *,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
    tile: tuple[int, int] | None = None,
    max_result_bytes: int = MAX_RESULT_BYTES,
) -> Samples:
    """The model's outputs under each draw: `outputs[t] = net.apply(params, stats[t], x)`.

    The arguments are those of `predict`, except that `max_result_bytes` limits these outputs.

    Returns:
        What the model returns, with shape [T, N, ...] on every array.

    Examples:
        >>> mcbn.sample_outputs(net, params, stats, x_test).shape
        (20, 5, 1)
    """
    check_network(net)
    options = as_options(mesh, memory_budget, tile)
    limit = as_count(max_result_bytes, "max_result_bytes")
    x = reader_for(net, params).unread_rows(x, "x")
    rehearse(functools.partial(_sample_outputs, net, options, limit), params, stats, x)
    query = as_query(params, stats, x, mesh)
    samples = run_padded(_sample_outputs, net, (options, limit), query)
    return samples._replace(axis=1).trimmed()


@jit(0, 1, 2)
def _sample_outputs(net: Network, options: Options, limit: int, query: Query) -> Samples:
    passes = Passes(net, query, options)
    if is_symbolic(passes.num_rows):
        return passes.stack()
    size = passes.num_draws * passes.num_rows * num_bytes(passes.row)
    if is_too_large_to_pad(query, size, limit):
        return None
    check_result_size(
        size,
        limit,
        f"The outputs for {passes.num_draws:,} draws of {passes.num_rows:,} rows",
        "Pass fewer rows of x, or use fewer draws (`predict` and `predict_batches` store no "
        "outputs)",
    )
    return passes.stack()

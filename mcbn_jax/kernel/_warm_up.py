"""Compiling ahead of time, so that no request has to wait for it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax.sharding import Mesh

from mcbn_jax._base.jax_internals import is_eager
from mcbn_jax._base.pytrees import is_split, survives_numpy
from mcbn_jax._base.types import Inputs, Params
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.limits import MAX_INDEX, MAX_RESULT_BYTES
from mcbn_jax._checks.settings import as_count
from mcbn_jax._data.chunks import Padded, resized
from mcbn_jax._data.rows import as_rows
from mcbn_jax._engine.devices import as_options, placed
from mcbn_jax._engine.diagnose import reader_for
from mcbn_jax._engine.padding import MOST_PADDED_BYTES
from mcbn_jax._engine.tiling import MIB, capacity_for, size_classes
from mcbn_jax.kernel._predict import as_cov_limit, predict_padded
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._heads import as_likelihood
from mcbn_jax.likelihoods._protocol import LikelihoodTree
from mcbn_jax.network import Network, Stats

_Serve: TypeAlias = Callable[[Inputs], Sequence[Padded]]
"""Runs a request, and gives each kind of result that a caller can ask for."""


def warm_up(
    net: Network,
    params: Params,
    stats: Stats,
    x: Inputs,
    likelihood: Likelihood[Any] | LikelihoodTree,
    *,
    max_rows: int,
    full_cov: bool = False,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
    tile: tuple[int, int] | None = None,
    max_result_bytes: int = MAX_RESULT_BYTES,
) -> None:
    """Compiles all that an eager `predict` needs for requests of up to `max_rows` rows.

    Pass the arguments and keywords that `predict` will get. Their values may change later.

    Args:
        net: The network.
        params: Its parameters.
        stats: The draws.
        x: An example of a request, with one row or more. Later ones must have its dtypes, and be
            on the host or on a device as it is.
        likelihood: What the outputs mean.
        max_rows: The rows of the largest request.
        full_cov: As in `predict`.
        mesh: As in `predict`.
        memory_budget: As in `predict`.
        tile: As in `predict`.
        max_result_bytes: As in `predict`.

    Raises:
        ValueError: If requests of `max_rows` are so large that each size has its own program.

    Examples:
        >>> noise = mcbn.Gaussian(tau=4.0)
        >>> mcbn.warm_up(net, params, stats, x_test, noise, max_rows=2)
        >>> mcbn.predict(net, params, stats, x_test[:2], noise).mean.shape  # Compiles nothing.
        (2, 1)
    """
    options = as_options(mesh, memory_budget, tile)
    cov_limit = as_cov_limit(full_cov, max_result_bytes)
    check_network(net)
    heads = as_likelihood(likelihood)
    x = reader_for(net, params, heads._columns).uncopied_rows(x, "x")

    def serve(rows: Inputs) -> list[Padded]:
        arguments = net, params, stats, rows, heads, options, cov_limit
        launched = predict_padded(*arguments, checks_values=False)
        return [launched.holding(launched.arrays.prediction)]

    serve_each_size(serve, x, max_rows, mesh)


def serve_each_size(serve: _Serve, x: Inputs, max_rows: int, mesh: Mesh | None) -> None:
    """Runs requests like `x`, in enough sizes to reach the programs of all up to `max_rows`."""
    if not is_eager():
        raise TypeError("warm_up prepares eager calls. Call it outside jit.")
    max_rows = as_count(max_rows, "max_rows", maximum=MAX_INDEX)
    example = placed(_as_example(x), mesh)
    for sizes in size_classes(max_rows):
        results = jax.block_until_ready(serve(resized(example, sizes[0], via_host=True)))
        if results[0].num_real is not None:
            _pad_and_trim(example, results, sizes)
        elif len(sizes) > 1:
            raise _too_large(max_rows, sizes[0])


def _as_example(x: Inputs) -> Inputs:
    example, num_rows = as_rows(x, "x")
    if not num_rows:
        raise ValueError("x has no rows. Pass at least one, as an example of a request.")
    if any(map(is_split, jax.tree.leaves(example))):
        raise ValueError(
            "x is split over devices, and such a request compiles for its own size. Pass whole "
            "arrays, here and in the requests, and let mesh= spread their rows."
        )
    return example


def _pad_and_trim(example: Inputs, results: Sequence[Padded], sizes: range) -> None:
    """For what NumPy cannot hold, such as random keys, each size has programs for these steps."""
    leaves = jax.tree.leaves((example, [result.arrays for result in results]))
    if all(map(survives_numpy, leaves)):
        return
    for num_rows in sizes:
        resized(resized(example, num_rows, via_host=True), capacity_for(num_rows), via_host=True)
        for result in results:
            result._replace(num_real=num_rows).trimmed()


def _too_large(max_rows: int, num_rows: int) -> ValueError:
    return ValueError(
        f"max_rows is {max_rows:,}, but requests of {num_rows:,} rows cannot be padded, so each "
        f"size would need its own program. Padding stops at {MOST_PADDED_BYTES // MIB} MiB of "
        "inputs or results, at the limits on sizes, and under jax_debug_nans. Pass "
        f"max_rows={num_rows}, and split larger requests."
    )

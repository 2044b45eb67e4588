"""Draws from random batches of an array, and the paper's algorithm in one call."""

import mmap

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int, PRNGKeyArray

from mcbn_jax._base.pytrees import is_concrete, length, num_bytes, take_rows
from mcbn_jax._base.types import Inputs, Params
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.limits import MAX_INDEX, MAX_RESULT_BYTES, check_result_size, limit_for_draws
from mcbn_jax._checks.settings import as_count, as_key
from mcbn_jax._data.arrays import narrowed_rows
from mcbn_jax._data.chunks import map_chunks
from mcbn_jax._data.rows import as_rows
from mcbn_jax._engine.devices import Options, as_options, placed
from mcbn_jax._engine.diagnose import reader_for
from mcbn_jax._engine.tiling import MIB, tile_size
from mcbn_jax.kernel import predict
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._protocol import ResultT
from mcbn_jax.network import Network, Stats
from mcbn_jax.sampling._batch_stats import (
    NO_DRAWS,
    NO_VARIANCE,
    Drawn,
    check_finite,
    check_model,
    not_finite,
    stats_of_batches,
)
from mcbn_jax.sampling._disagreement import Batches, warn_of_disagreement
from mcbn_jax.sampling._subsets import WORKING_BYTES_PER_ROW, subsets

_MAX_TRACED_MAP_BYTES = 64 * MIB
_BYTES_PER_DRAWN_ROW = 5  # Its number, and whether it is finite.
# One chunk of batches is gathered on the host while the one before it is computed.
_CHUNKS_HELD = 2


def sample_stats(
    key: PRNGKeyArray,
    net: Network,
    params: Params,
    data: Inputs,
    *,
    batch_size: int,
    num_samples: int,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
    max_result_bytes: int = MAX_RESULT_BYTES,
) -> Stats:
    """Draws the statistics of random mini-batches: `stats[t] = batch_stats(params, data[B_t])`.

    Each `B_t` is a uniform subset of the rows, and depends only on `key` and t. The cost follows
    `num_samples * batch_size`, not the number of rows. The result is differentiable in `params`.

    An eager call warns if the draws disagree with the model's running statistics by more than
    chance, as they do for other data than it trained on. See `recenter`.

    Args:
        key: A random key.
        net: The network.
        params: Its parameters.
        data: The training inputs, in any form that `predict` takes. An eager call gathers host
            data, such as a memory map, on the host. A traced call converts it whole.
        batch_size: The size used in training; per device, if statistics were not synchronized.
        num_samples: T, the number of draws.
        mesh: Devices to spread the draws over. One batch is never split.
        memory_budget: Bytes of batches to hold at once, with the default of `predict`.
        max_result_bytes: Larger draws, or a larger single batch, are refused before any work. By
            default 2 GiB.

    Returns:
        The draws: for each layer a `LayerStats` with a leading axis of length T.

    Examples:
        >>> key = jax.random.key(0)
        >>> stats = mcbn.sample_stats(key, net, params, x_train, batch_size=32, num_samples=100)
        >>> stats["norm_0"].mean.shape
        (100, 50)
    """
    key = as_key(key)
    check_network(net)
    options = as_options(mesh, memory_budget)
    data = reader_for(net, params).uncopied_rows(data, "data")
    num_rows = length(data)
    draw_bytes = check_model(net, params, data, "data", batch_size)
    batch_size = as_count(batch_size, "batch_size", 2, NO_VARIANCE)
    num_samples = as_count(num_samples, "num_samples", 1, NO_DRAWS)
    if batch_size > num_rows:
        raise ValueError(
            f"batch_size is {batch_size}, but data has only {num_rows} rows, and a batch is drawn "
            "without replacement. Lower batch_size or pass more rows."
        )
    if num_rows > MAX_INDEX:
        raise ValueError("data has over 2**31 rows. Pass batches of it to `collect_stats`.")
    limit = as_count(max_result_bytes, "max_result_bytes")
    check_result_size(
        num_samples * (draw_bytes + batch_size * _BYTES_PER_DRAWN_ROW),
        limit,
        f"{num_samples:,} draws of {batch_size:,} rows",
        "Lower num_samples",
    )
    as_count(num_samples, "num_samples", maximum=MAX_INDEX)
    check_result_size(
        batch_size * (num_bytes(data) // num_rows + WORKING_BYTES_PER_ROW),
        limit,
        f"One batch of {batch_size:,} rows",
        "Lower the batch size",
    )

    rows = subsets(key, num_rows, batch_size, num_samples)
    params = placed(params, mesh)
    is_on_host = any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(data))
    if is_on_host and is_concrete(rows, data):
        drawn = gathered_on_host(net, options, params, data, np.asarray(rows))
    else:
        _refuse_large_maps(data)
        data, _ = as_rows(data, "data")
        drawn = stats_of_batches(net, options, params, placed(rows, mesh), placed(data, mesh))

    if is_concrete(drawn.finite_rows, rows):
        spoiled = np.asarray(rows)[~np.asarray(drawn.finite_rows)]
        if spoiled.size:
            raise not_finite(f"Row {spoiled.min()} of data")
    check_finite(drawn.stats)
    warn_of_disagreement(net, params, data, drawn.stats, Batches(batch_size, num_rows))
    return drawn.stats


def gathered_on_host(
    net: Network, options: Options, params: Params, data: Inputs, rows: Int[np.ndarray, "T M"]
) -> Drawn:
    """Sends the device only the rows that were drawn, in chunks of one size."""
    num_draws, batch_size = rows.shape
    batch_bytes = num_bytes(data) // length(data) * batch_size
    most = options.budget // _CHUNKS_HELD // (batch_bytes + 1)
    size = tile_size(num_draws, max(most, options.num_devices))

    def draw(chunk: Int[np.ndarray, "size M"]) -> Drawn:
        batches = narrowed_rows(take_rows(data, chunk), "data")
        return stats_of_batches(net, options, params, placed(batches, options.mesh))

    return draw(rows) if size == num_draws else jax.device_put(map_chunks(draw, rows, size))


def _refuse_large_maps(data: Inputs) -> None:
    for leaf in jax.tree.leaves(data):
        base = leaf
        while isinstance(base, np.ndarray):
            base = base.base
        if isinstance(base, mmap.mmap) and leaf.nbytes > _MAX_TRACED_MAP_BYTES:
            raise ValueError(
                f"data is a memory map of {leaf.nbytes / MIB:,.0f} MiB, which a traced "
                "call would load whole. Call sample_stats outside jit and pass the stats in."
            )


def sample_and_predict(
    key: PRNGKeyArray,
    net: Network,
    params: Params,
    data: Inputs,
    x: Inputs,
    likelihood: Likelihood[ResultT],
    *,
    batch_size: int,
    num_samples: int,
    full_cov: bool = False,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
    max_result_bytes: int = MAX_RESULT_BYTES,
) -> ResultT:
    """Algorithm 1 of Teye et al. (2018): `sample_stats`, then `predict`.

    For more than one query, call the two yourself and keep the statistics.

    Args:
        key: A random key.
        net: The network.
        params: Its parameters.
        data: The training inputs.
        x: The query. A frame's columns are taken by the names in `data`.
        likelihood: What the outputs mean.
        batch_size: As in `sample_stats`.
        num_samples: As in `sample_stats`.
        full_cov: As in `predict`.
        mesh: As in `predict`.
        memory_budget: As in `predict`.
        max_result_bytes: It limits the covariance. Above its default, it also admits more draws.

    Returns:
        The prediction, as from `predict`.
    """
    check_network(net)
    reader = reader_for(net, params)
    training = reader.data(data, "data")
    x = reader.with_columns_of(training).uncopied_rows(x, "x")
    stats = sample_stats(
        key,
        net,
        params,
        training.x,
        batch_size=batch_size,
        num_samples=num_samples,
        mesh=mesh,
        memory_budget=memory_budget,
        max_result_bytes=limit_for_draws(max_result_bytes),
    )
    return predict(
        net,
        params,
        stats,
        x,
        likelihood,
        full_cov=full_cov,
        mesh=mesh,
        memory_budget=memory_budget,
        max_result_bytes=max_result_bytes,
    )

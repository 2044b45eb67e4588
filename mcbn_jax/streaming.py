"""Predictions for more rows than fit in memory."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from tqdm.auto import tqdm

from mcbn_jax._base.pytrees import joined, length
from mcbn_jax._checks.inputs import as_rows
from mcbn_jax._engine.devices import placed
from mcbn_jax._engine.passes import as_options
from mcbn_jax.kernel import predict
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._outputs import check_likelihood
from mcbn_jax.network import Network, Stats


def predict_batches(
    net: Network,
    params: Any,
    stats: Stats,
    batches: Iterable[Any],
    likelihood: Likelihood,
    *,
    full_cov: bool = False,
    progress: bool = False,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
) -> Iterator[Any]:
    """Yields `predict` of each batch, in memory that does not grow with their number.

    It compiles once, for the first batch's size: a shorter batch is padded, and a longer one split.
    It reads one batch ahead, so that loading and transfer overlap the computation.

    Args:
        net: The network.
        params: Its parameters.
        stats: The draws.
        batches: Any iterable of inputs.
        likelihood: What the outputs mean.
        full_cov: As in `predict`.
        progress: Whether to show a progress bar.
        mesh: As in `predict`.
        memory_budget: As in `predict`.

    Examples:
        >>> batches = (x_train[i : i + 64] for i in range(0, 100, 64))
        >>> stream = mcbn.predict_batches(net, params, stats, batches, mcbn.Gaussian(4.0))
        >>> [prediction.mean.shape for prediction in stream]
        [(64, 1), (36, 1)]
    """
    as_options(net, mesh, memory_budget)
    check_likelihood(likelihood)
    # Host arrays would be sent again with every batch.
    params, stats = placed(jax.tree.map(jnp.asarray, (params, stats)), mesh)
    one = functools.partial(
        predict,
        net,
        params,
        stats,
        likelihood=likelihood,
        full_cov=full_cov,
        mesh=mesh,
        memory_budget=memory_budget,
    )
    return _stream(
        one, tqdm(batches, desc="predicting", unit="batch") if progress else iter(batches)
    )


def _stream(one: Callable[[Any], Any], batches: Iterable[Any]) -> Iterator[Any]:
    size = 0
    pending: list[tuple[list[Any], int]] = []
    try:
        for batch in batches:
            batch, num_rows = as_rows(batch, "batches")
            size = size or num_rows
            pending.append(([one(piece) for piece in _pieces(batch, size)], num_rows))
            if len(pending) > 1:
                yield jax.block_until_ready(joined(*pending.pop(0)))
    except Exception:
        yield from (joined(*result) for result in pending)  # Finished work is not lost.
        raise
    yield from (joined(*result) for result in pending)


def _pieces(batch: Any, size: int) -> Iterator[Any]:
    """Device arrays of `size` rows. Host data is copied, as a loader may refill its buffer."""
    num_rows = length(batch)
    if num_rows in (0, size):
        yield jax.device_put(
            jax.tree.map(lambda v: v.copy() if isinstance(v, np.ndarray) else v, batch)
        )
        return
    for start in range(0, num_rows, size):
        rows = np.arange(start, start + size)
        yield jax.device_put(
            jax.tree.map(lambda v, rows=rows: np.asarray(v).take(rows, 0, mode="clip"), batch)
        )

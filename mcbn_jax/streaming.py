"""Predictions for more rows than fit in memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from tqdm.auto import tqdm

from mcbn_jax._base.pytrees import copy_host_arrays, joined, length, take_rows
from mcbn_jax._base.types import Inputs, Params
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.inputs import as_rows
from mcbn_jax._checks.limits import MAX_RESULT_BYTES
from mcbn_jax._engine.devices import placed
from mcbn_jax._engine.options import as_options
from mcbn_jax.kernel import predict
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._protocol import PredictionT, check_likelihood
from mcbn_jax.network import Network, Stats


def predict_batches(
    net: Network,
    params: Params,
    stats: Stats,
    batches: Iterable[Inputs],
    likelihood: Likelihood[PredictionT],
    *,
    full_cov: bool = False,
    progress: bool = False,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
    max_result_bytes: int = MAX_RESULT_BYTES,
) -> Iterator[PredictionT]:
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
        max_result_bytes: As in `predict`, for each batch.

    Examples:
        >>> batches = (x_train[i : i + 64] for i in range(0, 100, 64))
        >>> stream = mcbn.predict_batches(net, params, stats, batches, mcbn.Gaussian(4.0))
        >>> [prediction.mean.shape for prediction in stream]
        [(64, 1), (36, 1)]
    """
    check_network(net)
    as_options(mesh, memory_budget)
    check_likelihood(likelihood)
    # Host arrays would be sent again with every batch.
    params, stats = placed(jax.tree.map(jnp.asarray, (params, stats)), mesh)

    def predict_piece(x: Inputs) -> PredictionT:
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

    batches = tqdm(batches, desc="predicting", unit="batch") if progress else iter(batches)
    return _stream(predict_piece, batches)


class _Pending(NamedTuple, Generic[PredictionT]):
    """A batch whose pieces have been dispatched, and may still be running."""

    pieces: list[PredictionT]
    num_rows: int

    def result(self) -> PredictionT:
        return joined(self.pieces, self.num_rows)


def _stream(
    predict_piece: Callable[[Inputs], PredictionT], batches: Iterable[Inputs]
) -> Iterator[PredictionT]:
    size = 0
    pending: list[_Pending[PredictionT]] = []
    try:
        for given in batches:
            batch, num_rows = as_rows(given, "batches")
            size = size or num_rows
            pending.append(_Pending([predict_piece(x) for x in _pieces(batch, size)], num_rows))
            if len(pending) > 1:
                yield jax.block_until_ready(pending.pop(0).result())
    except Exception:
        yield from (batch.result() for batch in pending)  # Finished work is not lost.
        raise
    yield from (batch.result() for batch in pending)


def _pieces(batch: Inputs, size: int) -> Iterator[Inputs]:
    """Device arrays of `size` rows. The batch's last row is repeated to fill the last of them."""
    num_rows = length(batch)
    if num_rows in (0, size):
        yield jax.device_put(copy_host_arrays(batch))
        return
    batch = jax.tree.map(np.asarray, batch)
    for start in range(0, num_rows, size):
        rows = np.minimum(np.arange(start, start + size), num_rows - 1)
        yield jax.device_put(take_rows(batch, rows))

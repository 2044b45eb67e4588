"""Predictions for more rows than fit in memory."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, NamedTuple, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from tqdm.auto import tqdm

from mcbn_jax._base.pytrees import (
    copy_host_arrays,
    filled_window,
    is_concrete,
    joined,
    length,
)
from mcbn_jax._base.types import Inputs, Params, PyTree
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.limits import MAX_RESULT_BYTES, check_cov_sizes
from mcbn_jax._checks.settings import as_count
from mcbn_jax._data.rows import as_rows, check_batches, suspecting_rows
from mcbn_jax._engine.devices import placed
from mcbn_jax._engine.options import as_options
from mcbn_jax._engine.passes import Query
from mcbn_jax._engine.pieces import PieceSizes
from mcbn_jax.kernel._predict import Launched, launch
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._evidence import NO_EVIDENCE, Evidence
from mcbn_jax.likelihoods._heads import as_likelihood, cov_rows
from mcbn_jax.likelihoods._protocol import LikelihoodTree, PredictionT
from mcbn_jax.network import Network, Stats

_NO_LIMIT = sys.maxsize  # For a piece's covariance. Its batch has been checked.


@overload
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
) -> Iterator[PredictionT]: ...


@overload
def predict_batches(
    net: Network,
    params: Params,
    stats: Stats,
    batches: Iterable[Inputs],
    likelihood: LikelihoodTree,
    *,
    full_cov: bool = False,
    progress: bool = False,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
    max_result_bytes: int = MAX_RESULT_BYTES,
) -> Iterator[PyTree]: ...


def predict_batches(
    net: Network,
    params: Params,
    stats: Stats,
    batches: Iterable[Inputs],
    likelihood: Likelihood | LikelihoodTree,
    *,
    full_cov: bool = False,
    progress: bool = False,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
    max_result_bytes: int = MAX_RESULT_BYTES,
) -> Iterator[PyTree]:
    """Yields `predict` of each batch, in memory that does not grow with their number.

    A batch is padded or split to a size that is compiled already, as long as the stream computes
    no more than twice its rows. So a shorter last batch compiles nothing new.
    It reads one batch ahead, so that loading and transfer overlap the computation.

    Args:
        net: The network.
        params: Its parameters.
        stats: The draws.
        batches: Any iterable of inputs.
        likelihood: What the outputs mean. For several heads, a pytree as in `predict`.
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
    options = as_options(mesh, memory_budget)
    likelihood = as_likelihood(likelihood)._for_draws(stats)
    check_batches(batches)
    cov_limit = as_count(max_result_bytes, "max_result_bytes") if full_cov else None
    # Host arrays would be sent again with every batch.
    params, stats = placed(jax.tree.map(jnp.asarray, (params, stats)), mesh)
    likelihood = placed(likelihood, mesh)
    sizes = PieceSizes()

    def start_piece(x: Inputs) -> Launched:
        query = placed(Query(params, stats, x), mesh)
        return launch(net, options, _NO_LIMIT if full_cov else None, query, likelihood)

    def start(given: Inputs) -> _Pending:
        batch, num_rows = as_rows(given, "batches")
        size = sizes.next(num_rows)
        with suspecting_rows(batches, batch):
            if cov_limit is not None:
                _check_cov_size(start_piece, likelihood, batch, size, cov_limit)
            return _Pending([start_piece(x) for x in _pieces(batch, size)], num_rows)

    source = tqdm(batches, desc="predicting", unit="batch") if progress else iter(batches)
    return _checked(_one_behind(map(start, source)), likelihood)


class _Pending(NamedTuple, Generic[PredictionT]):
    """A batch whose pieces have all been started."""

    pieces: list[Launched[PredictionT]]
    num_rows: int


def _check_cov_size(
    start_piece: Callable[[Inputs], Launched],
    likelihood: Likelihood,
    batch: Inputs,
    size: int,
    limit: int,
) -> None:
    """The limit is on the batch's own rows, whatever pieces they run in."""
    piece = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), batch)
    prediction = jax.eval_shape(start_piece, piece).prediction
    rows = cov_rows(likelihood, prediction, leading_axes=1)
    check_cov_sizes(length(batch), rows, limit, "pass smaller batches")


def _one_behind(started: Iterator[_Pending[PredictionT]]) -> Iterator[_Pending[PredictionT]]:
    """Holds each batch back until the next is started, so that waiting for it stalls nothing."""
    held: list[_Pending[PredictionT]] = []
    try:
        for batch in started:
            held.append(batch)
            if len(held) > 1:
                yield held.pop(0)
    except Exception:
        yield from held  # Finished work is not lost.
        raise
    yield from held


def _checked(
    batches: Iterator[_Pending[PredictionT]], likelihood: Likelihood[PredictionT]
) -> Iterator[PredictionT]:
    """Each batch's prediction. The outputs are judged by all rows so far, not batch by batch."""
    seen = NO_EVIDENCE
    for pieces, num_rows in batches:
        predictions = [piece.prediction for piece in pieces]
        evidence = [piece.evidence for piece in pieces if piece.evidence is not None]
        if num_rows and evidence and is_concrete(evidence):
            share = num_rows / sum(map(length, predictions))
            for packed in evidence:
                seen = seen.with_rows(Evidence.read(packed), share)
            likelihood._check_evidence(seen)
        prediction = jax.block_until_ready(joined(predictions, num_rows))
        likelihood._check_prediction(prediction)
        yield prediction


def _pieces(batch: Inputs, size: int) -> Iterator[Inputs]:
    """Device arrays of `size` rows. The batch's last row is repeated to fill the last of them."""
    num_rows = length(batch)
    if num_rows == size:
        yield jax.device_put(copy_host_arrays(batch))
        return
    batch = jax.tree.map(np.asarray, batch)
    for start in range(0, num_rows, size):
        yield jax.device_put(filled_window(batch, start, size))

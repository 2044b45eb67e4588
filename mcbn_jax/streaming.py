"""Predictions for more rows than fit in memory."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, overload

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from tqdm.auto import tqdm

from mcbn_jax._base.pytrees import copy_host_arrays, is_concrete
from mcbn_jax._base.types import Inputs, Params, PyTree
from mcbn_jax._checks.errors import check_network, suspecting_rows
from mcbn_jax._checks.limits import MAX_RESULT_BYTES
from mcbn_jax._checks.stats import check_keys
from mcbn_jax._data.chunks import Padded
from mcbn_jax._data.loaders import check_batches
from mcbn_jax._data.reader import Data
from mcbn_jax._engine.devices import as_options, placed
from mcbn_jax._engine.diagnose import reader_for
from mcbn_jax.kernel._predict import Launched, as_cov_limit, predict_padded
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._evidence import NO_EVIDENCE, Evidence
from mcbn_jax.likelihoods._heads import as_likelihood
from mcbn_jax.likelihoods._protocol import LikelihoodTree, ResultT
from mcbn_jax.network import Network, Stats

_Item = TypeVar("_Item")


@overload
def predict_batches(
    net: Network,
    params: Params,
    stats: Stats,
    batches: Iterable[Inputs],
    likelihood: Likelihood[ResultT],
    *,
    full_cov: bool = False,
    progress: bool = False,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
    max_result_bytes: int = MAX_RESULT_BYTES,
) -> Iterator[ResultT]: ...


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
    likelihood: Likelihood[Any] | LikelihoodTree,
    *,
    full_cov: bool = False,
    progress: bool = False,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
    max_result_bytes: int = MAX_RESULT_BYTES,
) -> Iterator[PyTree]:
    """Yields `predict` of each batch, in memory that does not grow with their number.

    Batches of any size share the few programs of `predict`. It reads one batch ahead, so that
    loading and transfer overlap the computation.

    Args:
        net: The network.
        params: Its parameters.
        stats: The draws.
        batches: Any iterable of inputs, or of `(inputs, targets)`.
        likelihood: What the outputs mean. For several heads, a pytree as in `predict`.
        full_cov: As in `predict`.
        progress: Whether to show a progress bar.
        mesh: As in `predict`.
        memory_budget: As in `predict`.
        max_result_bytes: As in `predict`, for each batch.

    Returns:
        An iterator over the predictions, one for each batch.

    Examples:
        >>> batches = (x_train[i : i + 64] for i in range(0, 100, 64))
        >>> stream = mcbn.predict_batches(net, params, stats, batches, mcbn.Gaussian(4.0))
        >>> [prediction.mean.shape for prediction in stream]
        [(64, 1), (36, 1)]
    """
    check_network(net)
    options = as_options(mesh, memory_budget)
    heads = as_likelihood(likelihood)._for_draws(stats)
    check_keys(stats)
    check_batches(batches)
    cov_limit = as_cov_limit(full_cov, max_result_bytes)
    # Host arrays would be sent again with every batch.
    params, stats = placed(jax.tree.map(jnp.asarray, copy_host_arrays((params, stats))), mesh)

    def start(batch: Data) -> Padded[Launched]:
        with suspecting_rows(batches, batch.x):
            arguments = net, params, stats, batch.x, heads, options, cov_limit
            return predict_padded(*arguments, checks_values=False)

    source = tqdm(batches, desc="predicting", unit="batch") if progress else iter(batches)
    read = reader_for(net, params, heads._columns).batches(source, "batches")
    return _checked(_one_behind(map(start, read)), heads)


def _one_behind(started: Iterator[_Item]) -> Iterator[_Item]:
    """Holds each batch back until the next is started, so that waiting for it stalls nothing."""
    held: list[_Item] = []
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
    batches: Iterator[Padded[Launched]], likelihood: Likelihood[ResultT]
) -> Iterator[ResultT]:
    """Each batch's prediction. The outputs are judged by all rows so far, not batch by batch."""
    seen = NO_EVIDENCE
    for batch in batches:
        prediction, evidence, _ = jax.block_until_ready(batch.arrays)
        if evidence is not None and is_concrete(evidence):
            seen = seen.with_rows(Evidence.read(evidence))
            likelihood._check_evidence(seen)
        likelihood._check_prediction(prediction)
        yield batch.holding(prediction).trimmed()

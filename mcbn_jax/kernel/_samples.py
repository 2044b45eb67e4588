"""Every draw's outputs: storing them, and the predictive distribution from stored ones."""

import functools
from typing import Any, overload

import jax
from jax.sharding import Mesh

from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import is_symbolic, length, num_bytes, take_rows, unsharded
from mcbn_jax._base.types import Inputs, Outputs, Params, PyTree, Samples
from mcbn_jax._base.warn import warn
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.limits import MAX_RESULT_BYTES, check_cov_sizes, check_result_size
from mcbn_jax._checks.settings import as_count
from mcbn_jax._data.chunks import Padded
from mcbn_jax._engine.devices import Options, as_options
from mcbn_jax._engine.diagnose import reader_for
from mcbn_jax._engine.padding import is_too_large_to_pad, run_padded
from mcbn_jax._engine.passes import Passes, Query, as_query, rehearse
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._conditioned import conditioned_heads
from mcbn_jax.likelihoods._evidence import Packed, pack
from mcbn_jax.likelihoods._heads import as_likelihood, cov_rows
from mcbn_jax.likelihoods._protocol import LikelihoodTree, ResultT, as_samples, check_outputs
from mcbn_jax.likelihoods._reducers import prediction_of, summary_of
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

    Args:
        net: The network.
        params: Its parameters.
        stats: The draws.
        x: As in `predict`.
        mesh: As in `predict`.
        memory_budget: As in `predict`.
        tile: As in `predict`.
        max_result_bytes: Larger outputs are refused before any work. By default 2 GiB.

    Returns:
        What the model returns, with shape [T, N, ...] on every array.

    Examples:
        >>> mcbn.sample_outputs(net, params, stats, x_test).shape
        (20, 5, 1)
    """
    check_network(net)
    options = as_options(mesh, memory_budget, tile)
    limit = as_count(max_result_bytes, "max_result_bytes")
    x = reader_for(net, params).uncopied_rows(x, "x")
    samples = _sample_padded(net, params, stats, x, options, limit)
    return samples._replace(axis=1).trimmed(via_host=False)  # They are T times a prediction.


def one_pass(
    net: Network,
    params: Params,
    stats: Stats,
    x: Inputs,
    options: Options,
    limit: int = MAX_RESULT_BYTES,
) -> Outputs:
    """The outputs under a set of one draw, for rows from a `Reader`."""
    samples = _sample_padded(net, params, stats, x, options, limit)
    return samples.holding(only_draw(samples.arrays)).trimmed()


only_draw = jax.jit(functools.partial(take_rows, rows=0))


def _sample_padded(
    net: Network, params: Params, stats: Stats, x: Inputs, options: Options, limit: int
) -> Padded[Samples]:
    rehearse(functools.partial(_sample_outputs, net, options, limit), params, stats, x)
    query = as_query(params, stats, x, options.mesh)
    return run_padded(_sample_outputs, net, (options, limit), query)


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


@overload
def summarize(
    samples: Samples,
    likelihood: Likelihood[ResultT],
    *,
    full_cov: bool = False,
    max_result_bytes: int = MAX_RESULT_BYTES,
) -> ResultT: ...


@overload
def summarize(
    samples: Samples,
    likelihood: LikelihoodTree,
    *,
    full_cov: bool = False,
    max_result_bytes: int = MAX_RESULT_BYTES,
) -> PyTree: ...


def summarize(
    samples: Samples,
    likelihood: Likelihood[Any] | LikelihoodTree,
    *,
    full_cov: bool = False,
    max_result_bytes: int = MAX_RESULT_BYTES,
) -> PyTree:
    """What `predict` returns, from stored samples of any method: MCBN, dropout or an ensemble.

    Args:
        samples: Outputs of shape [T, N, ...], or for `Heteroscedastic` a pair of such arrays.
            For several heads, a pytree of those.
        likelihood: What the outputs mean. For several heads, a pytree as in `predict`.
        full_cov: For regression, also compute the covariance between outputs.
        max_result_bytes: As in `predict`.

    Returns:
        What `predict` returns.

    Examples:
        >>> mcbn.summarize([[9999.0], [10001.0]], mcbn.Gaussian(tau=0.5)).var.item()
        3.0
    """
    likelihood = as_likelihood(likelihood)
    if any(head.is_linearized for head in conditioned_heads(likelihood)):
        warn(
            "This Conditioned suits only the samples of a linearized network, and summarize cannot "
            "tell whether these are. Prefer `predict`, which can."
        )
    samples = as_samples(samples, likelihood)
    if full_cov:
        shape = jax.tree.leaves(samples)[0].shape[1:] or (1,)
        rows = cov_rows(likelihood, samples, leading_axes=2)
        limit = as_count(max_result_bytes, "max_result_bytes")
        check_cov_sizes(shape[0], rows, limit, "pass fewer rows of samples at a time")
    prediction, evidence = _summarize(bool(full_cov), samples, likelihood)
    check_outputs(likelihood, evidence)
    likelihood._check_prediction(prediction)
    return prediction


unchecked_summary = jax.jit(summarize)


@jit(0)
def _summarize(
    full_cov: bool, samples: Samples, likelihood: Likelihood[Any]
) -> tuple[PyTree, Packed | None]:
    samples = unsharded(samples)
    summary = summary_of(likelihood, samples, None, full_cov)
    prediction = prediction_of(likelihood, summary, length(samples))
    return prediction, pack(likelihood._evidence(samples))

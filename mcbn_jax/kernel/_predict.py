"""The predictive distribution, straight from the network."""

import functools
import math
from typing import Any, Generic, NamedTuple, overload

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.tree_util import Partial
from jaxtyping import Array

from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import is_symbolic, num_bytes
from mcbn_jax._base.types import Inputs, Params, PyTree, Samples
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.limits import MAX_RESULT_BYTES, check_cov_sizes, cov_bytes
from mcbn_jax._checks.settings import as_count
from mcbn_jax._data.chunks import Padded
from mcbn_jax._engine.devices import Options, as_options, placed
from mcbn_jax._engine.diagnose import final_activation, reader_for
from mcbn_jax._engine.padding import is_too_large_to_pad, run_padded
from mcbn_jax._engine.passes import Extras, Passes, Query, as_query, rehearse
from mcbn_jax._math.moments import Valid
from mcbn_jax.kernel._linearize import network_for
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._evidence import NO_EVIDENCE, Evidence, Packed, SummaryWithEvidence, pack
from mcbn_jax.likelihoods._heads import Heads, as_likelihood, cov_rows
from mcbn_jax.likelihoods._protocol import LikelihoodTree, ResultT, check_outputs
from mcbn_jax.likelihoods._reducers import needs_all_draws, prediction_of, summary_of
from mcbn_jax.network import Network, Stats


@overload
def predict(
    net: Network,
    params: Params,
    stats: Stats,
    x: Inputs,
    likelihood: Likelihood[ResultT],
    *,
    full_cov: bool = False,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
    tile: tuple[int, int] | None = None,
    max_result_bytes: int = MAX_RESULT_BYTES,
) -> ResultT: ...


@overload
def predict(
    net: Network,
    params: Params,
    stats: Stats,
    x: Inputs,
    likelihood: LikelihoodTree,
    *,
    full_cov: bool = False,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
    tile: tuple[int, int] | None = None,
    max_result_bytes: int = MAX_RESULT_BYTES,
) -> PyTree: ...


def predict(
    net: Network,
    params: Params,
    stats: Stats,
    x: Inputs,
    likelihood: Likelihood[Any] | LikelihoodTree,
    *,
    full_cov: bool = False,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
    tile: tuple[int, int] | None = None,
    max_result_bytes: int = MAX_RESULT_BYTES,
) -> PyTree:
    """The predictive distribution at `x`. It never holds all T outputs.

    With `f_t = net.apply(params, stats[t], x)`, regression gives

        mean = E_t[f_t]        cov = variance_scale * Cov_t[f_t] + I / tau

    and classification averages probabilities. See Teye et al. (2018), Algorithm 1.

    Args:
        net: The network.
        params: Its parameters.
        stats: T draws, from `sample_stats`, `collect_stats`, `thin` or `load`.
        x: Rows: an array, a frame, a pytree of those, or a loader, which is read whole. A tuple
            is passed to the model as several arguments.
        likelihood: What the outputs mean. For a model with several heads, a pytree with a
            likelihood in the place of each output. None, or a key left out of a dict, skips one.
        full_cov: For regression, also compute the covariance between outputs, within each head.
        mesh: Devices to spread the rows or the draws over. Every one gets the whole result.
        memory_budget: Bytes of temporary memory on each device. By default 1 GiB on an
            accelerator. On a CPU it is four times the weights, between 64 MiB and 1 GiB. A tile is
            never less than one draw of one row.
        tile: `(draws, rows)` to evaluate at once, in place of the automatic choice.
        max_result_bytes: A larger covariance is refused before any work. By default 2 GiB.

    Returns:
        A `RegressionPrediction`, a `ClassificationPrediction`, or what your own likelihood's
        `finish` returns. For several heads, a pytree of them with the structure of `likelihood`,
        from one set of passes.

    Examples:
        >>> prediction = mcbn.predict(net, params, stats, x_test, mcbn.Gaussian(tau=4.0))
        >>> prediction.std.shape, prediction.aleatoric_var[0].item()
        ((5, 1), 0.25)
        >>> two_heads = mcbn.from_functions(net.batch_stats, lambda *args: [net.apply(*args)] * 2)
        >>> likelihoods = [mcbn.Gaussian(tau=4.0), None]
        >>> size, skipped = mcbn.predict(two_heads, params, stats, x_test, likelihoods)
        >>> size.std.shape, skipped
        ((5, 1), None)
    """
    check_network(net)
    options = as_options(mesh, memory_budget, tile)
    cov_limit = as_cov_limit(full_cov, max_result_bytes)
    likelihood = as_likelihood(likelihood)
    x = reader_for(net, params, likelihood._columns).uncopied_rows(x, "x")
    launched = predict_padded(net, params, stats, x, likelihood, options, cov_limit)
    return launched.holding(launched.arrays.prediction).trimmed()


def as_cov_limit(full_cov: bool, max_result_bytes: int) -> int | None:
    """The most bytes that the covariance may take, or None for no covariance."""
    return as_count(max_result_bytes, "max_result_bytes") if full_cov else None


class Launched(NamedTuple, Generic[ResultT]):
    """The results of one compiled call, which may still be running.

    Attributes:
        prediction: It has not been checked.
        evidence: Of the model's outputs, for the likelihood to check.
        derived: What the call's `derive` made of the prediction.
    """

    prediction: ResultT
    evidence: Packed | None
    derived: PyTree


def predict_padded(
    net: Network,
    params: Params,
    stats: Stats,
    x: Inputs,
    likelihood: Likelihood[Any],
    options: Options,
    cov_limit: int | None = None,
    *,
    derive: Partial | None = None,
    checks_values: bool = True,
) -> Padded[Launched]:
    """`predict` of rows from a `Reader`. Any padded rows of the result are NaN, and unchecked."""
    likelihood = likelihood._for_draws(stats)
    net, params = network_for(likelihood, net, params, stats)
    if cov_limit is not None:
        rehearse(
            lambda query: _launch(net, options, cov_limit, query, likelihood), params, stats, x
        )
    query = as_query(params, stats, x, options.mesh)
    on_devices = placed((likelihood, derive), options.mesh)
    launched = run_padded(_launch, net, (options, cov_limit), query, *on_devices)
    if checks_values:
        check_outputs(likelihood, launched.arrays.evidence)
        likelihood._check_prediction(launched.arrays.prediction)
    return launched


@jit(0, 1, 2)
def _launch(
    net: Network,
    options: Options,
    cov_limit: int | None,
    query: Query,
    likelihood: Likelihood[ResultT],
    derive: Partial | None = None,
) -> Launched[ResultT] | None:
    """Starts `predict`'s work, and `derive(prediction)` in the same program. It does not wait."""
    passes = Passes(net, query, options)
    _check_model(passes, likelihood)
    rows = [] if cov_limit is None else cov_rows(likelihood, passes.row, leading_axes=0)
    if cov_limit is not None and not is_symbolic(passes.num_rows):
        if is_too_large_to_pad(query, cov_bytes(passes.num_rows, rows), cov_limit):
            return None
        remedy = "pass fewer rows of x at a time, or smaller batches to `predict_batches`"
        check_cov_sizes(passes.num_rows, rows, cov_limit, remedy)

    def reduce(samples: Samples, valid: Valid, extras: Extras) -> SummaryWithEvidence:
        summary = summary_of(extras.shared, samples, valid, full_cov=cov_limit is not None)
        return SummaryWithEvidence(summary, extras.shared._evidence(samples))

    def finish(seen: SummaryWithEvidence, extras: Extras) -> tuple[ResultT, Evidence | None]:
        return prediction_of(extras.shared, seen.summary, passes.num_draws), seen.evidence

    extras = Extras(shared=likelihood)
    all_draws = needs_all_draws(likelihood, passes.program.shapes)
    prediction, evidence = passes.fold(reduce, finish, extras, all_draws=all_draws)
    if is_too_large_to_pad(query, num_bytes(prediction)):
        return None
    if evidence is not None:
        evidence = passes.without_padding(evidence, NO_EVIDENCE)
    prediction = jax.tree.map(functools.partial(_blank_padding, passes), prediction)
    return Launched(prediction, pack(evidence), None if derive is None else derive(prediction))


def _blank_padding(passes: Passes, leaf: Array) -> Array:
    """NaN in the rows that are not real. Integers and booleans have none, and keep their type."""
    is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
    return passes.without_padding(leaf, math.nan) if is_float else leaf


def _check_model(passes: Passes, likelihood: Likelihood[Any]) -> None:
    """Each head is judged by the activation that its own output ends in."""
    if isinstance(likelihood, Heads):
        activations = [final_activation(output) for output in passes.program.outputs]
        likelihood._check_models(passes.program.shapes, activations)
    else:
        passes.check(likelihood)

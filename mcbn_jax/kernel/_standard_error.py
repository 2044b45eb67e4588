"""How much a prediction would change under another set of random draws."""

import math
from typing import Any, overload

import jax
from jax.sharding import Mesh
from jaxtyping import Array

from mcbn_jax._base.programs import jit
from mcbn_jax._base.types import Inputs, Params, PyTree, Samples
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.settings import as_count
from mcbn_jax._engine.devices import Options, as_options, placed
from mcbn_jax._engine.diagnose import reader_for
from mcbn_jax._engine.padding import padded, safe_to_return
from mcbn_jax._engine.passes import Extras, Passes, Query, as_query
from mcbn_jax._math.moments import Norm, Summaries, Valid
from mcbn_jax.kernel._predict import predict_padded
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._heads import as_likelihood
from mcbn_jax.likelihoods._protocol import LikelihoodTree
from mcbn_jax.network import Network, Stats

# `Likelihood._influence` holds about this many arrays the size of the outputs.
_COPIES = 6


@overload
def standard_error(
    net: Network,
    params: Params,
    stats: Stats,
    x: Inputs,
    likelihood: Likelihood[Any],
    *,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
) -> dict[str, Array]: ...


@overload
def standard_error(
    net: Network,
    params: Params,
    stats: Stats,
    x: Inputs,
    likelihood: LikelihoodTree,
    *,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
) -> PyTree: ...


def standard_error(
    net: Network,
    params: Params,
    stats: Stats,
    x: Inputs,
    likelihood: Likelihood[Any] | LikelihoodTree,
    *,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
) -> PyTree:
    """The Monte Carlo standard error of `predict`'s result, by the delta method.

    It falls as `1 / sqrt(T)`: to halve it, draw four times as many. It holds for random draws, and
    overstates the error of thinned ones. It costs two predictions.

    Args:
        net: The network.
        params: Its parameters.
        stats: Two draws or more.
        x: As in `predict`.
        likelihood: As in `predict`, but no `Conditioned`, and none with its own `reduce` or
            `finish`.
        mesh: As in `predict`.
        memory_budget: As in `predict`.

    Returns:
        An error for each element of the prediction's attribute of that name: `mean`, `std` and
        `epistemic_var` for regression, or `probs`, `entropy` and `mutual_information`. For several
        heads, a pytree of such dicts.

    Examples:
        >>> errors = mcbn.standard_error(net, params, stats, x_test, mcbn.Gaussian(4.0))
        >>> sorted(errors), errors["std"].shape
        (['epistemic_var', 'mean', 'std'], (5, 1))
    """
    likelihood = as_likelihood(likelihood)
    options = as_options(mesh, memory_budget)
    check_network(net)
    x = reader_for(net, params, likelihood._columns).uncopied_rows(x, "x")
    launched = predict_padded(net, params, stats, x, likelihood, options)
    query = as_query(params, stats, x, mesh)
    if launched.num_real is not None:
        query = padded(query)
    errors = _errors(net, options, query, placed(likelihood, mesh), launched.arrays.prediction)
    return launched.holding(safe_to_return(errors, query)).trimmed()


@jit(0, 1)
def _errors(
    net: Network, options: Options, query: Query, likelihood: Likelihood[Any], prediction: PyTree
) -> PyTree:
    passes = Passes(net, query, options)
    count = as_count(passes.num_draws, "The number of draws in stats", 2, "Draw more.")

    def reduce(samples: Samples, valid: Valid, extras: Extras) -> Summaries:
        """The size of the draws' effects on each attribute of each head's prediction."""
        influences, structure = jax.tree.flatten(extras.shared._influence(samples, extras.per_row))
        return Summaries([Norm.of(values, valid) for values in influences], structure)

    def finish(norms: Summaries, _: Extras) -> PyTree:
        return norms.map(lambda norm: norm.value / math.sqrt(count * (count - 1)))

    extras = Extras(shared=likelihood, per_row=prediction)
    return passes.fold(reduce, finish, extras, _COPIES)

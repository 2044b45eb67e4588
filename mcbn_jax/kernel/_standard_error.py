"""How much a prediction would change under another set of random draws."""

import math
from typing import NamedTuple, Self, overload

import jax
from jax.sharding import Mesh
from jaxtyping import Array

from mcbn_jax._base.programs import jit
from mcbn_jax._base.types import Inputs, Params, PyTree, Samples
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.settings import as_count
from mcbn_jax._engine.devices import placed
from mcbn_jax._engine.diagnose import reader_for
from mcbn_jax._engine.options import Options, as_options
from mcbn_jax._engine.padding import padded
from mcbn_jax._engine.passes import Extras, Passes, Query, as_query
from mcbn_jax._math.moments import Norm, Valid
from mcbn_jax.kernel._predict import predict_padded
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._heads import as_likelihood
from mcbn_jax.likelihoods._protocol import LikelihoodTree
from mcbn_jax.network import Network, Stats

# `Likelihood._influence` holds about this many arrays the size of the outputs.
_COPIES = 6


class _Influences(NamedTuple):
    """The size of the draws' effects: a `Norm` for each attribute of each head's prediction."""

    norms: PyTree

    def merge(self, other: Self) -> Self:
        return type(self)(jax.tree.map(Norm.merge, self.norms, other.norms, is_leaf=_is_norm))


def _is_norm(node: object) -> bool:
    return isinstance(node, Norm)


@overload
def standard_error(
    net: Network,
    params: Params,
    stats: Stats,
    x: Inputs,
    likelihood: Likelihood,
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
    likelihood: Likelihood | LikelihoodTree,
    *,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
) -> PyTree:
    """The Monte Carlo standard error of `predict`'s result, by the delta method.

    It falls as `1 / sqrt(T)`: to halve it, draw four times as many. It holds for random draws, and
    overstates the error of thinned ones. It costs two predictions. Its arguments mean what they do
    in `predict`.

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
    x = reader_for(net, params, likelihood._columns).unread_rows(x, "x")
    launched = predict_padded(net, params, stats, x, likelihood, options)
    query = as_query(params, stats, x, mesh)
    if launched.num_real is not None:
        query = padded(query)
    errors = _errors(net, options, query, placed(likelihood, mesh), launched.arrays.prediction)
    return launched.holding(errors).trimmed()


@jit(0, 1)
def _errors(
    net: Network, options: Options, query: Query, likelihood: Likelihood, prediction: PyTree
) -> PyTree:
    passes = Passes(net, query, options)
    count = as_count(passes.num_draws, "The number of draws in stats", 2, "Draw more.")

    def reduce(samples: Samples, valid: Valid, extras: Extras) -> _Influences:
        influence = extras.shared._influence(samples, prediction=extras.per_row)
        return _Influences(jax.tree.map(lambda values: Norm.of(values, valid), influence))

    def finish(summary: _Influences, _: Extras) -> PyTree:
        divisor = math.sqrt(count * (count - 1))
        return jax.tree.map(lambda norm: norm.value / divisor, summary.norms, is_leaf=_is_norm)

    extras = Extras(shared=likelihood, per_row=prediction)
    return passes.fold(reduce, finish, extras, _COPIES, all_draws=likelihood._needs_all_draws)

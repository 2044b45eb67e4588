"""Choosing the few draws that best stand for many."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool

from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import is_concrete, take_rows, unsharded
from mcbn_jax._base.types import Inputs, Params
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.inputs import as_unread_rows
from mcbn_jax._checks.settings import as_count
from mcbn_jax._checks.stats import as_draws
from mcbn_jax._engine.devices import placed
from mcbn_jax._engine.options import Options, as_options
from mcbn_jax._engine.passes import Passes, Query, as_query
from mcbn_jax.kernel import predict
from mcbn_jax.likelihoods import Bernoulli, Categorical
from mcbn_jax.network import Network, Stats
from mcbn_jax.thinning._moments import by_moments
from mcbn_jax.thinning._probabilities import MAX_ROWS, by_probabilities
from mcbn_jax.thinning._search import MAX_ELEMENTS

__all__ = ["thin"]

_ROWS_TO_CHECK = 32


def thin(
    net: Network,
    params: Params,
    stats: Stats,
    x: Inputs,
    *,
    num_samples: int,
    likelihood: Categorical | Bernoulli | None = None,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
) -> Stats:
    """Picks the draws whose outputs on `x` have most nearly the mean and variance of all draws'.

    It is kernel herding (Chen, Welling and Smola, 2010) on standardized outputs and their squares,
    followed by exchanges. It looks at no more than 4,096 output elements, spread over the rows, so
    that beyond the budget it holds about 80 KiB for each draw of the pool, whatever the outputs.
    A pool that needs more than both 2 GiB and `memory_budget` is refused.

    With a classifier's `likelihood`, it matches the logarithms of the pool's averaged probabilities
    instead, which is what the log loss reads. It then looks at up to 512 rows, and at each label's
    eight likeliest classes.

    Args:
        net: The network.
        params: Its parameters.
        stats: The pool: some 30 times as many draws as are wanted.
        x: Unlabelled inputs like the queries to come. Several hundred rows do well.
        num_samples: How many draws to keep.
        likelihood: The one that you will predict with, for a classifier.
        mesh: As in `predict`.
        memory_budget: As in `predict`.

    Returns:
        Distinct draws of the pool, in its order: an ordinary `stats`. They are chosen as a set, so
        thin again for another number instead of slicing.

    Examples:
        >>> mcbn.thin(net, params, stats, x_train, num_samples=4)["norm_0"].mean.shape
        (4, 50)
    """
    check_network(net)
    options = as_options(mesh, memory_budget)
    stats, pool = as_draws(stats)
    x, num_rows = as_unread_rows(x, "x")
    num_samples = as_count(num_samples, "num_samples")
    if num_samples > pool:
        raise ValueError(
            f"num_samples is {num_samples}, but stats holds only {pool} draws. Draw a larger pool."
        )
    if not num_rows:
        raise ValueError("x has no rows. Pass some unlabelled inputs, such as training rows.")
    most_rows = MAX_ELEMENTS if likelihood is None else MAX_ROWS
    if num_rows > most_rows:
        rows = np.sort(np.random.default_rng(0).choice(num_rows, most_rows, replace=False))
        x = take_rows(x, rows)
    query = as_query(params, stats, x, mesh)
    if likelihood is not None:
        _check_likelihood(net, query, likelihood, options)
    thinned, is_finite = _thin(net, options, num_samples, query, placed(likelihood, mesh))
    if is_concrete(is_finite) and not is_finite:
        raise ValueError("Some outputs on x are NaN. Drop the rows of x that are not finite.")
    return thinned


def _check_likelihood(
    net: Network, query: Query, likelihood: Categorical | Bernoulli, options: Options
) -> None:
    """Refuses what `predict` would, such as probabilities in the place of logits."""
    if not isinstance(likelihood, Categorical | Bernoulli):
        raise TypeError(
            f"likelihood must be Categorical() or Bernoulli(), but got {likelihood!r}. For any "
            "other model, leave it out."
        )
    first = _first_draw(query)
    x = take_rows(unsharded(query.x), slice(_ROWS_TO_CHECK))
    budget = options.budget
    predict(net, first.params, first.stats, x, likelihood, mesh=options.mesh, memory_budget=budget)


def _first_draw(query: Query) -> Query:
    return query._replace(stats=take_rows(unsharded(query.stats), slice(1)))


@jit(0, 1, 2)
def _thin(
    net: Network,
    options: Options,
    count: int,
    query: Query,
    likelihood: Categorical | Bernoulli | None,
) -> tuple[Stats, Bool[Array, ""]]:
    """The chosen draws, and whether the outputs were free of NaN."""
    passes = Passes(net, query, options)
    if likelihood is None:
        choice = by_moments(passes, count, options.budget)
    else:
        first_pass = Passes(net, _first_draw(query), options)
        choice = by_probabilities(passes, first_pass, unsharded(likelihood), count, options.budget)
    thinned = take_rows(unsharded(query.stats), choice.draws)
    thinned = jax.tree.map(lambda leaf: jnp.where(choice.is_finite, leaf, jnp.nan), thinned)
    return thinned, choice.is_finite

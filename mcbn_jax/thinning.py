"""Choosing the few draws that best stand for many."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import is_concrete, length, take_rows, unsharded
from mcbn_jax._base.types import Inputs, Params, PyTree, Samples
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.limits import check_working_size
from mcbn_jax._checks.settings import as_count
from mcbn_jax._checks.stats import as_draws
from mcbn_jax._engine.devices import Options, as_options, placed
from mcbn_jax._engine.diagnose import reader_for
from mcbn_jax._engine.passes import Passes, Query, as_query
from mcbn_jax._math.densities import binary_unit
from mcbn_jax._math.moments import Moments
from mcbn_jax.kernel import predict
from mcbn_jax.likelihoods import Bernoulli, Categorical
from mcbn_jax.likelihoods._classification import Classification
from mcbn_jax.likelihoods._protocol import is_custom, unsupported
from mcbn_jax.network import Network, Stats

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
    x = reader_for(net, params).uncopied_rows(x, "x")
    num_rows = length(x)
    num_samples = as_count(num_samples, "num_samples")
    if num_samples > pool:
        raise ValueError(
            f"num_samples is {num_samples}, but stats holds only {pool} draws. Draw a larger pool."
        )
    if not num_rows:
        raise ValueError("x has no rows. Pass some unlabelled inputs, such as training rows.")
    most_rows = _MAX_ELEMENTS if likelihood is None else _MAX_ROWS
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
    if is_custom(type(likelihood)):
        raise unsupported(likelihood, "thin", "Pass Categorical() or Bernoulli(), or leave it out.")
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
        choice = _by_moments(passes, count, options.budget)
    else:
        first_pass = Passes(net, _first_draw(query), options)
        choice = _by_probabilities(passes, first_pass, unsharded(likelihood), count, options.budget)
    thinned = take_rows(unsharded(query.stats), choice.draws)
    thinned = jax.tree.map(lambda leaf: jnp.where(choice.is_finite, leaf, jnp.nan), thinned)
    return thinned, choice.is_finite


_MAX_ELEMENTS = 4096
_SWEEPS = 4
_COPIES = 5  # Of each element that is looked at, while its features are made.
_MAX_POOL_BYTES = 2**31


class _Choice(NamedTuple):
    """The chosen draws' places in the pool, and whether the outputs were free of NaN."""

    draws: Int[Array, " count"]
    is_finite: Bool[Array, ""]


def _check_pool(num_draws: int, num_elements: int, budget: int) -> None:
    element_bytes = _COPIES * jax.dtypes.canonicalize_dtype(float).itemsize
    check_working_size(
        num_draws * num_elements * element_bytes,
        _MAX_POOL_BYTES,
        budget,
        f"Thinning a pool of {num_draws:,} draws",
        "Pass fewer draws in stats",
    )


def _exchange(
    costs: Callable[[Int[Array, " count"]], Float[Array, " T"]],
    start: Int[Array, " count"],
    pool: int,
) -> Int[Array, " count"]:
    """Distinct draws, in order. One sweep fills each place greedily, and later ones refill it.

    Args:
        costs: The cost of adding each draw of the pool to those in the other places.
        start: The draw in each place at first. The value `pool` marks an empty place.
        pool: The number of draws to choose from.
    """
    count = len(start)

    def refill(step: Array, chosen: Array) -> Array:
        others = chosen.at[step % count].set(pool)
        best = costs(others).at[others].set(jnp.inf, mode="drop").argmin()
        return others.at[step % count].set(best)

    return jnp.sort(jax.lax.fori_loop(0, _SWEEPS * count, refill, start))


def _by_moments(passes: Passes, count: int, budget: int) -> _Choice:
    size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(passes.row))
    kept = min(size, _MAX_ELEMENTS // passes.num_rows)
    _check_pool(passes.num_draws, passes.num_rows * kept, budget)
    rng = np.random.default_rng(0)
    elements = np.stack([rng.choice(size, kept, replace=False) for _ in range(passes.num_rows)])

    def select(outputs: Samples, elements: Int[Array, "N E"]) -> Array:
        flat = jnp.concatenate([y.reshape(*y.shape[:2], -1) for y in jax.tree.leaves(outputs)], -1)
        return jnp.take_along_axis(flat, elements[None], -1).astype(float)

    outputs = jax.lax.stop_gradient(passes.stack(select, jnp.asarray(elements)))
    chosen = _herd(_features(outputs.reshape(len(outputs), -1)), count)
    return _Choice(chosen, is_finite=~jnp.isnan(outputs).any())


def _features(outputs: Float[Array, "T E"]) -> Float[Array, "T F"]:
    """A subset's mean feature is its error in each mean and each standard deviation, in stds."""
    outputs = jnp.where(jnp.isfinite(outputs).all(0, keepdims=True), outputs, 0)  # Masked logits.
    outputs /= binary_unit(jnp.abs(outputs).max(0, keepdims=True))
    moments = Moments.of(outputs, None)
    varies = (moments.var > 0)[None]
    z = (outputs - moments.mean[None]) / jnp.sqrt(jnp.where(varies, moments.var[None], 1))
    return jnp.concatenate([z / 4, jnp.where(varies, z**2 - 1, 0) / 2], axis=1)


def _herd(features: Float[Array, "T F"], count: int) -> Int[Array, " count"]:
    """Rows whose sum is near 0."""
    pool = len(features)
    norms = (features**2).sum(1)

    def costs(others: Int[Array, " count"]) -> Float[Array, " T"]:
        total = features.at[others].get(mode="fill", fill_value=0).sum(0)
        return norms + 2 * jnp.matmul(features, total, precision="highest")

    return _exchange(costs, jnp.full(count, pool, int), pool)


_MAX_CLASSES = 8  # Of each label, the likeliest.
_MAX_ROWS = _MAX_ELEMENTS // _MAX_CLASSES
# A weight is the probability to this power, since true labels are more diverse than predicted ones.
_POWER = 0.5
_BIAS_WEIGHT = 30  # k.
_STARTS = 8
_LEAST_LOG = -60.0  # It keeps an impossible class finite, in float32 too.


def _by_probabilities(
    passes: Passes, first_pass: Passes, likelihood: Classification, count: int, budget: int
) -> _Choice:
    """Draws whose averaged probabilities have the pool's log loss.

    A subset's error in the log loss, on a row whose label is c, is `e_c = log(subset_c / pool_c)`.
    The labels are unknown, so each class gets a weight w, and the search minimizes

        mean_w(e²) + k mean_w(e)²

    over all rows and classes. The second term is there because errors of one sign add up over the
    rows, while the others cancel. And they do lean one way: few draws miss the rare large
    probabilities that make up most of an unlikely class's mean.

    `first_pass` has the pool's first draw alone, which tells each label's likeliest classes.
    """
    log_probs = jax.lax.stop_gradient(_log_probs(passes, first_pass, likelihood, budget))
    is_finite = ~jnp.isnan(log_probs).any()
    probs = jnp.exp(jnp.maximum(log_probs, _LEAST_LOG))
    mean = probs.mean(0)
    weights = mean**_POWER
    weights /= weights.sum(-1, keepdims=True)
    ratios = (probs / mean[None]).reshape(len(probs), -1)
    return _Choice(_search(ratios, weights.ravel() / weights.sum(), count), is_finite)


def _log_probs(
    passes: Passes, first_pass: Passes, likelihood: Classification, budget: int
) -> Float[Array, "T N L K"]:
    """Of the K likeliest classes, for L random labels of each row."""
    outputs = jax.ShapeDtypeStruct((1, 1, *passes.row.shape), passes.row.dtype)
    _, _, *label_shape, num_classes = jax.eval_shape(likelihood._log_probs, outputs).shape
    num_labels = math.prod(label_shape)
    kept_classes = min(num_classes, _MAX_CLASSES)
    kept_labels = min(num_labels, _MAX_ELEMENTS // (passes.num_rows * kept_classes))
    _check_pool(passes.num_draws, passes.num_rows * kept_labels * kept_classes, budget)

    rng = np.random.default_rng(0)
    labels = [rng.choice(num_labels, kept_labels, replace=False) for _ in range(passes.num_rows)]
    # On a mesh the callbacks cannot close over arrays, so each row carries the temperature.
    repeated = jax.tree.map(lambda leaf: jnp.full(passes.num_rows, leaf), likelihood)
    per_row = jnp.asarray(np.stack(labels)), repeated

    def of_labels(outputs: Samples, per_row: PyTree) -> Float[Array, "T N L C"]:
        labels, repeated = per_row
        log_probs = jax.tree.map(lambda leaf: leaf[0], repeated)._log_probs(outputs)
        log_probs = log_probs.reshape(*log_probs.shape[:2], num_labels, num_classes)
        return jnp.take_along_axis(log_probs, labels[None, :, :, None], axis=2)

    def likeliest(outputs: Samples, per_row: PyTree) -> Int[Array, "T N L K"]:
        return jax.lax.top_k(of_labels(outputs, per_row), kept_classes)[1]

    def of_classes(outputs: Samples, with_classes: PyTree) -> Float[Array, "T N L K"]:
        per_row, classes = with_classes
        return jnp.take_along_axis(of_labels(outputs, per_row), classes[None], axis=3)

    if kept_classes == num_classes:
        return passes.stack(of_labels, per_row)
    (classes,) = first_pass.stack(likeliest, per_row)
    return passes.stack(of_classes, (per_row, classes))


def _search(
    ratios: Float[Array, "T E"], weights: Float[Array, " E"], count: int
) -> Int[Array, " count"]:
    """The best of several searches. `ratios` are each draw's probabilities over the pool's."""
    pool = len(ratios)

    def loss(mean_ratios: Float[Array, "... E"]) -> Float[Array, "..."]:
        errors = jnp.log(mean_ratios)
        squared = jnp.matmul(errors**2, weights, precision="highest")
        bias = jnp.matmul(errors, weights, precision="highest")
        return squared + _BIAS_WEIGHT * bias**2

    def costs(others: Int[Array, " count"]) -> Float[Array, " T"]:
        total = ratios.at[others].get(mode="fill", fill_value=0).sum(0)
        return loss((total[None] + ratios) / ((others < pool).sum() + 1))

    def search_from(draw: Int[Array, ""]) -> Int[Array, " count"]:
        return _exchange(costs, jnp.full(count, pool, int).at[-1].set(draw), pool)

    subsets = jax.lax.map(search_from, jnp.arange(min(_STARTS, pool)))
    losses = jax.lax.map(lambda subset: loss(ratios[subset].mean(0)), subsets)
    return subsets[losses.argmin()]

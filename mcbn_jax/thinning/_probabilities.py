"""Choosing draws whose averaged probabilities have the pool's log loss.

A subset's error in the log loss, on a row whose label is c, is `e_c = log(subset_c / pool_c)`. The
labels are unknown, so each class gets a weight w, and the search minimizes

    mean_w(e²) + k mean_w(e)²

over all rows and classes. The second term is there because errors of one sign add up over the rows,
while the others cancel. And they do lean one way: few draws miss the rare large probabilities that
make up most of an unlikely class's mean.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mcbn_jax._base.types import PyTree, Samples
from mcbn_jax._engine.passes import Passes
from mcbn_jax.likelihoods._classification import Classification
from mcbn_jax.thinning._search import MAX_ELEMENTS, Choice, check_pool, exchange

_MAX_CLASSES = 8  # Of each label, the likeliest.
MAX_ROWS = MAX_ELEMENTS // _MAX_CLASSES
# A weight is the probability to this power, since true labels are more diverse than predicted ones.
_POWER = 0.5
_BIAS_WEIGHT = 30  # k.
_STARTS = 8
_LEAST_LOG = -60.0  # It keeps an impossible class finite, in float32 too.


def by_probabilities(
    passes: Passes, first_pass: Passes, likelihood: Classification, count: int, budget: int
) -> Choice:
    """`first_pass` has the pool's first draw alone, which tells each label's likeliest classes."""
    log_probs = jax.lax.stop_gradient(_log_probs(passes, first_pass, likelihood, budget))
    is_finite = ~jnp.isnan(log_probs).any()
    probs = jnp.exp(jnp.maximum(log_probs, _LEAST_LOG))
    mean = probs.mean(0)
    weights = mean**_POWER
    weights /= weights.sum(-1, keepdims=True)
    ratios = (probs / mean[None]).reshape(len(probs), -1)
    return Choice(_search(ratios, weights.ravel() / weights.sum(), count), is_finite)


def _log_probs(
    passes: Passes, first_pass: Passes, likelihood: Classification, budget: int
) -> Float[Array, "T N L K"]:
    """Of the K likeliest classes, for L random labels of each row."""
    outputs = jax.ShapeDtypeStruct((1, 1, *passes.row.shape), passes.row.dtype)
    _, _, *label_shape, num_classes = jax.eval_shape(likelihood._log_probs, outputs).shape
    num_labels = math.prod(label_shape)
    kept_classes = min(num_classes, _MAX_CLASSES)
    kept_labels = min(num_labels, MAX_ELEMENTS // (passes.num_rows * kept_classes))
    check_pool(passes.num_draws, passes.num_rows * kept_labels * kept_classes, budget)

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
        return exchange(costs, jnp.full(count, pool, int).at[-1].set(draw), pool)

    subsets = jax.lax.map(search_from, jnp.arange(min(_STARTS, pool)))
    losses = jax.lax.map(lambda subset: loss(ratios[subset].mean(0)), subsets)
    return subsets[losses.argmin()]

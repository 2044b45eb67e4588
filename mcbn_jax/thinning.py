"""Choosing the few draws that best stand for many."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from mcbn_jax._base.pytrees import is_concrete, take_rows, unsharded
from mcbn_jax._base.types import Inputs, Params, Samples
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.inputs import as_unread_rows
from mcbn_jax._checks.limits import check_working_size
from mcbn_jax._checks.settings import as_count
from mcbn_jax._checks.stats import as_draws
from mcbn_jax._engine.compile import jit_passes
from mcbn_jax._engine.options import Options, as_options
from mcbn_jax._engine.passes import Passes, Query, as_query
from mcbn_jax._math.densities import binary_unit
from mcbn_jax._math.moments import Moments
from mcbn_jax.network import Network, Stats

_MAX_ELEMENTS = 4096
_SWEEPS = 4
_COPIES = 5  # Of each element that is looked at, while its features are made.
_MAX_POOL_BYTES = 2**31


def thin(
    net: Network,
    params: Params,
    stats: Stats,
    x: Inputs,
    *,
    num_samples: int,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
) -> Stats:
    """Picks the draws whose outputs on `x` have most nearly the mean and variance of all draws'.

    It is kernel herding (Chen, Welling and Smola, 2010) on standardized outputs and their squares,
    followed by exchanges. It looks at no more than 4,096 output elements, spread over the rows, so
    that beyond the budget it holds about 80 KiB for each draw of the pool, whatever the outputs.
    A pool that needs more than both 2 GiB and `memory_budget` is refused.

    Args:
        net: The network.
        params: Its parameters.
        stats: The pool: some 30 times as many draws as are wanted.
        x: Unlabelled inputs like the queries to come. Several hundred rows do well.
        num_samples: How many draws to keep.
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
    if num_rows > _MAX_ELEMENTS:
        rows = np.sort(np.random.default_rng(0).choice(num_rows, _MAX_ELEMENTS, replace=False))
        x = take_rows(x, rows)
    thinned, is_finite = _thin(net, options, num_samples, as_query(params, stats, x, mesh))
    if is_concrete(is_finite) and not is_finite:
        raise ValueError("Some outputs on x are NaN. Drop the rows of x that are not finite.")
    return thinned


@jit_passes(static_argnums=(0, 1, 2))
def _thin(
    net: Network, options: Options, count: int, query: Query
) -> tuple[Stats, Bool[Array, ""]]:
    """The chosen draws, and whether the outputs were free of NaN."""
    passes = Passes(net, query, options)
    size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(passes.row))
    kept = min(size, _MAX_ELEMENTS // passes.num_rows)
    element_bytes = _COPIES * jax.dtypes.canonicalize_dtype(float).itemsize
    check_working_size(
        passes.num_draws * passes.num_rows * kept * element_bytes,
        _MAX_POOL_BYTES,
        options.budget,
        f"Thinning a pool of {passes.num_draws:,} draws",
        "Pass fewer draws in stats",
    )
    rng = np.random.default_rng(0)
    elements = np.stack([rng.choice(size, kept, replace=False) for _ in range(passes.num_rows)])

    def select(outputs: Samples, elements: Int[Array, "N E"]) -> Array:
        flat = jnp.concatenate([y.reshape(*y.shape[:2], -1) for y in jax.tree.leaves(outputs)], -1)
        return jnp.take_along_axis(flat, elements[None], -1).astype(float)

    outputs = jax.lax.stop_gradient(passes.stack(select, jnp.asarray(elements)))
    is_finite = ~jnp.isnan(outputs).any()
    chosen = _herd(_features(outputs.reshape(len(outputs), -1)), count)
    thinned = take_rows(unsharded(query.stats), chosen)
    thinned = jax.tree.map(lambda leaf: jnp.where(is_finite, leaf, jnp.nan), thinned)
    return thinned, is_finite


def _features(outputs: Float[Array, "T E"]) -> Float[Array, "T F"]:
    """A subset's mean feature is its error in each mean and each standard deviation, in stds."""
    outputs = jnp.where(jnp.isfinite(outputs).all(0, keepdims=True), outputs, 0)  # Masked logits.
    outputs /= binary_unit(jnp.abs(outputs).max(0, keepdims=True))
    moments = Moments.of(outputs, None)
    varies = (moments.var > 0)[None]
    z = (outputs - moments.mean[None]) / jnp.sqrt(jnp.where(varies, moments.var[None], 1))
    return jnp.concatenate([z / 4, jnp.where(varies, z**2 - 1, 0) / 2], axis=1)


def _herd(features: Float[Array, "T F"], count: int) -> Int[Array, " count"]:
    """Rows whose sum is near 0. One sweep fills each place greedily, and later ones refill it."""
    pool = len(features)
    norms = (features**2).sum(1)

    def refill(step: Array, chosen: Array) -> Array:
        others = chosen.at[step % count].set(pool)  # `pool` marks an empty place.
        total = features.at[others].get(mode="fill", fill_value=0).sum(0)
        costs = norms + 2 * jnp.matmul(features, total, precision="highest")
        best = costs.at[others].set(jnp.inf, mode="drop").argmin()
        return others.at[step % count].set(best)

    return jnp.sort(jax.lax.fori_loop(0, _SWEEPS * count, refill, jnp.full(count, pool, int)))

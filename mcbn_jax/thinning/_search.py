"""The search that both ways to thin share, and the limit on its memory."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mcbn_jax._checks.limits import check_working_size

MAX_ELEMENTS = 4096
_SWEEPS = 4
_COPIES = 5  # Of each element that is looked at, while its features are made.
_MAX_POOL_BYTES = 2**31


class Choice(NamedTuple):
    """The chosen draws' places in the pool, and whether the outputs were free of NaN."""

    draws: Int[Array, " count"]
    is_finite: Bool[Array, ""]


def check_pool(num_draws: int, num_elements: int, budget: int) -> None:
    element_bytes = _COPIES * jax.dtypes.canonicalize_dtype(float).itemsize
    check_working_size(
        num_draws * num_elements * element_bytes,
        _MAX_POOL_BYTES,
        budget,
        f"Thinning a pool of {num_draws:,} draws",
        "Pass fewer draws in stats",
    )


def exchange(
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

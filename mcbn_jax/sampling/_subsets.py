"""Uniform subsets of the rows, at a cost that does not depend on how many rows there are."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, UInt32

_TRIES = 4


def _below(key: PRNGKeyArray, bounds: UInt32[Array, " M"]) -> Int[Array, " M"]:
    """Uniform integers under `bounds`. A plain remainder would favour low rows of a large set."""
    words = jax.random.bits(key, (_TRIES, len(bounds)), jnp.uint32)
    unfair = -bounds % bounds  # 2**32 mod bounds
    word = words[0]
    for other in words[1:]:
        word = jnp.where(word < unfair, other, word)
    return (word % bounds).astype(jnp.int32)


def subset(key: PRNGKeyArray, num_rows: Int[Array, ""] | int, size: int) -> Int[Array, " size"]:
    """`size` distinct rows in increasing order, by Floyd's algorithm with its steps run at once.

    Step j proposes a row from 0 to `first + j`, and takes `first + j` if the proposal is taken
    already. That is so if an earlier step proposed it too, or if it is `first + i` for an earlier
    step i that fell back in its turn. Such chains are followed by pointer doubling.
    """
    steps, first = jnp.arange(size, dtype=jnp.int32), jnp.int32(num_rows - size)
    proposals = _below(key, (first + steps + 1).astype(jnp.uint32))
    ordered, order = jax.lax.sort_key_val(proposals, steps, is_stable=True)
    falls_back = jnp.zeros(size, bool).at[order[1:]].set(ordered[1:] == ordered[:-1])
    earlier = jnp.where(proposals >= first, proposals - first, steps)
    falls_back, _ = jax.lax.fori_loop(
        0,
        size.bit_length(),
        lambda _, s: (s[0] | s[0][s[1]], s[1][s[1]]),
        (falls_back, earlier),
    )
    return jnp.sort(jnp.where(falls_back, first + steps, proposals))


@functools.partial(jax.jit, static_argnums=(2, 3))
def subsets(key: PRNGKeyArray, num_rows: int, size: int, count: int) -> Int[Array, "count size"]:
    """Subset t depends only on the key and t."""
    return jax.vmap(lambda t: subset(jax.random.fold_in(key, t), num_rows, size))(jnp.arange(count))

"""Uniform subsets of the rows, at a cost that does not depend on how many rows there are.

Floyd's algorithm draws M of N rows in M steps. Step j proposes a row from 0 to `N - M + j`. If that
row is taken already it *falls back* on `N - M + j` itself, which no earlier step could reach.
Here all steps run at once: only which of them fall back has to be worked out.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray, UInt32

from mcbn_jax._base.programs import quick_jit
from mcbn_jax._engine.loops import map_tiles
from mcbn_jax._engine.tiling import MIB

WORKING_BYTES_PER_ROW = 64  # What choosing one row of a subset takes, at most.
_MAX_WORKING_BYTES = 64 * MIB
_TRIES = 4  # Random words for each integer. Each is unusable with a chance below rows / 2**32.


@quick_jit(2, 3, level=1)
def subsets(key: PRNGKeyArray, num_rows: int, size: int, count: int) -> Int[Array, "count size"]:
    """`count` subsets, each in increasing order. Subset t depends only on the key and t."""

    def draw(t: Int[Array, ""]) -> Int[Array, " size"]:
        return _subset(jax.random.fold_in(key, t), num_rows, size)

    at_once = max(1, _MAX_WORKING_BYTES // (size * WORKING_BYTES_PER_ROW))
    return map_tiles(jax.vmap(draw), jnp.arange(count), at_once)


def _subset(key: PRNGKeyArray, num_rows: int, size: int) -> Int[Array, " size"]:
    steps = jnp.arange(size, dtype=jnp.int32)
    first_fallback = jnp.int32(num_rows - size)
    fallbacks = first_fallback + steps
    proposals = _uniform_below(key, (fallbacks + 1).astype(jnp.uint32))
    # A proposal is taken if an earlier step proposed it too, or if it is the fallback of an earlier
    # step that fell back in its turn. A step that proposes no fallback depends on itself alone.
    depends_on = jnp.where(proposals >= first_fallback, proposals - first_fallback, steps)
    falls_back = _any_along_chains(_is_repeat(proposals), depends_on)
    return jnp.sort(jnp.where(falls_back, fallbacks, proposals))


def _uniform_below(key: PRNGKeyArray, bounds: UInt32[Array, " M"]) -> Int[Array, " M"]:
    """Uniform integers under `bounds`. A plain remainder would favour low rows of a large set."""
    word, *spares = jax.random.bits(key, (_TRIES, len(bounds)), jnp.uint32)
    surplus = -bounds % bounds  # 2**32 mod bounds: the words that would tip the balance.
    for spare in spares:
        word = jnp.where(word < surplus, spare, word)
    return (word % bounds).astype(jnp.int32)


def _is_repeat(values: Int[Array, " M"]) -> Bool[Array, " M"]:
    """Whether each value also stands at an earlier position."""
    positions = jnp.arange(len(values), dtype=jnp.int32)
    ordered, order = jax.lax.sort_key_val(values, positions, is_stable=True)
    return jnp.zeros(len(values), bool).at[order[1:]].set(ordered[1:] == ordered[:-1])


def _any_along_chains(flags: Bool[Array, " M"], links: Int[Array, " M"]) -> Bool[Array, " M"]:
    """Whether a flag is set at i, at `links[i]`, at `links[links[i]]` and so on."""

    def double_the_reach(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        flags, links = state
        return flags | flags[links], links[links]

    flags, _ = jax.lax.fori_loop(0, len(flags).bit_length(), double_the_reach, (flags, links))
    return flags

"""Telling weights apart inside a compiled call, for far less than the cost of a pass."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, UInt32

from mcbn_jax._base.pytrees import unsharded
from mcbn_jax._base.types import Params

_VALUES = 64  # Of each array, evenly spaced. Training changes nearly all of them.

OTHER_WEIGHTS = (
    "monitor was fitted for other weights than params, under which the usual statistics differ. "
    "Pass the params that it was fitted with, or call `shift.fit` again with these."
)


@jax.jit
def checksum(params: Params) -> UInt32[Array, ""]:
    """Exact on any hardware. Like a file's fingerprint, it leaves out random state."""
    samples = [jnp.zeros(1, jnp.float32)]
    for leaf in jax.tree.leaves(unsharded(params)):
        if not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) and leaf.dtype != jnp.uint32:
            stride = (leaf.size // _VALUES) | 1  # An even one might stay in one column.
            samples.append(leaf.reshape(-1)[::stride].real.astype(jnp.float32))
    bits = jax.lax.bitcast_convert_type(jnp.concatenate(samples), jnp.uint32)
    odd_factors = 2 * jnp.arange(len(bits), dtype=jnp.uint32) + 1
    # Without the shift, an even number of flipped signs would cancel.
    return ((bits ^ (bits >> 16)) * odd_factors).sum(dtype=jnp.uint32)

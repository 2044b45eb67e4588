"""Seeing that a loader yields batches, and not single rows.

A model may well accept one row: it takes the features for rows of a scalar, or an image's lines for
rows. Its statistics then mean nothing. It shows when the number of rows changes.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mcbn_jax._base.pytrees import shapes
from mcbn_jax._base.types import Inputs, Params
from mcbn_jax._checks.errors import ModelError, RowAxisError
from mcbn_jax._checks.inputs import CUT_INTO_BATCHES
from mcbn_jax._checks.stats import as_stats
from mcbn_jax._engine.probe import probe
from mcbn_jax.network import Network, Stats


def check_row_axis(net: Network, params: Params, batch: Inputs) -> None:
    try:
        _probe.eval_shape(net, params, batch)
    except RowAxisError as error:
        raise ValueError(
            f"batches yields shape {shapes(batch)}, which the model takes as one row and not as a "
            f"batch of rows. {CUT_INTO_BATCHES}"
        ) from error
    except ModelError:
        pass  # It is not about the rows, and predicting will raise it.


@functools.partial(jax.jit, static_argnums=0)
def _probe(net: Network, params: Params, batch: Inputs) -> None:
    """Raises if `apply` takes this batch, but not its first axis as rows. `jit` keeps the trace."""
    stats = as_stats(net.batch_stats(params, batch))

    def main_output(params: Params, stats: Stats, x: Inputs) -> Array:
        """The largest, since an auxiliary output need not have rows."""
        return max(jax.tree.leaves(net.apply(params, stats, x)), key=jnp.size)

    try:
        main_output(params, stats, batch)
    except Exception:
        return  # `apply` may take other inputs than `batch_stats` does. Then it tells nothing.
    one_draw = jax.tree.map(lambda leaf: leaf[None], stats)
    probe(Network(lambda *_: stats, main_output), params, one_draw, batch)

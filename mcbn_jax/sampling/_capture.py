"""The statistics of many batches, in one compiled call."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from mcbn_jax._base.pytrees import is_concrete, length
from mcbn_jax._checks.errors import explained
from mcbn_jax._checks.stats import as_stats
from mcbn_jax._engine import devices, memory, tiling
from mcbn_jax._engine.passes import Options
from mcbn_jax._engine.program import Program
from mcbn_jax.network import Network, Stats


def _one_batch(net: Network, params: Any, batch: Any) -> Stats:
    stats = as_stats(net.batch_stats(params, batch), "The result of batch_stats")
    return jax.tree.map(lambda s: s.astype(jnp.promote_types(s.dtype, jnp.float32)), stats)


_cached_batch = jax.jit(_one_batch, static_argnums=0)


def check_model(net: Network, params: Any, data: Any, name: str, batch_size: Any) -> None:
    """Raises whatever is wrong with the model, or with the rows of `data` as its input.

    That comes ahead of any complaint about `batch_size`, which may be anything here.
    """
    rows = max(int(batch_size), 2) if isinstance(batch_size, int | np.integer) else 2

    def abstract(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            (rows, *leaf.shape[1:]), jax.dtypes.canonicalize_dtype(leaf.dtype)
        )

    with explained(name, data):
        _cached_batch.eval_shape(net, params, jax.tree.map(abstract, data))


@functools.partial(jax.jit, static_argnums=(0, 1))
def capture(
    net: Network, options: Options, params: Any, batches: Any, data: Any = None
) -> tuple[Stats, Bool[Array, "T M"]]:
    """Each batch's statistics, and which of its rows are finite.

    `batches` has shape [T, M, ...], or with `data` holds [T, M] indices into it.
    """
    platform = devices.platform_of(options.mesh)

    def run(batches: Any, shared: Any) -> Any:
        params, data = shared

        def one(batch: Any) -> Any:
            rows = batch if data is None else jax.tree.map(lambda leaf: leaf[batch], data)
            finite = [jnp.isfinite(v).reshape(len(v), -1).all(1) for v in jax.tree.leaves(rows)]
            return _one_batch(net, params, rows), functools.reduce(jnp.logical_and, finite)

        # One batch keeps a CPU busy, and a loop gives each draw the same bits whatever T is.
        size = 1
        if platform != "cpu":
            first = jax.tree.map(lambda leaf: leaf[0], batches)
            program = Program(lambda _, batch: one(batch), jnp.zeros(()), first)
            per_batch = 2 * memory.peak_bytes(program.steps, program.outputs) + 1
            budget = tiling.budget_for(options.memory_budget, platform)
            size = tiling.even(length(batches), budget // per_batch)
        return tiling.map_tiles(jax.vmap(one), batches, size)

    batches, params, data = devices.unsharded((batches, params, data))
    result: tuple[Stats, Array] = devices.spread_map(run, options.mesh, batches, (params, data))
    return result


def check_finite(stats: Stats) -> None:
    if is_concrete(stats):
        for path, layer in stats.items():
            if not (np.isfinite(np.asarray(layer.mean)) & np.isfinite(np.asarray(layer.var))).all():
                raise ValueError(
                    f"The statistics of layer {path!r} are not finite, though the rows drawn are. "
                    "Check params for NaN, scale inputs that overflow, and see that no mask "
                    "leaves a batch empty."
                )

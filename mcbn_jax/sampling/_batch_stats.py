"""The statistics of many batches, in one compiled call, and the checks around it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from mcbn_jax._base.pytrees import (
    abstract_rows,
    is_concrete,
    length,
    num_bytes,
    take_rows,
    unsharded,
)
from mcbn_jax._base.types import Inputs, Params, PyTree
from mcbn_jax._checks.errors import Trial, explained
from mcbn_jax._checks.limits import MAX_INDEX
from mcbn_jax._checks.stats import as_stats
from mcbn_jax._engine.devices import Options, spread_map
from mcbn_jax._engine.loops import map_tiles
from mcbn_jax._engine.staging import Program, flatten, peak_bytes, with_fixed_work_done
from mcbn_jax._engine.tiling import tile_size
from mcbn_jax.network import Network, Stats

NO_VARIANCE = "A single row has no variance; use the batch size of training."
NO_DRAWS = "It is the number of draws; 100 is a fair start."
# XLA's buffers can take twice the estimate of `peak_bytes`.
_HEADROOM = 2


class Drawn(NamedTuple):
    """Each batch's statistics, and which of its rows are finite."""

    stats: Stats
    finite_rows: Bool[Array, "T M"]


class _Source(NamedTuple):
    """What every device needs whole. `data` is None where the batches hold their own rows."""

    params: Params
    data: Inputs | None


def stats_of_batch(net: Network, params: Params, batch: Inputs) -> Stats:
    stats = as_stats(net.batch_stats(params, batch), "The result of batch_stats")
    return jax.tree.map(lambda s: s.astype(jnp.promote_types(s.dtype, jnp.float32)), stats)


jitted_stats_of_batch = jax.jit(stats_of_batch, static_argnums=0)


def check_model(net: Network, params: Params, data: Inputs, name: str, batch_size: object) -> int:
    """Raises whatever is wrong with the model, or with the rows of `data` as its input.

    That comes ahead of any complaint about `batch_size`, which may be anything here.

    Returns:
        The bytes of one draw.
    """
    rows = int(batch_size) if isinstance(batch_size, int | np.integer) else 2
    if not 2 <= rows <= MAX_INDEX:
        rows = 2

    def trace(params: Params, data: Inputs) -> Stats:
        return jitted_stats_of_batch.eval_shape(net, params, abstract_rows(data, rows))

    with explained(name, data, Trial(trace, params)):
        return num_bytes(trace(params, data))


@functools.partial(jax.jit, static_argnums=(0, 1))
def stats_of_batches(
    net: Network, options: Options, params: Params, batches: PyTree, data: Inputs | None = None
) -> Drawn:
    """`batches` has shape [T, M, ...], or with `data` holds [T, M] indices into its rows."""

    def on_device(batches: PyTree, source: _Source) -> Drawn:
        def one_draw(batch: PyTree) -> Drawn:
            if source.data is not None:
                batch = take_rows(source.data, batch)
            finite_rows = are_finite(batch)
            return Drawn(stats_of_batch(net, source.params, batch), finite_rows)

        first = take_rows(batches, 0)
        program = flatten(lambda _, batch: one_draw(batch), None, first, keeps_remat=True)
        size = _batches_at_once(program, length(batches), options)
        return map_tiles(jax.vmap(with_fixed_work_done(program) or one_draw), batches, size)

    source = unsharded(_Source(params, data))
    return spread_map(on_device, options.mesh, unsharded(batches), source)


def are_finite(batch: Inputs) -> Bool[Array, " M"]:
    finite = [jnp.isfinite(leaf).reshape(len(leaf), -1).all(1) for leaf in jax.tree.leaves(batch)]
    return functools.reduce(jnp.logical_and, finite)


def _batches_at_once(one_draw: Program, num_batches: int, options: Options) -> int:
    if options.platform == "cpu":
        return 1  # One batch keeps a CPU busy, and a draw then has the same bits whatever T is.
    bytes_per_batch = _HEADROOM * peak_bytes(one_draw.steps, one_draw.outputs)
    return tile_size(num_batches, options.budget // (bytes_per_batch + 1))


def not_finite(row: str) -> ValueError:
    return ValueError(
        f"{row} is not finite: it holds a NaN or an infinity, which would spoil the statistics of "
        "its whole batch. Drop or impute such rows, as in training."
    )


def check_finite(stats: Stats) -> None:
    if not is_concrete(stats):
        return
    for path, layer in stats.items():
        if not all(np.isfinite(np.asarray(part)).all() for part in layer):
            raise ValueError(
                f"The statistics of layer {path!r} are not finite, though the rows drawn are. "
                "Check params for NaN, scale inputs that overflow, and see that no mask "
                "leaves a batch empty."
            )

"""Draws from the batches of a data loader."""

import itertools
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from mcbn_jax._base.pytrees import copy_host_arrays, is_concrete, joined, shapes
from mcbn_jax._base.types import Inputs, Params, PyTree
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.inputs import as_rows, check_batches
from mcbn_jax._checks.settings import as_count
from mcbn_jax._engine.devices import placed
from mcbn_jax._engine.options import as_options
from mcbn_jax.network import Network, Stats
from mcbn_jax.sampling._batch_stats import (
    NO_DRAWS,
    NO_VARIANCE,
    check_finite,
    check_model,
    not_finite,
    stats_of_batches,
)
from mcbn_jax.sampling._row_axis import check_row_axis


def collect_stats(
    net: Network,
    params: Params,
    batches: Iterable[Inputs],
    *,
    num_samples: int | None = None,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
) -> Stats:
    """The statistics of the batches that a data loader yields, one draw for each.

    Args:
        net: The network.
        params: Its parameters.
        batches: Shuffled batches of training inputs, without targets. A shorter last batch is
            skipped, and any other change of size is refused.
        num_samples: How many batches to take. By default all, so an endless loader needs it.
        mesh: Devices to spread the draws over. One batch is never split.
        memory_budget: It never binds here, as each device holds one batch at a time.

    Examples:
        >>> loader = (x_train[i : i + 30] for i in range(0, 100, 30))
        >>> mcbn.collect_stats(net, params, loader)["norm_0"].mean.shape
        (3, 50)
    """
    check_network(net)
    options = as_options(mesh, memory_budget)
    check_batches(batches)
    if num_samples is not None:
        num_samples = as_count(num_samples, "num_samples", 1, NO_DRAWS)
    full = itertools.islice(_full_batches(net, params, batches), num_samples)
    params = placed(params, mesh)

    parts: list[Stats] = []
    count = 0
    while group := list(itertools.islice(full, options.num_devices)):
        drawn = stats_of_batches(net, options, params, _stacked(group, options.num_devices))
        if is_concrete(drawn.finite_rows) and not np.asarray(drawn.finite_rows).all():
            batch, row = np.argwhere(~np.asarray(drawn.finite_rows))[0]
            raise not_finite(f"Row {row} of batch {count + batch} in batches")
        parts.append(drawn.stats)
        count += len(group)

    if not count:
        raise ValueError("batches is empty, so there are no draws. Was the iterator used up?")
    if num_samples and count < num_samples:
        raise ValueError(
            f"num_samples is {num_samples}, but batches held only {count} full batches. Lower "
            "num_samples, or chain several shuffled epochs."
        )
    stats = joined(parts, count)
    check_finite(stats)
    return stats


def _stacked(group: list[Inputs], size: int) -> PyTree:
    """`size` batches on a new leading axis. The last is repeated if there are too few."""
    padded = group + group[-1:] * (size - len(group))
    if is_concrete(group):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *padded)
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *padded)


def _full_batches(net: Network, params: Params, batches: Iterable[Inputs]) -> Iterator[Inputs]:
    """The batches, checked to have the size of the first. A shorter last one is left out."""
    iterator = iter(batches)
    size = None
    for i, given in enumerate(iterator):
        batch, num_rows = as_rows(given, "batches")
        if size is None:
            check_model(net, params, batch, "batches", num_rows)
            size = as_count(num_rows, "The batch size of batches", 2, NO_VARIANCE)
            check_row_axis(net, params, batch)
        if num_rows < size and next(iterator, None) is None:
            return
        if num_rows != size:
            raise ValueError(
                f"Batch {i} of batches has shape {shapes(batch)}, but the first had {size} rows. "
                "The batch size sets the spread, so only a last batch may be shorter. Have the "
                "loader drop each epoch's remainder."
            )
        yield copy_host_arrays(batch)

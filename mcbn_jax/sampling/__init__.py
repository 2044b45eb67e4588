"""Drawing the statistics of training mini-batches."""

import itertools
import mmap
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from mcbn_jax._base.pytrees import is_concrete, joined, shapes
from mcbn_jax._checks.inputs import as_rows
from mcbn_jax._checks.settings import as_count, as_key
from mcbn_jax._engine import devices, tiling
from mcbn_jax._engine.passes import as_options
from mcbn_jax.kernel import predict
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.network import Network, Stats
from mcbn_jax.sampling._capture import capture, check_finite, check_model
from mcbn_jax.sampling._subsets import subsets

_MAX_TRACED_MAP_BYTES = 64 * tiling.MIB
_NO_VARIANCE = "A single row has no variance; use the batch size of training."
_NO_DRAWS = "It is the number of draws; 100 is a fair start."


def sample_stats(
    key: PRNGKeyArray,
    net: Network,
    params: Any,
    data: Any,
    *,
    batch_size: int,
    num_samples: int,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
) -> Stats:
    """Draws the statistics of random mini-batches: `stats[t] = batch_stats(params, data[B_t])`.

    Each `B_t` is a uniform subset of the rows, and depends only on `key` and t. The cost follows
    `num_samples * batch_size`, not the number of rows. The result is differentiable in `params`.

    Args:
        key: A random key.
        net: The network.
        params: Its parameters.
        data: The training inputs, in any form that `predict` takes. An eager call gathers host
            data, such as a memory map, on the host. A traced call converts it whole.
        batch_size: The size used in training; per device, if statistics were not synchronized.
        num_samples: T, the number of draws.
        mesh: Devices to spread the draws over. One batch is never split.
        memory_budget: Bytes of batches to hold at once, with the default of `predict`.

    Examples:
        >>> key = jax.random.key(0)
        >>> stats = mcbn.sample_stats(key, net, params, x_train, batch_size=32, num_samples=100)
        >>> stats["norm_0"].mean.shape
        (100, 50)
    """
    key, options = as_key(key), as_options(net, mesh, memory_budget)
    data, num_rows = as_rows(data, "data")
    check_model(net, params, data, "data", batch_size)
    batch_size = as_count(batch_size, "batch_size", 2, _NO_VARIANCE)
    num_samples = as_count(num_samples, "num_samples", 1, _NO_DRAWS)
    if batch_size > num_rows:
        raise ValueError(
            f"batch_size is {batch_size}, but data has only {num_rows} rows, and a batch is drawn "
            "without replacement. Lower batch_size or pass more rows."
        )
    if num_rows >= 2**31:
        raise ValueError("data has over 2**31 rows. Pass batches of it to `collect_stats`.")
    rows, params = subsets(key, num_rows, batch_size, num_samples), devices.placed(params, mesh)

    leaves = jax.tree.leaves(data)
    if is_concrete(rows, data) and any(isinstance(leaf, np.ndarray) for leaf in leaves):
        batch_bytes = sum(leaf.nbytes for leaf in leaves) // num_rows * batch_size + 1
        budget = tiling.budget_for(options.memory_budget, devices.platform_of(mesh))
        size = tiling.even(num_samples, max(budget // 2 // batch_bytes, mesh.size if mesh else 1))
        parts: list[Any] = []
        for start in range(0, num_samples, size):
            chunk = np.asarray(rows).take(range(start, start + size), axis=0, mode="clip")
            batches = jax.tree.map(lambda leaf: leaf[chunk], data)  # noqa: B023
            jax.block_until_ready(parts[-1:])  # Or queued chunks would pile up in memory.
            parts.append(capture(net, options, params, devices.placed(batches, mesh)))
        stats, finite = joined(parts, num_samples)
    else:
        _refuse_large_maps(leaves)
        stats, finite = capture(net, options, params, *devices.placed((rows, data), mesh))

    if is_concrete(finite, rows) and not np.asarray(finite).all():
        raise _not_finite(f"Row {np.asarray(rows)[~np.asarray(finite)].min()} of data")
    check_finite(stats)
    return dict(stats)


def _refuse_large_maps(leaves: list[Any]) -> None:
    for leaf in leaves:
        base = leaf
        while isinstance(base, np.ndarray):
            base = base.base
        if isinstance(base, mmap.mmap) and leaf.nbytes > _MAX_TRACED_MAP_BYTES:
            raise ValueError(
                f"data is a memory map of {leaf.nbytes / tiling.MIB:,.0f} MiB, which a traced "
                "call would load whole. Call sample_stats outside jit and pass the stats in."
            )


def _not_finite(row: str) -> ValueError:
    return ValueError(
        f"{row} is not finite: it holds a NaN or an infinity, which would spoil the statistics of "
        "its whole batch. Drop or impute such rows, as in training."
    )


def collect_stats(
    net: Network,
    params: Any,
    batches: Iterable[Any],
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
        memory_budget: As in `sample_stats`.

    Examples:
        >>> loader = (x_train[i : i + 30] for i in range(0, 100, 30))
        >>> mcbn.collect_stats(net, params, loader)["norm_0"].mean.shape
        (3, 50)
    """
    options = as_options(net, mesh, memory_budget)
    if num_samples is not None:
        num_samples = as_count(num_samples, "num_samples", 1, _NO_DRAWS)
    full = itertools.islice(_full_batches(net, params, batches), num_samples)
    params, width = devices.placed(params, mesh), mesh.size if mesh else 1
    parts, count = [], 0
    while group := list(itertools.islice(full, width)):
        stack: Any = np.stack if is_concrete(group) else jnp.stack
        padded = group + group[-1:] * (width - len(group))
        stats, finite = capture(net, options, params, jax.tree.map(lambda *v: stack(v), *padded))  # noqa: B023
        if is_concrete(finite) and not np.asarray(finite).all():
            batch, row = np.argwhere(~np.asarray(finite))[0]
            raise _not_finite(f"Row {row} of batch {count + batch} in batches")
        parts.append(stats)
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
    return dict(stats)


def _full_batches(net: Network, params: Any, batches: Iterable[Any]) -> Iterator[Any]:
    iterator, size = iter(batches), None
    for i, batch in enumerate(iterator):
        batch, num_rows = as_rows(batch, "batches")
        if size is None:
            check_model(net, params, batch, "batches", num_rows)
            size = as_count(num_rows, "The batch size of batches", 2, _NO_VARIANCE)
        if num_rows < size and next(iterator, None) is None:
            return
        if num_rows != size:
            raise ValueError(
                f"Batch {i} of batches has shape {shapes(batch)}, but the first had {size} rows. "
                "The batch size sets the spread, so only a last batch may be shorter. Have the "
                "loader drop each epoch's remainder."
            )
        # A loader may fill the same buffer again.
        yield jax.tree.map(
            lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, batch
        )


def sample_and_predict(
    key: PRNGKeyArray,
    net: Network,
    params: Any,
    data: Any,
    x: Any,
    likelihood: Likelihood,
    *,
    batch_size: int,
    num_samples: int,
    full_cov: bool = False,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
) -> Any:
    """Algorithm 1 of Teye et al. (2018): `sample_stats`, then `predict`.

    For more than one query, call the two yourself and keep the statistics.
    """
    shared: dict[str, Any] = {"mesh": mesh, "memory_budget": memory_budget}
    stats = sample_stats(
        key, net, params, data, batch_size=batch_size, num_samples=num_samples, **shared
    )
    return predict(net, params, stats, x, likelihood, full_cov=full_cov, **shared)

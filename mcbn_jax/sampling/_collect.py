"""Draws from the batches of a data loader."""

import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool

from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import is_concrete, length, num_bytes, shapes, unsharded
from mcbn_jax._base.types import AnyArray, Inputs, Params, PyTree
from mcbn_jax._checks.errors import check_network, suspecting_rows
from mcbn_jax._checks.limits import MAX_INDEX, MAX_RESULT_BYTES, check_result_size
from mcbn_jax._checks.settings import as_count
from mcbn_jax._data.chunks import joined
from mcbn_jax._data.loaders import CUT_INTO_BATCHES, MAX_UNCOUNTED_BATCHES, check_batches
from mcbn_jax._engine.devices import Options, as_options, placed
from mcbn_jax._engine.diagnose import reader_for, takes_as_one_row
from mcbn_jax.network import Network, Stats
from mcbn_jax.sampling._batch_stats import (
    NO_DRAWS,
    NO_VARIANCE,
    check_finite,
    check_model,
    not_finite,
    stats_of_batches,
)
from mcbn_jax.sampling._disagreement import Batches, warn_of_disagreement

# Draws are joined in blocks as they come, since a small array takes more memory than its values.
_PARTS_PER_BLOCK = 256


class _Started(NamedTuple):
    """Batches that the devices may still be working on. `first` is the number of the first."""

    first: int
    finite_rows: Bool[Array, "T M"]

    def check(self) -> None:
        """Waits for them, and refuses a row that is not finite."""
        if is_concrete(self.finite_rows) and not np.asarray(self.finite_rows).all():
            batch, row = np.argwhere(~np.asarray(self.finite_rows))[0]
            raise not_finite(f"Row {row} of batch {self.first + batch} in batches")


def collect_stats(
    net: Network,
    params: Params,
    batches: Iterable[Inputs],
    *,
    num_samples: int | None = None,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
    max_result_bytes: int = MAX_RESULT_BYTES,
) -> Stats:
    """The statistics of the batches that a data loader yields, one draw for each.

    It loads the next batch while it computes, and a batch on the model's device stays there. An
    eager call warns as `sample_stats` does, and also of a loader that seems to be sorted.

    Args:
        net: The network.
        params: Its parameters.
        batches: Shuffled batches of training inputs, or of `(inputs, targets)`. A shorter last
            batch is skipped, and any other change of size is refused. An array counts as a stack of
            batches, [T, M, ...]; for an array of rows use `sample_stats`.
        num_samples: How many batches to take. By default all, but a loader without a length is
            taken for endless, and refused, after 100,000.
        mesh: Devices to spread the draws over. One batch is never split.
        memory_budget: It never binds here, as each device works on one batch at a time.
        max_result_bytes: Larger draws are refused, after the first batch if their number is
            known. By default 2 GiB.

    Returns:
        The draws, as from `sample_stats`.

    Examples:
        >>> loader = (x_train[i : i + 30] for i in range(0, 100, 30))
        >>> mcbn.collect_stats(net, params, loader)["norm_0"].mean.shape
        (3, 50)
    """
    check_network(net)
    options = as_options(mesh, memory_budget)
    check_batches(batches)
    if num_samples is not None:
        num_samples = as_count(num_samples, "num_samples", 1, NO_DRAWS, maximum=MAX_INDEX)
    limit = as_count(max_result_bytes, "max_result_bytes")
    expected = num_samples or _fewest_draws(batches)
    if num_samples is None and isinstance(batches, itertools.cycle):
        raise _endless("batches is a cycle")
    full = itertools.islice(_full_batches(net, params, batches), num_samples)
    params = placed(params, mesh)

    blocks: list[Stats] = []
    parts: list[Stats] = []
    count = 0
    stacker = _Stacker.beside(params, options)
    started: _Started | None = None
    while group := list(itertools.islice(full, options.num_devices)):
        drawn = stats_of_batches(net, options, params, stacker.stacked(group))
        if started:  # Checking one step behind keeps the devices busy, and their queue short.
            started.check()
        started = _Started(count, drawn.finite_rows)
        parts.append(drawn.stats)
        last_batch = group[-1]
        count += len(group)
        _check_size(drawn.stats, max(count, expected or 0), limit)
        if expected is None and count > MAX_UNCOUNTED_BATCHES:
            raise _endless(f"batches has yielded over {MAX_UNCOUNTED_BATCHES:,} batches")
        if len(parts) == _PARTS_PER_BLOCK:
            blocks.append(joined(parts, sum(map(length, parts))))
            parts = []

    if started is None:
        raise ValueError("batches is empty, so there are no draws. Was the iterator used up?")
    started.check()
    if num_samples and count < num_samples:
        raise ValueError(
            f"num_samples is {num_samples}, but batches held only {count} full batches. Lower "
            "num_samples, or chain several shuffled epochs."
        )
    stats = jax.device_put(joined(blocks + parts, count))
    check_finite(stats)
    warn_of_disagreement(net, params, last_batch, stats, Batches(length(last_batch), num_rows=None))
    return stats


def _fewest_draws(batches: Iterable[Inputs]) -> int | None:
    """By the loader's length, if it has one. Its last batch may be skipped."""
    try:
        return len(batches) - 1 if isinstance(batches, Sized) else None
    except TypeError:  # A loader's `__len__` may raise, if its source has none.
        return None


def _check_size(some_draws: Stats, num_draws: int, limit: int) -> None:
    check_result_size(
        num_draws * num_bytes(some_draws) // length(some_draws),
        limit,
        f"{num_draws:,} draws from batches",
        "Pass a smaller num_samples",
    )


def _endless(symptom: str) -> ValueError:
    return ValueError(f"{symptom}, and may never end. Pass num_samples to say how many to take.")


def _full_batches(net: Network, params: Params, batches: Iterable[Inputs]) -> Iterator[Inputs]:
    """The batches, checked to have the size of the first. A shorter last one is left out."""
    iterator = (data.x for data in reader_for(net, params).batches(batches, "batches"))
    size = None
    for i, batch in enumerate(iterator):
        num_rows = length(batch)
        if size is None:
            with suspecting_rows(batches, batch):
                check_model(net, params, batch, "batches", num_rows)
            size = as_count(num_rows, "The batch size of batches", 2, NO_VARIANCE)
            if takes_as_one_row(net, params, batch):
                raise ValueError(
                    f"batches yields shape {shapes(batch)}, which the model takes as one row and "
                    f"not as a batch of rows. {CUT_INTO_BATCHES}"
                )
        if num_rows < size and next(iterator, None) is None:
            return
        if num_rows != size:
            raise ValueError(
                f"Batch {i} of batches has shape {shapes(batch)}, but the first had {size} rows. "
                "The batch size sets the spread, so only a last batch may be shorter. Have the "
                "loader drop each epoch's remainder."
            )
        yield batch


class _Stacker(NamedTuple):
    """Stacks batches for `stats_of_batches`.

    Attributes:
        options: Those of the call.
        devices: Those that hold the weights, or the first device if none does.
    """

    options: Options
    devices: set[jax.Device]

    @classmethod
    def beside(cls, params: Params, options: Options) -> Self:
        arrays = [leaf for leaf in jax.tree.leaves(params) if isinstance(leaf, jax.Array)]
        devices = {device for leaf in arrays if is_concrete(leaf) for device in leaf.devices()}
        return cls(options, devices or {jax.local_devices()[0]})

    def stacked(self, group: list[Inputs]) -> PyTree:
        """A batch for each device, on a new leading axis. The last is repeated if they are few."""
        padded = group + group[-1:] * (self.options.num_devices - len(group))
        return jax.tree.map(lambda *leaves: self._stack(leaves), *padded)

    def _stack(self, arrays: tuple[AnyArray, ...]) -> AnyArray:
        if not is_concrete(arrays):
            return jnp.stack(arrays)
        if all(map(self._can_stay, arrays)):
            return _stack_on_device(placed(arrays, self.options.mesh))
        return np.stack(arrays)

    def _can_stay(self, array: AnyArray) -> bool:
        """Without a mesh, `jit` would refuse an array that is tied to devices other than these."""
        if not isinstance(array, jax.Array):
            return False
        has_mesh = self.options.mesh is not None
        return has_mesh or not array.committed or array.devices() == self.devices


@jit()
def _stack_on_device(arrays: tuple[AnyArray, ...]) -> jax.Array:
    return jnp.stack(unsharded(arrays))

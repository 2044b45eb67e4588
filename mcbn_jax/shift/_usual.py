"""Reading the usual inputs from arrays or a loader, and splitting their rows."""

import hashlib
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from mcbn_jax._base.pytrees import num_bytes, shapes, take_rows
from mcbn_jax._base.types import Inputs
from mcbn_jax._data.rows import _is_list_of_numbers, as_rows
from mcbn_jax._engine.tiling import MIB

_BATCHES_NEEDED = 20
_FEWEST_ROWS = 100  # Half are the reference, and the smallest p-value is then 0.02.
_MAX_LOADED_BYTES = 1024 * MIB
# A loader has started over when this many different rows in a row have all come before, though
# most earlier ones were new. Discrete rows that repeat by chance do so much sooner and more often.
_RUN = 32
_MOSTLY_NEW = 0.75


class Split(NamedTuple):
    """The numbers of the rows in three disjoint parts, each in a random order.

    Attributes:
        learning: A third, for the directions of the metric.
        tuning: A sixth, for its shrinkage and its standardization.
        reference: Half. Nothing is fitted to them, so their scores are like those of new rows.
    """

    learning: Int[np.ndarray, " n"]
    tuning: Int[np.ndarray, " n"]
    reference: Int[np.ndarray, " n"]


def rows_needed(batch_size: int) -> int:
    return max(_BATCHES_NEEDED * batch_size, _FEWEST_ROWS)


def split(rng: np.random.Generator, num_rows: int, batch_size: int) -> Split:
    needed = rows_needed(batch_size)
    if num_rows < needed:
        smaller = num_rows // _BATCHES_NEEDED
        remedy = f", or lower batch_size to {smaller}" if num_rows >= _FEWEST_ROWS else ""
        raise ValueError(
            f"x has {num_rows:,} rows, but a monitor for batches of {batch_size:,} needs at least "
            f"{needed:,}, to learn from some and to rank among others. Pass more rows{remedy}."
        )
    return Split(*np.split(rng.permutation(num_rows), [num_rows // 3, num_rows // 2]))


def read_loader(loader: Iterable[Any], needed: int, wanted: int) -> Inputs:
    """Its first rows on the host: `wanted` of them, or as many as memory allows above `needed`.

    It stops where the loader starts over, since a row in two parts would lower the reference.
    """
    batches: list[Inputs] = []
    digests: list[bytes] = []
    for batch in itertools.islice(loader, wanted):
        rows, count = as_rows(_as_inputs(batch), "A batch of x")
        rows = jax.tree.map(np.array, rows)  # A copy, as the loader may fill its buffer again.
        _check_alike(rows, batches[0] if batches else rows)
        batches.append(rows)
        digests += [_digest(take_rows(rows, i)) for i in range(count)]
        affordable = _MAX_LOADED_BYTES * count // (num_bytes(rows) + 1)
        if count and len(digests) >= max(needed, min(wanted, affordable)):
            break
    if not digests:
        raise ValueError("x yields no rows. Was the iterator used up?")
    rows = jax.tree.map(lambda *leaves: np.concatenate(leaves), *batches)
    return take_rows(rows, _first_round(digests))


def _as_inputs(batch: Any) -> Inputs:
    """PyTorch's loaders yield a list for a tuple, and `[x]` for a dataset of one tensor."""
    if isinstance(batch, list) and not _is_list_of_numbers(batch):
        return batch[0] if len(batch) == 1 else tuple(batch)
    return batch


def _check_alike(batch: Inputs, first: Inputs) -> None:
    def form(rows: Inputs) -> object:
        return jax.tree.structure(rows), [leaf.shape[1:] for leaf in jax.tree.leaves(rows)]

    if form(batch) != form(first):
        raise ValueError(
            f"x yields batches of shape {shapes(first)} and then {shapes(batch)}. Only their "
            "number of rows may differ: pad or resize the rows to one shape."
        )


def _digest(row: Inputs) -> bytes:
    return hashlib.sha256(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(row))).digest()


def _first_round(digests: list[bytes]) -> slice | Int[np.ndarray, " n"]:
    """All rows, or each different one once if the loader started over."""
    first_seen: dict[bytes, int] = {}
    run: set[bytes] = set()
    for position, digest in enumerate(digests):
        if digest in first_seen:
            run.add(digest)
        else:
            run.clear()
            first_seen[digest] = position
        if len(run) == _RUN and len(first_seen) >= _MOSTLY_NEW * (position + 1 - _RUN):
            return np.array(list(first_seen.values()))
    return slice(None)

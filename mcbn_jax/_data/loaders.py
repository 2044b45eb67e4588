"""Reading a loader's batches into host memory: all of them, or a sample."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

import jax
import numpy as np
from jaxtyping import UInt64

from mcbn_jax._base.pytrees import length, num_bytes, shapes, take_rows
from mcbn_jax._base.types import Inputs
from mcbn_jax._data.chunks import joined

CUT_INTO_BATCHES = (
    "Cut the rows into batches, as in (x[i : i + 32] for i in range(0, len(x), 32)), or pass them "
    "whole to `sample_stats` or `predict`."
)
MAX_UNCOUNTED_BATCHES = 100_000  # A loader that yields more is taken for endless.
_MAX_BYTES = 2**31
_MAX_SAMPLE_BYTES = 2**30
_FIRST_LOOK = 8192  # So many rows are quick to read, whether or not they repeat.
_FEWEST_DIFFERENT = 32  # Fewer rows can come round by chance, or because they are sorted.

Digests: TypeAlias = UInt64[np.ndarray, " n"]


def is_loader(x: object) -> bool:
    """Whether it can be iterated, and is neither an array nor a pytree of them."""
    is_array = hasattr(x, "shape") or hasattr(x, "__array__")
    is_container = jax.tree_util.is_tree_node(type(x)) or isinstance(x, tuple | Mapping | str)
    return isinstance(x, Iterable) and not is_array and not is_container


def check_batches(batches: object) -> None:
    """Refuses a container that would yield something other than batches, such as its keys."""
    has_keys = isinstance(batches, Mapping) or hasattr(batches, "columns")
    if has_keys or getattr(batches, "ndim", 2) < 2:
        raise TypeError(
            f"batches must yield batches of rows, and this {type(batches).__name__} does not. "
            f"{CUT_INTO_BATCHES}"
        )


def whole(batches: Iterable[Inputs], name: str) -> Inputs:
    """All rows, in their order."""
    parts = []
    size = 0
    for batch in _alike(batches, name):
        parts.append(batch)
        size += num_bytes(batch)
        if size > _MAX_BYTES or len(parts) > MAX_UNCOUNTED_BATCHES:
            raise ValueError(
                f"{name} is a loader, which this function reads whole, but it has yielded over "
                f"{_MAX_BYTES // 2**30} GiB or {MAX_UNCOUNTED_BATCHES:,} batches. Cut it short "
                "with itertools.islice, or pass a memory map. `collect_stats` and "
                "`predict_batches` take a loader of any length."
            )
    return _joined(parts, name)


def sample(batches: Iterable[Inputs], name: str, wanted: int, needed: int = 0) -> Inputs:
    """The first rows: `wanted` of them, or as many as 1 GiB holds if that is above `needed`.

    It stops sooner if the loader has nothing more to show. Of several epochs it keeps the first.
    """
    parts, hashed = [], []
    num_rows, next_look = 0, max(needed, _FIRST_LOOK)
    for batch in _alike(itertools.islice(batches, wanted), name):
        parts.append(batch)
        hashed.append(digests(batch))
        num_rows += length(batch)
        affordable = _MAX_SAMPLE_BYTES * length(batch) // (num_bytes(batch) + 1)
        if length(batch) and num_rows >= max(needed, min(wanted, affordable)):
            break
        if num_rows >= next_look:
            if _goes_in_circles(np.concatenate(hashed)):
                break
            next_look = 2 * num_rows
    rows = _joined(parts, name)
    return take_rows(rows, slice(_epoch_length(np.concatenate(hashed))))


def digests(rows: Inputs) -> Digests:
    """A number for each row on the host, which only its copies share."""
    values = zip(*jax.tree.leaves(rows), strict=True)
    hashes = (hashlib.sha256(b"".join(part.tobytes() for part in row)) for row in values)
    return np.frombuffer(b"".join(each.digest()[:8] for each in hashes), np.uint64)


def _goes_in_circles(rows: Digests) -> bool:
    """Whether the second half brought every row of the first again, and no other."""
    first, second = map(np.unique, np.array_split(rows, 2))
    return len(first) >= _FEWEST_DIFFERENT and np.array_equal(first, second)


def _epoch_length(rows: Digests) -> int:
    """An n for which each n rows are the first n again, in any order. Or else all rows.

    Equal sums of digests prove that, so a row that is frequent by nature stays as frequent. Of
    several such n, it is the least of those that leave the fewest rows over.
    """
    _, first_seen = np.unique(rows, return_index=True)
    if len(first_seen) < _FEWEST_DIFFERENT:
        return len(rows)
    sums = np.cumsum(np.r_[np.uint64(0), rows])
    lengths = np.arange(first_seen.max() + 1, len(rows) // 2 + 1)
    lengths = lengths[sums[2 * lengths] == 2 * sums[lengths]]
    proven = [int(n) for n in lengths if (np.diff(sums[::n]) == sums[n]).all()]
    return min(proven, key=lambda n: len(rows) % n, default=len(rows))


def _alike(batches: Iterable[Inputs], name: str) -> Iterator[Inputs]:
    """The batches on the host, checked to differ from the first in their number of rows alone."""

    def form(rows: Inputs) -> object:
        return jax.tree.structure(rows), [leaf.shape[1:] for leaf in jax.tree.leaves(rows)]

    first = None
    for batch in batches:
        first = batch if first is None else first
        if form(batch) != form(first):
            raise ValueError(
                f"{name} yields batches of shape {shapes(first)} and then {shapes(batch)}. Only "
                "their number of rows may differ: pad or resize the rows to one shape."
            )
        yield jax.device_get(batch)


def _joined(parts: list[Inputs], name: str) -> Inputs:
    num_rows = sum(map(length, parts))
    if not num_rows:
        raise ValueError(f"{name} yields no rows. Was the iterator used up?")
    return joined(parts, num_rows)

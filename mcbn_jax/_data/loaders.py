"""Reading a loader's batches into host memory: all of them, or a sample."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping

import jax
import numpy as np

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
# A loader has started over when this many different rows in a row have all come before, though
# most earlier ones were new. Discrete rows that repeat by chance do so much sooner and more often.
_RUN = 32
_MOSTLY_NEW = 0.75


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

    It stops where the loader starts over, and then gives each different row once.
    """
    parts = []
    rounds = _Rounds()
    for batch in _alike(itertools.islice(batches, wanted), name):
        parts.append(batch)
        if any(map(rounds.starts_over_at, _digests(batch))):
            return take_rows(_joined(parts, name), rounds.first_round)
        affordable = _MAX_SAMPLE_BYTES * length(batch) // (num_bytes(batch) + 1)
        if length(batch) and rounds.num_rows >= max(needed, min(wanted, affordable)):
            break
    return _joined(parts, name)


class _Rounds:
    """Follows a stream of rows, to see where it starts over."""

    def __init__(self) -> None:
        self.num_rows = 0
        self._first_seen: dict[bytes, int] = {}
        self._run: set[bytes] = set()

    def starts_over_at(self, digest: bytes) -> bool:
        if digest in self._first_seen:
            self._run.add(digest)
        else:
            self._run.clear()
            self._first_seen[digest] = self.num_rows
        self.num_rows += 1
        were_new = len(self._first_seen) >= _MOSTLY_NEW * (self.num_rows - _RUN)
        return len(self._run) == _RUN and were_new

    @property
    def first_round(self) -> np.ndarray:
        """The position of each different row."""
        return np.array(list(self._first_seen.values()))


def _digests(batch: Inputs) -> Iterator[bytes]:
    for row in zip(*jax.tree.leaves(batch), strict=True):
        yield hashlib.sha256(b"".join(part.tobytes() for part in row)).digest()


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

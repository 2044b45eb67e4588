"""Streaming the training rows once, and keeping a bounded sample of the different ones."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from mcbn_jax._base.pytrees import num_bytes, take_rows
from mcbn_jax._checks.limits import MAX_RESULT_BYTES
from mcbn_jax._data import loaders
from mcbn_jax._data.chunks import regrouped
from mcbn_jax.calibration._labelled import Rows
from mcbn_jax.neighbors._lessons import Lessons

_FIRST_LOOK = 8192  # A loader is not taken to go in circles before this many rows.


class Kept(NamedTuple):
    """What is held of some training rows. `indices` are their numbers in `x_train`."""

    indices: Int[np.ndarray, " M"]
    sketches: Float[np.ndarray, "M W"]
    lessons: Lessons


class _Sample:
    """The rows with the least digests. That is a fair sample in any order, and holds no row twice.

    Attributes:
        slots: Where each kept digest's row is stored.
    """

    def __init__(self, size: int) -> None:
        self.slots: dict[int, int] = {}
        self._size = size
        self._negated: list[int] = []  # A heap, whose first is the largest digest.

    def slot_for(self, digest: int) -> int:
        """Takes a row in, in the place of another if need be, or gives -1."""
        if digest in self.slots:
            return -1
        if len(self.slots) < self._size:
            heapq.heappush(self._negated, -digest)
            slot = len(self.slots)
        elif -digest > self._negated[0]:
            slot = self.slots.pop(-heapq.heapreplace(self._negated, -digest))
        else:
            return -1
        self.slots[digest] = slot
        return slot


class _Chosen(NamedTuple):
    rows: Rows
    indices: Int[np.ndarray, " n"]
    slots: Int[np.ndarray, " n"]


def collect(
    batches: Iterable[Rows],
    describe: Callable[[Rows, Int[np.ndarray, " n"]], Kept],
    max_rows: int,
    chunk_size: int,
    may_be_endless: bool,
) -> Kept:
    """Up to `max_rows` rows. Only those that enter the sample are described."""
    sample, kept = _Sample(max_rows), None
    for chunk in regrouped(_chosen(batches, sample, may_be_endless), chunk_size):
        described = describe(chunk.arrays.rows, chunk.arrays.indices)
        kept = kept or _room_for(max_rows, described)
        for whole, part in zip(jax.tree.leaves(kept), jax.tree.leaves(described), strict=True):
            whole[chunk.arrays.slots] = part  # Where a slot comes twice, the later row stays.
    if kept is None or len(sample.slots) < 2:
        raise ValueError(
            f"x_train has {len(sample.slots)} different row(s) with a target, too few to compare "
            "any row with. Pass the training set. Was its iterator used up?"
        )
    return take_rows(kept, slice(len(sample.slots)))


def _room_for(max_rows: int, some: Kept) -> Kept:
    """Pages that are never written take no memory."""
    size = max_rows * num_bytes(take_rows(some, slice(1)))
    if size > MAX_RESULT_BYTES:
        raise ValueError(
            f"Keeping {max_rows:,} rows would take {size / 2**30:,.3g} GiB, and the limit is "
            f"{MAX_RESULT_BYTES // 2**30}. Lower max_rows or max_directions."
        )
    return jax.tree.map(lambda leaf: np.empty((max_rows, *leaf.shape[1:]), leaf.dtype), some)


def _chosen(batches: Iterable[Rows], sample: _Sample, may_be_endless: bool) -> Iterator[_Chosen]:
    """A loader of unknown length is left once its second half has changed nothing."""
    num_read = last_change = 0
    for count, rows in enumerate(batches):
        if may_be_endless and count == loaders.MAX_UNCOUNTED_BATCHES:
            raise ValueError(
                f"x_train has yielded {count:,} batches and still brings new rows, so it seems "
                "endless. Pass one epoch, without random augmentation."
            )
        digests = loaders.digests((rows.x, rows.y[:, None], rows.mask[:, None])).tolist()
        pairs = zip(digests, rows.has_target, strict=True)
        slots = np.array([sample.slot_for(each) if counts else -1 for each, counts in pairs], int)
        indices = num_read + np.arange(len(slots), dtype=np.int32)
        num_read += len(slots)
        if (slots >= 0).any():
            last_change = num_read
            yield take_rows(_Chosen(rows, indices, slots), slots >= 0)
        elif may_be_endless and num_read > max(2 * last_change, _FIRST_LOOK):
            return

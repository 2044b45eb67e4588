"""Choosing the sizes in which a stream's batches run. Each new size costs a compilation."""

from mcbn_jax._engine.tiling import ceil_div

_MAX_PIECES = 4  # A batch is split into no more calls than this.


class PieceSizes:
    """Reuses a size while all padding so far stays below the number of real rows.

    So a stream computes at most twice its rows. A size within a factor of 2 of the batch's can
    always be reused, so the number of sizes grows with the logarithm of the largest.
    """

    def __init__(self) -> None:
        self._compiled: set[int] = set()
        self._spare_rows = 0

    def next(self, num_rows: int) -> int:
        """The size of the pieces for the stream's next batch."""
        if not num_rows:
            return 0
        self._spare_rows += num_rows
        size = self._reusable(num_rows) or num_rows
        self._compiled.add(size)
        self._spare_rows -= _padding(num_rows, size)
        return size

    def _reusable(self, num_rows: int) -> int | None:
        suitable = [
            size
            for size in self._compiled
            if ceil_div(num_rows, size) <= _MAX_PIECES
            and _padding(num_rows, size) <= self._spare_rows
        ]
        return min(suitable, key=lambda size: (_padding(num_rows, size), -size), default=None)


def _padding(num_rows: int, size: int) -> int:
    return -num_rows % size

"""What `shift.fit` learns about the usual inputs."""

import os
from dataclasses import dataclass, field

from jaxtyping import UInt32

from mcbn_jax._base import pytrees
from mcbn_jax._base.pytrees import is_concrete, length, num_bytes
from mcbn_jax._base.types import AnyArray, Params
from mcbn_jax._engine.tiling import MIB
from mcbn_jax.shift import _saving
from mcbn_jax.shift._parts import BatchTest, Layout, PooledTest, RowTest
from mcbn_jax.shift._weights import OTHER_WEIGHTS, checksum
from mcbn_jax.storage import _files
from mcbn_jax.storage._files import Attachment, Contents


@pytrees.register
@dataclass(frozen=True, repr=False, eq=False)
class Monitor:
    """The usual law of a network's statistics, for `detect` and `novelty`. Get one from `fit`.

    It is an immutable pytree, so it passes through `jit`. It holds no weights and no input row,
    though like the draws it reveals means and covariances of the data.

    Examples:
        >>> monitor = mcbn.shift.fit(jax.random.key(0), net, params, x_train, batch_size=5)
        >>> monitor.save("monitor.npz", params=params)
        >>> mcbn.shift.Monitor.load("monitor.npz", params=params).layers
        ('norm_0', 'norm_1')
    """

    _layout: Layout = field(metadata={"static": True})
    _batches: BatchTest | PooledTest
    _rows: RowTest
    _checksum: UInt32[AnyArray, ""]  # Of the weights.

    @property
    def batch_size(self) -> int:
        """The number of rows that `detect` takes."""
        return self._layout.batch_size

    @property
    def layers(self) -> tuple[str, ...]:
        """The paths of the layers that it watches, in the order of the pass."""
        return tuple(path for path, _ in self._layout.layers)

    def save(self, path: str | os.PathLike[str], *, params: Params = None) -> None:
        """Writes one `.npz` file at exactly `path`, atomically. So does `mcbn.save(path, monitor)`.

        Args:
            path: A regular file, or where one is to be.
            params: The weights that it was fitted with. Only a fingerprint is stored.
        """
        _files.write(path, self._contents(params), params)

    @staticmethod
    def load(
        path: str | os.PathLike[str], *, params: Params = None, max_bytes: int = 2**31
    ) -> "Monitor":
        """Reads what `save` wrote, or the monitor in a predictor's file. It runs no code from it.

        Args:
            path: The file.
            params: If given, they must be the weights that the file was saved with.
            max_bytes: As in `mcbn.load`.

        Raises:
            ValueError: If the file is damaged, holds no monitor, or is of other weights.
        """
        return Monitor(*_saving.load(path, params, max_bytes))

    def _contents(self, params: Params) -> Contents:
        if not is_concrete(self, params):
            raise TypeError("save writes concrete arrays. Call it outside jit.")
        if params is not None and int(checksum(params)) != int(self._checksum):
            raise ValueError(OTHER_WEIGHTS)
        saved = _saving.Saved(self._layout, self._batches, self._rows, self._checksum)
        return Contents({}, None, monitor=_saving.encode(saved))

    @staticmethod
    def _from_entries(entries: Attachment) -> "Monitor":
        return Monitor(*_saving.decode(entries))

    def __repr__(self) -> str:
        if not hasattr(self._rows.reference, "shape"):
            return "Monitor(without arrays)"
        seen = f"their own statistics in {len(self._rows.metric)} layers"
        if self._rows.companions:
            seen = f"their effect on {length(self._rows.companions)} made-up rows"
        if self._rows.doubt is not None:
            seen += ", and the entropy"
        lines = {
            "layers": len(self.layers),
            "batches": f"of {self.batch_size} rows, ranked among {self._batches.reference.size:,}",
            "rows": f"ranked among {self._rows.reference.size:,}, by {seen}",
            "size": f"{num_bytes(self) / MIB:.3g} MiB",
        }
        return "\n".join(["Monitor", *(f"  {name:7}  {value}" for name, value in lines.items())])

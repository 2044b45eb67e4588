"""Watches a module's training call on shapes alone, to learn what its layers are given."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from mcbn_jax._base.types import PyTree, Shape
from mcbn_jax._checks.errors import ModelError
from mcbn_jax.adapters._torch.copies import Skeleton, not_private, undisturbed
from mcbn_jax.adapters._torch.interface import Interface
from mcbn_jax.adapters._torch.training import BatchNormCall, TrainingCall

_Origin: TypeAlias = str | int
"""What a tensor may be computed from: the rows, a buffer by name, or a layer's call by number."""
_ROWS = ""


class WatchedCall(NamedTuple):
    """One call of a layer: whether it asked for batch statistics, and the type of its input."""

    path: str
    live: bool
    shape: Shape
    dtype: torch.dtype


class TrainingOutline(NamedTuple):
    """What the training call did.

    Attributes:
        calls: The batch normalizations that its outputs depend on, in order.
        buffers_read: The buffers that it touched in any other way.
        buffers_behind_outputs: Those of them that its outputs depend on.
    """

    calls: tuple[WatchedCall, ...]
    buffers_read: tuple[str, ...]
    buffers_behind_outputs: tuple[str, ...]


def watch(
    skeleton: Skeleton,
    interface: Interface,
    num_rows: int,
    selects: Callable[[str], bool],
    originals: Collection[int] = (),
) -> TrainingOutline:
    """Outlines the training call on `num_rows` rows, with fake tensors if the module takes them.

    `originals` are the `id`s of the user's own tensors, which the copy must not reach.
    """

    def attempt(
        tensors: contextlib.AbstractContextManager[object], interface: Interface = interface
    ) -> TrainingOutline:
        module = skeleton.with_zeros(tensors)
        training = TrainingCall(module, selects)
        buffers = {name: module.get_buffer(name) for name in skeleton.buffers}
        with tensors, _Flow(buffers, originals) as flow:
            trained = training.run(
                interface, lambda: flow.start(interface.zeros(num_rows)), flow.batch_norm
            )
        return flow.report(trained.outputs)

    def takes(other: Interface) -> bool:
        try:
            attempt(contextlib.nullcontext(), other)
        except Exception:  # A module has no other way to say what it takes.
            return False
        return True

    with undisturbed():
        try:
            return attempt(FakeTensorMode(allow_non_fake_inputs=True))
        except ModelError:
            raise
        except Exception:
            # Reading a fake tensor's values raises errors of many classes, and only trying shows
            # whether the module does. If it is at fault itself, real tensors will say so.
            pass
        try:
            return attempt(contextlib.nullcontext())
        except Exception as error:
            if (first := interface.first_alone()) and takes(first):
                raise ModelError(
                    f"{skeleton.name} takes example[0], but not all of example ({error!r}). If "
                    "that is a batch of (inputs, targets), pass the inputs alone."
                ) from error
            error.add_note(
                f"mcbn_jax was running the training call of a copy of {skeleton.name}, on "
                f"{num_rows} rows like those of example. A tuple is passed as several arguments, "
                "and a dict as keywords. For an example of one row pass example[None]."
            )
            raise


class _Flow(TorchDispatchMode):
    """Follows what each tensor is computed from. Views share their memory, and so their origins."""

    def __init__(self, buffers: Mapping[str, torch.Tensor], originals: Collection[int]) -> None:
        super().__init__()
        self._buffers = buffers
        self._originals = originals
        self.start(())

    def start(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        self._calls: list[WatchedCall] = []
        self._read: set[_Origin] = set()
        self._origins: dict[int, frozenset[_Origin]] = {}
        for name, buffer in self._buffers.items():
            self._origins[_memory(buffer)] = frozenset([name])
        for tensor in inputs:
            self._origins[_memory(tensor)] = frozenset([_ROWS])
        return inputs

    def batch_norm(self, path: str, call: BatchNormCall) -> torch.Tensor:
        """Notes the call. Values do not matter here, so it normalizes nothing."""
        self._check_private(call)
        y = call.input.clone()
        if _ROWS in self._behind(y):
            self._origins[_memory(y)] |= self._behind((call.weight, call.bias)) | {len(self._calls)}
            self._calls.append(WatchedCall(path, bool(call.training), tuple(y.shape), y.dtype))
        return y

    def report(self, outputs: PyTree) -> TrainingOutline:
        behind = self._behind(outputs)
        return TrainingOutline(
            calls=tuple(call for number, call in enumerate(self._calls) if number in behind),
            buffers_read=tuple(name for name in self._buffers if name in self._read),
            buffers_behind_outputs=tuple(name for name in self._buffers if name in behind),
        )

    def __torch_dispatch__(
        self,
        operator: torch._ops.OpOverload,
        types: object,
        args: Sequence[PyTree] = (),
        kwargs: Mapping[str, PyTree] | None = None,
    ) -> PyTree:
        self._check_private((args, kwargs))
        result = operator(*args, **(kwargs or {}))
        results = _tensors(result)
        if results:
            origins = self._behind((args, kwargs))
            self._read |= origins
            self._origins.update((_memory(tensor), origins) for tensor in results)
        return result

    def _behind(self, tree: PyTree) -> frozenset[_Origin]:
        each = (self._origins.get(_memory(tensor), ()) for tensor in _tensors(tree))
        return frozenset().union(*each)

    def _check_private(self, tree: PyTree) -> None:
        if any(id(tensor) in self._originals for tensor in _tensors(tree)):
            raise not_private("uses the original's tensors")


def _tensors(tree: PyTree) -> list[torch.Tensor]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, torch.Tensor)]


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata

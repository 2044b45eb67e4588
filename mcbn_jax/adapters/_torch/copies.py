"""Private copies of a module and of its tensors, and running either without side effects."""

# ruff: noqa: NPY002
import collections
import copy
import functools
import itertools
import pickle
import random
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mcbn_jax._base.types import AnyArray, PyTree
from mcbn_jax._checks.errors import ModelError
from mcbn_jax._data.arrays import narrowed
from mcbn_jax.adapters._adapter import with_hook

Filling: TypeAlias = Callable[[str, torch.Tensor], torch.Tensor]
"""Gives a weight's value, from its name and the tensor that it replaces."""


def path_of(name: str) -> str:
    return name.replace(".", "/")


def layer_path(running_mean: str | None, caller: str) -> str:
    """The path of a batch normalization: that of the module that holds its running statistics.

    Args:
        running_mean: The name of its running mean, if that is a buffer or a parameter. One that is
            not called `running_mean` stays in the path, since a module may hold several.
        caller: The name of the module that calls it, which serves otherwise.
    """
    name = caller if running_mean is None else running_mean.removesuffix(".running_mean")
    return path_of(name) or "running_mean"


def _tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    return itertools.chain(module.named_parameters(), module.named_buffers())


def weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The floating-point parameters and buffers. One that is tied comes under its first name."""
    by_identity: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in _tensors(module):
        if tensor.is_floating_point():
            by_identity.setdefault(id(tensor), (name, tensor))
    return dict(by_identity.values())


class Skeleton:
    """The module's structure and modes. Its weights are on the `meta` device: shapes alone."""

    def __init__(self, module: torch.nn.Module) -> None:
        _check_module(module)
        self._module = _copy(module, _placeholder).module
        self._original: weakref.ref[torch.nn.Module] | None = weakref.ref(module)
        self.name = type(module).__name__
        self.shapes = _shapes(self._module)
        self.buffers = [name for name, _ in self._module.named_buffers() if name in self.shapes]

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_original": None}

    @property
    def original(self) -> torch.nn.Module | None:
        """The user's module, as long as it exists and has the same parts."""
        module = None if self._original is None else self._original()
        if module is None or _shapes(module) != self.shapes:
            return None
        names = [[name for name, _ in each.named_modules()] for each in (module, self._module)]
        return module if names[0] == names[1] else None

    def filled(self, value: Filling) -> torch.nn.Module:
        """A copy with other weights."""
        return _on_one_device(_copy(self._module, value).module)

    @contextmanager
    def borrowing(self, module: torch.nn.Module, value: Filling) -> Iterator[torch.nn.Module]:
        """Lends the user's module, in the skeleton's modes, and then undoes every change to it.

        Its tensors are not touched: each function that is called on one gets a copy in its place.
        """
        copied = _copy(module, value)

        def on_copies(function: Callable[..., PyTree], args: PyTree, kwargs: PyTree) -> PyTree:
            args, kwargs = tree_map_only(torch.Tensor, copied.counterpart, (args, kwargs))
            return function(*args, **kwargs)

        with _restoring(copied.originals), Intercepting(on_copies):
            for part, as_given in zip(module.modules(), self._module.modules(), strict=True):
                part.training = as_given.training
            yield _on_one_device(module)

    def with_zeros(self, mode: AbstractContextManager[object]) -> torch.nn.Module:
        """A copy whose weights are zeros: fake ones in a `FakeTensorMode`, or else real ones."""

        def zeros(name: str, old: torch.Tensor) -> torch.Tensor:
            with mode:
                return torch.zeros(self.shapes[name], dtype=old.dtype)

        return self.filled(zeros)


def _placeholder(name: str, old: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(old, device="meta")


def _shapes(module: torch.nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(each.shape) for name, each in weights(module).items()}


def set_training_mode(module: torch.nn.Module) -> None:
    """Calls the module's own `train`, unless its modes show which layers the user has frozen."""
    layers = [each for each in module.modules() if isinstance(each, _BatchNorm)]
    is_new = all(each.training for each in module.modules())
    if is_new or not any(each.training for each in layers or module.modules()):
        module.train()
    for layer in layers:
        layer.momentum = 0.1  # No output depends on it, and None would read a counter's value.


def set_inference_mode(module: torch.nn.Module) -> None:
    """Calls a copy's own `eval`, and refuses one that computes weights, as LoRA's layers do."""

    def refuse_writes(function: Callable[..., PyTree], args: PyTree, kwargs: PyTree) -> PyTree:
        if function.__name__ in ("add_", "sub_", "mul_", "div_", "copy_"):
            raise ModelError(
                "The module's `eval()` changes its weights. Call it before from_torch, so that "
                "params holds the weights of the inference call."
            )
        return function(*args, **kwargs)

    if any(each.training for each in module.modules()):
        with Intercepting(refuse_writes):
            module.eval()


class _Undistributed(torch.nn.Module):
    """Stands in for a `DistributedDataParallel`, a copy of which would call the other processes."""

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.module(*args, **kwargs)


class _Unsynchronized(torch.nn.SyncBatchNorm):
    forward = _BatchNorm.forward


def _on_one_device(module: torch.nn.Module) -> torch.nn.Module:
    """Keeps the module from spreading a call over GPUs or processes. Its parts keep their names."""
    for part in module.modules():
        if isinstance(part, DataParallel):
            part.device_ids = []
        elif isinstance(part, DistributedDataParallel):
            part.__class__ = _Undistributed
        elif isinstance(part, torch.nn.SyncBatchNorm):
            cls: type = type(part)
            part.__class__ = with_hook(cls, _Unsynchronized)
    return module


def _check_module(module: object) -> None:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, but got {type(module).__name__}.")
    if any(isinstance(each, torch.jit.ScriptModule) for each in module.modules()):
        raise TypeError(
            "module is TorchScript, or has a part that is, which torch.export cannot read. Pass "
            "the Python module that it was made from."
        )
    for name, tensor in _tensors(module):
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ModelError(
                f"The module's {name!r} has no values yet. Load its weights, or call it once if it "
                "is lazy."
            )


class _Copy(NamedTuple):
    """A deep copy, and the `memo` of `copy.deepcopy`: each object's copy, by the original's id."""

    module: torch.nn.Module
    memo: dict[int, Any]

    @property
    def originals(self) -> list[object]:
        """Every object that was copied."""
        return list(self.memo[id(self.memo)])

    def counterpart(self, value: object) -> Any:
        """What stands for `value` in the copy. It is itself if it is no part of the module."""
        if isinstance(value, types.MethodType) and id(value.__self__) in self.memo:
            return types.MethodType(value.__func__, self.memo[id(value.__self__)])
        if isinstance(value, types.FunctionType) and id(value) not in self.memo:
            self.memo[id(value)] = value  # A function may refer to itself.
            self.memo[id(value)] = self._rebound(value)
        if type(value) is functools.partial and id(value) not in self.memo:
            function = self.counterpart(value.func)
            if function is not value.func:
                self.memo[id(value)] = functools.partial(function, *value.args, **value.keywords)
        return self.memo.get(id(value), value)

    def _rebound(self, function: types.FunctionType) -> types.FunctionType:
        """The function with the copy's parts in its closure, defaults and globals.

        `deepcopy` shares functions, so a hook would write to the original, and the copy go on
        reading what an earlier call had left.
        """
        cells = function.__closure__ or ()
        held = [cell.cell_contents if cell != types.CellType() else None for cell in cells]
        defaults = function.__defaults__ or ()
        named = {name: function.__globals__.get(name) for name in function.__code__.co_names}
        new_globals = {
            name: self.memo[id(value)]
            for name, value in named.items()
            if self.memo.get(id(value), value) is not value
        }
        if not new_globals and all(self.counterpart(each) is each for each in (*held, *defaults)):
            return function
        closure = tuple(
            cell if self.counterpart(value) is value else types.CellType(self.counterpart(value))
            for cell, value in zip(cells, held, strict=True)
        )
        rebound = types.FunctionType(
            function.__code__,
            function.__globals__ | new_globals if new_globals else function.__globals__,
            argdefs=tuple(map(self.counterpart, defaults)),
            closure=closure,
        )
        rebound.__kwdefaults__ = function.__kwdefaults__
        vars(rebound).update(vars(function))
        return rebound


def _copy(module: torch.nn.Module, value: Filling) -> _Copy:
    """A deep copy with other weights. All other tensors are copied to the CPU, and detached."""
    memo: dict[int, Any] = {}
    memo[id(memo)] = []  # Where `deepcopy` lists the originals.
    names = {id(weight): name for name, weight in weights(module).items()}

    def enter(old: torch.Tensor) -> torch.Tensor:
        if id(old) not in memo:
            is_weight = id(old) in names
            new = value(names[id(old)], old) if is_weight else old.detach().to("cpu", copy=True)
            memo[id(old)] = _of_the_same_kind(new, old)
            memo[id(memo)].append(old)
        return memo[id(old)]

    def detaching(function: Callable[..., PyTree], args: PyTree, kwargs: PyTree) -> PyTree:
        is_copy = function is torch.Tensor.__deepcopy__
        return enter(args[0]) if is_copy else function(*args, **kwargs)

    for _, tensor in _tensors(module):
        enter(tensor)
    distributed = [each for each in module.modules() if isinstance(each, DistributedDataParallel)]
    memo |= {id(each): _Undistributed() for each in distributed}
    memo[id(memo)] += distributed
    for layer in module.modules():
        if isinstance(layer, torch.nn.SyncBatchNorm) and layer.process_group is not None:
            memo[id(layer.process_group)] = None
    try:
        with Intercepting(detaching):
            for wrapper in distributed:
                fields = vars(memo[id(wrapper)])
                fields |= copy.deepcopy({name: vars(wrapper)[name] for name in fields}, memo)
            copied = _Copy(copy.deepcopy(module, memo), memo)
    except Exception as error:
        raise ModelError(
            f"from_torch works on a copy of the module, but copy.deepcopy raised {error!r}. "
            "Remove what cannot be copied, such as a lock or an open file."
        ) from error
    for container in _containers(memo[id(each)] for each in copied.originals):
        for key, item in list(_items(container)):
            is_function = isinstance(item, types.FunctionType | functools.partial)
            if is_function and not isinstance(container, set):
                container[key] = copied.counterpart(item)
    return copied


def _containers(objects: Iterable[object]) -> list[Any]:
    """The mutable containers among the objects, and the dicts of their attributes."""
    both = (part for each in objects for part in (each, getattr(each, "__dict__", None)))
    return [part for part in both if isinstance(part, dict | list | set | collections.deque)]


def _items(container: Iterable[object]) -> Iterable[tuple[object, object]]:
    return container.items() if isinstance(container, dict) else enumerate(container)


@contextmanager
def _restoring(objects: Sequence[object]) -> Iterator[list[object]]:
    """Puts back what the objects hold. The list then has all that was put into them meanwhile."""
    before = [(container, dict(_items(container))) for container in _containers(objects)]
    classes = [(each, type(each)) for each in objects if isinstance(each, torch.nn.Module)]
    written: list[object] = []
    try:
        yield written
    finally:
        for part, cls in classes:
            object.__setattr__(part, "__class__", cls)
        for container, held in before:
            new = [item for key, item in _items(container) if held.get(key, held) is not item]
            if new or len(container) != len(held):
                written += new
                container.clear()
                if isinstance(container, dict):
                    container.update(held)
                elif isinstance(container, set):
                    container.update(held.values())
                else:
                    container.extend(held.values())


@contextmanager
def guarding(module: torch.nn.Module) -> Iterator[set[int]]:
    """Refuses copies that leave a tensor on the original. It gives the ids of the original's."""
    originals = _copy(module, _placeholder).originals
    with _restoring(originals) as written:
        yield {id(each) for each in originals if isinstance(each, torch.Tensor)}
    if any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(written)):
        raise not_private("writes to the original")


def not_private(how: str) -> ModelError:
    return ModelError(
        f"A copy of the module still {how}, through a global or another object that refers to it. "
        "Make that hook or function a method of the module, and reach its parts through `self`."
    )


def _of_the_same_kind(new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    is_parameter = isinstance(old, torch.nn.Parameter)
    return torch.nn.Parameter(new, requires_grad=False) if is_parameter else new


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    """The same type in JAX, which narrows 64-bit ones unless `jax_enable_x64` is set."""
    try:
        return np.dtype(jax.dtypes.canonicalize_dtype(jnp.dtype(str(dtype).removeprefix("torch."))))
    except TypeError:
        raise ModelError(
            f"The module uses {dtype}, which JAX does not have. Pass its floating-point version."
        ) from None


def to_numpy(tensor: torch.Tensor, name: str) -> np.ndarray:
    """A copy, which later changes to the tensor do not reach. No value of 64 bits may be lost."""
    readable = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    values = narrowed(readable.numpy(force=True), name)
    return np.array(values, jax_dtype(tensor.dtype), order="C")


def to_torch(array: AnyArray, dtype: torch.dtype) -> torch.Tensor:
    readable = np.array(array, np.float32 if array.dtype == jnp.bfloat16 else None)
    return torch.from_numpy(readable).to(dtype)


def host_state() -> Hashable:
    """The state of Python's and NumPy's generators, whose draws PyTorch does not see."""
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


@contextmanager
def undisturbed() -> Iterator[None]:
    """Runs modules with no gradients, autocast or compiler, and restores every generator."""
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.compiler.set_stance("force_eager"),
        ):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class Intercepting(TorchFunctionMode):
    """Hands every call of a PyTorch function to `handler(function, args, kwargs)`."""

    def __init__(self, handler: Callable[..., PyTree]) -> None:
        super().__init__()
        self._handler = handler

    def __torch_function__(
        self,
        function: Callable[..., PyTree],
        types: object,
        args: Sequence[PyTree] = (),
        kwargs: Mapping[str, PyTree] | None = None,
    ) -> PyTree:
        return self._handler(function, args, kwargs or {})

"""Private copies of a module and of its tensors, and running them without side effects."""

# ruff: noqa: NPY002
import copy
import itertools
import pickle
import random
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from mcbn_jax._base.types import AnyArray, PyTree
from mcbn_jax._checks.errors import ModelError
from mcbn_jax._data.arrays import narrowed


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
        try:
            self._module = _copy(module, lambda _, old: torch.empty_like(old, device="meta"))
        except Exception as error:
            raise ModelError(
                f"from_torch works on a copy of the module, but copy.deepcopy raised {error!r}. "
                "Remove what cannot be copied, such as a lock or an open file."
            ) from error
        self.name = type(module).__name__
        self.shapes = {name: tuple(each.shape) for name, each in weights(self._module).items()}
        self.buffers = [name for name, _ in self._module.named_buffers() if name in self.shapes]

    def filled(self, value: Callable[[str, torch.Tensor], torch.Tensor]) -> torch.nn.Module:
        """A copy, with `value(name, placeholder)` for each weight."""
        return _copy(self._module, value)

    def with_zeros(self, mode: AbstractContextManager[object]) -> torch.nn.Module:
        """A copy whose weights are zeros: fake ones in a `FakeTensorMode`, or else real ones."""

        def zeros(name: str, old: torch.Tensor) -> torch.Tensor:
            with mode:
                return torch.zeros(self.shapes[name], dtype=old.dtype)

        return self.filled(zeros)


def set_training_mode(module: torch.nn.Module) -> None:
    """Puts a copy in training mode, unless some layers are in it: then the others are frozen."""
    layers = [each for each in module.modules() if isinstance(each, _BatchNorm)]
    if not any(each.training for each in layers or module.modules()):
        module.train()
        for layer in layers:
            layer.training = True
    for layer in layers:
        layer.momentum = 0.1  # No output depends on it, and None would read a counter's value.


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


def _copy(
    module: torch.nn.Module, value: Callable[[str, torch.Tensor], torch.Tensor]
) -> torch.nn.Module:
    """A deep copy with other weights. All other tensors are copied to the CPU."""
    replacements: dict[int, torch.Tensor] = {}
    for name, weight in weights(module).items():
        replacements[id(weight)] = _of_the_same_kind(value(name, weight), weight)
    attributes = [each for part in module.modules() for each in vars(part).values()]
    for other in [*attributes, *(tensor for _, tensor in _tensors(module))]:
        if isinstance(other, torch.Tensor) and id(other) not in replacements:
            replacements[id(other)] = _of_the_same_kind(other.detach().to("cpu", copy=True), other)
    return copy.deepcopy(module, replacements)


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
    """Runs modules on the CPU, with no gradients or autocast, and restores every generator."""
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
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

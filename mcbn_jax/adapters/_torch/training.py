"""Runs a module's own training call in PyTorch, with dropout and stochastic depth off."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from mcbn_jax._base.types import Outputs, PyTree
from mcbn_jax.adapters._base import refusal
from mcbn_jax.adapters._plan.unhooked import names_a_mean_and_a_variance
from mcbn_jax.adapters._torch.interface import Interface
from mcbn_jax.adapters._torch.noise import is_draw, mean_of_draw
from mcbn_jax.adapters._torch.randomness import host_state
from mcbn_jax.adapters._torch.skeleton import layer_path, path_of, set_training_mode, weights


class BatchNormCall(NamedTuple):
    """The arguments of `torch.nn.functional.batch_norm`."""

    input: torch.Tensor
    running_mean: torch.Tensor | None
    running_var: torch.Tensor | None
    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5


class Trained(NamedTuple):
    """A training call's result.

    Attributes:
        outputs: A pytree of tensors.
        had_dropout: Whether any dropout or noise was turned off.
        switched_off: The classes of module that were put in inference mode to stop their draws.
    """

    outputs: Outputs
    had_dropout: bool
    switched_off: tuple[str, ...]


class _Draws(Exception):
    """A module drew random numbers that have no plain mean to stand for them."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module


class TrainingCall:
    """The training call of a private copy of a module.

    Args:
        module: The copy. It gets hooks and other modes.
        selects: Whether `layers=` includes a path.
    """

    def __init__(self, module: torch.nn.Module, selects: Callable[[str], bool]) -> None:
        self._module = module
        self._names = {id(each): name for name, each in module.named_modules()}
        self._weight_names = {id(each): name for name, each in weights(module).items()}
        self._stack: list[torch.nn.Module] = []
        self._host_state = host_state()
        self._had_dropout = False
        set_training_mode(module)
        for name, each in module.named_modules():
            each.register_forward_pre_hook(self._enter, prepend=True)
            each.register_forward_hook(self._leave)
            if isinstance(each, _DropoutNd):
                self._had_dropout |= each.training and each.p > 0
                each.training = False
            if isinstance(each, _InstanceNorm) and each.track_running_stats and each.training:
                _freeze_instance_norm(each, path_of(name), selects)

    def run(
        self,
        interface: Interface,
        inputs: Callable[[], Sequence[torch.Tensor]],
        batch_norm: Callable[[str, BatchNormCall], torch.Tensor],
    ) -> Trained:
        """Starts again whenever it has to switch off a random module.

        Args:
            interface: How to call the module.
            inputs: Makes the input tensors, at each start.
            batch_norm: Stands in for every batch normalization, given the layer's path.
        """

        def by_path(call: BatchNormCall) -> torch.Tensor:
            caller = self._names[id(self._stack[-1])]
            path = layer_path(self._weight_names.get(id(call.running_mean)), caller)
            return batch_norm(path, call)

        switched_off: list[str] = []
        while True:
            self._stack = []
            self._host_state = host_state()
            tensors = inputs()
            try:
                with _BatchNorms(by_path), _WithoutNoise(self._on_draw):
                    outputs = interface.call(self._module, tensors)
                return Trained(outputs, self._had_dropout, tuple(switched_off))
            except _Draws as draws:
                kind = type(draws.module)
                switched_off.append(kind.__name__)
                for each in self._module.modules():
                    each.training = each.training and type(each) is not kind

    def _enter(self, module: torch.nn.Module, args: object) -> None:
        self._notice_host_draws()
        self._stack.append(module)

    def _leave(self, module: torch.nn.Module, args: object, outputs: object) -> None:
        self._notice_host_draws()
        self._stack.pop()

    def _notice_host_draws(self) -> None:
        before, self._host_state = self._host_state, host_state()
        if self._host_state != before:
            self._on_draw(has_mean=False)

    def _on_draw(self, has_mean: bool) -> None:
        """Blames the innermost module that is in training mode, unless it is a normalization."""
        if has_mean:
            self._had_dropout = True
            return
        for module in reversed(self._stack):
            buffers = (name for name, _ in module.named_buffers(recurse=False))
            if module.training and not names_a_mean_and_a_variance(buffers):
                raise _Draws(module)


def _freeze_instance_norm(layer: _InstanceNorm, path: str, selects: Callable[[str], bool]) -> None:
    if selects(path):
        raise refusal(
            path,
            "is an instance normalization with running statistics, so it trains on each row's own "
            "statistics and predicts with others",
            "Build it with track_running_stats=False",
        )
    layer.training = False


class _BatchNorms(TorchFunctionMode):
    """Hands every batch normalization to a function."""

    def __init__(self, batch_norm: Callable[[BatchNormCall], torch.Tensor]) -> None:
        super().__init__()
        self._batch_norm = batch_norm

    def __torch_function__(
        self,
        function: Callable[..., PyTree],
        types: object,
        args: Sequence[PyTree] = (),
        kwargs: Mapping[str, PyTree] | None = None,
    ) -> PyTree:
        kwargs = kwargs or {}
        if function is torch.nn.functional.batch_norm:
            return self._batch_norm(BatchNormCall(*args, **kwargs))
        if function is torch.batch_norm:
            names = ("input", "weight", "bias", "running_mean", "running_var", "training")
            given = dict(zip((*names, "momentum", "eps"), args, strict=False)) | dict(kwargs)
            given.pop("cudnn_enabled", None)
            return self._batch_norm(BatchNormCall(**given))
        return function(*args, **kwargs)


class _WithoutNoise(TorchDispatchMode):
    """Replaces each random draw by its mean where it has a plain one, and reports every draw."""

    def __init__(self, on_draw: Callable[[bool], None]) -> None:
        super().__init__()
        self._on_draw = on_draw

    def __torch_dispatch__(
        self,
        operator: torch._ops.OpOverload,
        types: object,
        args: Sequence[PyTree] = (),
        kwargs: Mapping[str, PyTree] | None = None,
    ) -> PyTree:
        kwargs = kwargs or {}
        if not is_draw(operator, args, kwargs):
            return operator(*args, **kwargs)
        mean = mean_of_draw(operator, args, kwargs)
        self._on_draw(mean is not None)
        return operator(*args, **kwargs) if mean is None else mean

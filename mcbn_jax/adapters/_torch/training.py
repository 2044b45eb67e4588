"""Runs a module's own training call in PyTorch, with dropout and stochastic depth off."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.utils._python_dispatch import TorchDispatchMode

from mcbn_jax._base.types import PyTree
from mcbn_jax.adapters._adapter import OwnTraining, names_a_mean_and_a_variance, refusal
from mcbn_jax.adapters._torch.copies import (
    Intercepting,
    host_state,
    layer_path,
    path_of,
    set_training_mode,
    weights,
)
from mcbn_jax.adapters._torch.interface import Interface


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

    def unchecked(self) -> torch.Tensor:
        """The call's result, whatever the size of the batch."""
        x, mean, var, weight, bias, *options = self
        return torch.batch_norm(x, weight, bias, mean, var, *options, False)


class _StopAtDraw(Exception):
    """Stops the call at a draw that has no plain mean, to start again with that module off.

    Only an exception can leave the user's `forward`, and running on would change its buffers.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module


class TrainingCall:
    """The training call of a module that is a private copy, or borrowed.

    Args:
        module: It gets hooks and other modes.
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
    ) -> OwnTraining:
        """Runs the call, and starts it again whenever it has to switch off a random module.

        Args:
            interface: How to call the module.
            inputs: Makes the input tensors, at each start.
            batch_norm: Stands in for every batch normalization, given the layer's path.
        """

        def intercept(function: Callable[..., PyTree], args: PyTree, kwargs: PyTree) -> PyTree:
            call = batch_norm_call(function, args, kwargs)
            if call is None:
                return function(*args, **kwargs)
            caller = self._names[id(self._stack[-1])]
            path = layer_path(self._weight_names.get(id(call.running_mean)), caller)
            return batch_norm(path, call)

        left_out: list[str] = []
        while True:
            self._stack = []
            self._host_state = host_state()
            tensors = inputs()
            try:
                with Intercepting(intercept), _WithoutNoise(self._on_draw):
                    outputs = interface.call(self._module, tensors)
                if self._had_dropout:
                    left_out.insert(0, "dropout and noise, which were turned off")
                return OwnTraining(outputs, tuple(left_out))
            except _StopAtDraw as draws:
                kind = type(draws.module)
                left_out.append(f"the training mode of {kind.__name__}, which draws random numbers")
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
        """Notes a draw. Without a mean, it stops the innermost training module that is no norm."""
        if has_mean:
            self._had_dropout = True
            return
        for module in reversed(self._stack):
            buffers = (name for name, _ in module.named_buffers(recurse=False))
            if module.training and not names_a_mean_and_a_variance(buffers):
                raise _StopAtDraw(module)


def _freeze_instance_norm(layer: _InstanceNorm, path: str, selects: Callable[[str], bool]) -> None:
    if selects(path):
        raise refusal(
            path,
            "is an instance normalization with running statistics, so it trains on each row's own "
            "statistics and predicts with others",
            "Build it with track_running_stats=False",
        )
    layer.training = False


def batch_norm_call(
    function: Callable[..., PyTree], args: Sequence[PyTree], kwargs: Mapping[str, PyTree]
) -> BatchNormCall | None:
    """The call's arguments, if the function is a batch normalization."""
    if function is torch.nn.functional.batch_norm:
        return BatchNormCall(*args, **kwargs)
    if function is not torch.batch_norm:
        return None
    names = ("input", "weight", "bias", "running_mean", "running_var", "training")
    given = dict(zip((*names, "momentum", "eps"), args, strict=False)) | dict(kwargs)
    given.pop("cudnn_enabled", None)
    return BatchNormCall(**given)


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
        if not _is_draw(operator, args, kwargs):
            return operator(*args, **kwargs)
        mean = _mean_of_draw(operator, args, kwargs)
        self._on_draw(mean is not None)
        return operator(*args, **kwargs) if mean is None else mean


def _is_draw(
    operator: torch._ops.OpOverload, args: Sequence[PyTree], kwargs: Mapping[str, PyTree]
) -> bool:
    """Whether a call draws. Of the operators tagged so, some do only in training or at a rate."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    schema = operator._schema.arguments
    given = {argument.name: argument.default_value for argument in schema}
    given |= dict(zip(given, args, strict=False)) | dict(kwargs)
    return all(given.get(switch, True) for switch in ("train", "training", "dropout_p"))


def _mean_of_draw(
    operator: torch._ops.OpOverload, args: Sequence[PyTree], kwargs: Mapping[str, PyTree]
) -> PyTree | None:
    """What to return in place of a draw, or None if its mean would not serve.

    A uniform draw is mostly compared with a rate, and the mean of that is not found by comparing
    its mean. Nor can a boolean mask hold a mean.
    """
    name = operator.overloadpacket.__name__
    if name in ("randn", "randn_like"):
        return operator(*args, **kwargs).zero_()
    if name == "native_dropout":
        return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
    if name not in ("bernoulli", "bernoulli_", "normal_") or not args[0].is_floating_point():
        return None
    if operator is torch.ops.aten.bernoulli.default:
        return args[0].clone()
    default = 0.0 if name == "normal_" else 0.5
    mean = args[1] if len(args) > 1 else kwargs.get("p", default)
    target = args[0] if name.endswith("_") else torch.empty_like(args[0])
    return target.copy_(mean) if isinstance(mean, torch.Tensor) else target.fill_(mean)

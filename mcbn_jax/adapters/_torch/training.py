"""Runs a module's own training call in PyTorch, with dropout and stochastic depth off."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import torch
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from mcbn_jax._base.types import AnyArray, Outputs, PyTree
from mcbn_jax.adapters._adapter import OwnTraining, refusal
from mcbn_jax.adapters._plan import names_a_mean_and_a_variance
from mcbn_jax.adapters._torch.copies import (
    Skeleton,
    host_state,
    layer_path,
    path_of,
    set_training_mode,
    to_numpy,
    to_torch,
    undisturbed,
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


class _StopAtDraw(Exception):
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
            except _StopAtDraw as draws:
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


def is_draw(
    operator: torch._ops.OpOverload, args: Sequence[PyTree], kwargs: Mapping[str, PyTree]
) -> bool:
    """PyTorch tags the operators that may draw. Some do so only in training, or at some rate."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    schema = operator._schema.arguments
    given = {argument.name: argument.default_value for argument in schema}
    given |= dict(zip(given, args, strict=False)) | dict(kwargs)
    return all(given.get(switch, True) for switch in ("train", "training", "dropout_p"))


def mean_of_draw(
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


def eager_training(
    skeleton: Skeleton,
    interface: Interface,
    params: Mapping[str, AnyArray],
    inputs: Sequence[AnyArray],
    selects: Callable[[str], bool],
    stochastic: Collection[str],
) -> OwnTraining:
    """Runs a copy of the module that holds `params`, with all other layers frozen."""

    def tensors() -> list[torch.Tensor]:
        return [to_torch(*pair) for pair in zip(inputs, interface.dtypes, strict=True)]

    def batch_norm(path: str, call: BatchNormCall) -> torch.Tensor:
        is_frozen = path not in stochastic and call.running_mean is not None
        return torch.nn.functional.batch_norm(*call._replace(training=not is_frozen))

    with undisturbed():
        module = skeleton.filled(lambda name, old: to_torch(params[name], old.dtype))
        trained = TrainingCall(module, selects).run(interface, tensors, batch_norm)

    left_out = [
        f"the training mode of {name}, which draws random numbers" for name in trained.switched_off
    ]
    if trained.had_dropout:
        left_out.insert(0, "dropout and noise, which were turned off")
    outputs = jax.tree.map(
        lambda leaf: to_numpy(leaf, "an output") if isinstance(leaf, torch.Tensor) else None,
        trained.outputs,
    )
    return OwnTraining(outputs, tuple(left_out))

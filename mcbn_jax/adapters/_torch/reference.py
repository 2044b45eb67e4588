"""PyTorch's own training-mode outputs, for `check`. They pass through none of our operators."""

from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import torch

from mcbn_jax._base.types import AnyArray
from mcbn_jax.adapters._base import OwnTraining
from mcbn_jax.adapters._torch.interface import Interface
from mcbn_jax.adapters._torch.randomness import undisturbed
from mcbn_jax.adapters._torch.skeleton import Skeleton
from mcbn_jax.adapters._torch.tensors import to_numpy, to_torch
from mcbn_jax.adapters._torch.training import BatchNormCall, TrainingCall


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

"""The means of PyTorch's random draws. With them, dropout and added noise do nothing."""

from collections.abc import Mapping, Sequence

import torch

from mcbn_jax._base.types import PyTree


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

"""The usual names by which a model is told to train or to infer."""

import enum
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

# Each flag's value in training.
FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "use_running_average": False,
    "deterministic": False,
    "inference": False,
}
# Beside another flag, an attribute of this name is how a model freezes a part of itself.
_FREEZES = "use_running_average"


class Reach(enum.IntEnum):
    """How many flags are set. Training takes the least that makes a layer use batch statistics.

    A flag that is left alone may be the one that freezes a backbone. Inference sets them all.
    """

    CALL = enum.auto()  # The call's arguments, or if it has none, the model's own attributes.
    MODEL = enum.auto()  # Both.
    INNER = enum.auto()  # The attributes of inner modules too.


class Flags(NamedTuple):
    """The values to pass to a call, and those to set on its module."""

    arguments: dict[str, Any]
    attributes: dict[str, Any]


def parameters(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}


def attribute_flags(module: object, training: bool) -> dict[str, bool]:
    """The flags that a module holds as attributes, set for training or for inference."""
    held = getattr(module, "__dict__", {})
    return {
        name: value == training for name, value in FLAGS.items() if isinstance(held.get(name), bool)
    }


def flags_for(
    function: Callable[..., object], module: object, training: bool, reach: Reach
) -> Flags:
    """The flags among a function's arguments and its module's attributes, within `reach`."""
    signature = parameters(function)
    arguments = {name: value == training for name, value in FLAGS.items() if name in signature}
    attributes = attribute_flags(module, training)
    if not training or reach > Reach.CALL:
        return Flags(arguments, attributes)
    if arguments:
        attributes = {name: value for name, value in attributes.items() if name in arguments}
    if len(arguments | attributes) > 1:
        if _FREEZES in attributes and _FREEZES in arguments and signature[_FREEZES].default is None:
            del arguments[_FREEZES]  # It only overrides the attribute.
        attributes.pop(_FREEZES, None)
    return Flags(arguments, attributes)

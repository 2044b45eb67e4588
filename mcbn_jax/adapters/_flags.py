"""The usual names by which a model is told to train or to infer."""

import inspect
from collections.abc import Callable, Mapping

# Each flag's value in training.
FLAGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "use_running_average": False,
    "deterministic": False,
    "inference": False,
}


def parameters(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}


def call_flags(function: Callable[..., object], training: bool) -> dict[str, bool]:
    """The flags among a function's arguments, set for training or for inference."""
    names = parameters(function)
    return {name: value == training for name, value in FLAGS.items() if name in names}


def attribute_flags(module: object, training: bool) -> dict[str, bool]:
    """The flags that a module holds as attributes, set for training or for inference."""
    held = vars(module)
    return {
        name: value == training for name, value in FLAGS.items() if isinstance(held.get(name), bool)
    }

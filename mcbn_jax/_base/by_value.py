"""Hashable stand-ins for the objects that a model is built from."""

import dataclasses
import types
from collections.abc import Hashable, Mapping

import numpy as np


class _ByIdentity:
    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def by_value(value: object) -> Hashable:
    """A stand-in that compares by value where it can, and by identity otherwise."""
    return _frozen(value, met={})


def _frozen(value: object, met: dict[int, int]) -> Hashable:
    """`met` numbers the linen modules seen so far, by their `id`."""
    if isinstance(value, Mapping):
        return type(value), tuple((key, _frozen(item, met)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return type(value), tuple(_frozen(item, met) for item in value)
    if isinstance(value, types.SimpleNamespace):
        return "namespace", _frozen(vars(value), met)
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        if hasattr(value, "scope"):  # One linen module in two places is not two equal modules.
            if id(value) in met:
                return "shared", met[id(value)]
            met[id(value)] = len(met)
        fields = (field.name for field in dataclasses.fields(value) if field.name != "parent")
        return type(value), tuple(_frozen(getattr(value, name, None), met) for name in fields)
    try:
        hash(value)
    except TypeError:
        return _ByIdentity(value)
    return type(value), value

"""A private copy of a Keras model's layers, which shares the model's variables.

Keras has no way to intercept a layer's call, so hooks must sit on the layers themselves. Its own
`clone_model` builds new weights, and cannot copy the inside of a subclassed model.
"""

import functools
import types
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

# The graph's other objects that refer to layers. Keras does not export their classes.
_HOLDERS = {"Node", "Tracker"}
# These lead to every model that a layer was ever part of, and no call needs them.
_CONNECTIONS = {"_inbound_nodes", "_outbound_nodes"}
# A larger array is more likely data that a closure happens to hold than a part of the model.
_MOST_COPIED_BYTES = 2**24


def copy_layers(model: keras.Layer) -> keras.Layer:
    """Copies the layers and whatever holds one: containers, bound methods and closures."""
    return _Copier().copy(model)


class _Copier:
    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}
        self._originals: list[object] = []  # Kept alive, so that no `id` is given out twice.

    def copy(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        self._originals.append(value)
        if isinstance(value, keras.Operation) or _is_holder(value):
            return self._object(value)
        self._copies[id(value)] = value  # What a cycle through a container or a closure finds.
        self._copies[id(value)] = self._other(value)
        return self._copies[id(value)]

    def _object(self, value: object) -> object:
        new = self._copies[id(value)] = object.__new__(type(value))
        for name, held in list(vars(value).items()):
            vars(new)[name] = [] if name in _CONNECTIONS else self.copy(held)
        return new

    def _other(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value.copy() if value.nbytes <= _MOST_COPIED_BYTES else value
        if isinstance(value, dict):
            items = {key: self.copy(held) for key, held in list(value.items())}
            return items if _is_plain(value) or _differ(items.values(), value.values()) else value
        if isinstance(value, list | tuple | set):
            return self._sequence(value)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.copy(value.__self__))
        if type(value) is functools.partial:
            args, keywords = self.copy(value.args), self.copy(value.keywords)
            return functools.partial(self.copy(value.func), *args, **keywords)
        if isinstance(value, types.FunctionType) and value.__closure__:
            return self._closure(value)
        return value

    def _sequence(self, value: list[Any] | tuple[Any, ...] | set[Any]) -> Iterable[Any]:
        items = [self.copy(held) for held in list(value)]
        if not _is_plain(value) and not _differ(items, value):
            return value
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(items)
        return set(items) if isinstance(value, set) else items

    def _closure(self, function: types.FunctionType) -> types.FunctionType:
        cells = tuple(self._cell(cell) for cell in function.__closure__ or ())
        new = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, cells
        )
        new.__kwdefaults__ = function.__kwdefaults__
        vars(new).update(vars(function))
        return new

    def _cell(self, cell: types.CellType) -> types.CellType:
        try:
            return types.CellType(self.copy(cell.cell_contents))
        except ValueError:  # A name that was never assigned.
            return cell


def _is_holder(value: object) -> bool:
    return type(value).__name__ in _HOLDERS and type(value).__module__.startswith("keras.")


def _is_plain(container: object) -> bool:
    """Whether a built-in container can take its place. Keras's tracked ones report to the model."""
    return type(container) in (dict, list, set) or hasattr(container, "tracker")


def _differ(copies: Iterable[object], originals: Iterable[object]) -> bool:
    return any(new is not old for new, old in zip(copies, originals, strict=True))

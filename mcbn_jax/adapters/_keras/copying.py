"""A private copy of a Keras model's layers, which shares the model's variables.

Keras has no way to intercept a layer's call, so hooks must sit on the layers themselves. Its own
`clone_model` builds new weights, and cannot copy the inside of a subclassed model.
"""

import contextlib
import functools
import types
from collections.abc import Hashable, Iterable
from typing import Any, cast

import keras
import numpy as np

# The graph's other objects that refer to layers. Keras does not export their classes.
_HOLDERS = {"Node", "Tracker"}
# These lead to every model that a layer was ever part of, and no call needs them.
_CONNECTIONS = {"_inbound_nodes", "_outbound_nodes"}
# A larger array is more likely data that a closure happens to hold than a part of the model.
_MOST_COPIED_BYTES = 2**24


def copy_layers(model: keras.Layer) -> keras.Layer:
    """Copies the layers and whatever holds one: containers, plain objects and functions."""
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
        new = self._copies[id(value)] = _blank(value)
        for name, held in list(vars(value).items()):
            vars(new)[name] = [] if name in _CONNECTIONS else self.copy(held)
        call = getattr(type(value), "call", None)
        if "call" not in vars(new) and _reaches_a_layer(call):
            vars(new)["call"] = types.MethodType(self.copy(call), new)
        return new

    def _other(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value.copy() if value.nbytes <= _MOST_COPIED_BYTES else value
        if isinstance(value, dict):
            items = {self._key(key): self.copy(held) for key, held in list(value.items())}
            return items if _is_plain(value) or _differ(items.values(), value.values()) else value
        if isinstance(value, list | tuple | set):
            return self._sequence(value)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.copy(value.__self__))
        if type(value) is functools.partial:
            args, keywords = self.copy(value.args), self.copy(value.keywords)
            return functools.partial(self.copy(value.func), *args, **keywords)
        if isinstance(value, types.FunctionType) and _may_hold_a_layer(value):
            return self._function(value)
        return value

    def _key(self, key: Hashable) -> Hashable:
        return self.copy(key) if isinstance(key, keras.Layer) else key

    def _sequence(self, value: list[Any] | tuple[Any, ...] | set[Any]) -> Iterable[Any]:
        items = [self.copy(held) for held in list(value)]
        if not _is_plain(value) and not _differ(items, value):
            return value
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(items)
        return set(items) if isinstance(value, set) else items

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        cells = tuple(self._cell(cell) for cell in function.__closure__ or ())
        names = function.__globals__
        if layers := _global_layers(function):
            names = names | self.copy(layers)
        new = types.FunctionType(
            function.__code__, names, None, self.copy(function.__defaults__), cells
        )
        new.__kwdefaults__ = self.copy(function.__kwdefaults__)
        vars(new).update(vars(function))
        return new

    def _cell(self, cell: types.CellType) -> types.CellType:
        try:
            return types.CellType(self.copy(cell.cell_contents))
        except ValueError:  # A name that was never assigned.
            return cell


def _is_holder(value: object) -> bool:
    """Whether it is a part of Keras's graph, or a user's plain object with a layer in it."""
    kind = type(value)
    if kind.__module__.startswith("keras."):
        return kind.__name__ in _HOLDERS
    is_plain = kind.__new__ is object.__new__ or kind is types.SimpleNamespace
    return is_plain and _any_layer(getattr(value, "__dict__", {}).values())


def _blank(value: object) -> object:
    kind = type(value)
    return kind() if kind is types.SimpleNamespace else object.__new__(kind)


def _any_layer(values: Iterable[object]) -> bool:
    """Among the values, or directly in those that are containers."""
    for value in values:
        held = value.values() if isinstance(value, dict) else value
        items = held if isinstance(value, dict | list | tuple) else [value]
        if any(isinstance(item, keras.Layer) for item in cast(Iterable[object], items)):
            return True
    return False


def _global_layers(function: types.FunctionType) -> dict[str, object]:
    used = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    return {name: value for name, value in used.items() if _any_layer([value])}


def _may_hold_a_layer(function: types.FunctionType) -> bool:
    """Any other keeps its identity, by which Keras tells one activation from another."""
    defaults = [function.__defaults__, function.__kwdefaults__]
    is_the_user_s = not (function.__module__ or "").startswith(("keras.", "jax."))
    return is_the_user_s and bool(
        function.__closure__ or _any_layer(defaults) or _global_layers(function)
    )


def _reaches_a_layer(method: object) -> bool:
    """Whether a class's method uses a layer other than through `self`."""
    if not isinstance(method, types.FunctionType):
        return False
    with contextlib.suppress(ValueError):  # A name that was never assigned.
        if _any_layer(cell.cell_contents for cell in method.__closure__ or ()):
            return True
    return bool(_global_layers(method))


def _is_plain(container: object) -> bool:
    """Whether a built-in container can take its place. Keras's tracked ones report to the model."""
    return type(container) in (dict, list, set) or hasattr(container, "tracker")


def _differ(copies: Iterable[object], originals: Iterable[object]) -> bool:
    return any(new is not old for new, old in zip(copies, originals, strict=True))

"""Frozen dataclasses as pytrees."""

import dataclasses
from typing import Any, TypeVar

import jax

_Class = TypeVar("_Class", bound=type)


def register(cls: _Class) -> _Class:
    """Like `register_dataclass`, but JAX rebuilds instances without running `__post_init__`.

    A gradient or an `in_axes` tree has the structure of a likelihood and none of its constraints.
    """
    fields = dataclasses.fields(cls)
    static = [field.name for field in fields if field.metadata.get("static")]
    data = [field.name for field in fields if field.name not in static]

    def flatten(self: Any) -> tuple[list[Any], tuple[Any, ...]]:
        values = self.__dict__
        return [values[name] for name in data], tuple([values[name] for name in static])

    def flatten_with_keys(self: Any) -> tuple[list[Any], tuple[Any, ...]]:
        children, aux = flatten(self)
        return list(zip(map(jax.tree_util.GetAttrKey, data), children, strict=True)), aux

    def unflatten(aux: tuple[Any, ...], children: Any) -> Any:
        self: Any = object.__new__(cls)
        self.__dict__.update(zip(static + data, (*aux, *children), strict=True))
        return self

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls

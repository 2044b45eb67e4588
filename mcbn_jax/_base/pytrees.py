"""Small tools for pytrees, and frozen dataclasses as pytrees."""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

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


def is_concrete(*trees: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def length(tree: Any) -> int:
    """The size of the leading axis that all leaves share."""
    return int(jax.tree.leaves(tree)[0].shape[0])


def shapes(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.shape, tree)


def num_bytes(shapes: Any) -> int:
    """Of a pytree of shapes. Tokens have none."""
    arrays = (leaf for leaf in jax.tree.leaves(shapes) if hasattr(leaf, "dtype"))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in arrays)


def joined(parts: list[Any], total: int) -> Any:
    """The first `total` draws of several results. On the host this compiles nothing."""
    if len(parts) == 1 and length(parts[0]) == total:
        return parts[0]
    if not is_concrete(parts):
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[:total], *parts)
    return jax.device_put(jax.tree.map(lambda *leaves: np.concatenate(leaves)[:total], *parts))

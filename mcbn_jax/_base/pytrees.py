"""Small tools for pytrees, and frozen dataclasses as pytrees."""

import copy
import dataclasses
import functools
from collections.abc import Hashable, Iterable
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from mcbn_jax._base.jax_internals import is_tracer
from mcbn_jax._base.types import AnyArray, PyTree, Shapes

_Class = TypeVar("_Class", bound=type)
_Tree = TypeVar("_Tree")
_Aux: TypeAlias = tuple[tuple[str, ...], tuple[Hashable, ...]]  # Children's names, and the static.


def is_concrete(*trees: PyTree) -> bool:
    """Whether every value can be read now, as it cannot under `jit`, `vmap` or `grad`."""
    return not any(is_tracer(leaf) for leaf in jax.tree.leaves(trees))


def length(tree: PyTree) -> int:
    """The size of the leading axis that all leaves share. Under `jax.export` it may be a symbol."""
    size: int = jax.tree.leaves(tree)[0].shape[0]
    return size


def is_symbolic(size: int) -> bool:
    """Whether a size is one of `jax.export.symbolic_shape`, and so is known only at run time."""
    return jax.export.is_symbolic_dim(size)


def take_rows(tree: _Tree, rows: AnyArray | slice | int) -> _Tree:
    """Indexes the leading axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def copy_host_arrays(tree: _Tree) -> _Tree:
    """Copies the host arrays, since their owner may fill them again."""
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, tree)


def shapes(tree: PyTree) -> PyTree:
    """Each leaf's shape, for a message."""
    return jax.tree.map(lambda leaf: leaf.shape, tree)


def abstract_rows(rows: PyTree, num_rows: int) -> Shapes:
    """The shapes of `num_rows` rows like these, in the types that JAX would give them."""

    def abstract(leaf: AnyArray) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
        return jax.ShapeDtypeStruct((num_rows, *leaf.shape[1:]), dtype)

    return jax.tree.map(abstract, rows)


def num_bytes(tree: PyTree | Shapes) -> int:
    """The total size of the leaves. One without a dtype, such as an effect's token, counts as 0."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype"))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in arrays)


def register(cls: _Class) -> _Class:
    """Like `register_dataclass`, but JAX rebuilds instances without checking their values.

    A gradient or an `in_axes` tree has the structure of a likelihood and none of its constraints.
    A field with the metadata `"optional"` is no child while it is None. So a class that gains one
    keeps the structure that older checkpoints hold.
    """
    fields = dataclasses.fields(cls)
    static = [field.name for field in fields if field.metadata.get("static")]
    optional = [field.name for field in fields if field.metadata.get("optional")]
    always = tuple(field.name for field in fields if field.name not in static + optional)

    def flatten(self: object) -> tuple[list[PyTree], _Aux]:
        values = self.__dict__
        names = always + tuple([name for name in optional if values.get(name) is not None])
        return [values[name] for name in names], (names, tuple([values[name] for name in static]))

    def flatten_with_keys(self: object) -> tuple[list[PyTree], _Aux]:
        children, aux = flatten(self)
        return list(zip(map(jax.tree_util.GetAttrKey, aux[0]), children, strict=True)), aux

    def unflatten(aux: _Aux, children: Iterable[PyTree]) -> object:
        self: object = object.__new__(cls)
        self.__dict__.update(zip((*static, *aux[0]), (*aux[1], *children), strict=True))
        return self

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls


def with_values(instance: _Tree, **fields: object) -> _Tree:
    """A copy of a registered dataclass with other values, which are not checked."""
    changed = copy.copy(instance)
    vars(changed).update(fields)
    return changed


def unsharded(tree: _Tree) -> _Tree:
    """Drops shardings over Explicit axes from the arrays' types, since tiles cut across them."""

    def replicate(leaf: Array) -> Array:
        sharding = jax.typeof(leaf).sharding
        if not any(sharding.spec):
            return leaf
        return jax.sharding.reshard(leaf, NamedSharding(sharding.mesh, PartitionSpec()))

    return jax.tree.map(replicate, tree)


def is_split(array: AnyArray) -> bool:
    """Whether its devices each hold a part of it."""
    return not isinstance(array, np.ndarray) and not array.is_fully_replicated


def survives_numpy(array: AnyArray) -> bool:
    """Whether it can go to NumPy and back, with no change of its type or its layout."""
    if isinstance(array, np.ndarray):
        return True
    if not isinstance(array.dtype, np.dtype) or array.weak_type:  # A random key is no NumPy array.
        return False
    return _platform_if_whole(array.sharding) is not None


def is_in_host_memory(array: AnyArray) -> bool:
    """Whether NumPy can stand in for JAX, without a transfer and with no change of type."""
    if isinstance(array, np.ndarray):
        return True
    return survives_numpy(array) and _platform_if_whole(array.sharding) == "cpu"


@functools.lru_cache(maxsize=64)
def _platform_if_whole(sharding: jax.sharding.Sharding) -> str | None:
    is_whole = sharding.is_fully_replicated and sharding.is_fully_addressable
    device: Any = next(iter(sharding.device_set))
    return device.platform if is_whole else None

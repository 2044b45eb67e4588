"""Making a subclass of `Likelihood` a frozen dataclass and a pytree that loses no state."""

import dataclasses
import functools
import inspect
import numbers
import re
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from mcbn_jax._base import pytrees
from mcbn_jax._base.types import AnyArray, PyTree
from mcbn_jax._data.arrays import as_array, owned

_AS_STATIC = 'dataclasses.field(metadata={"static": True})'


def make_pytree(cls: type) -> None:
    """Makes a class a frozen dataclass, and registers it."""
    dataclasses.dataclass(frozen=True, repr=False, eq=False)(cls)
    # `Likelihood` has its own, and a `@dataclass` on top would refuse to replace these.
    del cls.__setattr__, cls.__delattr__
    pytrees.register(cls)


def make_checked_pytree(cls: type[Any]) -> None:
    """`make_pytree` for a user's class, whose instances are checked as they are made."""
    _check_body(cls)
    declared = {name: f for name, f in vars(cls).items() if isinstance(f, dataclasses.Field)}
    make_pytree(cls)
    for name, field in declared.items():  # A `@dataclass` on top must find them as they were.
        setattr(cls, name, field)
    cls.__init__ = _then_settled(cls, cls.__init__)


def is_number_list(node: object) -> bool:
    """Whether it is a list that stands for one array, and not a container of several."""
    leaves = jax.tree.leaves(node) if isinstance(node, list) else []
    return bool(leaves) and all(isinstance(leaf, numbers.Number | np.bool_) for leaf in leaves)


def _check_body(cls: type) -> None:
    if vars(cls).get("__slots__"):
        raise TypeError(f"{cls.__name__} cannot have slots. Leave out slots=True and __slots__.")
    if any(isinstance(member, functools.cached_property) for member in vars(cls).values()):
        raise TypeError(f"{cls.__name__} would cache a traced value. Use a plain property.")
    inherited = getattr(cls, "__dataclass_fields__", {})
    for name in (vars(cls).keys() & inherited) - inspect.get_annotations(cls).keys():
        raise TypeError(
            f"{cls.__name__} sets the field {name} without an annotation, which would have no "
            f"effect. To change its default, write `{name}: float = ...`, with its type."
        )


def _then_settled(cls: type, init: Callable[..., None]) -> Callable[..., None]:
    """`init`, after which the instance holds its fields alone, and its numbers as arrays."""

    @functools.wraps(init)
    def __init__(self: Any, *args: object, **kwargs: object) -> None:
        init(self, *args, **kwargs)
        if type(self) is cls:  # Or else a subclass's constructor is still at work.
            _settle_fields(self)

    return __init__


def _settle_fields(likelihood: Any) -> None:
    fields = dataclasses.fields(likelihood)
    for name in vars(likelihood).keys() - {field.name for field in fields}:
        raise TypeError(outside_the_fields(likelihood, name))
    vars(likelihood).update({field.name: _settled(likelihood, field) for field in fields})


def outside_the_fields(likelihood: object, name: str) -> str:
    return (
        f"{type(likelihood).__name__} sets {name}, which is not one of its fields, so jit and save "
        f"would lose it. Declare it in the class, as in `{name}: float`, or make it a property."
    )


def _settled(likelihood: object, field: dataclasses.Field[object]) -> PyTree:
    """A field's value. Its numbers get one fixed dtype, so that a new value never recompiles."""
    name = f"{type(likelihood).__name__}.{field.name}"
    value = getattr(likelihood, field.name)
    if isinstance(value, dataclasses.Field):
        raise TypeError(f"{name} was never set. Leave out init=False and your own __init__.")
    if field.metadata.get("static"):
        if not isinstance(value, Hashable):
            raise TypeError(
                f"{name} is static, so it must be hashable, but is a {type(value).__name__}. Pass "
                "a tuple, or for an array do not make the field static."
            )
        return value
    holds_integers = re.search(r"\bint\b", str(field.type)) is not None
    as_leaf = functools.partial(_as_leaf, name=name, holds_integers=holds_integers)
    return jax.tree.map(as_leaf, value, is_leaf=is_number_list)


def _as_leaf(value: object, name: str, holds_integers: bool) -> AnyArray:
    if isinstance(value, jax.Array):
        return value.astype(value.dtype) if jax.typeof(value).weak_type else value
    is_plain = isinstance(value, numbers.Number | list)
    if not (is_plain or hasattr(value, "__array__")):
        raise TypeError(
            f"{name} is a {type(value).__name__}, but a field is traced and must hold numbers. "
            f"Declare it with {_AS_STATIC}."
        )
    array = as_array(value, name)
    if is_plain and array.dtype.kind == "i" and not holds_integers:
        array = array.astype(float)
    return owned(array, name)

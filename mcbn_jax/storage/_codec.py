"""From objects to plain values and back, driven by their fields.

A plain value is None, a boolean, a number, a string, a NumPy array or scalar, or a tuple, list,
dict or `Record` of plain values. A dataclass or named tuple under `stored` becomes a `Record`, and
so does any likelihood. No other class is ever built from a file.

`build` checks each field against its annotation, the shapes of jaxtyping included. What an
annotation cannot say belongs in the constructor.
"""

import dataclasses
import inspect
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np
from jaxtyping import AbstractArray, jaxtyped

from mcbn_jax._base.types import PyTree
from mcbn_jax.likelihoods._protocol import Likelihood, class_named, stored_name
from mcbn_jax.storage._archive import BadFileError

Plain: TypeAlias = Any
SCALARS = (type(None), bool, int, float, str)
_Class = TypeVar("_Class", bound=type)


@dataclasses.dataclass(frozen=True)
class Record:
    """An object in plain values, under its class's stored name."""

    name: str
    fields: dict[str, Plain]


class Registration(NamedTuple):
    """A class, and the arguments of `stored`."""

    cls: type
    without: tuple[str, ...] = ()
    on_device: bool = False


REGISTRY: dict[str, Registration] = {}


def stored(
    name: str, *, without: tuple[str, ...] = (), on_device: bool = False
) -> Callable[[_Class], _Class]:
    """Lets files hold a class. Its name there, and those of its fields, are part of the format.

    Args:
        name: Its name in a file, in lower case, which tells it from a likelihood's.
        without: Fields that are not stored, and that `build` must be given.
        on_device: Whether `build` puts its arrays on the device. Otherwise they stay on the host.
    """

    def register(cls: _Class) -> _Class:
        REGISTRY[name] = Registration(cls, without, on_device)
        return cls

    return register


def stored_fields(registration: Registration) -> dict[str, inspect.Parameter]:
    """The constructor's parameters, by their names in a file: without a private one's `_`."""
    parameters = inspect.signature(registration.cls).parameters
    kept = (each for each in parameters.values() if each.name not in registration.without)
    prefix = "" if issubclass(registration.cls, Likelihood) else "_"  # A user's may have x and _x.
    return {each.name.removeprefix(prefix): each for each in kept}


def describe(value: object, where: str) -> Plain:
    """The plain form of a value. `where` names it in a refusal."""
    if type(value) in SCALARS or isinstance(value, np.number | np.bool_):
        return value
    if isinstance(value, np.ndarray | jax.Array):
        return np.asarray(value)
    if isinstance(value, Likelihood):
        return _record(stored_name(type(value)), Registration(type(value)), _remade(value), where)
    for name, registration in REGISTRY.items():
        if type(value) is registration.cls:
            return _record(name, registration, value, where)
    if type(value) is tuple or type(value) is list:
        return type(value)(describe(child, f"{where}[{i}]") for i, child in enumerate(value))
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: describe(child, f"{where}[{key!r}]") for key, child in value.items()}
    raise TypeError(
        f"save cannot store this {type(value).__name__}, in {where}. Use arrays, numbers, strings "
        "and likelihoods, in plain tuples, lists, or dicts with strings as keys."
    )


def _record(name: str, registration: Registration, value: object, where: str) -> Record:
    fields = {
        key: describe(getattr(value, parameter.name), f"{where}.{key}")
        for key, parameter in stored_fields(registration).items()
    }
    return Record(name, fields)


def _remade(likelihood: PyTree) -> PyTree:
    """The likelihood as its constructor will make it on loading, which must be as it is."""
    again = dataclasses.replace(likelihood)
    pairs = zip(jax.tree.leaves(again), jax.tree.leaves(likelihood), strict=True)
    structures = {jax.tree.structure(again), jax.tree.structure(likelihood)}
    if len(structures) > 1 or not all(_is_equal(new, old) for new, old in pairs):
        raise TypeError(
            f"save cannot store a {type(likelihood).__name__}, since its constructor changes the "
            "values of its fields, and would change them again on loading. Let __post_init__ only "
            "check them, and convert them in a function that makes the likelihood."
        )
    return again


def _is_equal(new: np.ndarray, old: np.ndarray) -> bool:
    return np.array_equal(new, np.asarray(old, new.dtype), equal_nan=True)


def build(value: Plain, **given: object) -> Any:
    """The reverse of `describe`. `given` are the fields that a record is stored without."""
    if isinstance(value, Record):
        return _instance(value, given)
    if isinstance(value, tuple | list):
        return type(value)(map(build, value))
    if isinstance(value, dict):
        return {key: build(child) for key, child in value.items()}
    return value


def _instance(record: Record, given: dict[str, object]) -> object:
    """A field that the record lacks takes its default."""
    registration = REGISTRY.get(record.name) or Registration(_likelihood_named(record.name))
    parameters = stored_fields(registration)
    required = {key for key, each in parameters.items() if each.default is each.empty}
    if not required <= record.fields.keys() <= parameters.keys():
        raise BadFileError(
            f"its {record.name} has the fields {list(record.fields)}, but that class takes "
            f"{list(parameters)}. Load it with the code that saved it, or save it again."
        )
    values = {parameters[key].name: build(child) for key, child in record.fields.items()}
    if record.name in REGISTRY:  # A likelihood's annotations may be a user's, and mean anything.
        _check_types(record.name, registration.cls, values)
    instance = registration.cls(**values, **given)
    return jax.device_put(instance) if registration.on_device else instance


def _likelihood_named(name: str) -> type:
    try:
        return class_named(name)
    except ValueError as error:
        raise BadFileError(str(error)) from None


def _check_types(name: str, cls: type, values: dict[str, object]) -> None:
    annotations = typing.get_type_hints(cls)
    with jaxtyped("context"):  # An axis has one size in all of a record's fields.
        for key, value in values.items():
            if not _is_of(value, annotations[key]):
                raise ValueError(f"its {name}'s {key.lstrip('_')} has the wrong shape or type")


def _is_of(value: Any, annotation: Any) -> bool:
    """Whether a value suits an annotation, where NumPy's arrays pass for JAX's."""
    kind, parts = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind is Any:
        return True
    if kind is Literal:
        return value in parts
    if kind in (typing.Union, types.UnionType):
        return any(_is_of(value, part) for part in parts)
    if isinstance(value, np.ndarray | np.generic):
        if issubclass(kind, AbstractArray):
            return isinstance(np.asarray(value), kind.dtype[np.ndarray, kind.dim_str])
        return kind is np.ndarray or kind is jax.Array
    if kind is float:
        return type(value) in (int, float)
    if not issubclass(type(value), kind):
        return False
    if kind is dict:
        return all(_is_of(child, parts[1]) for child in value.values())
    if kind is list or ... in parts:
        return all(_is_of(child, parts[0]) for child in value)
    return kind is not tuple or (len(value) == len(parts) and all(map(_is_of, value, parts)))

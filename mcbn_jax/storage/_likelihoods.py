"""A likelihood, or a pytree of them, as an entry of the header and named arrays."""

import dataclasses
import inspect
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mcbn_jax import likelihoods
from mcbn_jax._base.types import ArrayLike, PyTree
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._protocol import LikelihoodTree
from mcbn_jax.storage._contents import JSON

KINDS: dict[str, type[Likelihood]] = {
    name: cls
    for name in likelihoods.__all__
    if not inspect.isabstract(cls := getattr(likelihoods, name))
}
_SEQUENCES = {"tuple": tuple, "list": list}


class Encoded(NamedTuple):
    """`layout` is None, a class's name, or a container of layouts under the name of its type."""

    layout: JSON
    arrays: dict[str, np.ndarray]


def encode(likelihood: Likelihood | LikelihoodTree | None) -> Encoded:
    arrays: dict[str, np.ndarray] = {}
    numbers = itertools.count()

    def layout(node: PyTree) -> JSON:
        if node is None:
            return None
        if isinstance(node, Likelihood):
            prefix = "" if node is likelihood else _prefix(next(numbers))
            for field in _fields(type(node)):
                arrays[prefix + field.name] = _storable(getattr(node, field.name))
            return _kind(node)
        if type(node) in _SEQUENCES.values():
            return {type(node).__name__: [layout(child) for child in node]}
        if isinstance(node, Mapping) and all(isinstance(key, str) for key in node):
            return {"dict": {key: layout(child) for key, child in node.items()}}
        raise TypeError(
            f"save cannot store likelihoods in this {type(node).__name__}. Put them in plain "
            "tuples, lists, or dicts with strings as keys."
        )

    encoded = Encoded(layout(likelihood), arrays)
    decode(encoded)  # One that came out of `jit` has not been checked yet.
    return encoded


def decode(encoded: Encoded) -> Likelihood | LikelihoodTree | None:
    """Each likelihood's constructor checks its values."""
    numbers = itertools.count()

    def build(layout: JSON) -> PyTree:
        match layout:
            case None:
                return None
            case str():
                prefix = "" if isinstance(encoded.layout, str) else _prefix(next(numbers))
                return _construct(KINDS[layout], encoded.arrays, prefix)
            case {"dict": dict(children)}:
                return {key: build(child) for key, child in children.items()}
            case {"tuple": list(children)}:
                return tuple(build(child) for child in children)
            case {"list": list(children)}:
                return [build(child) for child in children]
        raise ValueError("its header describes no likelihood.")

    return build(encoded.layout)


def _storable(value: ArrayLike) -> np.ndarray:
    """A file would lose a type that is not NumPy's own, such as bfloat16, so that is widened."""
    array = np.asarray(value)
    return array if array.dtype.kind in "biuf" else array.astype(np.float32)


def _prefix(number: int) -> str:
    return f"likelihood_{number}/"


def _kind(likelihood: Likelihood) -> str:
    kind = type(likelihood).__name__
    if KINDS.get(kind) is not type(likelihood):
        raise TypeError(f"save cannot store a {kind}. Pass one of {list(KINDS)}.")
    return kind


def _fields(cls: PyTree) -> tuple[dataclasses.Field[object], ...]:
    """What is stored of a class of likelihoods: each field, under its own name."""
    return tuple(field for field in dataclasses.fields(cls) if field.name != "columns")


def _construct(cls: type[Likelihood], arrays: dict[str, np.ndarray], prefix: str) -> Likelihood:
    values = {}
    for field in _fields(cls):
        stored = arrays[prefix + field.name]
        values[field.name] = stored.item() if field.metadata.get("static") else stored
    return cls(**values)

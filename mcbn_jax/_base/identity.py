"""When two networks are equal.

`jit` finds compiled code by equality, so a network that is built again should equal the first one,
but only if it still computes the same. No look at the objects can tell: a model may read a mutable
config, a closure or a global. So a network remembers the programs that it was traced into. One
that is built from like objects is traced on the same shapes, and equals it if the programs agree.
"""

import abc
import dataclasses
import hashlib
import types
import uuid
import weakref
from collections.abc import (
    Callable,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import numpy as np

from mcbn_jax._base import jax_internals
from mcbn_jax._base.jax_internals import ArrayType, Body, Constant, Traced, Variable, is_tracer
from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import AnyArray, PyTree, Shape, Shapes

_Source = TypeVar("_Source")


class Identity(abc.ABC, Generic[_Source]):
    """What equal networks share. It compares by identity, and is freed with the last of them.

    Attributes:
        source: What the latest of them was built from. All of them run it.
    """

    _living: ClassVar[MutableMapping[Hashable, "Identity"]] = weakref.WeakValueDictionary()

    def __init__(self, source: _Source) -> None:
        self.source = source

    @classmethod
    def of(cls, source: _Source) -> Self:
        key = (cls, cls._key(source))
        known = cls._living.get(key)
        if isinstance(known, cls) and known._has_not_changed(source):
            known.source = source
            return known
        new = cls._living[key] = cls(source)
        return new

    @staticmethod
    @abc.abstractmethod
    def _key(source: _Source) -> Hashable:
        """Equal for sources that look alike."""

    @abc.abstractmethod
    def _gives_the_same_programs(self, source: _Source) -> bool:
        """Whether tracing `source` gives every program that has been recorded."""

    def _has_not_changed(self, source: _Source) -> bool:
        try:
            return self._gives_the_same_programs(source)
        except Exception:  # It no longer fits those shapes. Any real fault shows when it is used.
            return False

    def __reduce__(self) -> tuple[Callable[[_Source], Self], tuple[_Source]]:
        return type(self).of, (self.source,)


class Signature(NamedTuple):
    """The structure, shapes and dtypes of a call's arguments, the last of which holds rows."""

    structure: jax.tree_util.PyTreeDef
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, *arguments: PyTree, num_rows: int | None = None) -> Self:
        """`num_rows` replaces the number of rows."""

        def abstract(leaf: AnyArray, leading: Shape = ()) -> jax.ShapeDtypeStruct:
            found = jax.typeof(leaf)
            return jax.ShapeDtypeStruct(leading + found.shape[len(leading) :], found.dtype)

        *others, rows = arguments
        leading = () if num_rows is None else (num_rows,)
        rows = jax.tree.map(lambda leaf: abstract(leaf, leading), rows)
        leaves, structure = jax.tree.flatten((*jax.tree.map(abstract, others), rows))
        return cls(structure, tuple(leaves))

    @property
    def arguments(self) -> tuple[Shapes, ...]:
        return jax.tree.unflatten(self.structure, self.leaves)


def trace_alike(function: Callable[..., PyTree], *arguments: Shapes) -> Traced:
    """Traces anew, and whatever precision the caller has set, so that programs can be compared."""
    with jax.default_matmul_precision(None):
        return jax_internals.trace(lambda *given: function(*given), *arguments)


class Watched:
    """The base of callables that compare through an `Identity`."""


class Function(Identity[Callable[..., PyTree]], Watched):
    """A user's function of arrays, which records what it computes whenever it is traced."""

    def __init__(self, source: Callable[..., PyTree]) -> None:
        super().__init__(source)
        self._programs: dict[Signature, tuple[Signature, str | None]] = {}

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        result = self.source(*args, **kwargs)
        if args and not kwargs and not is_concrete(args):
            self._record(args)
        return result

    def __repr__(self) -> str:
        return repr(self.source)

    def __getattr__(self, name: str) -> object:
        """The function's own public attributes, such as `lower` of a jitted one."""
        if name.startswith("_") or name == "source":
            raise AttributeError(name)
        return getattr(self.source, name)

    @staticmethod
    def _key(source: Callable[..., PyTree]) -> Hashable:
        return by_value(source)

    def _record(self, args: tuple[PyTree, ...]) -> None:
        """Keeps one program for all numbers of rows."""
        try:
            any_rows = Signature.of(*args, num_rows=0)
        except TypeError:
            return  # Not all are arrays, so this is the user's own call and no `jit` of ours.
        if any_rows not in self._programs:
            signature = Signature.of(*args)
            self._programs[any_rows] = signature, _program(self.source, signature)

    def _gives_the_same_programs(self, source: Callable[..., PyTree]) -> bool:
        return all(
            program is not None and program == _program(source, signature)
            for signature, program in list(self._programs.values())
        )


def _program(function: Callable[..., PyTree], signature: Signature) -> str | None:
    """A fingerprint, or None for a function that needs more of its arguments than their shapes."""
    try:
        traced = trace_alike(function, *signature.arguments)
    except Exception:
        return None
    return f"{jax.tree.structure(traced.shapes)} {fingerprint(traced.body)}"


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


def fingerprint(*bodies: Body) -> str:
    """Equal for the same operations on the same constants, and for nothing else."""
    digest = hashlib.sha256()
    for body in bodies:
        for part in _parts(body):
            digest.update(part if isinstance(part, bytes) else part.encode())
    return digest.hexdigest()


def _parts(body: Body) -> Iterator[str | bytes]:
    numbers: dict[Variable, int] = {}

    def define(variables: Sequence[Variable]) -> str:
        for variable in variables:
            numbers[variable] = len(numbers)
        return str([_describe(variable.aval) for variable in variables])

    def read(operands: Iterable[Variable | Constant]) -> Iterator[str | bytes]:
        for operand in operands:
            if not isinstance(operand, Constant):
                yield f"${numbers[operand]}"
            elif is_tracer(operand.array):
                yield uuid.uuid4().bytes  # Its value is unknown, so it equals no other.
            else:
                yield _describe(operand.aval)
                yield jax_internals.host_bytes(operand.array)

    yield define([*body.constants, *body.inputs])
    yield from read(body.constants.values())
    for equation in body.equations:
        yield equation.settings()
        yield from read(equation.inputs)
        for inner in equation.bodies():
            yield from _parts(inner)
        yield define(equation.outputs)
    yield "return"
    yield from read(body.outputs)


def _describe(array_type: ArrayType) -> str:
    """Without the sharding. An effect's token has neither a dtype nor a shape."""
    return f"{getattr(array_type, 'dtype', '')}{getattr(array_type, 'shape', '')}"

"""When two networks are equal.

`jit` finds compiled code by equality, so a network that is built again should equal the first one,
but only if it still computes the same. No look at the objects can tell: a model may read a mutable
config, a closure or a global. So a network remembers the programs that it was traced into. One
that is built from like objects is traced on the same shapes, and equals it if the programs agree.

Each network runs its own source. Like objects are either the very same, and then change for both
networks, or they were compared by value, and then a change can be seen. A network that sees one
parts from its equals before it is traced, so that they never get a program of the changed model.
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
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar, cast

import jax
import numpy as np

from mcbn_jax._base import jax_internals
from mcbn_jax._base.jax_internals import ArrayType, Body, Constant, Traced, Variable, is_tracer
from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import AnyArray, PyTree, Shape, Shapes

_Source = TypeVar("_Source")
_Finding = TypeVar("_Finding")


@dataclasses.dataclass(eq=False)
class Traces(Generic[_Finding]):
    """All that equal networks share. It is freed with the last of them.

    Attributes:
        found: What tracing showed on each signature.
        first: From a signature without its number of rows, to the first with one that was traced.
    """

    found: dict["Signature", _Finding] = dataclasses.field(default_factory=dict)
    first: dict["Signature", "Signature"] = dataclasses.field(default_factory=dict)


class Identity(abc.ABC, Generic[_Source, _Finding]):
    """A source, which equals another for as long as they share their `Traces`."""

    _living: ClassVar[MutableMapping[Hashable, Traces]] = weakref.WeakValueDictionary()

    def __init__(self, source: _Source) -> None:
        self.source = source
        self._first_look: Hashable | None = self._look()
        key = type(self), self._first_look
        self._hash = hash(key)  # It outlasts a parting, since `jit` has filed programs under it.
        known = self._living.get(key)
        if known is None or not self._agrees_with(known):
            known = self._living[key] = Traces()
        self._traces: Traces[_Finding] = known

    def traces(self) -> Traces[_Finding]:
        """Those of its equals, or its own once the source has changed. Call it before tracing."""
        if self._first_look is not None and self._first_look != self._look():
            self._first_look, self._traces = None, Traces()
        return self._traces

    @abc.abstractmethod
    def _look(self) -> Hashable:
        """Equal for sources that look alike at present."""

    @abc.abstractmethod
    def _gives(self, finding: _Finding, signature: "Signature") -> bool:
        """Whether tracing the source gives the program that was found for this signature."""

    def _agrees_with(self, traces: Traces[_Finding]) -> bool:
        try:
            return all(self._gives(traces.found[each], each) for each in [*traces.first.values()])
        except Exception:  # It does not fit those shapes. Any real fault shows when it is used.
            return False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self._traces is other._traces

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type[Self], tuple[_Source]]:
        return type(self), (self.source,)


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


class Function(Identity[Callable[..., PyTree], str | None], Watched):
    """A user's function of arrays, which records what it computes whenever it is traced."""

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        traces = self.traces()
        result = self.source(*args, **kwargs)
        if args and not kwargs and not is_concrete(args):
            self._record(traces, args)
        return result

    def __repr__(self) -> str:
        return repr(self.source)

    def __getattr__(self, name: str) -> object:
        """The function's own public attributes, such as `lower` of a jitted one."""
        if name.startswith("_") or name == "source":
            raise AttributeError(name)
        return getattr(self.source, name)

    def _look(self) -> Hashable:
        return by_value(self.source)

    def _record(self, traces: Traces[str | None], args: tuple[PyTree, ...]) -> None:
        """Keeps one program for all numbers of rows."""
        try:
            any_rows = Signature.of(*args, num_rows=0)
        except TypeError:
            return  # Not all are arrays, so this is the user's own call and no `jit` of ours.
        if any_rows not in traces.first:
            signature = Signature.of(*args)
            traces.found[signature] = _program(self.source, signature)
            traces.first[any_rows] = signature

    def _gives(self, finding: str | None, signature: Signature) -> bool:
        return finding is not None and finding == _program(self.source, signature)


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
    """`met` numbers the mutable dataclasses seen so far, by their `id`."""
    if isinstance(value, Identity):
        return value.traces()
    if isinstance(value, Mapping):
        return type(value), tuple((key, _frozen(item, met)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return type(value), tuple(_frozen(item, met) for item in value)
    if isinstance(value, types.SimpleNamespace):
        return "namespace", _frozen(vars(value), met)
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        if hasattr(value, "scope"):  # A linen module, which is its other fields alone.
            names = [name for name in names if name != "parent"]
        else:
            names += [name for name in getattr(value, "__dict__", ()) if name not in names]
        if not cast(Any, value).__dataclass_params__.frozen:
            if id(value) in met:  # One object in two places is not two equal objects.
                return "shared", met[id(value)]
            met[id(value)] = len(met)
        return type(value), tuple(_frozen(getattr(value, name, None), met) for name in names)
    try:
        return type(value), value, hash(value)  # The hash shows a change in place.
    except TypeError:
        return _ByIdentity(value)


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

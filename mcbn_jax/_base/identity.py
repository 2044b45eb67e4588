"""When two networks are equal.

`jit` finds compiled code by equality, so a network that is built again should equal the first one,
but only if it still computes the same. No look at the objects can tell: a model may read a mutable
config, a closure or a global. So a network remembers the programs that it was traced into. One
that is built from like objects is traced on the same shapes, and equals it if the programs agree.
"""

import abc
import weakref
from collections.abc import Callable, Hashable, MutableMapping
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

import jax

from mcbn_jax._base import jax_internals
from mcbn_jax._base.by_value import by_value
from mcbn_jax._base.fingerprint import fingerprint
from mcbn_jax._base.jax_internals import Traced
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

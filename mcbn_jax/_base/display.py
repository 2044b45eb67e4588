"""Short, readable reprs for objects that hold arrays."""

import dataclasses

import jax
import numpy as np

from mcbn_jax._base.jax_internals import is_tracer
from mcbn_jax._base.types import PyTree

_SHOWN = 5


def brief(value: object) -> str:
    """An array's first few values on one line."""
    if not isinstance(value, jax.Array | np.ndarray) or is_tracer(value):
        return repr(value)
    head = np.asarray(value.reshape(-1)[:_SHOWN]).tolist()
    text = ", ".join(f"{item:.4g}" if isinstance(item, float) else str(item) for item in head)
    if not value.ndim:
        return text
    return f"[{text}, ...]" if value.size > _SHOWN else f"[{text}]"


def one_line(self: PyTree) -> str:
    """A `__repr__` for a dataclass of small arrays. It leaves out settings at their defaults."""
    values = (
        f"{field.name}={brief(getattr(self, field.name))}"
        for field in dataclasses.fields(self)
        if not (field.metadata.get("static") and getattr(self, field.name) == field.default)
        if not (field.metadata.get("optional") and getattr(self, field.name) is None)
    )
    return f"{type(self).__name__}({', '.join(values)})"


def named_tuple(self: PyTree) -> str:
    """A `__repr__` for a named tuple of arrays that share a shape."""
    values = [f"{name}={brief(value)}" for name, value in self._asdict().items()]
    shape = [f"shape={self[0].shape}"] if getattr(self[0], "shape", ()) else []
    return f"{type(self).__name__}({', '.join(shape + values)})"


def table(self: PyTree, names: tuple[str, ...]) -> str:
    """A line for each named attribute, with its shape and its first values."""
    leaves = jax.tree.leaves(self)
    if not leaves or not all(isinstance(leaf, jax.Array | np.ndarray) for leaf in leaves):
        return one_line(self)
    values = {name: value for name in names if (value := getattr(self, name)) is not None}
    width = max(map(len, values))
    shape_width = max(len(str(value.shape)) for value in values.values())
    lines = (f"  {k:{width}}  {v.shape!s:{shape_width}}  {brief(v)}" for k, v in values.items())
    return "\n".join([type(self).__name__, *lines])

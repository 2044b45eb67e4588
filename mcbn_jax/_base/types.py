"""Names for the kinds of values that the library passes around.

A pytree has no static type, so several of these are `Any` to a type checker. They tell the reader.
"""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing
from jaxtyping import Array, Float, Int

AnyArray: TypeAlias = Array | np.ndarray
"""An array on a device or on the host."""

ArrayLike: TypeAlias = numpy.typing.ArrayLike
"""Whatever can be read as an array: also a number, nested lists, a pandas object or a tensor."""

Scalar: TypeAlias = Float[Array, ""]
Shape: TypeAlias = tuple[int, ...]

Count: TypeAlias = Int[AnyArray, ""]
"""A number of rows that a program learns only when it runs."""

PyTree: TypeAlias = Any
"""Arrays in any nesting of tuples, lists, dicts and registered classes."""

Params: TypeAlias = PyTree
"""A model's weights and running statistics, in the form that its adapter documents."""

Inputs: TypeAlias = PyTree
"""Rows for a model, with a leading row axis on every array. A tuple is several arguments."""

Outputs: TypeAlias = PyTree
"""What a model returns for some rows, with shape [N, ...] on every array."""

Samples: TypeAlias = PyTree
"""A model's outputs under T draws, with shape [T, N, ...] on every array."""

Shapes: TypeAlias = PyTree
"""A pytree with a `jax.ShapeDtypeStruct` in the place of each array."""

"""The table of operators, and what their families share.

An operator is a function with the arguments of its ATen schema. Its result is cast to the dtype
that PyTorch gives it, so it need not follow PyTorch's rules of promotion itself. Of several results
it may leave out the last, if no module can read them.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import jax.numpy as jnp
from jaxtyping import Array

from mcbn_jax._base.types import PyTree

Number: TypeAlias = bool | int | float
Operand: TypeAlias = Array | Number
Ints: TypeAlias = Sequence[int]
_Function = TypeVar("_Function", bound=Callable[..., PyTree])


class NotCovered(Exception):
    """An operator was given an option that it does not have in JAX. The message names it."""


class Operator(NamedTuple):
    """One operator.

    Attributes:
        function: What it computes.
        promotes: Whether its arrays are first cast to the result's dtype, or to float32 if that is
            a half-precision one. PyTorch computes so too.
    """

    function: Callable[..., PyTree]
    promotes: bool


OPERATORS: dict[str, Operator] = {}
"""By name and overload, such as `add.Tensor`. The overload `default` is not written."""


def implements(*names: str, promotes: bool = False) -> Callable[[_Function], _Function]:
    def enter(function: _Function) -> _Function:
        OPERATORS.update(dict.fromkeys(names, Operator(function, promotes)))
        return function

    return enter


def for_each_axis(values: int | Ints, num_axes: int) -> tuple[int, ...]:
    """One number stands for all spatial axes."""
    values = (values,) if isinstance(values, int) else tuple(values)
    return values * num_axes if len(values) == 1 else values


def along(vector: Array, axis: int, ndim: int) -> Array:
    """Reshapes a vector to broadcast along one of `ndim` axes."""
    shape = [1] * ndim
    shape[axis] = len(vector)
    return jnp.reshape(vector, shape)

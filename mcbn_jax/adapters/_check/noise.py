"""Turning dropout off in a traced training call, in any framework and without its help.

Dropout zeroes elements by a random mask, and scales the rest so that on average nothing changes.
So each such mask is replaced by its mean, and so is normal noise. That covers dropout in attention,
drop-path and additive noise too. Any other use of a random key is left as it is.

With U uniform on [0, 1), a mask is `U < p`, as in `jax.random.bernoulli`, or `U > 1 - p`, or
`floor(p + U)`. Each has the mean p.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mcbn_jax._base import jax_internals
from mcbn_jax._base.jax_internals import Body, Constant, Equation
from mcbn_jax._base.types import AnyArray


class _Known(NamedTuple):
    """An array, and at most one thing that is known of it.

    Attributes:
        array: Its value.
        constant: The number that all its elements equal.
        offset: It is this plus U.
        chance: It is a mask, whose elements are True with this chance.
    """

    array: AnyArray
    constant: float | None = None
    offset: AnyArray | None = None
    chance: AnyArray | None = None


def without_noise(body: Body, inputs: Sequence[AnyArray]) -> list[AnyArray]:
    """Evaluates a traced function, with dropout masks and normal noise at their means."""
    return [result.array for result in _evaluate(body, [_Known(array) for array in inputs])]


def _evaluate(body: Body, inputs: list[_Known]) -> list[_Known]:
    return body.walk(inputs, _step, _constant)


def _constant(constant: Constant) -> _Known:
    array_type, array = constant
    is_key = jax.dtypes.issubdtype(array_type.dtype, jax.dtypes.prng_key)
    if array_type.size != 1 or is_key or jax_internals.is_tracer(array):
        return _Known(array)
    return _Known(array, constant=np.asarray(array).item())


def _step(equation: Equation, inputs: list[_Known]) -> list[_Known]:
    if equation.function_name == jax_internals.NORMAL:
        return [_Known(jnp.zeros(noise.aval.shape, noise.aval.dtype)) for noise in equation.outputs]
    inner = equation.called()
    if inner is None:
        arrays = equation.run([each.array for each in inputs], interpret=without_noise)
        if len(arrays) == 1:
            return [_understood(equation, inputs, arrays[0])]
        return [_Known(array) for array in arrays]
    results = _evaluate(inner, inputs)
    is_uniform = equation.function_name == jax_internals.UNIFORM
    if is_uniform and [bound.constant for bound in inputs[1:]] == [0, 1]:
        return [_Known(each.array, offset=jnp.zeros_like(each.array)) for each in results]
    return results


def _understood(equation: Equation, inputs: list[_Known], result: Array) -> _Known:
    """What is known of an operation's result, or its mean where it applies a mask."""
    if equation.name == jax_internals.CONVERT:
        return _converted(inputs[0], result)
    if equation.only_moves:
        _, constant, offset, chance = inputs[0]
        moved = [None if part is None else equation.run([part])[0] for part in (offset, chance)]
        return _Known(result, constant, *moved)
    if equation.name == jax_internals.SELECT and inputs[0].chance is not None:
        return _selected(inputs[0].chance, inputs[1], inputs[2], result)
    if equation.name == jax_internals.FLOOR and inputs[0].offset is not None:
        return _Known(inputs[0].offset)
    if len(inputs) != 2:
        return _Known(result)
    first, second = inputs
    if equation.name == jax_internals.ADD and (first.offset is None) != (second.offset is None):
        parts = [each.array if each.offset is None else each.offset for each in inputs]
        return _Known(result, offset=jnp.broadcast_to(jnp.add(*parts), result.shape))
    if equation.name in jax_internals.BELOW + jax_internals.ABOVE and first.offset is not None:
        below = jnp.broadcast_to(jnp.clip(second.array - first.offset, 0, 1), result.shape)
        return _Known(result, chance=below if equation.name in jax_internals.BELOW else 1 - below)
    return _Known(result)


def _converted(source: _Known, result: Array) -> _Known:
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return _Known(result, chance=source.chance)
    if source.chance is not None:  # A mask that becomes a float is about to multiply something.
        return _Known(source.chance.astype(result.dtype))
    offset = None if source.offset is None else source.offset.astype(result.dtype)
    return _Known(result, source.constant, offset)


def _selected(chance: AnyArray, if_false: _Known, if_true: _Known, result: Array) -> _Known:
    """The mean of `where(mask, if_true, if_false)`, if one side is 0. If not, it is no dropout."""
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return _Known(result)
    if if_false.constant == 0:
        return _Known((chance * if_true.array).astype(result.dtype))
    if if_true.constant == 0:
        return _Known(((1 - chance) * if_false.array).astype(result.dtype))
    return _Known(result)

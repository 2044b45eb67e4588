"""A traced function in plain operations, for a converter that knows only those."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from mcbn_jax._base import jax_internals
from mcbn_jax._base.jax_internals import Body, Equation, Window
from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import AnyArray

_SMALL = 2**16  # Up to this many values, a constant may be larger than what it is made of.


def portable(
    function: Callable[..., Sequence[AnyArray]], *inputs: AnyArray
) -> Callable[..., list[AnyArray]]:
    """`function` for inputs of these shapes, as a list of operations that runs no Python of ours.

    Calls are inlined, what no input affects is computed now, and what no output needs is dropped.
    Of the forms for several platforms it takes the general one.
    """
    body = jax_internals.trace(function, *inputs).body
    plain = jax_internals.trace(lambda *arrays: _interpret(body, arrays), *inputs).body.pruned()
    return lambda *arrays: plain.walk(arrays, Equation.run, lambda constant: constant.array)


def _interpret(body: Body, inputs: Sequence[AnyArray]) -> list[AnyArray]:
    return body.walk(inputs, _step, lambda constant: constant.array)


def _step(equation: Equation, inputs: list[AnyArray]) -> Sequence[AnyArray]:
    if equation.is_hint:
        return inputs
    if called := equation.called(custom_gradient=True):
        return _interpret(called, inputs)
    if general := equation.general_branch:
        return _interpret(general, inputs[1:])
    size = sum(each.aval.size for each in equation.outputs)
    if is_concrete(inputs) and size <= max(_SMALL, sum(each.aval.size for each in equation.inputs)):
        with jax.ensure_compile_time_eval():
            return equation.run(inputs)
    if equation.name == jax_internals.SELECT and all(each.dtype == bool for each in inputs):
        which, if_false, if_true = inputs  # ONNX Runtime cannot select among booleans.
        return [(which & if_true) | (~which & if_false)]
    if margins := equation.margins:
        return [_padded(inputs[0], inputs[1], margins)]
    if (windows := equation.max_windows) and jnp.issubdtype(inputs[0].dtype, jnp.floating):
        return [_max_pooled(inputs[0], windows)]
    return equation.run(inputs, _interpret)


def _max_pooled(array: AnyArray, windows: list[Window]) -> AnyArray:
    """By slices, since ONNX's pooling has no room for the axes of the rows and of the draws."""
    array = _padded(array, np.array(-np.inf, array.dtype), [each.margins for each in windows])
    for axis, (size, stride, dilation, _) in enumerate(windows):
        span = array.shape[axis] - (size - 1) * dilation
        starts = range(0, size * dilation, dilation)
        shifted = [jax.lax.slice_in_dim(array, at, at + span, stride, axis) for at in starts]
        array = functools.reduce(jax.lax.max, shifted)
    return array


def _padded(array: AnyArray, value: AnyArray, margins: list[tuple[int, int]]) -> AnyArray:
    """By concatenation, since jax2onnx pads only arrays whose every size is known."""
    for axis, sizes in enumerate(margins):
        before, after = (
            jax.lax.broadcast(value, (*array.shape[:axis], size, *array.shape[axis + 1 :]))
            for size in sizes
        )
        array = jax.lax.concatenate([each for each in (before, array, after) if each.size], axis)
    return array

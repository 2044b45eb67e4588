"""A traced function in plain operations, for a converter that knows only those."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from mcbn_jax._base import jax_internals
from mcbn_jax._base.jax_internals import Body, Equation, Margins, Window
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
    if windows := equation.max_gradient_windows:
        return [_max_pooling_gradient(inputs[0], inputs[1], windows)]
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


def _max_pooling_gradient(cotangent: AnyArray, array: AnyArray, windows: list[Window]) -> AnyArray:
    """By slices too. As in JAX, each window's cotangent goes to its first maximum."""
    padded = _padded(array, np.array(-np.inf, array.dtype), [each.margins for each in windows])
    maxima, strides = _max_pooled(array, windows), np.array([each.stride for each in windows])
    spans = (np.array(maxima.shape) - 1) * strides + 1
    zero, total = np.zeros((), cotangent.dtype), jnp.zeros_like(padded)
    for starts in np.ndindex(*(each.size for each in windows)):
        ends = starts + spans
        is_maximum = jax.lax.slice(padded, starts, ends.tolist(), strides.tolist()) == maxima
        margins = list(map(Margins, starts, (padded.shape - ends).tolist(), (strides - 1).tolist()))
        total += _padded(jnp.where(is_maximum, cotangent, zero), zero, margins)
        cotangent = jnp.where(is_maximum, zero, cotangent)
    starts = tuple(each.margins.before for each in windows)
    return jax.lax.slice(total, starts, np.add(starts, array.shape).tolist())


def _padded(array: AnyArray, value: AnyArray, margins: list[Margins]) -> AnyArray:
    """By concatenation, since jax2onnx pads only the ends of arrays whose every size is known."""
    for axis, (before, after, between) in enumerate(margins):
        if between:
            spaced = _extended(jnp.expand_dims(array, axis + 1), value, axis + 1, 0, between)
            joined = jax.lax.collapse(spaced, axis, axis + 2)
            array = jax.lax.slice_in_dim(joined, 0, -between, axis=axis)
        array = _extended(array, value, axis, before, after)
    return array


def _extended(array: AnyArray, value: AnyArray, axis: int, before: int, after: int) -> jax.Array:
    first, last = (
        jax.lax.broadcast(value, (*array.shape[:axis], size, *array.shape[axis + 1 :]))
        for size in (before, after)
    )
    return jax.lax.concatenate([each for each in (first, array, last) if each.size], axis)

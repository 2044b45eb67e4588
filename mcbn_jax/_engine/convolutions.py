"""Running traced steps so that a CPU takes the fastest of its libraries for convolutions.

Those libraries want the channels last. XLA moves them there only outside loops, and inside one it
falls back on code that is ten times slower. So we move them. A gradient's convolutions need that
too, since their kernels are transposed.

On x86-64, XLA gives wide 2-D convolutions to YNNPACK, which keeps to one core, and the rest to
Eigen. Its option for that choice works on the outermost `jit` alone, which is the caller's. But
YNNPACK takes no dilated input. So we spread the lines of the input and of the kernel twice as far
apart, and double the stride and the padding. That is the same sum of the same products, and Eigen
gets it.
"""

import platform
from collections.abc import Callable, Sequence

import jax

from mcbn_jax._base import jax_internals
from mcbn_jax._base.jax_internals import Body, Equation
from mcbn_jax._base.types import AnyArray, PyTree

# Eigen gathers a dilated input pixel by pixel, which is slow with few channels.
_FEWEST_CHANNELS = 16
# Up to this many channels in and out, XLA chooses Eigen by itself.
_NARROW = 16


def run(equation: Equation, inputs: Sequence[AnyArray]) -> Sequence[AnyArray]:
    """`equation.run(inputs)`, with the faster convolutions, those inside a loop too."""
    if _needs_moving(equation):
        return call(equation.run_with_channels_last, inputs)
    if _suits_eigen(equation):
        return jax.lax.platform_dependent(
            *inputs,
            cpu=lambda *arrays: equation.run_dilated(arrays),
            default=lambda *arrays: equation.run(arrays),
        )
    if not any(_needs_moving(each) or _suits_eigen(each) for each in equation.nested()):
        return equation.run(inputs)
    called = None if equation.is_remat else equation.called()
    return _interpret(called, inputs) if called else equation.run(inputs, _interpret)


def call(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`function(*args)`, with the faster convolutions."""
    if not jax_internals.can_run_equations():
        return function(*args)
    body, shapes = jax_internals.trace(function, *args)
    return jax.tree.unflatten(jax.tree.structure(shapes), _interpret(body, jax.tree.leaves(args)))


def _interpret(body: Body, inputs: Sequence[AnyArray]) -> list[AnyArray]:
    return body.walk(inputs, run, lambda constant: constant.array)


def _needs_moving(equation: Equation) -> bool:
    return equation.is_convolution and not equation.has_channels_last


def _suits_eigen(equation: Equation) -> bool:
    if not equation.is_convolution or platform.machine() not in ("x86_64", "AMD64"):
        return False
    kernel = equation.plain_kernel
    if kernel is None or kernel.window == (1, 1):  # XLA makes a matrix product of the latter.
        return False
    if any(size == 0 for size in equation.outputs[0].aval.shape):
        return False
    is_wide = max(kernel.channels_in, kernel.channels_out) > _NARROW
    return is_wide and kernel.channels_in >= _FEWEST_CHANNELS

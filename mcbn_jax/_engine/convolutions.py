"""Running traced steps so that a CPU takes the fastest of its libraries for convolutions.

Those libraries want the channels last. XLA moves them there only outside loops, and inside one it
falls back on code that is ten times slower. So we move them. A gradient's convolutions need that
too, since their kernels are transposed. An image that is smaller than the kernel ends in that code
as well, since XLA swaps the two. So we pad it first.

On x86-64, XLA gives wide 2-D convolutions to YNNPACK, which keeps to one core, and the rest to
Eigen. Its option for that choice works on the outermost `jit` alone, which is the caller's. But
YNNPACK takes no dilated input. So we spread the lines of the input and of the kernel twice as far
apart, and double the stride and the padding. That is the same sum of the same products, and Eigen
gets it.
"""

import functools
import platform
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax

from mcbn_jax._base import jax_internals
from mcbn_jax._base.jax_internals import Body, Equation
from mcbn_jax._base.types import AnyArray, PyTree

# Eigen gathers a dilated input pixel by pixel, which is slow with few channels.
_FEWEST_CHANNELS = 16
# Up to this many channels in and out, XLA chooses Eigen by itself.
_NARROW = 16

_Form: TypeAlias = Callable[[Sequence[AnyArray]], Sequence[AnyArray]]


def run(equation: Equation, inputs: Sequence[AnyArray]) -> Sequence[AnyArray]:
    """`equation.run(inputs)`, with the faster convolutions, those inside a loop too."""
    if faster := _faster_form(equation):
        return faster(inputs)
    if not any(map(_faster_form, equation.nested())):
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


def _faster_form(equation: Equation) -> _Form | None:
    """The first change that it needs. The result is traced again, for any further one."""
    if not equation.is_convolution or 0 in equation.outputs[0].aval.shape:
        return None

    def on_a_cpu(form: _Form) -> _Form:
        return lambda inputs: jax.lax.platform_dependent(inputs, cpu=form, default=equation.run)

    if not equation.has_channels_last:
        return functools.partial(call, equation.run_with_channels_last)
    if equation.is_smaller_than_its_kernel and equation.num_groups == 1:
        return on_a_cpu(functools.partial(call, equation.run_after_padding))
    return on_a_cpu(equation.run_dilated) if _suits_eigen(equation) else None


def _suits_eigen(equation: Equation) -> bool:
    if platform.machine() not in ("x86_64", "AMD64"):
        return False
    kernel = equation.plain_kernel
    if kernel is None or kernel.window == (1, 1):  # XLA makes a matrix product of the latter.
        return False
    is_wide = max(kernel.channels_in, kernel.channels_out) > _NARROW
    return is_wide and kernel.channels_in >= _FEWEST_CHANNELS

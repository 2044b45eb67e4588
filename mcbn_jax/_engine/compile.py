"""`jax.jit`, with the faster of XLA's two libraries for convolutions on a CPU.

XLA gives convolutions of more than 16 channels to YNNPACK. On x86-64, Eigen runs the ungrouped
ones faster, and in JAX 0.10 only Eigen uses more than one core. The choice is a compiler option,
which JAX accepts on the outermost `jit` alone, so it does not reach a traced call.
"""

import functools
import os
import platform
import weakref
from collections.abc import Callable
from typing import TypeVar, cast

import jax

from mcbn_jax._base import jax_internals
from mcbn_jax._base.jax_internals import Body
from mcbn_jax._base.types import PyTree
from mcbn_jax.network import Network

_FLAG = "xla_cpu_experimental_ynn_fusion_type"
_EIGEN = {_FLAG: "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"}

_Function = TypeVar("_Function", bound=Callable[..., PyTree])


@functools.cache
def _can_choose() -> bool:
    is_measured = jax.default_backend() == "cpu" and platform.machine() in ("x86_64", "AMD64")
    if not is_measured or _FLAG in os.environ.get("XLA_FLAGS", ""):
        return False
    try:
        jax.jit(lambda: 0, compiler_options=_EIGEN).lower().compile()
    except jax.errors.JaxRuntimeError:  # The option is experimental, and a later XLA may drop it.
        return False
    return True


def compiler_options() -> dict[str, str]:
    """The options that give a `jax.jit` of your own the faster convolutions of an eager call.

    JAX takes them on the outermost `jit` alone. Leave them out for a model with a grouped
    convolution, as an eager call does. Results differ only by rounding.

    Returns:
        A value for `compiler_options=`. It is empty unless JAX runs on an x86-64 CPU, and also
        where `XLA_FLAGS` has made the choice or XLA lacks the option.

    Examples:
        >>> outputs = jax.jit(mcbn.sample_outputs, compiler_options=mcbn.compiler_options())
        >>> outputs(net, params, stats, x_train[:5]).shape[1]
        5
    """
    return dict(_EIGEN) if _can_choose() else {}


def _suits_eigen(body: Body) -> bool:
    groups = {equation.num_groups for equation in body.all_equations() if equation.is_convolution}
    return groups == {1} and _can_choose()


def jit_passes(static_argnums: tuple[int, ...]) -> Callable[[_Function], _Function]:
    """Compiles a function whose first argument is the `Network` that it runs."""

    def decorate(function: _Function) -> _Function:
        default = jax.jit(function, static_argnums=static_argnums)
        eigen = jax.jit(function, static_argnums=static_argnums, compiler_options=_EIGEN)
        chosen = weakref.WeakKeyDictionary[Network, jax.stages.Wrapped]()

        def run(net: Network, *args: PyTree) -> PyTree:
            if not jax_internals.is_eager():
                return default(net, *args)
            compiled = chosen.get(net)
            if compiled is None:
                body = jax_internals.trace_jitted(default, net, *args)
                compiled = eigen if _suits_eigen(body) else default
                has_rows = all(output.aval.size for output in body.outputs)
                if has_rows:  # Without them the model is not in the program.
                    chosen[net] = compiled
            return compiled(net, *args)

        return cast(_Function, run)

    return decorate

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
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from mcbn_jax._engine.program import nested_equations
from mcbn_jax.network import Network

_FLAG = "xla_cpu_experimental_ynn_fusion_type"
_EIGEN = {_FLAG: "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"}

with jax.core.eval_context():
    _NOT_TRACED = get_opaque_trace_state()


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


def _suits_eigen(jaxpr: Any) -> bool:
    eqns = [e for e in nested_equations([jaxpr]) if e.primitive.name == "conv_general_dilated"]
    return {eqn.params["feature_group_count"] for eqn in eqns} == {1} and _can_choose()


def jit_passes(static_argnums: tuple[int, ...]) -> Callable[[Callable[..., Any]], Any]:
    """Compiles a function whose first argument is the `Network` that it runs."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        default = jax.jit(function, static_argnums=static_argnums)
        eigen = jax.jit(function, static_argnums=static_argnums, compiler_options=_EIGEN)
        chosen: weakref.WeakKeyDictionary[Network, Any] = weakref.WeakKeyDictionary()

        def run(net: Network, *args: Any) -> Any:
            if get_opaque_trace_state() != _NOT_TRACED:
                return default(net, *args)
            compiled = chosen.get(net)
            if compiled is None:
                program = default.trace(net, *args).jaxpr  # Both reuse this trace.
                compiled = eigen if _suits_eigen(program.jaxpr) else default
                if all(result.size for result in program.out_avals):  # No rows, no model to see.
                    chosen[net] = compiled
            return compiled(net, *args)

        return run

    return decorate

"""The memory that a traced model needs."""

from collections.abc import Sequence

from jax.extend import core

from mcbn_jax._base.pytrees import num_bytes
from mcbn_jax._engine.program import Step, Value, Varies, nested_equations


def peak_bytes(steps: Sequence[Step], results: Sequence[Value]) -> int:
    """The most that the steps hold at once. Fusion only lowers it."""
    live, peak = {value for value in results if value.step}, 0
    for step in reversed(steps):
        live |= {value for value in step.inputs if value.step and Varies.BY_ROW in value.varies}
        eqns = nested_equations(core.jaxprs_in_params(step.eqn.params))
        inside = [num_bytes(var.aval) for eqn in eqns for var in eqn.outvars]
        held = sum(num_bytes(value.aval) for value in live)
        peak = max(peak, held + (2 * max(inside) if len(inside) > 8 else 0))
        live -= set(step.outputs)
    return peak

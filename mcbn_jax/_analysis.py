"""What a traced model shows about itself: its cost, and two common mistakes."""

from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend import core

from mcbn_jax._program import Program, Step, Value, Varies

_KEEPS_VALUES = {
    "broadcast_in_dim",
    "convert_element_type",
    "copy",
    "reshape",
    "slice",
    "squeeze",
    "stop_gradient",
    "transpose",
}


def num_bytes(aval: Any) -> int:
    return int(getattr(aval, "size", 0) * getattr(getattr(aval, "dtype", None), "itemsize", 0))


def _nested(eqn: Any) -> Iterator[Any]:
    for jaxpr in core.jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield inner
            yield from _nested(inner)


def peak_bytes(steps: Sequence[Step], results: Sequence[Value]) -> int:
    """The most that the steps hold at once. Fusion only lowers it."""
    live, peak = {value for value in results if value.step}, 0
    for step in reversed(steps):
        live |= {value for value in step.inputs if value.step and Varies.BY_ROW in value.varies}
        inside = [num_bytes(var.aval) for eqn in _nested(step.eqn) for var in eqn.outvars]
        held = sum(num_bytes(value.aval) for value in live)
        peak = max(peak, held + (2 * max(inside) if len(inside) > 8 else 0))
        live -= set(step.outputs)
    return peak


def convolves(steps: Sequence[Step]) -> bool:
    eqns = (eqn for step in steps for eqn in (step.eqn, *_nested(step.eqn)))
    return any(eqn.primitive.name == "conv_general_dilated" for eqn in eqns)


def convolves_over_rows(program: Program, num_rows: int) -> bool:
    """Flax's convolutions accept an image without a row axis, and would mix its lines as rows."""
    for step in program.steps:
        if step.name == "conv_general_dilated" and Varies.BY_ROW in step.inputs[0].varies:
            batch_axis = step.eqn.params["dimension_numbers"].lhs_spec[0]
            return bool(step.inputs[0].aval.shape[batch_axis] % num_rows)
    return False


def _source(value: Value) -> Value:
    while value.step and value.step.name in _KEEPS_VALUES:
        value = value.step.inputs[0]
    return value


def final_activation(program: Program) -> str | None:
    """'softmax' or 'sigmoid', if the model ends in one."""
    step = _source(program.outputs[0]).step
    if step is None:
        return None
    if step.name == "logistic":
        return "sigmoid"
    if step.name == "div":
        numerator, total = map(_source, step.inputs)
        if total.step and total.step.name == "reduce_sum":
            return "softmax" if _source(total.step.inputs[0]) is numerator else None
    return None

"""Telling from a traced model whether it ends in a softmax or a sigmoid."""

from mcbn_jax._engine.staging.flatten import Recorder, Value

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


def final_activation(output: Value) -> str | None:
    """'softmax' or 'sigmoid', if that is the last thing done to `output`."""
    step = _source(output).step
    if step is None:
        return None
    body = step.equation.called(custom_gradient=True)
    if body and len(step.outputs) == 1:
        (inner_output,) = Recorder().record(body, step.inputs)
        return final_activation(inner_output)
    if step.name == "logistic":
        return "sigmoid"
    if step.name == "div":
        numerator, total = map(_source, step.inputs)
        if total.step and total.step.name == "reduce_sum":
            return "softmax" if _source(total.step.inputs[0]) is numerator else None
    return None


def _source(value: Value) -> Value:
    """The value before any steps that only move or convert it."""
    while value.step and value.step.name in _KEEPS_VALUES:
        value = value.step.inputs[0]
    return value

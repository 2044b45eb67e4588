"""Telling from a traced model whether it ends in a softmax or a sigmoid."""

from mcbn_jax._base import jax_internals
from mcbn_jax._engine.staging.flatten import Recorder, Value


def final_activation(output: Value) -> str | None:
    """'softmax' or 'sigmoid', if that is the last thing done to `output`."""
    step = _source(output).step
    if step is None:
        return None
    body = step.equation.called(custom_gradient=True)
    if body and len(step.outputs) == 1:
        (inner_output,) = Recorder().record(body, step.inputs)
        return final_activation(inner_output)
    if step.name == jax_internals.SIGMOID:
        return "sigmoid"
    if step.name == jax_internals.DIVIDE:
        numerator, total = map(_source, step.inputs)
        if total.step and total.step.name == jax_internals.SUM:
            return "softmax" if _source(total.step.inputs[0]) is numerator else None
    return None


def _source(value: Value) -> Value:
    """The value before any steps that only move or convert it."""
    while value.step and (
        value.step.equation.only_moves or value.step.name == jax_internals.CONVERT
    ):
        value = value.step.inputs[0]
    return value

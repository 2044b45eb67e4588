"""Tracing a model on a few rows, to find mistakes in a query before any work is done."""

import functools
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from mcbn_jax._base.pytrees import length, shapes
from mcbn_jax._checks.errors import ModelError, explained, missing_row_axis
from mcbn_jax._checks.stats import as_stats, check_layers
from mcbn_jax._engine.program import Program, Value, Varies
from mcbn_jax._engine.tiling import zeros
from mcbn_jax.likelihoods import Bernoulli, Categorical, Heteroscedastic, Likelihood
from mcbn_jax.likelihoods._outputs import not_logits, not_one_array
from mcbn_jax.network import Network, Stats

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


def _rows_like(x: Any, count: int) -> Any:
    return jax.tree.map(lambda leaf: zeros(jax.typeof(leaf), (count, *leaf.shape[1:])), x)


def trace(net: Network, params: Any, stats: Stats, x: Any, num_rows: int) -> Program:
    """One draw of `stats`, on `num_rows` rows like those of `x`."""
    one_draw = jax.tree.map(lambda leaf: leaf[0], stats)
    with explained("x", x):
        return Program(functools.partial(net.apply, params), one_draw, _rows_like(x, num_rows))


def probe(net: Network, params: Any, stats: Stats, x: Any) -> Program:
    """A checked trace. A query without its row axis passes for N rows, but for no other number."""
    rows = 3 if length(x) == 2 else 2
    try:
        wanted = as_stats(jax.eval_shape(net.batch_stats, params, _rows_like(x, rows)))
    except Exception:
        pass  # It may need a whole batch. If the query is at fault, the trace below will say so.
    else:
        check_layers(
            {key: layer.mean.shape[1:] for key, layer in stats.items()},
            {key: layer.mean.shape for key, layer in wanted.items()},
        )
    program = trace(net, params, stats, x, rows)
    if not program.outputs or any(value.aval.shape[:1] != (rows,) for value in program.outputs):
        raise missing_row_axis("x", x, f"for {rows} rows it gave shape {shapes(program.shapes)}.")
    if _convolves_over_rows(program, rows):
        raise missing_row_axis("x", x, "it would convolve along the first axis.")
    return program


def check_outputs(program: Program, likelihood: Likelihood) -> None:
    if not isinstance(likelihood, Heteroscedastic) and not hasattr(program.shapes, "dtype"):
        raise not_one_array(program.shapes, likelihood)
    if isinstance(likelihood, Categorical | Bernoulli) and likelihood.from_logits:
        activation = _final_activation(program)
        if activation:
            raise ModelError(not_logits(likelihood, f"The model ends in a {activation}"))


def _convolves_over_rows(program: Program, num_rows: int) -> bool:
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


def _final_activation(program: Program) -> str | None:
    """'softmax' or 'sigmoid', if the model ends in one."""
    step = _source(program.outputs[0]).step
    if step is None:
        return None
    if step.name == "custom_jvp_call" and len(step.outputs) == 1:
        body = jaxpr_as_fun(step.eqn.params["call_jaxpr"])
        inputs = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in step.inputs]
        return _final_activation(Program(lambda _, inputs: body(*inputs), 0.0, inputs))
    if step.name == "logistic":
        return "sigmoid"
    if step.name == "div":
        numerator, total = map(_source, step.inputs)
        if total.step and total.step.name == "reduce_sum":
            return "softmax" if _source(total.step.inputs[0]) is numerator else None
    return None

"""Tracing a model on a few rows, to find mistakes in a query before any work is done."""

import functools

import jax

from mcbn_jax._base.pytrees import length, shapes
from mcbn_jax._base.types import Inputs, Params
from mcbn_jax._checks.errors import explained, missing_row_axis
from mcbn_jax._checks.stats import as_stats, check_layers
from mcbn_jax._engine.loops import zeros
from mcbn_jax._engine.staging.flatten import Program, Varies, flatten
from mcbn_jax.network import Network, Stats


def _rows_like(x: Inputs, count: int) -> Inputs:
    return jax.tree.map(lambda leaf: zeros(jax.typeof(leaf), (count, *leaf.shape[1:])), x)


def trace_pass(net: Network, params: Params, stats: Stats, x: Inputs, num_rows: int) -> Program:
    """One draw of `stats`, on `num_rows` rows like those of `x`."""
    one_draw = jax.tree.map(lambda leaf: leaf[0], stats)
    with explained("x", x):
        return flatten(functools.partial(net.apply, params), one_draw, _rows_like(x, num_rows))


def probe(net: Network, params: Params, stats: Stats, x: Inputs) -> Program:
    """A checked trace of one pass."""
    # Any count but `len(x)`, so that one row of N features is not mistaken for N rows.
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
    program = trace_pass(net, params, stats, x, rows)
    if not program.outputs or any(value.type.shape[:1] != (rows,) for value in program.outputs):
        raise missing_row_axis("x", x, f"for {rows} rows it gave shape {shapes(program.shapes)}.")
    if _convolves_over_rows(program, rows):
        raise missing_row_axis("x", x, "it would convolve along the first axis.")
    return program


def _convolves_over_rows(program: Program, num_rows: int) -> bool:
    """Flax's convolutions accept an image without a row axis, and would mix its lines as rows."""
    for step in program.steps:
        if step.equation.is_convolution and Varies.BY_ROW in step.inputs[0].varies:
            batch_size = step.inputs[0].type.shape[step.equation.batch_axis]
            return batch_size % num_rows != 0
    return False

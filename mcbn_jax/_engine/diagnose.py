"""Tracing a model on a few rows, to find mistakes in a query before any work is done."""

import functools
from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mcbn_jax._base import jax_internals
from mcbn_jax._base.identity import Function
from mcbn_jax._base.pytrees import abstract_rows, length, shapes
from mcbn_jax._base.types import Inputs, Params
from mcbn_jax._checks.errors import ArgumentsError, ModelError, Trial, explained, with_new_axis
from mcbn_jax._checks.stats import as_stats, check_layers
from mcbn_jax._data.frames import Columns
from mcbn_jax._data.reader import Reader, Reply
from mcbn_jax._engine.loops import zeros
from mcbn_jax._engine.staging import Program, Recorder, Value, Varies, flatten
from mcbn_jax.likelihoods._classification import CHANNELS_FIRST
from mcbn_jax.network import Network, Stats


def _rows_like(x: Inputs, count: int) -> Inputs:
    return jax.tree.map(lambda leaf: zeros(jax.typeof(leaf), (count, *leaf.shape[1:])), x)


def trace_pass(net: Network, params: Params, stats: Stats, x: Inputs, num_rows: int) -> Program:
    """One draw of `stats`, on `num_rows` rows like those of `x`."""
    one_draw = jax.tree.map(lambda leaf: leaf[0], stats)
    return flatten(functools.partial(net.apply, params), one_draw, _rows_like(x, num_rows))


def probe(net: Network, params: Params, stats: Stats, x: Inputs) -> Program:
    """A checked trace of one pass, whose errors are explained."""

    def trace(params: Params, x: Inputs) -> Program:
        return _checked_pass(net, params, stats, x)

    with explained("x", x, Trial(trace, params)):
        return trace(params, x)


def _checked_pass(net: Network, params: Params, stats: Stats, x: Inputs) -> Program:
    # Any count but `len(x)`, so that one row of N features is not mistaken for N rows.
    rows = 3 if length(x) == 2 else 2
    if not getattr(net.apply, "checks_its_stats", False):
        _check_stats(net, params, stats, _rows_like(x, rows))
    program = trace_pass(net, params, stats, x, rows)
    check_rows(program, rows, "x", x)
    return program


def explaining(
    net: Network, params: Params, name: str, rows: Inputs
) -> AbstractContextManager[None]:
    """`explained`, for a block that runs the model on `rows` under their own statistics."""
    return explained(name, rows, Trial(functools.partial(_with_another_row_count, net), params))


def _check_stats(net: Network, params: Params, stats: Stats, batch: Inputs) -> None:
    if failure_of(_batch_stats, net, params, batch):
        return  # It may need a whole batch. If the query is at fault, tracing `apply` will say so.
    wanted = _batch_stats.eval_shape(net, params, batch)
    check_layers(
        {key: layer.mean.shape[1:] for key, layer in stats.items()},
        {key: layer.mean.shape for key, layer in wanted.items()},
    )


def reader_for(net: Network, params: Params, columns: Columns = ()) -> Reader:
    """A reader of inputs that asks this model about forms with several meanings."""
    return Reader(functools.partial(_reply, net, params), columns)


def _reply(net: Network, params: Params, rows: Inputs) -> Reply:
    error = failure_of(
        _with_another_row_count, net, params, abstract_rows(rows, max(length(rows), 2))
    )
    if error is None:
        return Reply.TAKES
    # The functions of `from_functions` get a tuple as one argument, so no signature can refuse it.
    takes_one_argument = isinstance(net.batch_stats, Function)
    is_other_form = takes_one_argument or isinstance(error, ArgumentsError)
    return Reply.OTHER_FORM if is_other_form else Reply.FAILS


def takes_as_one_row(net: Network, params: Params, batch: Inputs) -> bool:
    """Whether the model takes this batch as one row, and not its first axis as rows.

    It may take one row's features for rows of a scalar, or an image's lines for rows. That shows
    when the number of rows changes. A model that minds the change whatever a row is has another
    fault, so the last trial keeps this batch's length.
    """
    copies_as_rows = abstract_rows(with_new_axis(batch, 0), length(batch))
    return (
        failure_of(_with_another_row_count, net, params, batch) is not None
        and not failure_of(_with_this_row_count, net, params, batch)
        and not failure_of(_with_another_row_count, net, params, copies_as_rows)
    )


def failure_of(
    trial: jax.stages.Wrapped, net: Network, params: Params, batch: Inputs
) -> Exception | None:
    """What tracing a trial raises. A model has no other way to say what it takes."""
    try:
        trial.trace(net, params, batch)
    except Exception as error:
        return error
    return None


@functools.partial(jax.jit, static_argnums=0)
def _batch_stats(net: Network, params: Params, batch: Inputs) -> Stats:
    return as_stats(net.batch_stats(params, batch))


@functools.partial(jax.jit, static_argnums=0)
def _with_this_row_count(net: Network, params: Params, batch: Inputs) -> None:
    net.apply(params, _batch_stats(net, params, batch), batch)


@functools.partial(jax.jit, static_argnums=0)
def _with_another_row_count(net: Network, params: Params, batch: Inputs) -> None:
    stats = _batch_stats(net, params, batch)

    def main_output(params: Params, stats: Stats, x: Inputs) -> Array:
        """The largest, since an auxiliary output need not have rows."""
        return max(jax.tree.leaves(net.apply(params, stats, x)), key=jnp.size)

    one_draw = jax.tree.map(lambda leaf: leaf[None], stats)
    _checked_pass(Network(lambda *_: stats, main_output), params, one_draw, batch)


def check_rows(program: Program, num_rows: int, name: str, x: Inputs) -> None:
    """Refuses a pass, traced on `num_rows` rows, that does not treat its first axis as rows."""
    leaves = jax.tree.leaves_with_path(program.shapes)
    without_rows = [(keys, leaf) for keys, leaf in leaves if leaf.shape[:1] != (num_rows,)]
    if len(without_rows) == len(leaves):
        raise ModelError(
            f"For {num_rows} rows of {name}, of shape {shapes(x)}, the model gave shape "
            f"{shapes(program.shapes)}, but its output needs a leading row axis."
        )
    if without_rows:
        keys, leaf = without_rows[0]
        kept = next(keys for keys, leaf in leaves if leaf.shape[:1] == (num_rows,))
        raise ModelError(
            f"The model's output{jax.tree_util.keystr(keys)} has shape {leaf.shape} for {num_rows} "
            "rows, but every output needs a leading row axis. Keep only those that have one, as in "
            "from_functions(net.batch_stats, lambda params, stats, x: "
            f"net.apply(params, stats, x){jax.tree_util.keystr(kept)})."
        )
    if _convolves_over_rows(program, num_rows):
        raise ModelError(
            f"The model would convolve along the first axis of {name}, of shape {shapes(x)}, and "
            "so mix its rows."
        )


def _convolves_over_rows(program: Program, num_rows: int) -> bool:
    """Flax's convolutions accept an image without a row axis, and would mix its lines as rows."""
    for step in program.steps:
        if not step.equation.is_convolution:
            continue
        image, kernel = step.inputs
        if Varies.BY_ROW not in image.varies or Varies.BY_ROW in kernel.varies:
            continue  # With a kernel for each row, the rows become groups of features.
        if image.type.shape[step.equation.batch_axis] % num_rows == 0:
            return False
        has_a_group_for_each_row = step.equation.num_groups % num_rows == 0
        return num_rows in image.type.shape or not has_a_group_for_each_row
    return False


def final_activation(output: Value) -> str | None:
    """'sigmoid' or 'softmax', if that is the last thing done to `output`.

    `CHANNELS_FIRST` comes before 'softmax', since it is then the fault to mend first.
    """
    step = _source(output).step
    if step is None:
        return None
    if step.name != jax_internals.SIGMOID and _has_channels_first(output):
        return CHANNELS_FIRST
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


def _has_channels_first(output: Value) -> bool:
    """Whether it has that name, or comes element by element from a value that has."""
    pending, seen = [output], {output}
    while pending:
        value = pending.pop()
        if _is_named(value):
            return True
        step = value.step
        if step is None or step.equation.only_moves or any(step.equation.bodies()):
            continue
        if all(value.type.shape == () or len(value.type.shape) > 2 for value in step.inputs):
            alike = {value for value in step.inputs if value.type.shape == output.type.shape}
            pending += alike - seen
            seen |= alike
    return False


def _is_named(value: Value) -> bool:
    if value.step is None or any(value.step.equation.bodies()):
        return False
    return any(mark.name == CHANNELS_FIRST for mark in value.step.equation.marks())


def _source(value: Value) -> Value:
    """The value before any steps that only move, name or convert it."""
    while value.step and (
        value.step.equation.only_moves
        or value.step.name == jax_internals.CONVERT
        or _is_named(value)
    ):
        value = value.step.inputs[0]
    return value

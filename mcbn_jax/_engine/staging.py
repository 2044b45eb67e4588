"""Splitting one pass of a model by what each of its steps depends on.

The layers ahead of the first stochastic one are the same for every draw, and the `rsqrt` of a
variance is the same for every row. XLA does not lift either out of nested loops, so it is done
here, for any model and without its help:

1. `flatten` traces the pass into a list of steps, each marked with what it varies by.
2. `partition` sorts the steps into four stages.
3. `staged` turns the stages back into JAX functions, and `peak_bytes` estimates their memory.

For `relu((x @ w - mean) * rsqrt(var + eps))`, the product runs once for each row, the `rsqrt` once
for each draw, and only the subtraction, the scaling and the `relu` for each pair of them.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax

from mcbn_jax._base import jax_internals
from mcbn_jax._base.jax_internals import ArrayType, Body, Constant, Equation
from mcbn_jax._base.pytrees import num_bytes
from mcbn_jax._base.types import AnyArray, Inputs, Outputs, PyTree, Shapes
from mcbn_jax._engine import convolutions
from mcbn_jax.network import Stats

# A step may hold a function of its own. XLA fuses a short one, such as an activation with a custom
# gradient, and stores nothing for it. A longer one is taken for a loop over layers.
_MOST_FUSED_ARRAYS = 8
# A layer in such a loop holds its input and its output.
_ARRAYS_HELD_IN_A_LOOP = 2


class Varies(enum.Flag):
    """What a value depends on."""

    NEVER = 0
    BY_DRAW = enum.auto()
    BY_ROW = enum.auto()
    BY_BOTH = BY_DRAW | BY_ROW


@dataclass(eq=False, frozen=True)
class Value:
    """An array of the program. Values compare by identity.

    Attributes:
        type: Its shape and dtype.
        varies: Whether it depends on the statistics, on the rows, or on both.
        step: The step that computes it. None for an input or a constant.
    """

    type: ArrayType
    varies: Varies
    step: "Step | None" = field(default=None, repr=False)


class Step(NamedTuple):
    """One operation, with the values that it reads and those that it computes."""

    equation: Equation
    inputs: list[Value]
    outputs: list[Value]

    @property
    def name(self) -> str:
        return self.equation.name


class Program(NamedTuple):
    """`function(stats, x)` for one draw and one number of rows.

    Attributes:
        stats: The leaves of the first argument.
        x: The leaves of the second.
        constants: The weights, and all else that the function closed over.
        steps: The operations in order, with calls of `jit`, and usually of `remat`, inlined.
        outputs: The leaves of the result.
        shapes: The result's pytree.
        has_effects: Whether a step does more than compute, as a callback or a write to a ref does.
    """

    stats: list[Value]
    x: list[Value]
    constants: dict[Value, AnyArray]
    steps: list[Step]
    outputs: list[Value]
    shapes: Shapes
    has_effects: bool


def flatten(
    function: Callable[[PyTree, Inputs], Outputs],
    stats: PyTree,
    x: Inputs,
    keeps_remat: bool = False,
) -> Program:
    body, shapes = jax_internals.trace(function, stats, x)
    num_stats = len(jax.tree.leaves(stats))
    by_draw = [Value(variable.aval, Varies.BY_DRAW) for variable in body.inputs[:num_stats]]
    by_row = [Value(variable.aval, Varies.BY_ROW) for variable in body.inputs[num_stats:]]
    # Steps with effects must stay together and in order, so then none may leave the inner loop.
    recorder = Recorder(Varies.BY_BOTH if body.has_effects else Varies.NEVER, keeps_remat)
    outputs = recorder.record(body, by_draw + by_row)
    return Program(
        by_draw, by_row, recorder.constants, recorder.steps, outputs, shapes, body.has_effects
    )


class Recorder:
    """Collects the steps and the constants of traced functions.

    Args:
        at_least: What every step is taken to vary by, whatever its inputs.
        keeps_remat: Whether a `remat` stays one step, so that a gradient still saves its memory.
    """

    def __init__(self, at_least: Varies = Varies.NEVER, keeps_remat: bool = False) -> None:
        self.at_least = at_least
        self.keeps_remat = keeps_remat
        self.steps: list[Step] = []
        self.constants: dict[Value, AnyArray] = {}

    def record(self, body: Body, arguments: Sequence[Value]) -> list[Value]:
        """Adds the steps of `body(*arguments)`, and returns its results."""
        return body.walk(arguments, self._equation, self._constant)

    def _equation(self, equation: Equation, inputs: list[Value]) -> list[Value]:
        inner = None if self.keeps_remat and equation.is_remat else equation.called()
        return self.record(inner, inputs) if inner else self._step(equation, inputs)

    def _constant(self, constant: Constant) -> Value:
        value = Value(constant.aval, Varies.NEVER)
        self.constants[value] = constant.array
        return value

    def _step(self, equation: Equation, inputs: list[Value]) -> list[Value]:
        varies = self.at_least
        for value in inputs:
            varies |= value.varies
        step = Step(equation, inputs, outputs=[])
        step.outputs.extend(Value(variable.aval, varies, step) for variable in equation.outputs)
        self.steps.append(step)
        return step.outputs


class Stage(NamedTuple):
    """Steps that compute `outputs` from `inputs` and from values that never vary."""

    inputs: list[Value]
    steps: list[Step]
    outputs: list[Value]


class Partition(NamedTuple):
    """A program in four stages.

    Attributes:
        once: What depends on the weights alone.
        per_draw: What depends on a draw's statistics, but on no row.
        per_row: What depends on the rows, but on no draw.
        per_pair: The rest. It reads the outputs of `per_draw`, then those of `per_row`.
    """

    once: Stage
    per_draw: Stage
    per_row: Stage
    per_pair: Stage


def partition(program: Program) -> Partition:
    largest_statistic = max((value.type.size for value in program.stats), default=0)

    def is_stored(value: Value) -> bool:
        """Whether an earlier stage hands the value on. If not, its reader computes it."""
        if value.step is None:
            return True
        if value.varies == Varies.BY_BOTH or value.step.equation.is_view:
            return False
        # T copies of a kernel with the statistics folded in would outgrow any budget.
        return value.varies != Varies.BY_DRAW or value.type.size <= largest_statistic

    def is_input_or_fixed(value: Value) -> bool:
        return value.step is None or (value.varies == Varies.NEVER and is_stored(value))

    pair = needed_for(program, program.outputs, is_stored, keep_all=program.has_effects)
    draw = needed_for(program, _varying(pair.inputs, Varies.BY_DRAW), is_input_or_fixed)
    row = needed_for(program, _varying(pair.inputs, Varies.BY_ROW), is_input_or_fixed)
    fixed = _varying(pair.inputs + draw.inputs + row.inputs, Varies.NEVER)
    once = needed_for(program, fixed, lambda value: value.step is None)
    # When it runs, a stage is given only what varies. The rest comes from `once`.
    return Partition(
        once=once._replace(inputs=[]),
        per_draw=draw._replace(inputs=program.stats),
        per_row=row._replace(inputs=program.x),
        per_pair=pair._replace(inputs=draw.outputs + row.outputs),
    )


def undivided(program: Program) -> Partition:
    """The partition that lifts nothing out: every step runs for every draw of every row."""
    return Partition(
        once=Stage([], [], []),
        per_draw=Stage(program.stats, [], program.stats),
        per_row=Stage(program.x, [], program.x),
        per_pair=Stage(program.stats + program.x, program.steps, program.outputs),
    )


def _varying(values: list[Value], varies: Varies) -> list[Value]:
    return [value for value in values if value.varies == varies]


def needed_for(
    program: Program, wanted: list[Value], is_given: Callable[[Value], bool], keep_all: bool = False
) -> Stage:
    """Walks back from `wanted` to given values, which become the stage's inputs."""
    needed = dict.fromkeys(wanted)  # An ordered set.
    steps = []
    for step in reversed(program.steps):
        if keep_all or any(value in needed and not is_given(value) for value in step.outputs):
            steps.append(step)
            needed |= dict.fromkeys(step.inputs)
    return Stage([value for value in needed if is_given(value)], steps[::-1], wanted)


class Stages(NamedTuple):
    """`function(stats, x)` is `combine(prepare_draw(stats), prepare_rows(x))`."""

    prepare_draw: Callable[[Stats], PyTree]
    prepare_rows: Callable[[Inputs], PyTree]
    combine: Callable[[PyTree, PyTree], Outputs]


def staged(program: Program, parts: Partition) -> Stages:
    """Computes what never varies, and returns the other three stages."""
    fixed = run_steps(parts.once.steps, program.constants)

    def run_stage(stage: Stage, *arguments: PyTree) -> list[AnyArray]:
        given = dict(zip(stage.inputs, jax.tree.leaves(arguments), strict=True))
        arrays = run_steps(stage.steps, fixed | given)
        return [arrays[value] for value in stage.outputs]

    def combine(draw: PyTree, rows: PyTree) -> Outputs:
        leaves = run_stage(parts.per_pair, draw, rows)
        return jax.tree.unflatten(jax.tree.structure(program.shapes), leaves)

    return Stages(
        prepare_draw=functools.partial(run_stage, parts.per_draw),
        prepare_rows=functools.partial(run_stage, parts.per_row),
        combine=combine,
    )


def with_fixed_work_done(program: Program) -> Callable[[Inputs], Outputs] | None:
    """A program of the rows alone, as a function that repeats no work on the weights.

    It is None where this JAX cannot run the steps.
    """
    if not jax_internals.can_run_equations():
        return None
    stages = staged(program, partition(program))
    return lambda x: stages.combine(stages.prepare_draw({}), stages.prepare_rows(x))


def unstaged(function: Callable[[Stats, Inputs], Outputs]) -> Stages:
    """The plain path, which needs none of JAX's internals: `combine` is the whole function."""
    return Stages(prepare_draw=lambda stats: stats, prepare_rows=lambda x: x, combine=function)


def run_steps(
    steps: list[Step],
    given: dict[Value, AnyArray],
    run: Callable[[Equation, list[AnyArray]], Sequence[AnyArray]] = convolutions.run,
) -> dict[Value, AnyArray]:
    arrays = dict(given)
    for step in steps:
        results = run(step.equation, [arrays[value] for value in step.inputs])
        arrays.update(zip(step.outputs, results, strict=True))
    return arrays


def peak_bytes(
    steps: Sequence[Step], results: Sequence[Value], besides: Sequence[Value] = ()
) -> int:
    """The most that the steps hold at once for their rows. Fusion only lowers it."""
    live = {value for value in results if value.step}
    peak = 0
    for step in reversed(steps):  # Going back, a value lives from its last reader to its maker.
        live |= {value for value in step.inputs if value.step and Varies.BY_ROW in value.varies}
        held = sum(num_bytes(value.type) for value in live.difference(besides))
        peak = max(peak, held + _bytes_inside(step))
        live -= set(step.outputs)
    return peak


def _bytes_inside(step: Step) -> int:
    sizes = [num_bytes(array.aval) for inner in step.equation.nested() for array in inner.outputs]
    return _ARRAYS_HELD_IN_A_LOOP * max(sizes) if len(sizes) > _MOST_FUSED_ARRAYS else 0

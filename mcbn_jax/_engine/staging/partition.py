"""Sorting a program's steps by how often they have to run."""

from collections.abc import Callable
from typing import NamedTuple

from mcbn_jax._engine.staging.flatten import Program, Step, Value, Varies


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

    pair = _needed_for(program, program.outputs, is_stored, keep_all=program.has_effects)
    draw = _needed_for(program, _varying(pair.inputs, Varies.BY_DRAW), is_input_or_fixed)
    row = _needed_for(program, _varying(pair.inputs, Varies.BY_ROW), is_input_or_fixed)
    fixed = _varying(pair.inputs + draw.inputs + row.inputs, Varies.NEVER)
    once = _needed_for(program, fixed, lambda value: value.step is None)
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


def _needed_for(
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

"""One pass of a model as a flat list of steps."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax

from mcbn_jax._base import jax_internals
from mcbn_jax._base.jax_internals import ArrayType, Body, Constant, Equation
from mcbn_jax._base.types import AnyArray, Inputs, Outputs, PyTree, Shapes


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

"""A partitioned program as JAX functions, to be called under `jit`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax

from mcbn_jax._base import jax_internals
from mcbn_jax._base.types import AnyArray, Inputs, Outputs, PyTree
from mcbn_jax._engine import convolutions
from mcbn_jax._engine.staging.flatten import Program, Step, Value
from mcbn_jax._engine.staging.partition import Partition, Stage, partition
from mcbn_jax.network import Stats


class Stages(NamedTuple):
    """`function(stats, x)` is `combine(prepare_draw(stats), prepare_rows(x))`."""

    prepare_draw: Callable[[Stats], PyTree]
    prepare_rows: Callable[[Inputs], PyTree]
    combine: Callable[[PyTree, PyTree], Outputs]


def staged(program: Program, parts: Partition) -> Stages:
    """Computes what never varies, and returns the other three stages."""
    fixed = _run(parts.once.steps, program.constants)

    def run_stage(stage: Stage, *arguments: PyTree) -> list[AnyArray]:
        given = dict(zip(stage.inputs, jax.tree.leaves(arguments), strict=True))
        arrays = _run(stage.steps, fixed | given)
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


def _run(steps: list[Step], given: dict[Value, AnyArray]) -> dict[Value, AnyArray]:
    arrays = dict(given)
    for step in steps:
        results = convolutions.run(step.equation, [arrays[value] for value in step.inputs])
        arrays.update(zip(step.outputs, results, strict=True))
    return arrays

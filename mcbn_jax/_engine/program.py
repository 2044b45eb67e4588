"""One pass of a model as a flat list of steps, split by what each step depends on.

The layers ahead of the first stochastic one are the same for every draw, and the `rsqrt` of a
variance is the same for every row. XLA does not lift either out of nested loops, so it is done
here, for any model and without its help.
"""

import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

# Fusing these into their consumer is free, and storing their result is not.
_VIEWS = {"broadcast_in_dim", "iota", "reshape", "squeeze"}
_INLINED = {"jit", "remat2", "checkpoint"}


class Varies(enum.Flag):
    NEVER = 0
    BY_DRAW = enum.auto()
    BY_ROW = enum.auto()
    BY_BOTH = BY_DRAW | BY_ROW


class Value:
    """An array of the program. Values compare by identity."""

    def __init__(self, aval: Any, varies: Varies, step: "Step | None" = None) -> None:
        self.aval, self.varies, self.step = aval, varies, step


class Step(NamedTuple):
    eqn: Any
    inputs: list[Value]
    outputs: list[Value]

    @property
    def name(self) -> str:
        return str(self.eqn.primitive.name)


class Program:
    """`function(stats, x)`, traced for one draw and for the number of rows that `x` has."""

    def __init__(self, function: Callable[[Any, Any], Any], stats: Any, x: Any) -> None:
        closed, self.shapes = jax.make_jaxpr(function, return_shape=True)(stats, x)
        self.steps: list[Step] = []
        self._constants: dict[Value, Any] = {}
        # Steps with effects, such as reads and writes of refs, must stay together and in order.
        self._is_pure = not closed.effects
        num_stats = len(jax.tree.leaves(stats))
        self._stats = [Value(aval, Varies.BY_DRAW) for aval in closed.in_avals[:num_stats]]
        self._x = [Value(aval, Varies.BY_ROW) for aval in closed.in_avals[num_stats:]]
        self.outputs = self._record(closed, self._stats + self._x)

        largest = max(value.aval.size for value in self._stats)

        def is_stored(value: Value) -> bool:
            if value.step is None:
                return True
            too_large = value.varies == Varies.BY_DRAW and value.aval.size > largest
            return not (value.varies == Varies.BY_BOTH or value.step.name in _VIEWS or too_large)

        self.inner, stored = self._slice(self.outputs, is_stored)
        self._by_draw = [value for value in stored if value.varies == Varies.BY_DRAW]
        self.by_row = [value for value in stored if value.varies == Varies.BY_ROW]

        def is_given(value: Value) -> bool:
            return value.step is None or (value.varies == Varies.NEVER and is_stored(value))

        self._draw_steps, draw_inputs = self._slice(self._by_draw, is_given)
        self.row_steps, row_inputs = self._slice(self.by_row, is_given)
        self._fixed = [v for v in stored + draw_inputs + row_inputs if v.varies == Varies.NEVER]

    def _record(self, jaxpr: Any, arguments: Sequence[Value]) -> list[Value]:
        consts = getattr(jaxpr, "consts", ())
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)

        def constant(aval: Any, array: Any) -> Value:
            value = Value(aval, Varies.NEVER)
            self._constants[value] = array
            return value

        def read(atom: Any) -> Value:
            return constant(atom.aval, atom.val) if isinstance(atom, core.Literal) else env[atom]

        env = dict(zip(jaxpr.invars, arguments, strict=True))
        env |= {v: constant(v.aval, c) for v, c in zip(jaxpr.constvars, consts, strict=True)}
        for eqn in jaxpr.eqns:
            step = Step(eqn, [read(atom) for atom in eqn.invars], [])
            if step.name in _INLINED:
                step.outputs.extend(self._record(eqn.params["jaxpr"], step.inputs))
            else:
                varies = Varies.NEVER if self._is_pure else Varies.BY_BOTH
                for value in step.inputs:
                    varies |= value.varies
                step.outputs.extend(Value(var.aval, varies, step) for var in eqn.outvars)
                self.steps.append(step)
            env.update(zip(eqn.outvars, step.outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _slice(
        self, wanted: Iterable[Value], is_given: Callable[[Value], bool]
    ) -> tuple[list[Step], list[Value]]:
        """The steps that compute `wanted`, and the given values that they start from."""
        needed, steps = dict.fromkeys(wanted), []
        keep_all = not self._is_pure and wanted is self.outputs
        for step in reversed(self.steps):
            if keep_all or any(v in needed and not is_given(v) for v in step.outputs):
                steps.append(step)
                needed |= dict.fromkeys(step.inputs)
        return steps[::-1], [value for value in needed if is_given(value)]

    def staged(self) -> "Stages":
        """Computes what never varies, and returns the rest as three functions."""
        steps, _ = self._slice(self._fixed, lambda value: value.step is None)
        fixed = _run(steps, self._constants)

        def stage(steps: list[Step], inputs: list[Value], outputs: list[Value], *trees: Any) -> Any:
            env = _run(steps, fixed | dict(zip(inputs, jax.tree.leaves(trees), strict=True)))
            return [env[value] for value in outputs]

        return Stages(
            lambda stats: stage(self._draw_steps, self._stats, self._by_draw, stats),
            lambda x: stage(self.row_steps, self._x, self.by_row, x),
            lambda draw, rows: jax.tree.unflatten(
                jax.tree.structure(self.shapes),
                stage(self.inner, self._by_draw + self.by_row, self.outputs, draw, rows),
            ),
        )


class Stages(NamedTuple):
    """`function(stats, x)` is `combine(prepare_draw(stats), prepare_rows(x))`."""

    prepare_draw: Callable[[Any], list[Any]]
    prepare_rows: Callable[[Any], list[Any]]
    combine: Callable[[list[Any], list[Any]], Any]


def nested_equations(jaxprs: Iterable[Any]) -> Iterator[Any]:
    """Every equation of the programs, those in their loops and branches too."""
    for jaxpr in jaxprs:
        for eqn in jaxpr.eqns:
            yield eqn
            yield from nested_equations(core.jaxprs_in_params(eqn.params))


def _run(steps: list[Step], env: dict[Value, Any]) -> dict[Value, Any]:
    env = dict(env)
    for eqn, inputs, outputs in steps:
        with eqn.ctx.manager:
            params = eqn.primitive.get_bind_params(eqn.params)
            results = eqn.primitive.bind(*(env[value] for value in inputs), **params)
        env.update(
            zip(outputs, results if eqn.primitive.multiple_results else [results], strict=True)
        )
    return env

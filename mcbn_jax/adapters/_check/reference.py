"""The outputs of the model's own training call, for `check` to compare with."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mcbn_jax._base import jax_internals
from mcbn_jax._base.jax_internals import Body, Constant, Equation
from mcbn_jax._base.types import AnyArray, Inputs, Outputs, Params
from mcbn_jax.adapters._adapter import Tracing
from mcbn_jax.adapters._network import Planner
from mcbn_jax.adapters._plan import is_random


class Reference(NamedTuple):
    """What MCBN's outputs on a batch should be.

    Attributes:
        outputs: Each array by its path in the result, such as `['logits']`.
        not_compared: What these outputs cannot vouch for.
        random: The paths of outputs that are missing, because they stay random.
        had_noise: Whether dropout or noise was replaced by its mean.
    """

    outputs: dict[str, AnyArray]
    not_compared: tuple[str, ...] = ()
    random: tuple[str, ...] = ()
    had_noise: bool = False


def by_path(outputs: Outputs) -> dict[str, AnyArray]:
    return {jax.tree_util.keystr(keys): leaf for keys, leaf in jax.tree.leaves_with_path(outputs)}


def training_reference(planner: Planner, params: Params, batch: Inputs) -> Reference:
    """Runs the training call. The hooks only freeze the layers that `layers=` leaves out."""
    adapter = planner.source
    plan = planner.plan(params, batch)
    if plan.unhooked_live:
        cause = f"the training call cannot be made to freeze {', '.join(plan.unhooked_live)}"
        return Reference({}, (f"the outputs, since {cause}",))

    own = adapter.own_training(params, batch, plan.stochastic)
    if own is not None:
        return Reference(by_path(own.outputs), own.left_out)

    def training_call(key: Array, params: Params, batch: Inputs) -> Outputs:
        tracing = Tracing("train", key, plan.reach, adapter.selects)
        return adapter.run(params, batch, tracing, {}).outputs

    arguments = (jax.random.key(0), params, batch)
    traced = jax_internals.trace(training_call, *arguments)
    paths = list(by_path(traced.shapes))
    random = _random_outputs(traced.body, paths)
    if not random or not jax_internals.can_run_equations():
        outputs = by_path(jax.jit(training_call)(*arguments))
        return _without(random, Reference(outputs, adapter.left_out))

    averaged = jax.jit(functools.partial(_without_noise, traced.body))
    leaves = jax.tree.leaves(arguments)
    still_random = _random_outputs(jax_internals.trace_jitted(averaged, leaves), paths)
    outputs = dict(zip(paths, averaged(leaves), strict=True))
    noise = (
        ("dropout and noise, which were replaced by their means",) if still_random != random else ()
    )
    return _without(still_random, Reference(outputs, adapter.left_out + noise, had_noise=True))


def _random_outputs(body: Body, paths: list[str]) -> list[str]:
    return [path for i, path in enumerate(paths) if is_random(body, body.inputs_behind([i]))]


def _without(random: list[str], reference: Reference) -> Reference:
    return reference._replace(
        outputs={path: leaf for path, leaf in reference.outputs.items() if path not in random},
        not_compared=(
            *reference.not_compared,
            *(f"output{path}, which is random in training even without dropout" for path in random),
        ),
        random=tuple(random),
    )


class _Known(NamedTuple):
    """An array, and at most one thing that is known of it.

    Attributes:
        array: Its value.
        constant: The number that all its elements equal.
        offset: It is this plus U.
        chance: It is a mask, whose elements are True with this chance.
    """

    array: AnyArray
    constant: float | None = None
    offset: AnyArray | None = None
    chance: AnyArray | None = None


def _without_noise(body: Body, inputs: Sequence[AnyArray]) -> list[AnyArray]:
    """Evaluates a traced function, with dropout masks and normal noise at their means.

    Dropout zeroes elements by a random mask, and scales the rest so that on average nothing
    changes. So this turns it off in any framework, and with it dropout in attention, drop-path and
    additive noise. Any other use of a random key is left as it is.

    With U uniform on [0, 1), a mask is `U < p`, as in `jax.random.bernoulli`, or `U > 1 - p`, or
    `floor(p + U)`. Each has the mean p.
    """
    results = body.walk([_Known(array) for array in inputs], _step, _constant)
    return [result.array for result in results]


def _constant(constant: Constant) -> _Known:
    array_type, array = constant
    is_key = jax.dtypes.issubdtype(array_type.dtype, jax.dtypes.prng_key)
    if array_type.size != 1 or is_key or jax_internals.is_tracer(array):
        return _Known(array)
    return _Known(array, constant=np.asarray(array).item())


def _step(equation: Equation, inputs: list[_Known]) -> list[_Known]:
    if equation.function_name == jax_internals.NORMAL:
        return [_Known(jnp.zeros(noise.aval.shape, noise.aval.dtype)) for noise in equation.outputs]
    inner = equation.called()
    if inner is None:
        arrays = equation.run([each.array for each in inputs], interpret=_without_noise)
        if len(arrays) == 1:
            return [_understood(equation, inputs, arrays[0])]
        return [_Known(array) for array in arrays]
    results = inner.walk(inputs, _step, _constant)
    is_uniform = equation.function_name == jax_internals.UNIFORM
    if is_uniform and [bound.constant for bound in inputs[1:]] == [0, 1]:
        return [_Known(each.array, offset=jnp.zeros_like(each.array)) for each in results]
    return results


def _understood(equation: Equation, inputs: list[_Known], result: Array) -> _Known:
    """What is known of an operation's result, or its mean where it applies a mask."""
    if equation.name == jax_internals.CONVERT:
        return _converted(inputs[0], result)
    if equation.only_moves:
        _, constant, offset, chance = inputs[0]
        moved = [None if part is None else equation.run([part])[0] for part in (offset, chance)]
        return _Known(result, constant, *moved)
    if equation.name == jax_internals.SELECT and inputs[0].chance is not None:
        return _selected(inputs[0].chance, inputs[1], inputs[2], result)
    if equation.name == jax_internals.FLOOR and inputs[0].offset is not None:
        return _Known(inputs[0].offset)
    if len(inputs) != 2:
        return _Known(result)
    first, second = inputs
    if equation.name == jax_internals.ADD and (first.offset is None) != (second.offset is None):
        parts = [each.array if each.offset is None else each.offset for each in inputs]
        return _Known(result, offset=jnp.broadcast_to(jnp.add(*parts), result.shape))
    if equation.name in jax_internals.BELOW + jax_internals.ABOVE and first.offset is not None:
        below = jnp.broadcast_to(jnp.clip(second.array - first.offset, 0, 1), result.shape)
        return _Known(result, chance=below if equation.name in jax_internals.BELOW else 1 - below)
    return _Known(result)


def _converted(source: _Known, result: Array) -> _Known:
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return _Known(result, chance=source.chance)
    if source.chance is not None:  # A mask that becomes a float is about to multiply something.
        return _Known(source.chance.astype(result.dtype))
    offset = None if source.offset is None else source.offset.astype(result.dtype)
    return _Known(result, source.constant, offset)


def _selected(chance: AnyArray, if_false: _Known, if_true: _Known, result: Array) -> _Known:
    """The mean of `where(mask, if_true, if_false)`, if one side is 0. If not, it is no dropout."""
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return _Known(result)
    if if_false.constant == 0:
        return _Known((chance * if_true.array).astype(result.dtype))
    if if_true.constant == 0:
        return _Known(((1 - chance) * if_false.array).astype(result.dtype))
    return _Known(result)

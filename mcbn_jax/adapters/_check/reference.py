"""The outputs of the model's own training call, for `check` to compare with."""

import functools
from typing import NamedTuple

import jax
from jaxtyping import Array

from mcbn_jax._base import jax_internals
from mcbn_jax._base.jax_internals import Body
from mcbn_jax._base.types import AnyArray, Inputs, Outputs, Params
from mcbn_jax.adapters._check.noise import without_noise
from mcbn_jax.adapters._hooks import Tracing
from mcbn_jax.adapters._network import Model
from mcbn_jax.adapters._plan.calls import is_random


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


def training_reference(model: Model, params: Params, batch: Inputs) -> Reference:
    """Runs the training call. The hooks only freeze the layers that `layers=` leaves out."""
    adapter = model.source
    plan = model.plan(params, batch)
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

    averaged = jax.jit(functools.partial(without_noise, traced.body))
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

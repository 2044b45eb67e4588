"""The model's training call and its inference call, traced on shapes alone."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mcbn_jax._base.identity import Signature, trace_alike
from mcbn_jax._base.jax_internals import Body
from mcbn_jax._base.types import Inputs, Outputs, Params, Shape, Shapes
from mcbn_jax.adapters._base import Adapter
from mcbn_jax.adapters._flags import Reach
from mcbn_jax.adapters._hooks import LayerCall, Tracing, mark_name
from mcbn_jax.adapters._slots import Slots


class LayerInput(NamedTuple):
    """What one call of a layer is given."""

    shape: Shape
    masked: bool


class TracedCall(NamedTuple):
    """One call of the model.

    Attributes:
        body: Its program. It takes a key, the leaves of `params` and those of the rows. It returns
            `num_counters` counters of calls, and then the model's outputs.
        shapes: What it returns, as `(counters, outputs)`.
        num_counters: One for each stochastic layer in an inference call, and none in training.
        seen: What the layers reported.
    """

    body: Body
    shapes: Shapes
    num_counters: int
    seen: dict[str, list[LayerCall]]

    @property
    def live(self) -> list[str]:
        """The layers that were asked to use batch statistics."""
        return [path for path, calls in self.seen.items() if any(call.live for call in calls)]

    def inputs_behind_outputs(self) -> list[bool]:
        return self.body.inputs_behind(range(self.num_counters, len(self.body.outputs)))

    def layer_inputs(self) -> dict[str, list[LayerInput]]:
        """Each layer's calls as they would run: one under `scan` comes once for each step."""
        named = {
            mark_name(path, masked): (path, masked)
            for path in self.seen
            for masked in (False, True)
        }
        inputs: dict[str, list[LayerInput]] = {path: [] for path in self.seen}
        for mark in self.body.marks():
            if mark.name in named:
                path, masked = named[mark.name]
                inputs[path].append(LayerInput(mark.shape, masked))
        return inputs


def is_random(body: Body, used: Iterable[bool]) -> bool:
    """Whether any of the used inputs is a random key: ours, or one in `params`."""
    variables = itertools.compress(body.inputs, used)
    return any(jnp.issubdtype(variable.aval.dtype, jax.dtypes.prng_key) for variable in variables)


def trace_training(adapter: Adapter, signature: Signature) -> tuple[TracedCall, Reach]:
    """With as few flags set as make a layer use batch statistics, or else with all."""
    for reach in Reach:
        new_tracing = functools.partial(Tracing, "train", reach=reach, selects=adapter.selects)
        training = _trace(adapter, signature, new_tracing, stochastic={})
        if training.live:
            break
    return training, reach


def trace_inference(
    adapter: Adapter, signature: Signature, stochastic: dict[str, LayerCall]
) -> TracedCall:
    """With the stochastic layers on batch statistics, each counting its calls."""
    return _trace(adapter, signature, functools.partial(Tracing, "capture"), stochastic)


def _trace(
    adapter: Adapter,
    signature: Signature,
    new_tracing: Callable[..., Tracing],
    stochastic: dict[str, LayerCall],
) -> TracedCall:
    seen: dict[str, list[LayerCall]] = {}

    def call(key: Array, params: Params, x: Inputs) -> tuple[list[Array], Outputs]:
        slots = {
            path: Slots.empty(call.shape, call.dtype, num_calls=1)
            for path, call in stochastic.items()
        }
        ran = adapter.run(params, x, new_tracing(key, marks=True, seen=seen), slots)
        return [ran.slots[path].calls for path in stochastic], ran.outputs

    body, shapes = trace_alike(call, jax.eval_shape(jax.random.key, 0), *signature.arguments)
    return TracedCall(body, shapes, len(stochastic), seen)

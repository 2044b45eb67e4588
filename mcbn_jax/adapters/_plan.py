"""Finds, by tracing alone, which layers are stochastic and how often each is called."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mcbn_jax._base import jax_internals
from mcbn_jax._base.jax_internals import Body
from mcbn_jax._base.types import AnyArray, Inputs, Outputs, Params, Shapes
from mcbn_jax._checks.errors import ModelError, no_batch_norm
from mcbn_jax.adapters._base import Adapter
from mcbn_jax.adapters._hooks import LayerCall, Tracing
from mcbn_jax.adapters._slots import Slots


class Plan(NamedTuple):
    """What is to be done with each layer of a model, by the layer's path.

    Attributes:
        stochastic: The layers whose statistics are drawn, and how the model calls them.
        num_calls: How often it calls each of those.
        frozen: The layers that keep their running statistics.
    """

    stochastic: dict[str, LayerCall]
    num_calls: dict[str, int]
    frozen: tuple[str, ...]


def plan_for(adapter: Adapter, params: Params, x: Inputs) -> Plan:
    """One plan serves any number of rows, so it is made for two, and cached."""

    def abstract(leaf: AnyArray, rows: tuple[int, ...] = ()) -> jax.ShapeDtypeStruct:
        kind = jax.typeof(leaf)
        return jax.ShapeDtypeStruct(rows + kind.shape[len(rows) :], kind.dtype)

    leaves, structure = jax.tree.flatten(
        (jax.tree.map(abstract, params), jax.tree.map(lambda leaf: abstract(leaf, (2,)), x))
    )
    return _plan(adapter, structure, tuple(leaves))


@functools.lru_cache(maxsize=64)
def _plan(adapter: Adapter, structure: jax.tree_util.PyTreeDef, leaves: tuple[Shapes, ...]) -> Plan:
    params, x = jax.tree.unflatten(structure, leaves)
    seen = _discover(adapter, params, x)
    live = [path for path, calls in seen.items() if any(call.live for call in calls)]
    if not live:
        raise ModelError(
            f"None of the layers {list(seen)} uses batch statistics in the training call. If the "
            "model has its own flag for training, pass train_kwargs and eval_kwargs, such as "
            "train_kwargs={'mode': 'train'}, eval_kwargs={'mode': 'eval'}. MCBN does not apply to "
            "layers that were frozen in training."
        )
    adapter.check_selection(live)
    stochastic = {path: seen[path][0] for path in live if adapter.selects(path)}
    for path in stochastic:
        if not all(call.live for call in seen[path]):
            raise refusal(path, "uses batch statistics in some training calls but not in others")
    rehearsal = _rehearse(adapter, params, x, stochastic)
    _refuse_randomness(rehearsal)
    num_calls = _count_calls(rehearsal)
    inferred = rehearsal.seen
    for path in stochastic:
        if {call.masked for call in seen[path]} != {call.masked for call in inferred[path]}:
            raise refusal(
                path,
                "gets a mask in only one of the training and inference calls",
                "Pass it the mask in both",
            )
    return Plan(stochastic, num_calls, tuple(path for path in inferred if path not in stochastic))


def refusal(path: str, cause: str, remedy: str = "") -> ModelError:
    remedy = f"{remedy}, or leave" if remedy else "Leave"
    return ModelError(f"Layer {path!r} {cause}. {remedy} it out with `layers=`.")


def _discover(adapter: Adapter, params: Params, x: Inputs) -> dict[str, list[LayerCall]]:
    seen: dict[str, list[LayerCall]] = {}

    def training_call(params: Params, x: Inputs) -> None:
        adapter.run(params, x, Tracing("discover", jax.random.key(0), seen), {})

    jax.eval_shape(training_call, params, x)
    if not seen:
        raise no_batch_norm()
    return seen


class _Rehearsal(NamedTuple):
    """The inference call, traced with a counter in every stochastic layer.

    Attributes:
        body: The traced call. It returns the counters, and then the model's outputs.
        counted: The path of each counter's layer.
        seen: The calls that the layers reported. One under `scan` is reported only once.
    """

    body: Body
    counted: list[str]
    seen: dict[str, list[LayerCall]]


def _rehearse(
    adapter: Adapter, params: Params, x: Inputs, stochastic: dict[str, LayerCall]
) -> _Rehearsal:
    seen: dict[str, list[LayerCall]] = {}

    def inference_call(key: Array, params: Params, x: Inputs) -> tuple[list[Array], Outputs]:
        slots = {path: Slots.empty(call.shape, call.dtype, 1) for path, call in stochastic.items()}
        ran = adapter.run(params, x, Tracing("capture", key, seen), slots)
        return [ran.slots[path].calls for path in stochastic], ran.outputs

    key = jax.eval_shape(jax.random.key, 0)
    body = jax_internals.trace(inference_call, key, params, x).body
    return _Rehearsal(body, list(stochastic), seen)


def _refuse_randomness(rehearsal: _Rehearsal) -> None:
    """The outputs may depend on no random key: neither on ours, nor on one in `params`."""
    body = rehearsal.body
    model_outputs = range(len(rehearsal.counted), len(body.outputs))
    used = itertools.compress(body.inputs, body.inputs_behind(model_outputs))
    if any(jnp.issubdtype(variable.aval.dtype, jax.dtypes.prng_key) for variable in used):
        raise still_random()


def _count_calls(rehearsal: _Rehearsal) -> dict[str, int]:
    """Evaluates the counters, since a call under `scan` is traced once and run many times.

    With all else pruned that costs next to nothing, and works inside a caller's `jit`.
    """
    body = rehearsal.body
    counters = range(len(rehearsal.counted))
    if any(body.inputs_behind(counters)):
        culprit = next(i for i in counters if any(body.inputs_behind([i])))
        raise refusal(
            rehearsal.counted[culprit],
            "is under a `cond` or `while_loop`, so its calls depend on the data",
            "Call it unconditionally",
        )
    num_calls = {}
    for path, counts in zip(rehearsal.counted, body.evaluate(counters), strict=True):
        if not counts.min() or counts.min() != counts.max():  # A stacked layer has several.
            raise refusal(
                path,
                "is called in training, but the inference call skips it or drops its state",
                "Have the model call it and carry its state in both",
            )
        num_calls[path] = int(counts.max())
    return num_calls


def still_random() -> ModelError:
    return ModelError(
        "The model's inference call draws random numbers, as if dropout were still on. Pass "
        "eval_kwargs that turn it off, or give the model a `train` or `deterministic` flag."
    )

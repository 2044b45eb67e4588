"""Finds, by tracing alone, which layers are stochastic and how often each is called."""

import itertools
from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mcbn_jax._base.identity import Signature, fingerprint, trace_alike
from mcbn_jax._base.jax_internals import Body
from mcbn_jax._base.types import Inputs, Outputs, Params, Shape, Shapes
from mcbn_jax._checks.errors import ModelError, no_batch_norm
from mcbn_jax.adapters._adapter import (
    Adapter,
    LayerCall,
    Reach,
    Slots,
    StateEntry,
    Tracing,
    mark_name,
    names_a_mean_and_a_variance,
    refusal,
)


class Plan(NamedTuple):
    """What is to be done with each layer of a model, by the layer's path.

    Attributes:
        stochastic: The layers whose statistics are drawn, and how the model calls them.
        num_calls: How often it calls each of those.
        frozen: The layers that keep their running statistics.
        unhooked_live: Those of them that we cannot freeze in the training call.
        reach: How many flags the training call needs.
        num_reports: How often the layers report in one trace of the inference call.
        program: The fingerprint of the two calls.
    """

    stochastic: dict[str, LayerCall]
    num_calls: dict[str, int]
    frozen: tuple[str, ...]
    unhooked_live: tuple[str, ...]
    reach: Reach
    num_reports: int
    program: str

    def stats_keys(self, path: str) -> list[str]:
        """The keys in `stats` of a stochastic layer's calls: `path`, `path#1` and so on."""
        return [path, *(f"{path}#{call}" for call in range(1, self.num_calls[path]))]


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


def make_plan(adapter: Adapter, signature: Signature) -> Plan:
    """Traces both calls, and refuses a model whose inference cannot stand in for its training."""
    params, _ = signature.arguments
    training, reach = _trace_training(adapter, signature)
    if not training.live:
        # Its refusal would be nearer the cause.
        _find_unhooked(adapter, params, training, training)
        if not training.seen:
            raise no_batch_norm()
        raise ModelError(
            f"None of the layers {list(training.seen)} uses batch statistics in the training call. "
            f"{adapter.remedies.training}. MCBN does not apply to layers that were frozen in "
            "training."
        )
    stochastic = _stochastic_layers(adapter, training)

    inference = _trace(adapter, signature, "capture", stochastic)
    if is_random(inference.body, inference.inputs_behind_outputs()):
        raise adapter.still_random()
    num_calls = _count_calls(inference, list(stochastic))
    _compare_calls(adapter, training, inference)
    unhooked = _find_unhooked(adapter, params, training, inference)
    return Plan(
        stochastic=stochastic,
        num_calls=num_calls,
        frozen=(*(path for path in inference.seen if path not in stochastic), *unhooked.frozen),
        unhooked_live=unhooked.live_in_training,
        reach=reach,
        num_reports=sum(map(len, inference.seen.values())),
        program=_program(training, inference),
    )


def still_holds(plan: Plan, adapter: Adapter, signature: Signature) -> bool:
    """Whether the adapter's model computes what the planned one did. It compiles nothing."""
    training, _ = _trace_training(adapter, signature)
    inference = _trace(adapter, signature, "capture", plan.stochastic)
    return _program(training, inference) == plan.program


def _program(training: TracedCall, inference: TracedCall) -> str:
    return f"{jax.tree.structure(inference.shapes)} {fingerprint(training.body, inference.body)}"


def _stochastic_layers(adapter: Adapter, training: TracedCall) -> dict[str, LayerCall]:
    adapter.check_selection(training.live)
    paths = [path for path in training.live if adapter.selects(path)]
    for path in paths:
        if not all(call.live for call in training.seen[path]):
            raise refusal(path, "uses batch statistics in some training calls but not in others")
    return {path: training.seen[path][0] for path in paths}


def _count_calls(inference: TracedCall, paths: list[str]) -> dict[str, int]:
    """How often each layer is called, from the counters in its slots.

    They also show that the model carries the layer's state out. With all else pruned, evaluating
    them costs next to nothing, and works inside a caller's `jit`.
    """
    body = inference.body
    counters = range(len(paths))
    if any(body.inputs_behind(counters)):
        culprit = next(i for i in counters if any(body.inputs_behind([i])))
        raise refusal(
            paths[culprit],
            "is under a `cond` or `while_loop`, so its calls depend on the data, or the model has "
            "a callback inside a `jit` or a loop",
            "Call it unconditionally, without the callback",
        )
    num_calls = {}
    for path, counts in zip(paths, body.evaluate(counters), strict=True):
        if not counts.min() or counts.min() != counts.max():  # A stacked layer has several.
            raise refusal(
                path,
                "is called in training, but the inference call skips it or drops its state",
                "Have the model call it and carry its state in both",
            )
        num_calls[path] = int(counts.max())
    return num_calls


def _compare_calls(adapter: Adapter, training: TracedCall, inference: TracedCall) -> None:
    """Refuses a layer that gets other shapes or masks in inference than in training."""
    trained_on = training.layer_inputs()
    live = training.live
    for path, given in inference.layer_inputs().items():
        if not adapter.selects(path):
            continue
        wanted = trained_on.get(path, [])
        wanted_shapes = [call.shape for call in wanted]
        given_shapes = [call.shape for call in given]
        # A frozen layer keeps no trace of a call, so training may call it for other ends too.
        is_harmless = path not in live and Counter(given_shapes) <= Counter(wanted_shapes)
        if wanted_shapes != given_shapes and not is_harmless:
            raise refusal(
                path,
                f"is called {_describe(wanted)} in training, but {_describe(given)} in inference, "
                "so inference cannot reproduce what it trained on",
                "Call it alike in both (for ghost batch norm, draw with the ghost batches' size, "
                "and see that such a batch is not split)",
            )
        if path in live and wanted != given:
            raise refusal(
                path,
                "gets a mask in only one of the training and inference calls",
                "Pass it the mask in both",
            )


def _describe(calls: list[LayerInput]) -> str:
    if not calls:
        return "not at all"
    shapes = " and ".join(dict.fromkeys(str(call.shape) for call in calls))
    return f"{'once' if len(calls) == 1 else f'{len(calls)} times'} on shape {shapes}"


def is_random(body: Body, used: Iterable[bool]) -> bool:
    """Whether any of the used inputs is a random key: ours, or one in `params`."""
    variables = itertools.compress(body.inputs, used)
    return any(jnp.issubdtype(variable.aval.dtype, jax.dtypes.prng_key) for variable in variables)


def _trace_training(adapter: Adapter, signature: Signature) -> tuple[TracedCall, Reach]:
    """Traces the training call, with the fewest flags that make a layer use batch statistics."""
    for reach in Reach:
        training = _trace(adapter, signature, "train", {}, reach)
        if training.live:
            break
    return training, reach


def _trace(
    adapter: Adapter,
    signature: Signature,
    mode: Literal["train", "capture"],
    stochastic: dict[str, LayerCall],
    reach: Reach = Reach.INNER,
) -> TracedCall:
    """Traces one call on shapes alone, with each stochastic layer counting its calls."""
    seen: dict[str, list[LayerCall]] = {}

    def call(key: Array, params: Params, x: Inputs) -> tuple[list[Array], Outputs]:
        slots = {
            path: Slots.empty(call.shape, call.dtype, num_calls=1)
            for path, call in stochastic.items()
        }
        tracing = Tracing(mode, key, reach, adapter.selects, marks=True, seen=seen)
        ran = adapter.run(params, x, tracing, slots)
        return [ran.slots[path].calls for path in stochastic], ran.outputs

    body, shapes = trace_alike(call, jax.eval_shape(jax.random.key, 0), *signature.arguments)
    return TracedCall(body, shapes, len(stochastic), seen)


class Unhooked(NamedTuple):
    """The layers that MCBN leaves on their running statistics.

    Attributes:
        frozen: All of them.
        live_in_training: Those that `layers=` leaves out, and that training does not freeze.
    """

    frozen: tuple[str, ...]
    live_in_training: tuple[str, ...]


class _Use(NamedTuple):
    """What a call does with each leaf of `params`."""

    is_read: list[bool]
    is_behind_outputs: list[bool]

    @classmethod
    def of(cls, call: TracedCall) -> Self:
        return cls(call.body.inputs_read()[1:], call.inputs_behind_outputs()[1:])  # Past the key.

    def reads(self, leaves: list[int]) -> bool:
        return any(self.is_read[i] for i in leaves)

    def depends_on(self, leaves: list[int]) -> bool:
        return any(self.is_behind_outputs[i] for i in leaves)


def _find_unhooked(
    adapter: Adapter, params: Shapes, training: TracedCall, inference: TracedCall
) -> Unhooked:
    """Finds the normalization layers that no hook has seen, such as hand-written ones.

    They show by what the two calls do with their state. A frozen layer's outputs depend on it in
    both. A live layer reads it in training only to update it, and depends on it in inference alone.
    It refuses any that would have to be stochastic.
    """
    arrays, structure = jax.tree.flatten(params)
    positions = jax.tree.unflatten(structure, range(len(arrays)))
    layers: dict[str, list[StateEntry]] = {}
    for entry in adapter.state(positions):
        if entry.path not in training.seen and entry.path not in inference.seen:
            layers.setdefault(entry.path, []).append(entry)
    if not layers:
        return Unhooked((), ())
    in_training, in_inference = _Use.of(training), _Use.of(inference)
    frozen = []
    live = []
    for path, entries in layers.items():
        leaves = jax.tree.leaves([entry.value for entry in entries])
        has_the_names = names_a_mean_and_a_variance(entry.name for entry in entries)
        signs = [has_the_names, in_training.reads(leaves), in_inference.depends_on(leaves)]
        is_live = sum(signs) >= 2 and not in_training.depends_on(leaves)
        if is_live and adapter.selects(path):
            raise refusal(
                path,
                "trains on batch statistics, but cannot be hooked: it is hand-written, of another "
                "framework, or not held by the model that calls it",
                "Wrap the model with `from_functions`",
            )
        if is_live and in_inference.reads(leaves) and not in_inference.depends_on(leaves):
            raise ModelError(
                f"Layer {path!r} cannot be hooked, and uses batch statistics in the inference call "
                "too, so the rows of a query would affect one another. Have the model put it on "
                "its running statistics there."
            )
        if (is_live or has_the_names) and in_inference.depends_on(leaves):
            frozen.append(path)
            if is_live:
                live.append(path)
    return Unhooked(tuple(frozen), tuple(live))

"""Finds, by tracing alone, which layers are stochastic and how often each is called."""

from collections import Counter
from typing import NamedTuple

import jax

from mcbn_jax._base.identity import Signature, fingerprint
from mcbn_jax._checks.errors import ModelError, no_batch_norm
from mcbn_jax.adapters._base import Adapter, refusal
from mcbn_jax.adapters._flags import Reach
from mcbn_jax.adapters._hooks import LayerCall
from mcbn_jax.adapters._plan.calls import (
    LayerInput,
    TracedCall,
    is_random,
    trace_inference,
    trace_training,
)
from mcbn_jax.adapters._plan.unhooked import find_unhooked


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


def make_plan(adapter: Adapter, signature: Signature) -> Plan:
    """Refuses a model whose inference call cannot stand in for its training call."""
    params, _ = signature.arguments
    training, reach = trace_training(adapter, signature)
    if not training.live:
        find_unhooked(adapter, params, training, training)  # Its refusal would be nearer the cause.
        raise _nothing_to_draw(adapter, training)
    stochastic = _stochastic_layers(adapter, training)

    inference = trace_inference(adapter, signature, stochastic)
    if is_random(inference.body, inference.inputs_behind_outputs()):
        raise adapter.still_random()
    num_calls = _count_calls(inference, list(stochastic))
    _compare_calls(adapter, training, inference)
    unhooked = find_unhooked(adapter, params, training, inference)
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
    training, _ = trace_training(adapter, signature)
    inference = trace_inference(adapter, signature, plan.stochastic)
    return _program(training, inference) == plan.program


def _program(training: TracedCall, inference: TracedCall) -> str:
    return f"{jax.tree.structure(inference.shapes)} {fingerprint(training.body, inference.body)}"


def _nothing_to_draw(adapter: Adapter, training: TracedCall) -> ModelError:
    if not training.seen:
        return no_batch_norm()
    return ModelError(
        f"None of the layers {list(training.seen)} uses batch statistics in the training call. "
        f"{adapter.remedies.training}. MCBN does not apply to layers that were frozen in training."
    )


def _stochastic_layers(adapter: Adapter, training: TracedCall) -> dict[str, LayerCall]:
    adapter.check_selection(training.live)
    paths = [path for path in training.live if adapter.selects(path)]
    for path in paths:
        if not all(call.live for call in training.seen[path]):
            raise refusal(path, "uses batch statistics in some training calls but not in others")
    return {path: training.seen[path][0] for path in paths}


def _count_calls(inference: TracedCall, paths: list[str]) -> dict[str, int]:
    """Evaluates the counters, which also shows that the model carries each layer's state out.

    With all else pruned that costs next to nothing, and works inside a caller's `jit`.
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
    """Every layer that inference calls must get what it gets in training, call by call."""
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
                "Call it alike in both (for ghost batch norm, call it once in both and draw with "
                "the ghost batches' size)",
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

"""Finds, by tracing alone, which layers are stochastic and how often each is called."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval

from mcbn_jax._checks.errors import ModelError, no_batch_norm
from mcbn_jax.adapters._base import Adapter
from mcbn_jax.adapters._hooks import Call, Pass
from mcbn_jax.adapters._slots import Slots


class Plan(NamedTuple):
    stochastic: dict[str, Call]
    num_calls: dict[str, int]
    frozen: tuple[str, ...]


def plan_for(adapter: Adapter, params: Any, x: Any) -> Plan:
    """One plan serves any number of rows, so it is made for two, and cached."""

    def abstract(leaf: Any, rows: tuple[int, ...] = ()) -> jax.ShapeDtypeStruct:
        kind = jax.typeof(leaf)
        return jax.ShapeDtypeStruct(rows + kind.shape[len(rows) :], kind.dtype)

    leaves, structure = jax.tree.flatten(
        (jax.tree.map(abstract, params), jax.tree.map(lambda leaf: abstract(leaf, (2,)), x))
    )
    return _plan(adapter, structure, tuple(leaves))


@functools.lru_cache(maxsize=64)
def _plan(adapter: Adapter, structure: Any, leaves: tuple[Any, ...]) -> Plan:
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
    num_calls, inferred = _rehearse(adapter, params, x, stochastic)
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


def _discover(adapter: Adapter, params: Any, x: Any) -> dict[str, list[Call]]:
    seen: dict[str, list[Call]] = {}

    def training_call(params: Any, x: Any) -> None:
        adapter.run(params, x, Pass("discover", jax.random.key(0), seen), {})

    jax.eval_shape(training_call, params, x)
    if not seen:
        raise no_batch_norm()
    return seen


def _rehearse(
    adapter: Adapter, params: Any, x: Any, stochastic: dict[str, Call]
) -> tuple[dict[str, int], dict[str, list[Call]]]:
    """Traces the inference call, to count the layers' calls and to see that it is not random."""
    seen: dict[str, list[Call]] = {}

    def inference_call(key: Any, params: Any, x: Any) -> tuple[list[Any], Any]:
        slots = {path: Slots.empty(call.shape, call.dtype, 1) for path, call in stochastic.items()}
        outputs, slots = adapter.run(params, x, Pass("capture", key, seen), slots)
        return [slots[path].calls for path in stochastic], outputs

    key = jax.eval_shape(jax.random.key, 0)
    program = jax.make_jaxpr(inference_call)(key, params, x)
    outputs = np.arange(len(program.out_avals))

    _, used = partial_eval.dce_jaxpr(program.jaxpr, (outputs >= len(stochastic)).tolist())
    if any(
        is_used and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        for is_used, leaf in zip(used, jax.tree.leaves((key, params, x)), strict=True)
    ):
        raise still_random()

    # A call under `scan` is traced once and run many times, so the counters are evaluated. With
    # all else pruned that costs next to nothing, and works inside a caller's `jit`.
    counters, used = partial_eval.dce_jaxpr(program.jaxpr, (outputs < len(stochastic)).tolist())
    if any(used):
        for i, path in enumerate(stochastic):
            if any(partial_eval.dce_jaxpr(program.jaxpr, (outputs == i).tolist())[1]):
                raise refusal(
                    path,
                    "is under a `cond` or `while_loop`, so its calls depend on the data",
                    "Call it unconditionally",
                )
    with jax.core.eval_context():
        counts = jax.jit(lambda: jax.core.eval_jaxpr(counters, _consts(counters, program)))()
    num_calls = {}
    for path, count in zip(stochastic, map(np.asarray, counts), strict=True):
        if not count.min() or count.min() != count.max():
            raise refusal(
                path,
                "is called in training, but the inference call skips it or drops its state",
                "Have the model call it and carry its state in both",
            )
        num_calls[path] = int(count.max())
    return num_calls, seen


def _consts(pruned: Any, program: Any) -> list[Any]:
    values = dict(zip(program.jaxpr.constvars, program.consts, strict=True))
    return [values[var] for var in pruned.constvars]


def still_random() -> ModelError:
    return ModelError(
        "The model's inference call draws random numbers, as if dropout were still on. Pass "
        "eval_kwargs that turn it off, or give the model a `train` or `deterministic` flag."
    )

"""Keras 3 on JAX: a hook class above `BatchNormalization`, in place only while tracing."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import keras
from jaxtyping import Array

from mcbn_jax._base import jax_internals
from mcbn_jax._base.types import Inputs, Params
from mcbn_jax._checks.errors import ModelError, no_batch_norm
from mcbn_jax.adapters._base import Adapter, Layers, Ran
from mcbn_jax.adapters._hooks import LayerCall, Tracing, stats_dtype, temporarily, with_hook
from mcbn_jax.adapters._plan import refusal
from mcbn_jax.adapters._slots import Slots
from mcbn_jax.network import LayerStats

_current: ContextVar["_KerasCall"] = ContextVar("mcbn_keras_trace")
_one_at_a_time = threading.RLock()  # The hooks are on the user's own layers.


def _walk(parent: keras.Layer, prefix: str = "") -> Iterator[tuple[str, keras.Layer]]:
    for layer in parent._flatten_layers(include_self=False, recursive=False):
        yield prefix + layer.name, layer
        yield from _walk(layer, f"{prefix}{layer.name}/")


class Keras(Adapter):
    def __init__(self, model: keras.Layer, layers: Layers) -> None:
        if not isinstance(model, keras.Layer):
            raise TypeError(f"model must be a Keras 3 model, but got {type(model).__name__}.")
        self.model = model
        self.paths: dict[int, str] = {}
        self.norms: list[keras.Layer] = []
        for path, layer in [("", model), *_walk(model)]:
            if isinstance(layer, keras.layers.BatchNormalization) and id(layer) not in self.paths:
                self.paths[id(layer)] = path
                self.norms.append(layer)
        if not self.norms:
            raise no_batch_norm()
        if not model.built:
            raise ValueError("model has no weights yet. Train it or load its weights first.")
        if len(set(self.paths.values())) < len(self.paths):
            raise ValueError("Two BatchNormalization layers have one path. Give them unique names.")
        self.variables = (list(model.trainable_variables), list(model.non_trainable_variables))
        self.trainable = {id(layer) for layer in self.norms if layer.trainable}
        order = [id(variable) for group in self.variables for variable in group]
        super().__init__((id(model), sorted(self.trainable), order), layers)
        for layer in self.norms:
            path = self.paths[id(layer)]
            if getattr(layer, "renorm", False) and layer.trainable and self.selects(path):
                raise refusal(
                    path,
                    "has renorm=True, which corrects each batch towards the running statistics",
                    "Train it without renorm",
                )

    def params(self) -> Params:
        """Copies, since `model.fit` donates the buffers of its variables."""
        return tuple([jnp.array(v.value, copy=True) for v in group] for group in self.variables)

    def run(self, params: Params, x: Inputs, tracing: Tracing, slots: dict[str, Slots]) -> Ran:
        variables, values = jax.tree.leaves(self.variables), jax.tree.leaves(params)
        if [tuple(v.shape) for v in variables] != [value.shape for value in values]:
            raise ModelError(
                "params is not all of this model's variables, with its batch_stats. Pass what "
                "`from_keras` returned: the pair (trainable values, non-trainable values)."
            )
        # Seeds follow the trace's key, so that a call which still draws from them shows.
        seed = jax.random.key_data(tracing.key)
        mapping = [
            (variable, seed if variable.name == "seed_generator_state" else value)
            for variable, value in zip(variables, values, strict=True)
        ]
        trace = _KerasCall(self, tracing, dict(slots))
        with _one_at_a_time, ExitStack() as stack:
            stack.callback(_current.reset, _current.set(trace))
            for layer in self.norms:
                stack.enter_context(temporarily(layer, __class__=with_hook(layer.__class__, _Hook)))
            stack.enter_context(keras.StatelessScope(mapping))
            try:
                outputs = self.model(x, training=tracing.training)
            except ModelError:  # Keras rewrites the message of whatever a layer raises.
                raise trace.refused from None
        return Ran(outputs, trace.slots)


class _KerasCall:
    refused: ModelError

    def __init__(self, adapter: Keras, tracing: Tracing, slots: dict[str, Slots]) -> None:
        self.adapter, self.tracing, self.slots = adapter, tracing, slots
        self.level = jax_internals.trace_state()


class _Moving:
    """Stands in for a moving statistic, at full precision whatever the layer's dtype policy."""

    def __init__(self, value: Array) -> None:
        self.value = value

    def __jax_array__(self) -> Array:
        return self.value

    def assign(self, value: Array) -> None:
        self.value = value


class _Hook(keras.layers.BatchNormalization):
    def call(self, inputs: Array, training: bool | None = None, mask: Array | None = None) -> Any:
        trace, call = _current.get(None), super().call
        if trace is None:  # Another thread is using the model.
            return call(inputs, training=training, mask=mask)
        path, shape = trace.adapter.paths[id(self)], tuple(self.moving_mean.shape)
        live = bool(training) and id(self) in trace.adapter.trainable
        dtype = stats_dtype(inputs.dtype)
        trace.tracing.note(path, LayerCall(live, mask is not None, shape, dtype, one_pass=False))
        if path not in trace.slots:
            return call(inputs, training=False, mask=mask)
        if jax_internals.trace_state() != trace.level:
            trace.refused = refusal(
                path,
                "runs inside an RNN, a map or a remat scope, which its statistics cannot leave",
            )
            raise trace.refused

        def run(stats: Iterable[Array], training: bool) -> tuple[Array, LayerStats]:
            mean, var = map(_Moving, stats)
            with temporarily(
                self, moving_mean=mean, moving_variance=var, momentum=0.0, _trainable=True
            ):
                y = call(inputs, training=training, mask=mask)
            return y, LayerStats(mean.value, var.value)

        y, trace.slots[path] = trace.tracing.normalize(
            trace.slots[path],
            capture=lambda: run([jnp.zeros(shape, dtype)] * 2, True),
            replay=lambda stats: run(stats, False)[0],
        )
        return y

"""The hook on `BatchNormalization`, and the call in progress that it reports to."""

from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass

import jax.numpy as jnp
import keras
from jaxtyping import Array

from mcbn_jax._base import jax_internals
from mcbn_jax._checks.errors import ModelError
from mcbn_jax.adapters._base import refusal
from mcbn_jax.adapters._hooks import LayerCall, Tracing, altered, stats_dtype
from mcbn_jax.adapters._slots import Slots
from mcbn_jax.network import LayerStats


@dataclass
class CallInProgress:
    """The call in progress, as the hooks see it. `level` is the `trace_state` at its start."""

    tracing: Tracing
    slots: dict[str, Slots]
    level: object
    refused: ModelError | None = None


in_progress: ContextVar[CallInProgress] = ContextVar("mcbn_keras_call")


class _Moving:
    """Stands in for a moving statistic, at full precision whatever the layer's dtype policy."""

    def __init__(self, value: Array) -> None:
        self.value = value

    def __jax_array__(self) -> Array:
        return self.value

    def assign(self, value: Array) -> None:
        self.value = value


class Hook(keras.layers.BatchNormalization):
    mcbn_path: str

    def call(self, inputs: Array, training: bool | None = None, mask: Array | None = None) -> Array:
        current = in_progress.get()
        path = self.mcbn_path
        shape = tuple(self.moving_mean.shape)
        dtype = stats_dtype(inputs.dtype)
        live = bool(training) and self.trainable
        report = LayerCall(live, mask is not None, shape, dtype, one_pass=False)
        inputs = current.tracing.note(path, report, inputs)
        stays_live = current.tracing.stays_live(path, report)
        if (stays_live or path in current.slots) and jax_internals.trace_state() != current.level:
            current.refused = refusal(
                path,
                "runs inside an RNN, a map or a remat scope, which its statistics cannot leave",
            )
            raise current.refused
        if path not in current.slots:
            return super().call(inputs, training=stays_live, mask=mask)

        def run(stats: Iterable[Array], training: bool) -> tuple[Array, LayerStats]:
            mean, var = map(_Moving, stats)
            layer = altered(self, moving_mean=mean, moving_variance=var, momentum=0.0)
            y = keras.layers.BatchNormalization.call(layer, inputs, training=training, mask=mask)
            return y, LayerStats(mean.value, var.value)

        y, current.slots[path] = current.tracing.normalize(
            current.slots[path],
            capture=lambda: run([jnp.zeros(shape, dtype)] * 2, True),
            replay=lambda stats: run(stats, False)[0],
            running=lambda: LayerStats(self.moving_mean.value, self.moving_variance.value),
        )
        return y

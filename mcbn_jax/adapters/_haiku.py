"""Haiku: an interceptor on `hk.BatchNorm.__call__`, with slots in the state."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import haiku as hk
import jax.numpy as jnp
from jaxtyping import Array

from mcbn_jax._base.types import Inputs, Params, PyTree, Shape
from mcbn_jax._checks.errors import ModelError
from mcbn_jax.adapters._adapter import (
    Adapter,
    Kwargs,
    LayerCall,
    Layers,
    Ran,
    Slots,
    StateEntry,
    Tracing,
    arguments,
    bound_axes,
    flags_for,
    stats_dtype,
    temporarily,
)
from mcbn_jax.network import LayerStats

_MEAN = "/~/mean_ema"
_NEEDS_PAIR = "Pass the pair (params, state), as `init` of hk.transform_with_state returns it"


def _path(module_name: str) -> str:
    """A module's name without the `~` that marks one made in its parent's constructor."""
    return module_name.replace("/~/", "/")


def _pair(params: Params) -> tuple[PyTree, PyTree]:
    """The weights and the state."""
    is_pair = isinstance(params, tuple | list) and len(params) == 2
    weights, state = params if is_pair else (params, {})
    if not isinstance(weights, Mapping) or not isinstance(state, Mapping):
        raise ModelError(f"params is a {type(params).__name__}. {_NEEDS_PAIR}.")
    return weights, state


class Haiku(Adapter):
    def __init__(
        self,
        transformed: hk.TransformedWithState,
        train_kwargs: Kwargs,
        eval_kwargs: Kwargs,
        layers: Layers,
    ) -> None:
        if not isinstance(transformed, hk.TransformedWithState):
            raise TypeError(
                "transformed must come from hk.transform_with_state, since batch normalization "
                f"has state, but got {type(transformed).__name__}."
            )
        self.apply = transformed.apply
        self.function = getattr(self.apply, "_original_fn", self.apply)
        self.takes_key = "rng" in inspect.signature(self.apply).parameters
        super().__init__((self.function, self.takes_key), layers, train_kwargs, eval_kwargs)

    def state(self, params: Params) -> Iterator[StateEntry]:
        for module_name, held in _pair(params)[1].items():
            owner, _, last = _path(module_name).rpartition("/")
            if last in ("mean_ema", "var_ema"):  # A moving average is a module of its own.
                yield StateEntry(owner, last, held)
            else:
                yield from (StateEntry(_path(module_name), *item) for item in held.items())

    def run(self, params: Params, x: Inputs, tracing: Tracing, slots: dict[str, Slots]) -> Ran:
        weights, stored = _pair(params)
        names = [name.removesuffix(_MEAN) for name in stored if name.endswith(_MEAN)]
        state = dict(stored)
        for name in names:
            state[name] = {**stored.get(name, {}), tracing.name: slots.get(_path(name), ())}

        def interceptor(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            if context.orig_class is not hk.BatchNorm or context.method_name != "__call__":
                return call(*args, **kwargs)
            layer = context.module
            if layer.module_name not in names:
                raise ModelError(
                    f"params has no state (batch_stats) for layer {_path(layer.module_name)!r}. "
                    f"{_NEEDS_PAIR} with is_training=True. Under hk.lift, use hk.transparent_lift."
                )
            stored_shape = stored[layer.module_name + _MEAN]["average"].shape
            return _batch_norm(tracing, call, layer, stored_shape, *args, **kwargs)

        flags = flags_for(self.function, None, tracing.training, tracing.reach)
        kwargs = flags.arguments | self.kwargs[tracing.training]
        apply = functools.partial(self.apply, weights, state, *[tracing.key] * self.takes_key)
        with hk.intercept_methods(interceptor), self.calling(self.function, arguments(x), kwargs):
            outputs, state = apply(*arguments(x), **kwargs)
        return Ran(outputs, {_path(n): state[n][tracing.name] for n in names if _path(n) in slots})


class _Average:
    """Stands in for a moving average: it holds the last value, or the one to replay."""

    def __init__(self, average: Any = None) -> None:
        self.average = average

    def __call__(self, value: Any) -> None:
        self.average = value


def _batch_norm(
    tracing: Tracing,
    call: Callable[..., Any],
    layer: Any,
    stored_shape: Shape,
    inputs: Array,
    is_training: bool,
    test_local_stats: bool = False,
    scale: Array | None = None,
    offset: Array | None = None,
) -> Any:
    path, ndim = _path(layer.module_name), inputs.ndim
    reduced = set(range(ndim)) - {layer.channel_index % ndim} if layer.axis is None else layer.axis
    reduced = sorted(axis % ndim for axis in reduced)
    stacked = stored_shape[:-ndim]  # By a `scan` or a `vmap` over lifted layers.
    shape = stacked + tuple(size for axis, size in enumerate(inputs.shape) if axis not in reduced)
    live = bool(is_training or test_local_stats)
    report = LayerCall(live, False, shape, stats_dtype(inputs.dtype), one_pass=True)
    inputs = tracing.note(path, report, inputs)
    axes = bound_axes(layer.cross_replica_axis) or None
    if tracing.stays_live(path, report):
        with temporarily(layer, cross_replica_axis=axes):
            return call(inputs, is_training, test_local_stats, scale, offset)
    slots = hk.get_state(tracing.name)
    if not isinstance(slots, Slots):
        return call(inputs, False, False, scale, offset)

    def run(training: bool, mean: _Average, var: _Average) -> Array:
        with temporarily(layer, mean_ema=mean, var_ema=var, cross_replica_axis=axes):
            return call(inputs, training, False, scale, offset)

    def capture() -> tuple[Array, LayerStats]:
        mean, var = _Average(), _Average()
        y = run(True, mean, var)
        return y, LayerStats(mean.average, jnp.maximum(var.average, 0))  # Rounding can pass 0.

    def replay(stats: LayerStats) -> Array:
        return run(False, *(_Average(jnp.expand_dims(part, reduced)) for part in stats))

    def running() -> LayerStats:
        averages = (layer.mean_ema.average, layer.var_ema.average)
        return LayerStats(*(jnp.squeeze(average, reduced) for average in averages))

    y, slots = tracing.normalize(slots, capture, replay, running)
    hk.set_state(tracing.name, slots)
    return y

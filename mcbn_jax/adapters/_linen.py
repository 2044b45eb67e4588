"""Flax linen: an interceptor on `nn.BatchNorm.__call__`, with slots in `batch_stats`."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from flax import errors, traverse_util
from jaxtyping import Array

from mcbn_jax._base.types import Inputs, Outputs, Params, PyTree, Shape
from mcbn_jax._checks.errors import ModelError
from mcbn_jax.adapters import _flags
from mcbn_jax.adapters._base import Adapter, Kwargs, Layers, Ran
from mcbn_jax.adapters._hooks import (
    LayerCall,
    Tracing,
    arguments,
    bound_axes,
    stats_dtype,
    temporarily,
)
from mcbn_jax.adapters._plan import refusal, still_random
from mcbn_jax.adapters._slots import Slots
from mcbn_jax.network import LayerStats

_STATS = "batch_stats"
_BASE_CALL = inspect.unwrap(nn.BatchNorm.__call__)


class Linen(Adapter):
    def __init__(
        self,
        module: nn.Module,
        method: str | Callable[..., Outputs] | None,
        train_kwargs: Kwargs,
        eval_kwargs: Kwargs,
        layers: Layers,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"module must be an instance of flax.linen.Module, but got {module!r:.80}. For an "
                "NNX model use `from_nnx`."
            )
        self.module = module.clone() if module.scope is None else module.unbind()[0]
        self.method = method.__func__ if inspect.ismethod(method) else method or "__call__"
        if isinstance(self.method, str) and not hasattr(type(module), self.method):
            raise ValueError(f"{type(module).__name__} has no method {self.method!r}.")
        self.kwargs = {True: dict(train_kwargs or {}), False: dict(eval_kwargs or {})}
        super().__init__((self.module, self.method, self.kwargs), layers)

    def _configured(self, training: bool) -> tuple[nn.Module, dict[str, Any]]:
        """The module and the keywords of one call. A flag goes where the module expects it."""
        module, method = self.module, self.method
        function = getattr(type(module), method) if isinstance(method, str) else method
        signature = _flags.parameters(function)
        kwargs = _flags.call_flags(function, training)
        attributes: dict[str, Any] = _flags.attribute_flags(module, training)
        for name, value in _flags.FLAGS.items():
            if name in attributes and name in kwargs and signature[name].default is None:
                del kwargs[name]  # `nn.merge_param` refuses a flag that is given twice.
            elif name not in kwargs and vars(module).get(name, 0) is None:
                attributes[name] = value == training
        for name, value in self.kwargs[training].items():
            is_field = name in module.__dataclass_fields__ and name not in signature
            (attributes if is_field else kwargs)[name] = value
        return module.clone(**attributes), kwargs

    def run(self, params: Params, x: Inputs, tracing: Tracing, slots: dict[str, Slots]) -> Ran:
        if not isinstance(params, Mapping):
            raise ModelError(_needs_variables(f"is a {type(params).__name__}"))
        variables = dict(params) if {"params", _STATS} & set(params) else {"params": params}
        stored = traverse_util.flatten_dict(dict(variables.get(_STATS, {})))
        means = {"/".join(keys[:-1]): keys for keys in stored if "mean" in keys[-1]}
        shapes = {path: nn.meta.unbox(stored[keys]).shape for path, keys in means.items()}
        # Each layer has a name of its own, or `nn.jit` would trace only the first of like blocks.
        places = {
            p: (*keys[:-1], f"{tracing.name}_{i}") for i, (p, keys) in enumerate(means.items())
        }
        added = {place: slots.get(p, jnp.zeros(shapes[p])) for p, place in places.items()}
        variables[_STATS] = traverse_util.unflatten_dict(stored | added)

        interceptor = _Interceptor(tracing, shapes, {p: place[-1] for p, place in places.items()})
        with nn.intercept_methods(interceptor):
            outputs, updated = self._apply(variables, x, tracing)
        variances = {"/".join(keys[:-1]) for keys in stored if "var" in keys[-1]}
        for path in sorted((interceptor.visited & variances & set(means)) - set(tracing.seen)):
            if self.selects(path):
                raise refusal(
                    path,
                    "keeps a mean and a variance in batch_stats but does not call nn.BatchNorm",
                    "Wrap the model with `from_functions`",
                )
        state = traverse_util.flatten_dict(dict(updated.get(_STATS, {})))
        return Ran(outputs, {path: state[places[path]] for path in slots})

    def _apply(self, variables: Params, x: Inputs, tracing: Tracing) -> tuple[Outputs, PyTree]:
        module, kwargs = self._configured(tracing.training)
        mutable: Any = nn.DenyList("params") if tracing.training else [_STATS]
        rngs = {"params": tracing.key, "dropout": tracing.key} if tracing.training else {}
        while True:
            try:
                return module.apply(
                    variables,
                    *arguments(x),
                    method=self.method,
                    mutable=mutable,
                    rngs=rngs,
                    **kwargs,
                )
            except errors.InvalidRngError as error:
                stream = re.search(r'PRNG for "(.+?)"', str(error))
                if not tracing.training:
                    raise still_random() from error
                if not stream or stream[1] in rngs:
                    raise
                rngs[stream[1]] = tracing.key


def _needs_variables(cause: str) -> str:
    return (
        f"params {cause}. Pass the whole variables dict, {{'params': ..., 'batch_stats': ...}}, as "
        "`model.init` returns it, with the batch_stats from training."
    )


class _Interceptor:
    def __init__(self, tracing: Tracing, shapes: dict[str, Shape], names: dict[str, str]) -> None:
        self.tracing, self.shapes, self.names = tracing, shapes, names
        self.visited: set[str] = set()

    def __call__(self, call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if module.scope is None:
            return call(*args, **kwargs)
        if getattr(context.orig_method, "func", None) is _BASE_CALL:
            return self._batch_norm(call, module, *args, **kwargs)
        if context.method_name != "setup":
            self.visited.add("/".join(module.scope.path))
        flags = {} if self.tracing.training else _flags.attribute_flags(module, training=False)
        with temporarily(module, **flags):
            return call(*args, **kwargs)

    def _batch_norm(
        self,
        call: Callable[..., Any],
        layer: Any,
        x: Array,
        use_running_average: bool | None = None,
        *,
        mask: Array | None = None,
    ) -> Any:
        tracing, scope, path = self.tracing, layer.scope, "/".join(layer.scope.path)
        if path not in self.shapes:
            raise ModelError(_needs_variables(f"has no batch_stats for layer {path!r}"))
        frozen = layer.use_running_average if use_running_average is None else use_running_average
        dtype = stats_dtype(x.dtype if layer.dtype is None else layer.dtype)
        tracing.note(
            path,
            LayerCall(
                not frozen, mask is not None, self.shapes[path], dtype, layer.use_fast_variance
            ),
        )

        def run(running: bool, **attributes: object) -> Array:
            axes = bound_axes(layer.axis_name) or None
            with temporarily(layer, use_running_average=None, axis_name=axes, **attributes):
                return call(x, running, mask=mask)

        slots = scope.get_variable(_STATS, self.names[path])
        if not isinstance(slots, Slots):
            return run(bool(frozen) or not tracing.training)

        def swap(stats: Iterable[Array]) -> LayerStats:
            held = LayerStats(*(scope.get_variable(_STATS, name) for name in LayerStats._fields))
            for name, value in zip(LayerStats._fields, stats, strict=True):
                scope.put_variable(_STATS, name, value)
            return held

        def capture() -> tuple[Array, LayerStats]:
            running = swap([jnp.zeros(slots.calls.shape, dtype)] * 2)  # 0 * inf would be NaN.
            return run(False, momentum=0.0), swap(running)

        def replay(stats: LayerStats) -> Array:
            running = swap(stats)
            y = run(True, force_float32_reductions=True)
            swap(running)
            return y

        if not scope.is_mutable_collection(_STATS):
            raise refusal(path, "is under a transform that makes its batch_stats read-only")
        y, slots = tracing.normalize(slots, capture, replay)
        scope.put_variable(_STATS, self.names[path], slots)
        return y

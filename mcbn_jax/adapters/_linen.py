"""Flax linen: an interceptor on `nn.BatchNorm.__call__`, with slots in `batch_stats`."""

import copy
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from flax import errors, traverse_util
from jaxtyping import Array

from mcbn_jax._base.types import Inputs, Outputs, Params, PyTree, Shape
from mcbn_jax._checks.errors import ModelError, how_to_adapt
from mcbn_jax.adapters._adapter import (
    FLAGS,
    Adapter,
    Kwargs,
    LayerCall,
    Layers,
    Ran,
    Slots,
    StateEntry,
    Tracing,
    arguments,
    attribute_flags,
    bound_axes,
    flags_for,
    refusal,
    stats_dtype,
    temporarily,
)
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
                f"module must be an instance of flax.linen.Module, but got {module!r:.80}. "
                f"{how_to_adapt(module)}"
            )
        self.module = module.clone() if module.scope is None else module.unbind()[0]
        self.method = method.__func__ if inspect.ismethod(method) else method or "__call__"
        if isinstance(self.method, str) and not hasattr(type(module), self.method):
            raise ValueError(f"{type(module).__name__} has no method {self.method!r}.")
        super().__init__((self.module, self.method), layers, train_kwargs, eval_kwargs)

    def _configured(self, tracing: Tracing) -> tuple[nn.Module, dict[str, Any]]:
        """The module and the keywords of one call. A flag goes where the module expects it."""
        module = self.module
        signature = inspect.signature(self._function).parameters
        kwargs, attributes = flags_for(self._function, module, tracing.training, tracing.reach)
        for name, value in FLAGS.items():
            if name in attributes and name in kwargs and signature[name].default is None:
                del kwargs[name]  # `nn.merge_param` refuses a flag that is given twice.
            elif name not in kwargs and vars(module).get(name, 0) is None:
                attributes[name] = value == tracing.training
        for name, value in self.kwargs[tracing.training].items():
            is_field = name in module.__dataclass_fields__ and name not in signature
            (attributes if is_field else kwargs)[name] = value
        return module.clone(**attributes), kwargs

    @property
    def _function(self) -> Callable[..., Outputs]:
        method = self.method
        return getattr(type(self.module), method) if isinstance(method, str) else method

    def state(self, params: Params) -> Iterator[StateEntry]:
        collections = {name: held for name, held in _variables(params).items() if name != "params"}
        for (_, *keys), value in traverse_util.flatten_dict(collections).items():
            if keys:
                yield StateEntry("/".join(map(str, keys[:-1])), str(keys[-1]), value)

    def run(self, params: Params, x: Inputs, tracing: Tracing, slots: dict[str, Slots]) -> Ran:
        variables = _variables(params)
        stored = traverse_util.flatten_dict(dict(variables.get(_STATS, {})))
        means = {_path(keys): keys for keys in stored if "mean" in keys[-1]}
        shapes = {path: nn.meta.unbox(stored[keys]).shape for path, keys in means.items()}
        # Each layer has a name of its own, or `nn.jit` would trace only the first of like blocks.
        names = {path: f"{tracing.name}_{i}" for i, path in enumerate(means)}
        places = {path: (*keys[:-1], names[path]) for path, keys in means.items()}
        added: PyTree = {place: slots.get(path, {}) for path, place in places.items()}
        variables[_STATS] = traverse_util.unflatten_dict(stored | added)

        interceptor = _Interceptor(tracing, shapes, names)
        with nn.intercept_methods(interceptor):
            outputs, updated = self._apply(variables, x, tracing)
        variances = {_path(keys) for keys in stored if "var" in keys[-1]}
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
        module, kwargs = self._configured(tracing)
        mutable: Any = nn.DenyList("params") if tracing.training else [_STATS]
        rngs = {"params": tracing.key, "dropout": tracing.key} if tracing.training else {}
        apply = functools.partial(module.apply, method=self.method, mutable=mutable)
        # A lifted transform passes on only the streams of random keys that it names, and Flax tells
        # which one a model wants in no other way than by this error's text.
        while True:
            try:
                with self.calling(self._function, (module, *arguments(x)), kwargs):
                    return apply(variables, *arguments(x), rngs=rngs, **kwargs)
            except errors.InvalidRngError as error:
                stream = re.search(r'PRNG for "(.+?)"', str(error))
                if not tracing.training:
                    raise self.still_random() from error
                if not stream or stream[1] in rngs:
                    raise
                rngs[stream[1]] = tracing.key


def _variables(params: Params) -> dict[str, PyTree]:
    if not isinstance(params, Mapping):
        raise _needs_variables(f"is a {type(params).__name__}")
    return dict(params) if {"params", _STATS} & set(params) else {"params": params}


def _path(keys: tuple[str, ...]) -> str:
    """The path of the module that holds a variable."""
    return "/".join(map(str, keys[:-1]))


def _needs_variables(cause: str) -> ModelError:
    return ModelError(
        f"params {cause}. Pass the whole variables dict, {{'params': ..., 'batch_stats': ...}}, as "
        "`model.init` returns it, with the batch_stats from training."
    )


class _Interceptor:
    """Sees every method call of a module. `shapes` and `names` are those of each layer's slots."""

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
        # A module that the user has bound, and that the model calls, is theirs and not our copy.
        is_ours = module.scope.mutable is not False
        turns_off = is_ours and not self.tracing.training
        flags = attribute_flags(module, training=False) if turns_off else {}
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
        tracing, scope = self.tracing, layer.scope
        path = "/".join(scope.path)
        if path not in self.shapes:
            raise _needs_variables(f"has no batch_stats for layer {path!r}")
        if not scope.has_variable(_STATS, self.names[path]):
            raise ModelError(
                f"Layer {path!r} gets its variables from a `bind` or an `apply` inside the model, "
                "and not from params. Make it a submodule, or wrap the model with `from_functions`."
            )
        frozen = layer.use_running_average if use_running_average is None else use_running_average
        dtype = stats_dtype(x.dtype if layer.dtype is None else layer.dtype)
        shape = self.shapes[path]
        report = LayerCall(not frozen, mask is not None, shape, dtype, layer.use_fast_variance)
        x = tracing.note(path, report, x)

        def run(running: bool, **attributes: object) -> Array:
            axes = bound_axes(layer.axis_name) or None
            with (
                temporarily(layer, use_running_average=None, axis_name=axes, **attributes),
                # It may run twice in one call, and then claims the names of its variables again.
                temporarily(scope, reservations=copy.deepcopy(scope.reservations)),
            ):
                return call(x, running, mask=mask)

        slots = scope.get_variable(_STATS, self.names[path])
        if not isinstance(slots, Slots):
            return run(not tracing.stays_live(path, report))

        def stored() -> LayerStats:
            return LayerStats(*(scope.get_variable(_STATS, name) for name in LayerStats._fields))

        def swap(stats: Iterable[Array]) -> LayerStats:
            held = stored()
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
        y, slots = tracing.normalize(slots, capture, replay, lambda: nn.meta.unbox(stored()))
        scope.put_variable(_STATS, self.names[path], slots)
        return y

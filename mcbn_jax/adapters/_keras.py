"""Keras 3 on JAX: a hook class above `BatchNormalization`, on a private copy of the layers."""

import functools
import types
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, cast

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jaxtyping import Array

from mcbn_jax._base import jax_internals
from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import Inputs, Params
from mcbn_jax._checks.errors import ArgumentsError, ModelError, no_batch_norm
from mcbn_jax.adapters._adapter import (
    Adapter,
    LayerCall,
    Layers,
    Ran,
    Remedies,
    Slots,
    StateEntry,
    Tracing,
    altered,
    refusal,
    stats_dtype,
    with_hook,
)
from mcbn_jax.network import LayerStats

_SEED = "seed_generator_state"
# How the names of some of Keras's layers begin: those for data augmentation, and two more whose
# step in training does not average out. They are off even in the training call.
_ALWAYS_OFF = ("Rand", "AugMix", "CutMix", "MixUp", "AlphaDropout", "SpectralNormalization")
_SETTINGS = (bool, int, float, str, types.FunctionType, np.ndarray, jax.Array)
# The graph's other objects that refer to layers. Keras does not export their classes.
_HOLDERS = {"Node", "Tracker"}
# These lead to every model that a layer was ever part of, and no call needs them.
_CONNECTIONS = {"_inbound_nodes", "_outbound_nodes"}
# A larger array is more likely data that a closure happens to hold than a part of the model.
_MOST_COPIED_BYTES = 2**24
_UNASSIGNED = types.CellType()  # Equal to the cell of any name that has no value.


class Keras(Adapter):
    remedies = Remedies(
        dropout="Find the layer that is called with training=True, and pass it the model's own "
        "`training` instead",
        training="Set trainable=True on those that trained, and pass them the model's `training`",
    )

    def __init__(self, model: keras.Layer, layers: Layers) -> None:
        if not isinstance(model, keras.Layer):
            raise TypeError(f"model must be a Keras 3 model, but got {type(model).__name__}.")
        self.model = _Copier().copy(model)
        self.layers = _all_layers(self.model)
        paths = [path for path, layer in self.layers if _is_norm(layer)]
        if not paths:
            raise no_batch_norm()
        if len(set(paths)) < len(paths):
            raise ValueError("Two BatchNormalization layers have one path. Give them unique names.")
        if not model.built:
            raise ValueError("model has no weights yet. Train it or load its weights first.")
        self.groups = (list(model.trainable_variables), list(model.non_trainable_variables))
        self.variables = [*self.groups[0], *self.groups[1]]
        self.num_inputs = _num_inputs(model)
        settings = [_settings(layer) for _, layer in _all_layers(model)]
        super().__init__((weakref.ref(model), list(map(id, self.variables)), settings), layers)
        self.left_out = tuple(
            f"what {path!r} does in training alone"
            for path, layer in self.layers
            if _is_always_off(layer)
        )
        for path, layer in self.layers:
            self._check(path, layer)
            _prepare(path, layer)

    def _check(self, path: str, layer: keras.Layer) -> None:
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            raise ModelError(
                f"Layer {path!r} is stateful: it carries a state for each row from one batch to "
                "the next, so a row cannot be predicted by itself. Build the model with "
                "stateful=False, and load the same weights."
            )
        if getattr(layer, "renorm", False) and layer.trainable and self.selects(path):
            raise refusal(
                path,
                "has renorm=True, which corrects each batch towards the running statistics",
                "Train it without renorm",
            )

    def _check_inputs(self, x: Inputs) -> None:
        """Refuses another number of inputs than the model's, unless Keras picks from them."""
        given = len(keras.tree.flatten(x))
        if self.num_inputs is None or given == self.num_inputs:
            return
        picks = isinstance(x, Mapping) or isinstance(self.model, keras.Sequential)
        if picks and given > self.num_inputs:  # By name, or the first.
            return
        raise ArgumentsError(
            f"its number of inputs is {self.num_inputs}, but it was given {given}",
            "Pass one array for each of model.inputs",
        )

    def params(self) -> Params:
        """The variables' values. They are copies, since `model.fit` donates its buffers."""
        return tuple([jnp.array(v.value, copy=True) for v in group] for group in self.groups)

    def state(self, params: Params) -> Iterator[StateEntry]:
        values = dict(zip(map(id, self.variables), _leaves(params), strict=True))
        for path, layer in self.layers:
            if not isinstance(layer, keras.layers.Normalization):  # That is fixed preprocessing.
                for variable in layer._non_trainable_variables:
                    yield StateEntry(path, variable.name, values.get(id(variable)))

    def run(self, params: Params, x: Inputs, tracing: Tracing, slots: dict[str, Slots]) -> Ran:
        values = _leaves(params)
        if [tuple(v.shape) for v in self.variables] != [value.shape for value in values]:
            raise ModelError(
                "params is not all of this model's variables, with its batch_stats. Pass what "
                "`from_keras` returned: the pair (trainable values, non-trainable values)."
            )
        self._check_inputs(x)
        # Seeds follow the trace's key, so that a call which still draws from them shows.
        seed = jax.random.key_data(tracing.key)
        mapping = [
            (variable, seed if variable.name == _SEED else value)
            for variable, value in zip(self.variables, values, strict=True)
        ]
        current = _CallInProgress(tracing, dict(slots), jax_internals.trace_state())
        token = _in_progress.set(current)
        try:
            with keras.StatelessScope(mapping):
                outputs = self.model(x, training=tracing.training)
        except ModelError as error:  # Keras rewrites the message of whatever a layer raises.
            raise current.refused or error from None
        finally:
            _in_progress.reset(token)
        return Ran(outputs, current.slots)


def _num_inputs(model: keras.Layer) -> int | None:
    """How many arrays a functional or sequential model takes. A `call` of the user's may vary."""
    is_stock = type(model).call.__module__.startswith("keras.src.models.")
    return len(model.inputs) if is_stock and hasattr(model, "inputs") else None


def _leaves(params: Params) -> list[Array]:
    """The arrays in the variables' order, also where a checkpoint has made each list a dict."""
    if isinstance(params, Mapping) and all(str(key).isdigit() for key in params):
        params = [params[key] for key in sorted(params, key=int)]
    if isinstance(params, list | tuple):
        return [leaf for item in params for leaf in _leaves(item)]
    return jax.tree.leaves(params)


def _walk(layer: keras.Layer, path: str = "") -> Iterator[tuple[str, keras.Layer]]:
    yield path, layer
    for inner in layer._flatten_layers(include_self=False, recursive=False):
        yield from _walk(inner, f"{path}/{inner.name}" if path else inner.name)


def _all_layers(model: keras.Layer) -> list[tuple[str, keras.Layer]]:
    """Every layer once, after the first path that leads to it."""
    first: dict[int, tuple[str, keras.Layer]] = {}
    for path, layer in _walk(model):
        first.setdefault(id(layer), (path, layer))
    return list(first.values())


def _is_norm(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.layers.BatchNormalization)


def _is_always_off(layer: keras.Layer) -> bool:
    stock = (cls for cls in type(layer).__mro__ if cls.__module__.startswith("keras."))
    return any(cls.__name__.startswith(_ALWAYS_OFF) for cls in stock)


def _settings(layer: keras.Layer) -> dict[str, object]:
    """A layer's plain public attributes, to tell networks apart. A model's change as it trains."""
    held = {} if isinstance(layer, keras.Model) else vars(layer)
    plain = {
        name: np.asarray(value) if isinstance(value, jax.Array) else value
        for name, value in held.items()
        if name[0] != "_" and isinstance(value, _SETTINGS) and is_concrete(value)
    }
    return plain | {"trainable": layer.trainable}


def _prepare(path: str, layer: keras.Layer) -> None:
    """Hooks a layer of our copy, turns it off, or makes it follow `params`, as its kind needs."""
    call = layer.call
    if _is_norm(layer):
        object.__setattr__(layer, "__class__", with_hook(layer.__class__, _Hook))
        vars(layer)["mcbn_path"] = path
    elif _is_always_off(layer):
        vars(layer)["call"] = lambda data, **_: call(data, training=False)
    elif _has_current_moments(layer):
        vars(layer)["call"] = functools.partial(_normalize_by_params, layer)


def _has_current_moments(layer: keras.Layer) -> bool:
    """Whether it is an adapted `Normalization`, whose arrays are those of its variables."""
    return (
        type(layer) is keras.layers.Normalization
        and hasattr(layer, "adapt_mean")
        and is_concrete(layer.mean, layer.adapt_mean.value)
        and np.array_equal(np.ravel(layer.mean), np.ravel(layer.adapt_mean.numpy()))
        and np.array_equal(np.ravel(layer.variance), np.ravel(layer.adapt_variance.numpy()))
    )


def _normalize_by_params(layer: keras.Layer, inputs: Array) -> Array:
    """Calls a `Normalization` with the moments in `params`, and not the copies that it keeps."""
    fresh = altered(layer)
    fresh.finalize_state()
    return type(layer).call(fresh, inputs)


@dataclass
class _CallInProgress:
    """The call in progress, as the hooks see it. `level` is the `trace_state` at its start."""

    tracing: Tracing
    slots: dict[str, Slots]
    level: object
    refused: ModelError | None = None


_in_progress: ContextVar[_CallInProgress] = ContextVar("mcbn_keras_call")


class _Moving:
    """Stands in for a moving statistic, at full precision whatever the layer's dtype policy."""

    def __init__(self, value: Array) -> None:
        self.value = value

    def __jax_array__(self) -> Array:
        return self.value

    def assign(self, value: Array) -> None:
        self.value = value


class _Hook(keras.layers.BatchNormalization):
    mcbn_path: str

    def call(self, inputs: Array, training: bool | None = None, mask: Array | None = None) -> Array:
        current = _in_progress.get()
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


class _Copier:
    """Copies a model's layers, and the containers, objects and functions that hold one.

    The copy shares the model's variables. Keras has no way to intercept a layer's call, so hooks
    must sit on the layers themselves. Its own `clone_model` builds new weights, and cannot copy the
    inside of a subclassed model.
    """

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}
        self._originals: list[object] = []  # Kept alive, so that no `id` is given out twice.

    def copy(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        self._originals.append(value)
        if isinstance(value, keras.Operation) or _is_holder(value):
            return self._object(value)
        self._copies[id(value)] = value  # What a cycle through a container or a closure finds.
        self._copies[id(value)] = self._other(value)
        return self._copies[id(value)]

    def _object(self, value: object) -> object:
        kind = type(value)
        new = kind() if kind is types.SimpleNamespace else object.__new__(kind)
        self._copies[id(value)] = new
        for name, held in list(vars(value).items()):
            vars(new)[name] = [] if name in _CONNECTIONS else self.copy(held)
        call = getattr(kind, "call", None)
        if "call" not in vars(new) and _reaches_a_layer(call):
            vars(new)["call"] = types.MethodType(self.copy(call), new)
        return new

    def _other(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value.copy() if value.nbytes <= _MOST_COPIED_BYTES else value
        if isinstance(value, dict):
            items = {self._key(key): self.copy(held) for key, held in list(value.items())}
            return items if _is_plain(value) or _differ(items.values(), value.values()) else value
        if isinstance(value, list | tuple | set):
            return self._sequence(value)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.copy(value.__self__))
        if type(value) is functools.partial:
            args, keywords = self.copy(value.args), self.copy(value.keywords)
            return functools.partial(self.copy(value.func), *args, **keywords)
        if isinstance(value, types.FunctionType) and _may_hold_a_layer(value):
            return self._function(value)
        return value

    def _key(self, key: Hashable) -> Hashable:
        return self.copy(key) if isinstance(key, keras.Layer) else key

    def _sequence(self, value: list[Any] | tuple[Any, ...] | set[Any]) -> Iterable[Any]:
        items = [self.copy(held) for held in list(value)]
        if not _is_plain(value) and not _differ(items, value):
            return value
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(items)
        return set(items) if isinstance(value, set) else items

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        cells = tuple(map(self._cell, function.__closure__ or ()))
        names = function.__globals__
        if layers := _global_layers(function):
            names = names | self.copy(layers)
        new = types.FunctionType(
            function.__code__, names, None, self.copy(function.__defaults__), cells
        )
        new.__kwdefaults__ = self.copy(function.__kwdefaults__)
        vars(new).update(vars(function))
        return new

    def _cell(self, cell: types.CellType) -> types.CellType:
        return cell if cell == _UNASSIGNED else types.CellType(self.copy(cell.cell_contents))


def _is_holder(value: object) -> bool:
    """Whether it is a part of Keras's graph, or a user's plain object with a layer in it."""
    kind = type(value)
    if kind.__module__.startswith("keras."):
        return kind.__name__ in _HOLDERS
    is_plain = kind.__new__ is object.__new__ or kind is types.SimpleNamespace
    return is_plain and _any_layer(getattr(value, "__dict__", {}).values())


def _any_layer(values: Iterable[object]) -> bool:
    """Whether a layer is among the values, or directly in one that is a container."""
    for value in values:
        held = value.values() if isinstance(value, dict) else value
        items = held if isinstance(value, dict | list | tuple) else [value]
        if any(isinstance(item, keras.Layer) for item in cast(Iterable[object], items)):
            return True
    return False


def _global_layers(function: types.FunctionType) -> dict[str, object]:
    used = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    return {name: value for name, value in used.items() if _any_layer([value])}


def _may_hold_a_layer(function: types.FunctionType) -> bool:
    """Whether to copy a function. Others keep their identity, by which Keras knows activations."""
    defaults = [function.__defaults__, function.__kwdefaults__]
    is_the_user_s = not (function.__module__ or "").startswith(("keras.", "jax."))
    return is_the_user_s and bool(
        function.__closure__ or _any_layer(defaults) or _global_layers(function)
    )


def _reaches_a_layer(method: object) -> bool:
    """Whether a class's method uses a layer other than through `self`."""
    if not isinstance(method, types.FunctionType):
        return False
    cells = [cell for cell in method.__closure__ or () if cell != _UNASSIGNED]
    return _any_layer(cell.cell_contents for cell in cells) or bool(_global_layers(method))


def _is_plain(container: object) -> bool:
    """Whether a built-in container can take its place. Keras's tracked ones report to the model."""
    return type(container) in (dict, list, set) or hasattr(container, "tracker")


def _differ(copies: Iterable[object], originals: Iterable[object]) -> bool:
    return any(new is not old for new, old in zip(copies, originals, strict=True))

"""Keras 3 on JAX: a hook class above `BatchNormalization`, on a private copy of the layers."""

import functools
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jaxtyping import Array

from mcbn_jax._base import jax_internals
from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import Inputs, Params
from mcbn_jax._checks.errors import ModelError, no_batch_norm
from mcbn_jax.adapters._base import Adapter, Layers, Ran, Remedies, StateEntry, refusal
from mcbn_jax.adapters._hooks import LayerCall as LayerCall
from mcbn_jax.adapters._hooks import Tracing, altered, with_hook
from mcbn_jax.adapters._hooks import stats_dtype as stats_dtype
from mcbn_jax.adapters._keras.copying import copy_layers
from mcbn_jax.adapters._keras.hook import CallInProgress, Hook, in_progress
from mcbn_jax.adapters._slots import Slots
from mcbn_jax.network import LayerStats as LayerStats

_SEED = "seed_generator_state"
# How the names of some of Keras's layers begin: those for data augmentation, and two more whose
# step in training does not average out. They are off even in the training call.
_ALWAYS_OFF = ("Rand", "AugMix", "CutMix", "MixUp", "AlphaDropout", "SpectralNormalization")
_SETTINGS = (bool, int, float, str, types.FunctionType, np.ndarray, jax.Array)


class _Placed(NamedTuple):
    path: str
    layer: keras.Layer


class Keras(Adapter):
    remedies = Remedies(
        dropout="Find the layer that is called with training=True, and pass it the model's own "
        "`training` instead",
        training="Set trainable=True on those that trained, and pass them the model's `training`",
    )

    def __init__(self, model: keras.Layer, layers: Layers) -> None:
        if not isinstance(model, keras.Layer):
            raise TypeError(f"model must be a Keras 3 model, but got {type(model).__name__}.")
        self.model = copy_layers(model)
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

    def params(self) -> Params:
        """Copies, since `model.fit` donates the buffers of its variables."""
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
        # Seeds follow the trace's key, so that a call which still draws from them shows.
        seed = jax.random.key_data(tracing.key)
        mapping = [
            (variable, seed if variable.name == _SEED else value)
            for variable, value in zip(self.variables, values, strict=True)
        ]
        current = CallInProgress(tracing, dict(slots), jax_internals.trace_state())
        token = in_progress.set(current)
        try:
            with keras.StatelessScope(mapping):
                outputs = self.model(x, training=tracing.training)
        except ModelError as error:  # Keras rewrites the message of whatever a layer raises.
            raise current.refused or error from None
        finally:
            in_progress.reset(token)
        return Ran(outputs, current.slots)


def _leaves(params: Params) -> list[Array]:
    """In the variables' order, also where a checkpoint has made each list a dict from "0" on."""
    if isinstance(params, Mapping) and all(str(key).isdigit() for key in params):
        params = [params[key] for key in sorted(params, key=int)]
    if isinstance(params, list | tuple):
        return [leaf for item in params for leaf in _leaves(item)]
    return jax.tree.leaves(params)


def _walk(parent: keras.Layer, prefix: str = "") -> Iterator[_Placed]:
    for layer in parent._flatten_layers(include_self=False, recursive=False):
        yield _Placed(prefix + layer.name, layer)
        yield from _walk(layer, f"{prefix}{layer.name}/")


def _all_layers(model: keras.Layer) -> list[_Placed]:
    """Every layer once, under the first path that leads to it."""
    first: dict[int, _Placed] = {}
    for placed in [_Placed("", model), *_walk(model)]:
        first.setdefault(id(placed.layer), placed)
    return list(first.values())


def _is_norm(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.layers.BatchNormalization)


def _is_always_off(layer: keras.Layer) -> bool:
    stock = (cls for cls in type(layer).__mro__ if cls.__module__.startswith("keras."))
    return any(cls.__name__.startswith(_ALWAYS_OFF) for cls in stock)


def _settings(layer: keras.Layer) -> dict[str, object]:
    """A layer's plain public attributes. Those of a model are about its training."""
    held = {} if isinstance(layer, keras.Model) else vars(layer)
    plain = {
        name: np.asarray(value) if isinstance(value, jax.Array) else value
        for name, value in held.items()
        if name[0] != "_" and isinstance(value, _SETTINGS) and is_concrete(value)
    }
    return plain | {"trainable": layer.trainable}


def _prepare(path: str, layer: keras.Layer) -> None:
    """Changes a layer of our copy, once and for all."""
    call = layer.call
    if _is_norm(layer):
        object.__setattr__(layer, "__class__", with_hook(layer.__class__, Hook))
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
    """`Normalization` works with copies of its variables, which other `params` would not reach."""
    fresh = altered(layer)
    fresh.finalize_state()
    return type(layer).call(fresh, inputs)

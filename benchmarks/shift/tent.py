"""Tent (Wang et al., 2021), for a linen classifier.

It lowers the entropy of the predictions for a batch, under that batch's statistics, by steps on the
scales and biases of the normalization layers.
"""

import functools
from typing import TypeAlias

import flax.linen as nn
import jax
import numpy as np
import optax
from flax import traverse_util

from benchmarks.common import Params

_Weights: TypeAlias = dict[tuple[str, ...], jax.Array]
_OPTIMIZER = optax.adam(1e-3)  # Tent's setting for CIFAR-10.


def _scales_and_biases(params: Params) -> _Weights:
    layers = {path[:-1] for path in traverse_util.flatten_dict(params["batch_stats"])}
    weights = traverse_util.flatten_dict(params["params"])
    return {path: weight for path, weight in weights.items() if path[:-1] in layers}


def _with(params: Params, changed: _Weights) -> Params:
    weights = traverse_util.flatten_dict(params["params"]) | changed
    return {**params, "params": traverse_util.unflatten_dict(weights)}


@functools.partial(jax.jit, static_argnums=0)
def _step(
    model: nn.Module, params: Params, state: optax.OptState, x: jax.Array
) -> tuple[Params, optax.OptState]:
    def entropy(weights: _Weights) -> jax.Array:
        logits, _ = model.apply(_with(params, weights), x, train=True, mutable="batch_stats")
        return optax.softmax_cross_entropy(logits, jax.nn.softmax(logits)).mean()

    weights = _scales_and_biases(params)
    updates, state = _OPTIMIZER.update(jax.grad(entropy)(weights), state)
    return _with(params, optax.apply_updates(weights, updates)), state


def tent(model: nn.Module, params: Params, x: np.ndarray, num_steps: int) -> Params:
    """The weights after these steps on `x`. Use them under the statistics of `x`."""
    state = _OPTIMIZER.init(_scales_and_biases(params))
    for _ in range(num_steps):
        params, state = _step(model, params, state, x)
    return params

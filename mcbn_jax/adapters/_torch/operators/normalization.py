"""Normalization. Variances are biased, and computed in two passes and in at least float32."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mcbn_jax.adapters._hooks import stats_dtype
from mcbn_jax.adapters._torch.operators.registry import Ints, along, implements
from mcbn_jax.network import LayerStats


def channel_stats(x: Array) -> LayerStats:
    """Over every axis but the second."""
    last = jnp.moveaxis(x, 1, -1).astype(stats_dtype(x.dtype))
    axes = tuple(range(x.ndim - 1))
    return LayerStats(last.mean(axes), last.var(axes))


def normalize_channels(
    x: Array, stats: LayerStats, weight: Array | None, bias: Array | None, eps: float
) -> Array:
    """It works with the channels last, as convolutions do, so that XLA cancels the moves."""
    dtype = stats_dtype(x.dtype)
    scale = jax.lax.rsqrt(stats.var.astype(dtype) + eps)
    if weight is not None:
        scale = scale * weight
    last = x.ndim - 1
    centred = jnp.moveaxis(x, 1, last).astype(dtype) - along(stats.mean, last, x.ndim)
    y = centred * along(scale, last, x.ndim)
    if bias is not None:
        y = y + along(bias, last, x.ndim)
    return jnp.moveaxis(y.astype(x.dtype), last, 1)


def _scale_and_shift(x: Array, weight: Array | None, bias: Array | None) -> Array:
    if weight is not None:
        x = x * along(weight, 1, x.ndim)
    return x if bias is None else x + along(bias, 1, x.ndim)


def _standardize(x: Array, first_axis: int, eps: float) -> Array:
    """Over `first_axis` and all that follow it."""
    axes = tuple(range(first_axis, x.ndim))
    return (x - x.mean(axes, keepdims=True)) * jax.lax.rsqrt(x.var(axes, keepdims=True) + eps)


@implements("layer_norm", promotes=True)
def layer_norm(
    x: Array,
    normalized_shape: Ints,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Array:
    y = _standardize(x, x.ndim - len(normalized_shape), eps)
    if weight is not None:
        y = y * jax.lax.broadcast_to_rank(weight, x.ndim)
    return y if bias is None else y + jax.lax.broadcast_to_rank(bias, x.ndim)


@implements("group_norm", promotes=True)
def group_norm(
    x: Array,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Array:
    by_group = jnp.reshape(x, (len(x), num_groups, -1))
    return _scale_and_shift(_standardize(by_group, 2, eps).reshape(x.shape), weight, bias)


@implements("instance_norm", promotes=True)
def instance_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array,
    running_var: Array,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Array:
    if use_input_stats:
        return _scale_and_shift(_standardize(x, 2, eps), weight, bias)
    return normalize_channels(x, LayerStats(running_mean, running_var), weight, bias, eps)

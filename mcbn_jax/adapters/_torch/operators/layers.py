"""The layers with weights: matrix products, convolutions and normalizations.

The products are the model's own, so they have JAX's default precision. Variances are biased, and
computed in two passes and in at least float32.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mcbn_jax.adapters._adapter import stats_dtype
from mcbn_jax.adapters._torch.operators.registry import Ints, along, for_each_axis, implements
from mcbn_jax.network import LayerStats

implements("mm", "bmm")(jnp.matmul)


@implements("linear")
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    y = jnp.inner(x, weight)
    return y if bias is None else y + jax.lax.broadcast_to_rank(bias, y.ndim)


@implements("addmm")
def add_product(x: Array, mat1: Array, mat2: Array, beta: float = 1, alpha: float = 1) -> Array:
    product = alpha * (mat1 @ mat2)
    return product if beta == 0 else product + beta * jax.lax.broadcast_to_rank(x, 2)


@implements("bilinear")
def bilinear(x1: Array, x2: Array, weight: Array, bias: Array | None = None) -> Array:
    y = jnp.einsum("...i,oij,...j->...o", x1, weight, x2)
    return y if bias is None else y + jax.lax.broadcast_to_rank(bias, y.ndim)


@implements("convolution")
def convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Array:
    num_axes = weight.ndim - 2
    stride, padding, dilation, output_padding = (
        for_each_axis(option, num_axes) for option in (stride, padding, dilation, output_padding)
    )
    weight = weight.astype(x.dtype)
    if transposed:
        # It is a plain convolution of the input with `stride - 1` zeros between its entries.
        reach = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)]
        edges = [
            (full - cut, full - cut + extra)
            for full, cut, extra in zip(reach, padding, output_padding, strict=True)
        ]
        weight = _transposed_kernel(weight, groups)
    else:
        edges = [(width, width) for width in padding]
    # The channels go last: inside a loop, XLA runs any other layout on a CPU far slower.
    window = "DHW"[-num_axes:]
    y = jax.lax.conv_general_dilated(
        jnp.moveaxis(x, 1, -1),
        jnp.moveaxis(weight, (0, 1), (-1, -2)),
        window_strides=(1,) * num_axes if transposed else stride,
        padding=edges,
        lhs_dilation=stride if transposed else None,
        rhs_dilation=dilation,
        dimension_numbers=(f"N{window}C", f"{window}IO", f"N{window}C"),
        feature_group_count=groups,
    )
    return _scale_and_shift(jnp.moveaxis(y, -1, 1), None, bias)


def _transposed_kernel(weight: Array, groups: int) -> Array:
    """From [in, out / groups, *window] to [out, in / groups, *window], with the window mirrored."""
    num_in, out_per_group, *window = weight.shape
    by_group = weight.reshape(groups, num_in // groups, out_per_group, *window)
    swapped = by_group.swapaxes(1, 2).reshape(groups * out_per_group, num_in // groups, *window)
    return jnp.flip(swapped, tuple(range(2, weight.ndim)))


def channel_stats(x: Array) -> LayerStats:
    """The mean and the variance over every axis but the second."""
    last = jnp.moveaxis(x, 1, -1).astype(stats_dtype(x.dtype))
    axes = tuple(range(x.ndim - 1))
    return LayerStats(last.mean(axes), last.var(axes))


def normalize_channels(
    x: Array, stats: LayerStats, weight: Array | None, bias: Array | None, eps: float
) -> Array:
    """Normalizes the second axis. It is moved last as in convolutions, so that the moves cancel."""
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
    """Standardizes over `first_axis` and all that follow it."""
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

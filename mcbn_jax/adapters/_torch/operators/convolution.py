"""Convolutions over one to three axes: strided, dilated, grouped and transposed."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mcbn_jax.adapters._torch.operators.registry import Ints, along, for_each_axis, implements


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
        y = _channels_last(
            x,
            _transposed_kernel(weight, groups),
            window_strides=(1,) * num_axes,
            padding=edges,
            lhs_dilation=stride,
            rhs_dilation=dilation,
            feature_group_count=groups,
        )
    else:
        y = _channels_last(
            x,
            weight,
            window_strides=stride,
            padding=[(width, width) for width in padding],
            rhs_dilation=dilation,
            feature_group_count=groups,
        )
    return y if bias is None else y + along(bias, 1, y.ndim)


def _channels_last(x: Array, kernel: Array, **options: Any) -> Array:
    """`conv_general_dilated` on arrays in PyTorch's layout, computed with the channels last.

    Inside a loop, XLA runs any other layout on a CPU with plain code, which is far slower.
    """
    window = "DHW"[-(kernel.ndim - 2) :]
    layouts = (f"N{window}C", f"{window}IO", f"N{window}C")
    x = jnp.moveaxis(x, 1, -1)
    kernel = jnp.moveaxis(kernel, (0, 1), (-1, -2))
    y = jax.lax.conv_general_dilated(x, kernel, dimension_numbers=layouts, **options)
    return jnp.moveaxis(y, -1, 1)


def _transposed_kernel(weight: Array, groups: int) -> Array:
    """From [in, out / groups, *window] to [out, in / groups, *window], with the window mirrored."""
    num_in, out_per_group, *window = weight.shape
    by_group = weight.reshape(groups, num_in // groups, out_per_group, *window)
    swapped = by_group.swapaxes(1, 2).reshape(groups * out_per_group, num_in // groups, *window)
    return jnp.flip(swapped, tuple(range(2, weight.ndim)))

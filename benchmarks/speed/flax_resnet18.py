"""torchvision's ResNet-18 written in Flax, with the channels last, and a copy of its weights."""

from collections.abc import Mapping

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util

from benchmarks.common import Params

_WIDTHS = (64, 128, 256, 512)
# Where Flax keeps each of a PyTorch layer's vectors.
_VECTORS = {
    "weight": ("params", "scale"),
    "bias": ("params", "bias"),
    "running_mean": ("batch_stats", "mean"),
    "running_var": ("batch_stats", "var"),
}


class ResNet18(nn.Module):
    """Each layer has PyTorch's name, with underscores for its dots."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        def conv(x: jax.Array, name: str, width: int, size: int, stride: int) -> jax.Array:
            return nn.Conv(width, (size, size), stride, size // 2, use_bias=False, name=name)(x)

        def norm(x: jax.Array, name: str) -> jax.Array:
            return nn.BatchNorm(not train, momentum=0.9, name=name)(x)

        def block(x: jax.Array, name: str, width: int) -> jax.Array:
            stride = 1 if width == x.shape[-1] else 2
            hidden = conv(x, f"{name}_conv1", width, 3, stride)
            hidden = nn.relu(norm(hidden, f"{name}_bn1"))
            hidden = conv(hidden, f"{name}_conv2", width, 3, 1)
            hidden = norm(hidden, f"{name}_bn2")
            if stride > 1:
                x = conv(x, f"{name}_downsample_0", width, 1, stride)
                x = norm(x, f"{name}_downsample_1")
            return nn.relu(hidden + x)

        x = conv(x, "conv1", _WIDTHS[0], 7, 2)
        x = nn.relu(norm(x, "bn1"))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, width in enumerate(_WIDTHS, 1):
            x = block(x, f"layer{stage}_0", width)
            x = block(x, f"layer{stage}_1", width)
        return nn.Dense(1000, name="fc")(x.mean((1, 2)))


def variables_from(state: Mapping[str, np.ndarray]) -> Params:
    """Flax's variables, from the float arrays of the PyTorch module's `state_dict`."""
    flat = {}
    for path, array in state.items():
        layer, _, kind = path.rpartition(".")
        if array.ndim > 1:  # [out, in, ...] becomes [..., in, out].
            collection, name = "params", "kernel"
            array = array.transpose(*range(2, array.ndim), 1, 0)
        else:
            collection, name = _VECTORS[kind]
        flat[collection, layer.replace(".", "_"), name] = array
    return jax.device_put(traverse_util.unflatten_dict(flat))

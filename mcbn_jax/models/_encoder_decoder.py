"""A small network for semantic segmentation."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from mcbn_jax.models._conv import ConvNorm


class EncoderDecoder(nn.Module):
    """An encoder-decoder with additive skips. It returns logits for each pixel, at any size.

    Its parts are named `stem`, `down_i`, `encode_i` and `up_i`, for use with `layers=`.

    Attributes:
        num_classes: The number of logits for each pixel.
        widths: Channels at each resolution. Each one after the first halves the image.
    """

    num_classes: int
    widths: Sequence[int] = (16, 32, 48, 64)

    @nn.compact
    def __call__(self, x: Float[Array, "N H W C"], train: bool = False) -> Float[Array, "N H W K"]:
        x = nn.relu(ConvNorm(self.widths[0], name="stem")(x, train))
        skips = []
        for i, width in enumerate(self.widths[1:]):
            skips.append(x)
            x = nn.relu(ConvNorm(width, stride=2, name=f"down_{i}")(x, train))
            x = nn.relu(ConvNorm(width, name=f"encode_{i}")(x, train))
        for i, skip in enumerate(reversed(skips)):
            _, height, width, features = skip.shape
            x = ConvNorm(features, name=f"up_{i}")(x, train)
            x = jnp.repeat(jnp.repeat(x, 2, axis=1), 2, axis=2)[:, :height, :width]
            x = nn.relu(x + skip)
        return nn.Conv(self.num_classes, (3, 3), name="head")(x)

"""A residual network for small images."""

import flax.linen as nn
from jaxtyping import Array, Float

from mcbn_jax.models._conv import ConvNorm


class _Block(nn.Module):
    features: int
    stride: int

    @nn.compact
    def __call__(self, x: Float[Array, "N H W C"], train: bool) -> Float[Array, "N h w F"]:
        y = nn.relu(ConvNorm(self.features, stride=self.stride, name="first")(x, train))
        y = ConvNorm(self.features, name="second")(y, train)
        if x.shape != y.shape:
            x = ConvNorm(self.features, 1, self.stride, name="shortcut")(x, train)
        return nn.relu(x + y)


class ResNet(nn.Module):
    """The CIFAR ResNet of He et al. (2016), with projection shortcuts. It returns logits.

    Its parts are named `stem`, `block_0`, `block_1` and so on, for use with `layers=`.

    Attributes:
        num_classes: The number of logits.
        depth: 6n + 2, for n blocks in each of the three stages: 8, 14, 20, ...
        width: Channels in the first stage. Each later stage doubles them.
    """

    num_classes: int = 10
    depth: int = 8
    width: int = 16

    @nn.compact
    def __call__(self, x: Float[Array, "N H W C"], train: bool = False) -> Float[Array, "N K"]:
        per_stage, remainder = divmod(self.depth - 2, 6)
        if remainder or per_stage < 1:
            raise ValueError(f"depth must be 6n + 2 (8, 14, 20, ...), but got {self.depth}.")
        x = nn.relu(ConvNorm(self.width, name="stem")(x, train))
        for i in range(3 * per_stage):
            stage, position = divmod(i, per_stage)
            stride = 2 if stage and not position else 1
            x = _Block(self.width << stage, stride, name=f"block_{i}")(x, train)
        return nn.Dense(self.num_classes, name="head")(x.mean(axis=(1, 2)))

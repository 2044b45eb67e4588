"""Reference linen networks for the demo, the benchmarks and the notebooks.

MCBN itself never needs them. Each is called as `model(x, train=...)`.
"""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

__all__ = ["MLP", "EncoderDecoder", "ResNet"]

_MIN_VARIANCE = 1e-6


class MLP(nn.Module):
    """Hidden layers of Dense (no bias), BatchNorm and ReLU, then a linear head.

    The normalization layers are named `norm_0`, `norm_1` and so on.

    Attributes:
        num_outputs: Regression outputs, or classes.
        hidden: The width of each hidden layer. The default is the paper's.
        heteroscedastic: Return `(mean, variance)`, for the `Heteroscedastic` likelihood.

    Examples:
        >>> model = mcbn.models.MLP(num_outputs=3)
        >>> variables = model.init(jax.random.key(0), jnp.ones((2, 5)))
        >>> model.apply(variables, jnp.ones((7, 5))).shape
        (7, 3)
    """

    num_outputs: int = 1
    hidden: Sequence[int] = (50, 50)
    heteroscedastic: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "hidden", tuple(self.hidden))  # A list would be unhashable.
        super().__post_init__()

    @nn.compact
    def __call__(
        self, x: Float[Array, "N Q"], train: bool = False
    ) -> Float[Array, "N D"] | tuple[Float[Array, "N D"], Float[Array, "N D"]]:
        """Runs the network.

        Args:
            x: Rows of features.
            train: Whether to normalize by the batch's own statistics.

        Returns:
            The outputs, or `(mean, variance)` if it is heteroscedastic.
        """
        for i, width in enumerate(self.hidden):
            x = nn.Dense(width, use_bias=False, name=f"dense_{i}")(x)
            x = nn.relu(nn.BatchNorm(not train, momentum=0.9, name=f"norm_{i}")(x))
        mean = nn.Dense(self.num_outputs, name="head")(x)
        if not self.heteroscedastic:
            return mean
        variance = nn.softplus(nn.Dense(self.num_outputs, name="variance_head")(x))
        return mean, variance + _MIN_VARIANCE


class _ConvNorm(nn.Module):
    """A convolution without bias, then BatchNorm."""

    features: int
    size: int = 3
    stride: int = 1

    @nn.compact
    def __call__(self, x: Float[Array, "N H W C"], train: bool) -> Float[Array, "N h w F"]:
        x = nn.Conv(
            self.features,
            (self.size, self.size),
            self.stride,
            use_bias=False,
            kernel_init=nn.initializers.he_normal(),
            name="conv",
        )(x)
        return nn.BatchNorm(not train, momentum=0.9, name="norm")(x)


class _Block(nn.Module):
    features: int
    stride: int

    @nn.compact
    def __call__(self, x: Float[Array, "N H W C"], train: bool) -> Float[Array, "N h w F"]:
        y = nn.relu(_ConvNorm(self.features, stride=self.stride, name="first")(x, train))
        y = _ConvNorm(self.features, name="second")(y, train)
        if x.shape != y.shape:
            x = _ConvNorm(self.features, 1, self.stride, name="shortcut")(x, train)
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
        """Runs the network.

        Args:
            x: Images, with their channels last.
            train: Whether to normalize by the batch's own statistics.

        Returns:
            The logits of each image.
        """
        per_stage, remainder = divmod(self.depth - 2, 6)
        if remainder or per_stage < 1:
            raise ValueError(f"depth must be 6n + 2 (8, 14, 20, ...), but got {self.depth}.")
        x = nn.relu(_ConvNorm(self.width, name="stem")(x, train))
        for i in range(3 * per_stage):
            stage, position = divmod(i, per_stage)
            stride = 2 if stage and not position else 1
            x = _Block(self.width << stage, stride, name=f"block_{i}")(x, train)
        return nn.Dense(self.num_classes, name="head")(x.mean(axis=(1, 2)))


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
        """Runs the network.

        Args:
            x: Images, with their channels last.
            train: Whether to normalize by the batch's own statistics.

        Returns:
            The logits of each pixel.
        """
        x = nn.relu(_ConvNorm(self.widths[0], name="stem")(x, train))
        skips = []
        for i, width in enumerate(self.widths[1:]):
            skips.append(x)
            x = nn.relu(_ConvNorm(width, stride=2, name=f"down_{i}")(x, train))
            x = nn.relu(_ConvNorm(width, name=f"encode_{i}")(x, train))
        for i, skip in enumerate(reversed(skips)):
            _, height, width, features = skip.shape
            x = _ConvNorm(features, name=f"up_{i}")(x, train)
            x = jnp.repeat(jnp.repeat(x, 2, axis=1), 2, axis=2)[:, :height, :width]
            x = nn.relu(x + skip)
        return nn.Conv(self.num_classes, (3, 3), name="head")(x)

"""The unit that both convolutional networks are made of."""

import flax.linen as nn
from jaxtyping import Array, Float


class ConvNorm(nn.Module):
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

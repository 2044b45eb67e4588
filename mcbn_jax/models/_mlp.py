"""The paper's regression network."""

from collections.abc import Sequence

import flax.linen as nn
from jaxtyping import Array, Float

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
        for i, width in enumerate(self.hidden):
            x = nn.Dense(width, use_bias=False, name=f"dense_{i}")(x)
            x = nn.relu(nn.BatchNorm(not train, momentum=0.9, name=f"norm_{i}")(x))
        mean = nn.Dense(self.num_outputs, name="head")(x)
        if not self.heteroscedastic:
            return mean
        variance = nn.softplus(nn.Dense(self.num_outputs, name="variance_head")(x))
        return mean, variance + _MIN_VARIANCE

"""PyTorch's operators in JAX: one file for each family, all entered in `OPERATORS`."""

from mcbn_jax.adapters._torch.operators import (  # noqa: F401
    activations,
    convolution,
    creation,
    elementwise,
    indexing,
    normalization,
    padding,
    pooling,
    products,
    reductions,
    resizing,
    shapes,
    sizes,
)
from mcbn_jax.adapters._torch.operators.registry import OPERATORS, NotCovered

__all__ = ["OPERATORS", "NotCovered"]

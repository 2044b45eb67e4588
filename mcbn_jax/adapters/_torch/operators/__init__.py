"""PyTorch's operators in JAX: one file for each family, all entered in `OPERATORS`."""

from mcbn_jax.adapters._torch.operators import (  # noqa: F401
    arrays,
    elementwise,
    fourier,
    indexing,
    layers,
    reductions,
    spatial,
)
from mcbn_jax.adapters._torch.operators.registry import OPERATORS, NotCovered

__all__ = ["OPERATORS", "NotCovered"]

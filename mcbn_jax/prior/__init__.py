"""Weight decay as a prior on the batch statistics, in both directions."""

from mcbn_jax.prior._diagnostics import Agreement, BatchLaw, batch_law, gradient_agreement
from mcbn_jax.prior._objectives import (
    gaussian_kl,
    kl,
    negative_elbo,
    regularizer,
    training_objective,
)
from mcbn_jax.prior._prior import Prior, from_l2, implied_tau, to_l2

__all__ = [
    "Agreement",
    "BatchLaw",
    "Prior",
    "batch_law",
    "from_l2",
    "gaussian_kl",
    "gradient_agreement",
    "implied_tau",
    "kl",
    "negative_elbo",
    "regularizer",
    "to_l2",
    "training_objective",
]

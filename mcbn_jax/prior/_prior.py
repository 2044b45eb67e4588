"""The prior, and the identity `std_variance * 2 * num_data * tau * l2 = 1`."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mcbn_jax._base import pytrees
from mcbn_jax._base.display import one_line
from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import AnyArray, ArrayLike, Scalar
from mcbn_jax._checks.settings import as_positive


def scalar(value: ArrayLike, name: str, **allowed: bool) -> AnyArray:
    array = as_positive(value, name, **allowed)
    if array.size != 1:
        raise ValueError(
            f"{name} must be a scalar, but has shape {array.shape}. The objective has one for all "
            "outputs and units."
        )
    return array.reshape(())


@pytrees.register
@dataclass(frozen=True, init=False)
class Prior:
    """Independent priors on every unit: `μ_B ~ N(0, mean_variance)`, `σ_B ~ N(0, std_variance)`.

    Attributes:
        mean_variance: A variance, or `inf` for a flat prior.
        std_variance: Likewise.
    """

    mean_variance: AnyArray
    std_variance: AnyArray

    def __init__(self, mean_variance: ArrayLike, std_variance: ArrayLike) -> None:
        for name, value in {"mean_variance": mean_variance, "std_variance": std_variance}.items():
            object.__setattr__(self, name, scalar(value, name, infinite=True))

    __repr__ = one_line


def _remaining_factor(num_data: Any, first: AnyArray, second: AnyArray) -> Scalar:
    return 1 / (2 * jnp.asarray(scalar(num_data, "num_data")) * first * second)


def _std_variance(prior: Prior) -> Array:
    if is_concrete(prior) and np.isfinite(prior.mean_variance):
        raise ValueError(
            "prior has a finite mean_variance, and that term's gradient lies along the mean input, "
            "so no weight decay equals it. Make it inf, or train with `regularizer`."
        )
    return jnp.where(jnp.isinf(prior.mean_variance), prior.std_variance, jnp.nan)


def from_l2(l2: ArrayLike, *, num_data: Any, tau: ArrayLike) -> Prior:
    """The prior that the penalty `l2 * Σ ||W||²` implies: `Prior(inf, 1 / (2 N τ l2))`.

    It assumes white inputs to each layer and a large batch; `gradient_agreement` tests that.

    Args:
        l2: λ. `optax.add_decayed_weights(c)` ahead of the optimizer is λ = c / 2. AdamW's
            decoupled decay is not an L2 penalty.
        num_data: N, the number of training rows.
        tau: The noise precision in the units of training, or 1 for classification.

    Examples:
        >>> mcbn.prior.from_l2(1e-4, num_data=1000, tau=5.0)
        Prior(mean_variance=inf, std_variance=1)
    """
    l2, tau = scalar(l2, "l2", zero=True), scalar(tau, "tau")
    return Prior(np.inf, _remaining_factor(num_data, tau, l2))


def to_l2(prior: Prior, *, num_data: Any, tau: ArrayLike) -> Scalar:
    """The inverse of `from_l2`: `1 / (2 N τ std_variance)`, for a flat prior on the means."""
    return _remaining_factor(num_data, scalar(tau, "tau"), _std_variance(prior))


def implied_tau(prior: Prior, l2: ArrayLike, *, num_data: Any) -> Scalar:
    """The τ under which a prior and a weight decay agree: `1 / (2 N l2 std_variance)`."""
    variance = scalar(_std_variance(prior), "prior.std_variance")
    return _remaining_factor(num_data, scalar(l2, "l2"), variance)

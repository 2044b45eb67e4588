"""The KL from the drawn statistics to the prior, and the two objectives that it links."""

import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from mcbn_jax._base.types import AnyArray, ArrayLike, Scalar
from mcbn_jax._checks.inputs import as_float
from mcbn_jax._checks.settings import as_count, as_positive
from mcbn_jax._checks.stats import as_draws
from mcbn_jax._math.moments import Moments
from mcbn_jax.network import Stats
from mcbn_jax.prior._prior import Prior, scalar

_MIN_VARIANCE = 1e-12


def gaussian_kl(
    mean: ArrayLike, var: ArrayLike, prior_mean: ArrayLike, prior_var: ArrayLike
) -> Float[Array, "..."]:
    """`KL(N(mean, var) || N(prior_mean, prior_var))`, elementwise.

    An infinite `prior_var` is the flat prior of density 1, which leaves the negative entropy.

    Examples:
        >>> mcbn.prior.gaussian_kl(1.0, 1.0, 0.0, 1.0).item()
        0.5
    """
    return _kl(
        as_float(mean, "mean") - as_float(prior_mean, "prior_mean"),
        as_positive(var, "var"),
        as_positive(prior_var, "prior_var", infinite=True),
    )


def _kl(gap: Array, var: AnyArray, prior_var: AnyArray) -> Float[Array, "..."]:
    flat = jnp.isinf(prior_var)
    finite = jnp.where(flat, 1, prior_var)
    cross = jnp.where(flat, -math.log(2 * math.pi), jnp.log(finite) + (var + gap**2) / finite)
    return 0.5 * (cross - jnp.log(var) - 1)


def kl(stats: Stats, prior: Prior) -> Scalar:
    """`Σ_units KL(q(μ_B) || p) + KL(q(σ_B) || p)`, with q the Gaussian of the draws' moments.

    It is differentiable in the weights through `sample_stats`. Variances are floored at 1e-12, so
    that a dead unit leaves the value and the gradient finite.
    """
    if not isinstance(prior, Prior):
        raise TypeError(f"prior must be a Prior, as `from_l2` returns, but got {prior!r}.")
    stats, num_draws = as_draws(stats)
    as_count(num_draws, "The number of draws in stats", 2, "The KL needs their variance.")
    total = jnp.zeros(())
    for layer in stats.values():
        std = jnp.sqrt(jnp.maximum(layer.var, _MIN_VARIANCE))
        for draws, variance in ((layer.mean, prior.mean_variance), (std, prior.std_variance)):
            q = Moments.of(jnp.asarray(draws), None)
            total += _kl(q.mean, jnp.maximum(q.var, _MIN_VARIANCE), variance).sum()
    return total


def regularizer(stats: Stats, prior: Prior, *, num_data: Any, tau: ArrayLike) -> Scalar:
    """`Ω = kl / (N τ)`, a loss term to use in place of weight decay. τ is 1 for classification.

    Examples:
        >>> prior = mcbn.prior.Prior(mean_variance=jnp.inf, std_variance=1.0)
        >>> def penalty(params, key):
        ...     stats = mcbn.sample_stats(key, net, params, x_train, batch_size=32, num_samples=8)
        ...     return mcbn.prior.regularizer(stats, prior, num_data=100, tau=1.0)
        >>> jax.grad(penalty)(params, jax.random.key(0))["params"]["dense_0"]["kernel"].shape
        (3, 50)
    """
    return kl(stats, prior) / scalar(num_data, "num_data") / scalar(tau, "tau")


def _per_row(log_likelihoods: ArrayLike) -> Scalar:
    values = as_float(log_likelihoods, "log_likelihoods")
    if not values.ndim or not len(values):
        raise ValueError(
            "log_likelihoods needs an entry for each row of the batch, not their mean."
        )
    return values.sum() / len(values)


def negative_elbo(
    log_likelihoods: ArrayLike, stats: Stats, prior: Prior, *, num_data: Any
) -> Scalar:
    """The variational objective `-(N / M) Σ_i ln p(y_i) + kl`.

    `log_likelihoods` has shape [M, ...], for a batch of M rows in training mode.
    """
    return -_per_row(log_likelihoods) * scalar(num_data, "num_data") + kl(stats, prior)


def training_objective(log_likelihoods: ArrayLike, penalty: ArrayLike, *, tau: ArrayLike) -> Scalar:
    """The usual objective `-1 / (M τ) Σ_i ln p(y_i) + penalty`: for regression, ½ MSE + penalty.

    With `regularizer` as the penalty, it is `negative_elbo / (N τ)`.
    """
    return -_per_row(log_likelihoods) / scalar(tau, "tau") + as_float(penalty, "penalty")

"""From draws to the predictive distribution of each likelihood, in two mergeable steps."""

from typing import Any

import jax.numpy as jnp

from mcbn_jax._math import densities
from mcbn_jax._math.moments import LogTotal, Moments, Total, Valid, as_vectors, outer
from mcbn_jax.likelihoods import Bernoulli, Categorical, Gaussian, Likelihood, _outputs
from mcbn_jax.predictions import ClassificationPrediction, Prediction, RegressionPrediction


def reduce(outputs: Any, valid: Valid, likelihood: Likelihood, full_cov: bool) -> tuple[Any, ...]:
    """All that `finish` needs of some draws."""
    if isinstance(likelihood, Categorical | Bernoulli):
        if full_cov:
            raise ValueError("full_cov is for regression. Leave it out for a classifier.")
        logits = _outputs.class_logits(outputs, likelihood)
        log_probs = _outputs.tempered(logits, likelihood.temperature)
        return LogTotal.of(log_probs, valid), Total.of(densities.entropy(log_probs), valid)
    means, noise = _outputs.means_and_noise(outputs, likelihood)
    noise_total = Total.of(None if isinstance(likelihood, Gaussian) else noise, valid)
    return Moments.of(means, valid, full_cov), noise_total


def finish(summary: tuple[Any, ...], likelihood: Likelihood, num_draws: int) -> Prediction:
    spread, total = summary
    if isinstance(likelihood, Categorical | Bernoulli):
        log_probs, entropy = spread.log_mean(num_draws), total.value / num_draws
        if isinstance(likelihood, Bernoulli):
            return ClassificationPrediction(log_probs[..., 1], entropy, log_probs[..., 0])
        return ClassificationPrediction(log_probs, entropy)

    shape = spread.mean.shape
    scale = _outputs.per_output(likelihood.variance_scale, "variance_scale", shape)
    if isinstance(likelihood, Gaussian):
        noise = jnp.broadcast_to(1 / _outputs.per_output(likelihood.tau, "tau", shape), shape)
    else:
        noise = total.value / num_draws
    cov = None
    if spread.products is not None:
        cov = outer(densities.safe_sqrt(scale)) * spread.products / num_draws
        diagonal = jnp.broadcast_to(jnp.eye(cov.shape[-1], dtype=bool), cov.shape)
        cov += jnp.where(diagonal, as_vectors(noise)[..., None], 0)
    return RegressionPrediction(spread.mean, scale * spread.var, noise, cov)

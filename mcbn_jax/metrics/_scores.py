"""Errors and proper scoring rules."""

import jax.numpy as jnp

from mcbn_jax._base.programs import jit
from mcbn_jax._base.types import ArrayLike, Samples, Scalar
from mcbn_jax._data.targets import Targets, masked_mean
from mcbn_jax._math import densities
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._protocol import as_samples
from mcbn_jax.metrics._elements import (
    ClassificationElements,
    RegressionElements,
    labels_for,
    targets_for,
    values_for,
)
from mcbn_jax.predictions import ClassificationPrediction, Prediction, RegressionPrediction


def rmse(
    prediction: RegressionPrediction, y: ArrayLike, *, where: ArrayLike | None = None
) -> Scalar:
    """The root mean squared error of the predictive mean.

    Args:
        prediction: A regression's prediction.
        y: Its targets.
        where: Which elements count.

    Returns:
        A scalar in the units of `y`. Lower is better.
    """
    return _rmse(prediction, values_for(prediction, y, where))


@jit()
def _rmse(prediction: RegressionPrediction, targets: Targets) -> Scalar:
    error, _, mask = RegressionElements.of(prediction, targets)
    unit = densities.binary_unit(jnp.abs(error).max(initial=0))
    return unit * jnp.sqrt(masked_mean((error / unit) ** 2, mask))


def crps(
    prediction: RegressionPrediction, y: ArrayLike, *, where: ArrayLike | None = None
) -> Scalar:
    """The continuous ranked probability score of one Gaussian.

    With `z = (y - mean) / std` it is `std * (z * (2 Φ(z) - 1) + 2 φ(z) - 1 / sqrt(π))`.

    Args:
        prediction: A regression's prediction.
        y: Its targets.
        where: Which elements count.

    Returns:
        A scalar in the units of `y`. Lower is better.

    Examples:
        >>> standard_normal = mcbn.summarize([[0.0]], mcbn.Gaussian(tau=1.0))
        >>> print(f"{mcbn.metrics.crps(standard_normal, [0.0]):.5f}")
        0.23369
    """
    return _crps(prediction, values_for(prediction, y, where))


@jit()
def _crps(prediction: RegressionPrediction, targets: Targets) -> Scalar:
    error, var, mask = RegressionElements.of(prediction, targets)
    return masked_mean(densities.normal_crps(error, var), mask)


def log_likelihood(
    prediction: Prediction, y: ArrayLike, *, where: ArrayLike | None = None
) -> Scalar:
    """The mean of `prediction.log_prob(y)`: for regression, under one Gaussian.

    Args:
        prediction: A prediction of either kind.
        y: Its targets or labels.
        where: Which elements count.

    Returns:
        A scalar in nats. Higher is better.
    """
    return _log_likelihood(prediction, targets_for(prediction, y, where))


@jit()
def _log_likelihood(prediction: Prediction, targets: Targets) -> Scalar:
    if isinstance(prediction, ClassificationPrediction):
        log_probs, labels, mask = ClassificationElements.of(prediction, targets)
        return masked_mean(densities.pick(log_probs, labels), mask)
    error, var, mask = RegressionElements.of(prediction, targets)
    return masked_mean(densities.normal_log_density(error, var), mask)


def nll(prediction: Prediction, y: ArrayLike, *, where: ArrayLike | None = None) -> Scalar:
    """The negative of `log_likelihood`.

    Args:
        prediction: A prediction of either kind.
        y: Its targets or labels.
        where: Which elements count.

    Returns:
        A scalar in nats. Lower is better.
    """
    return _nll(prediction, targets_for(prediction, y, where))


@jit()
def _nll(prediction: Prediction, targets: Targets) -> Scalar:
    return -_log_likelihood(prediction, targets)


def mixture_log_likelihood(
    samples: Samples, y: ArrayLike, likelihood: Likelihood, *, where: ArrayLike | None = None
) -> Scalar:
    """The paper's predictive log-likelihood: the mean of `log E_t[p(y | draw t)]` over targets.

    For regression that is a mixture of T Gaussians, whose means `variance_scale` has widened.

    Args:
        samples: Outputs of shape [T, N, ...], from `sample_outputs`.
        y: Their targets or labels.
        likelihood: What the outputs mean.
        where: Which elements count.

    Returns:
        A scalar in nats. Higher is better.
    """
    samples = as_samples(samples, likelihood)
    return _masked_mean(*likelihood._mixture_log_probs(samples, y, where))


_masked_mean = jit()(masked_mean)


def accuracy(
    prediction: ClassificationPrediction, y: ArrayLike, *, where: ArrayLike | None = None
) -> Scalar:
    """The share of labels that are predicted.

    Args:
        prediction: A classifier's prediction.
        y: Its labels.
        where: Which elements count.

    Returns:
        A scalar from 0 to 1.
    """
    return _accuracy(prediction, labels_for(prediction, y, where))


@jit()
def _accuracy(prediction: ClassificationPrediction, targets: Targets) -> Scalar:
    log_probs, labels, mask = ClassificationElements.of(prediction, targets)
    return masked_mean(densities.hits(log_probs, labels), mask)


def brier(
    prediction: ClassificationPrediction, y: ArrayLike, *, where: ArrayLike | None = None
) -> Scalar:
    """The Brier score, `Σ_c (probs_c - [y = c])²`. For `Bernoulli` it is `(probs - y)²`.

    Args:
        prediction: A classifier's prediction.
        y: Its labels.
        where: Which elements count.

    Returns:
        A scalar from 0 to 2, or to 1 for `Bernoulli`. Lower is better.
    """
    return _brier(prediction, labels_for(prediction, y, where))


@jit()
def _brier(prediction: ClassificationPrediction, targets: Targets) -> Scalar:
    log_probs, labels, mask = ClassificationElements.of(prediction, targets)
    is_binary = prediction.log_complement is not None
    return masked_mean(densities.brier(log_probs, labels, is_binary=is_binary), mask)

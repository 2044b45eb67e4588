"""Errors and proper scoring rules."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import unsharded
from mcbn_jax._base.types import ArrayLike, Samples, Scalar
from mcbn_jax._data.arrays import as_float
from mcbn_jax._data.targets import Targets, masked_mean, read_values
from mcbn_jax._math import densities
from mcbn_jax._math.moments import as_vectors, outer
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
    prediction: RegressionPrediction | ArrayLike, y: ArrayLike, *, where: ArrayLike | None = None
) -> Scalar:
    """The continuous ranked probability score of one Gaussian, or of samples.

    With `z = (y - mean) / std` it is `std * (z * (2 Φ(z) - 1) + 2 φ(z) - 1 / sqrt(π))`. For samples
    X it is that of their own distribution, `E|X - y| - E|X - X'| / 2`, so few samples score worse.

    Args:
        prediction: A regression's prediction. Or samples of the targets themselves, with their
            noise, from any method and with shape [S, N, ...].
        y: Its targets.
        where: Which elements count.

    Returns:
        A scalar in the units of `y`. Lower is better.

    Examples:
        >>> standard_normal = mcbn.summarize([[0.0]], mcbn.Gaussian(tau=1.0))
        >>> print(f"{mcbn.metrics.crps(standard_normal, [0.0]):.5f}")
        0.23369
    """
    if isinstance(prediction, Prediction):
        return _crps(prediction, values_for(prediction, y, where))
    if isinstance(prediction, tuple):
        raise TypeError(
            "crps cannot tell what a tuple means. For a mean and a variance make a "
            "RegressionPrediction, and stack samples into one array."
        )
    samples = as_float(prediction, "samples")
    if samples.ndim < 2 or not len(samples):
        raise ValueError(f"samples must have shape [S, N, ...], but have {samples.shape}.")
    return _crps_of_samples(samples, read_values(y, samples.shape[1:], where))


@jit()
def _crps_of_samples(samples: Float[Array, "S N ..."], targets: Targets) -> Scalar:
    """Twice the mean pinball loss of the sorted samples, which takes no S² pairs."""
    y, mask = targets.as_values(samples.shape[1:])
    gaps = jnp.sort(jnp.where(mask[None], unsharded(samples) - y[None], 0), axis=0)
    levels = jnp.expand_dims((jnp.arange(len(gaps)) + 0.5) / len(gaps), range(1, gaps.ndim))
    return masked_mean(2 * (gaps * ((gaps > 0) - levels)).mean(0), mask)


@jit()
def _crps(prediction: RegressionPrediction, targets: Targets) -> Scalar:
    error, var, mask = RegressionElements.of(prediction, targets)
    return masked_mean(densities.normal_crps(error, var), mask)


def log_likelihood(
    prediction: Prediction, y: ArrayLike, *, where: ArrayLike | None = None, joint: bool = False
) -> Scalar:
    """The mean of `prediction.log_prob(y)`: for regression, under one Gaussian.

    Args:
        prediction: A prediction of either kind.
        y: Its targets or labels.
        where: Which elements count.
        joint: Whether to score a regression's outputs together, under the `cov` that
            `full_cov=True` gives. The mean is then over the rows, or the positions of dense ones,
            so it compares with D times the usual one. What `where` leaves out is integrated out.

    Returns:
        A scalar in nats. Higher is better.
    """
    if not joint:
        return _log_likelihood(prediction, targets_for(prediction, y, where))
    if not isinstance(prediction, RegressionPrediction):
        raise TypeError("joint=True is for a RegressionPrediction. For labels, leave it out.")
    if prediction.cov is None:
        raise ValueError(
            "joint=True needs a regression's covariance between its outputs. Predict with "
            "full_cov=True, or give a RegressionPrediction its cov."
        )
    return _joint_log_likelihood(prediction, values_for(prediction, y, where))


@jit()
def _joint_log_likelihood(prediction: RegressionPrediction, targets: Targets) -> Scalar:
    """An output that is left out becomes an independent standard normal at 0, less its constant."""
    error, _, mask = map(as_vectors, RegressionElements.of(prediction, targets))
    identity = jnp.eye(mask.shape[-1])
    is_kept, cov, identity = jnp.broadcast_arrays(
        outer(mask), jnp.asarray(prediction.cov), identity
    )
    cov = jnp.where(is_kept, cov, identity)
    std = jnp.sqrt(jnp.diagonal(cov, axis1=-2, axis2=-1))
    root = jnp.linalg.cholesky(cov / outer(std))
    white = jax.scipy.linalg.solve_triangular(root, (error / std)[..., None], lower=True)[..., 0]
    scale = std * jnp.diagonal(root, axis1=-2, axis2=-1)
    logs = densities.normal_log_density(white, jnp.ones_like(white)) - jnp.log(scale)
    return masked_mean(jnp.where(mask, logs, 0).sum(-1), mask.any(-1))


@jit()
def _log_likelihood(prediction: Prediction, targets: Targets) -> Scalar:
    if isinstance(prediction, ClassificationPrediction):
        log_probs, labels, mask = ClassificationElements.of(prediction, targets)
        return masked_mean(densities.pick(log_probs, labels), mask)
    error, var, mask = RegressionElements.of(prediction, targets)
    return masked_mean(densities.normal_log_density(error, var), mask)


def nll(
    prediction: Prediction, y: ArrayLike, *, where: ArrayLike | None = None, joint: bool = False
) -> Scalar:
    """The negative of `log_likelihood`.

    Args:
        prediction: A prediction of either kind.
        y: Its targets or labels.
        where: Which elements count.
        joint: As in `log_likelihood`.

    Returns:
        A scalar in nats. Lower is better.
    """
    if joint:
        return -log_likelihood(prediction, y, where=where, joint=True)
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

"""The paper's normalized scores: 0% for a constant variance, 100% for the best at each point."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import ArrayLike, Scalar
from mcbn_jax._data.targets import Targets, masked_mean
from mcbn_jax._fitting import variances
from mcbn_jax.likelihoods import Gaussian
from mcbn_jax.metrics._elements import RegressionElements, check_kind, values_for
from mcbn_jax.metrics._scores import _crps, _log_likelihood
from mcbn_jax.predictions import RegressionPrediction


def constant_baseline(
    prediction: RegressionPrediction,
    val_prediction: RegressionPrediction,
    y_val: ArrayLike,
    *,
    objective: str = "crps",
    where: ArrayLike | None = None,
) -> RegressionPrediction:
    """The paper's CUBN: the mean of `prediction`, with one variance for each output.

    Args:
        prediction: The prediction to be judged, on test rows.
        val_prediction: The same model's prediction on validation rows.
        y_val: Their targets, to which the variance is fitted.
        objective: `"crps"`, as in the paper, or `"nll"`.
        where: Which validation targets to use.

    Returns:
        A prediction with the shape of `prediction`, whose variance is all aleatoric.

    Raises:
        ValueError: If a validation mean that counts is not finite, or an output has no target.
            Under `jit` that output's variance is NaN.
    """
    check_kind(prediction, RegressionPrediction)
    check_kind(val_prediction, RegressionPrediction, "val_prediction")
    mean = prediction.mean
    if mean.shape[1:][-1:] != val_prediction.mean.shape[1:][-1:]:
        raise ValueError(
            f"prediction has shape {mean.shape} and val_prediction {val_prediction.mean.shape}. "
            "Both must have the same outputs, from one model."
        )
    data = variances.residuals(
        val_prediction.mean[None], y_val, Gaussian(1.0), objective, where, "y_val"
    )
    noise = variances.fit(data, objective, False).noise_scale
    if is_concrete(noise) and not np.isfinite(np.asarray(noise)).all():
        raise ValueError(
            "No variance can be fitted, since val_prediction has a mean that is NaN or infinite, "
            "or an output has no target. Mask such rows with `where=`, which must leave every "
            "output a target."
        )
    return RegressionPrediction(mean, *_constant_variances(mean, noise))


@jit()
def _constant_variances(mean: Array, noise: Array) -> tuple[Array, Array]:
    return jnp.zeros_like(mean), jnp.broadcast_to(noise, mean.shape)


def optimal_crps(
    prediction: RegressionPrediction, y: ArrayLike, *, where: ArrayLike | None = None
) -> Scalar:
    """The CRPS if each error e had its best variance, `e² / ln 2`. That is `0.5949 |e|`.

    Args:
        prediction: A regression's prediction.
        y: Its targets.
        where: Which elements count.

    Returns:
        A scalar in the units of `y`.
    """
    return _optimal_crps(prediction, values_for(prediction, y, where))


@jit()
def _optimal_crps(prediction: RegressionPrediction, targets: Targets) -> Scalar:
    error, _, mask = RegressionElements.of(prediction, targets)
    return masked_mean(jnp.abs(error), mask) * math.erf(math.sqrt(math.log(2) / 2))


def optimal_log_likelihood(
    prediction: RegressionPrediction, y: ArrayLike, *, where: ArrayLike | None = None
) -> Scalar:
    """The log-likelihood if each error e had its best variance, `e²`.

    An exact hit would score infinity, so no error counts as less than float rounding.

    Args:
        prediction: A regression's prediction.
        y: Its targets.
        where: Which elements count.

    Returns:
        A scalar in nats.
    """
    return _optimal_log_likelihood(prediction, values_for(prediction, y, where))


@jit()
def _optimal_log_likelihood(prediction: RegressionPrediction, targets: Targets) -> Scalar:
    error, _, mask = RegressionElements.of(prediction, targets)
    precision = jnp.finfo(error.dtype)
    rounding = precision.eps * masked_mean(jnp.abs(prediction.mean), mask)
    least = jnp.where(rounding == 0, math.sqrt(precision.tiny), rounding)
    size = jnp.where(error == 0, least, jnp.abs(error))
    return -masked_mean(jnp.log(size), mask) - math.log(2 * math.pi * math.e) / 2


def normalized_crps(
    prediction: RegressionPrediction,
    baseline: RegressionPrediction,
    y: ArrayLike,
    *,
    where: ArrayLike | None = None,
) -> Scalar:
    """The paper's normalized CRPS: `100 * (crps - baseline's) / (optimal - baseline's)`.

    A baseline with another mean may beat the optimum, which is refused, or under `jit` gives NaN.

    Args:
        prediction: A regression's prediction.
        baseline: From `constant_baseline`, on the same rows.
        y: Their targets.
        where: Which elements count.

    Returns:
        A percentage: 0 for the baseline, and 100 for the optimum. Higher is better.
    """
    return _normalized("crps", prediction, baseline, y, where)


def normalized_log_likelihood(
    prediction: RegressionPrediction,
    baseline: RegressionPrediction,
    y: ArrayLike,
    *,
    where: ArrayLike | None = None,
) -> Scalar:
    """Like `normalized_crps`, for the log-likelihood of one Gaussian.

    Args:
        prediction: A regression's prediction.
        baseline: From `constant_baseline`, on the same rows.
        y: Their targets.
        where: Which elements count.

    Returns:
        A percentage: 0 for the baseline, and 100 for the optimum. Higher is better.
    """
    return _normalized("log_likelihood", prediction, baseline, y, where)


@jit(0)
def _gain(
    name: str, prediction: RegressionPrediction, baseline: RegressionPrediction, targets: Targets
) -> tuple[Scalar, Bool[Array, ""]]:
    """The gain over the baseline as a percentage of the optimum's, and whether that is none.

    Without room for a gain the sign would flip, so the percentage is NaN.
    """
    if name == "crps":
        score, optimum, sign = _crps, _optimal_crps, -1
    else:
        score, optimum, sign = _log_likelihood, _optimal_log_likelihood, 1
    of_baseline = score(baseline, targets)
    gain = sign * (score(prediction, targets) - of_baseline)
    room = sign * (optimum(prediction, targets) - of_baseline)
    return 100 * gain / jnp.where(room > 0, room, jnp.nan), room <= 0


def _normalized(
    name: str,
    prediction: RegressionPrediction,
    baseline: RegressionPrediction,
    y: ArrayLike,
    where: ArrayLike | None,
) -> Scalar:
    check_kind(baseline, RegressionPrediction, "baseline")
    targets = values_for(prediction, y, where)
    if baseline.mean.shape != prediction.mean.shape:
        values_for(baseline, y, where)  # They may differ by a last axis of one element, no more.
    percentage, lacks_room = _gain(name, prediction, baseline, targets)
    if is_concrete(lacks_room) and lacks_room:
        raise ValueError(
            "baseline scores at least as well as the best variances for prediction's mean, so "
            "there is no scale from one to the other. Make baseline from prediction with "
            "`constant_baseline`, or compare two models by `crps` or `nll`."
        )
    return percentage

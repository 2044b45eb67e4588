"""Split-conformal intervals and label sets (Lei et al., 2018; Sadinle et al., 2019).

They cover with probability at least `level`, whatever the model, if the calibration rows are
exchangeable with the queries and were used for nothing else: no training, no τ, no temperature.
"""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import ArrayLike, Scalar
from mcbn_jax._checks.settings import as_positive, check_level, per_output
from mcbn_jax._checks.targets import Masked, as_values, pick
from mcbn_jax._math.densities import binary_unit
from mcbn_jax.metrics._elements import RegressionElements, check_kind, classification
from mcbn_jax.predictions import ClassificationPrediction, Prediction, RegressionPrediction

__all__ = ["fit", "interval", "label_sets"]

_ROUNDINGS = 8  # The error that a few operations can add up to, in units of a float's `eps`.
# A score of the form `-log p` is above this at any precision. A threshold between 1 and this
# admits every label, and so does a larger one in code that tests `1 - probs <= threshold` itself.
_LEAST_LOG_SCORE = 13


def fit(
    prediction: Prediction, y: ArrayLike, *, level: float, where: ArrayLike | None = None
) -> Float[Array, "..."]:
    """The `ceil((n + 1) * level)`-th smallest of n calibration scores, or infinity if n is too few.

    The score is `|y - mean| / std` for regression, and `1 - probs[y]` for classification. Where
    a probability is too small for that to rank it, below about 1e-6 in float32, the score is
    `-log probs[y]`, which is above 13. `label_sets` reads both kinds of threshold.

    Args:
        prediction: The prediction on the calibration rows.
        y: Their targets.
        level: The coverage wanted, such as 0.9.
        where: Which targets to use, with the shape of `y` or of its leading axes.

    Returns:
        The threshold: a scalar, or one for each output of a regression with several.

    Examples:
        >>> standard_normals = mcbn.summarize(jnp.zeros((1, 19)), mcbn.Gaussian(tau=1.0))
        >>> mcbn.conformal.fit(standard_normals, jnp.arange(1, 20), level=0.9).item()
        18.0
    """
    check_level(level)
    if isinstance(prediction, ClassificationPrediction):
        log_probs, labels, mask = classification(prediction, y, where)
        scores, width = _label_scores(pick(log_probs, labels)), 1
    else:
        scores, mask = _interval_scores(check_kind(prediction, RegressionPrediction), y, where)
        width = scores.shape[-1] if scores.ndim > 1 else 1
    scores, mask = jnp.where(mask, scores, jnp.inf).reshape(-1, width), mask.reshape(-1, width)
    unknown = jnp.isnan(scores).any(0)
    if is_concrete(unknown) and unknown.any():
        raise ValueError("prediction holds NaN. Drop those rows, or mask them with `where=`.")
    ordered = jnp.concatenate([jnp.sort(scores, axis=0), jnp.full((1, width), jnp.inf)])
    rank = _rank(mask.sum(0), len(scores), level)
    threshold = jnp.where(unknown, jnp.nan, ordered[jnp.maximum(rank, 1) - 1, jnp.arange(width)])
    return threshold[0] if width == 1 else threshold


def _rank(counts: Array, most: int, level: float | Scalar) -> Array:
    """In exact arithmetic, since in floating point 0.07 * 100 is more than 7."""
    if not is_concrete(level):
        return jnp.ceil((counts + 1) * level * (1 - 2**-23)).astype(int)
    exact = Fraction(str(np.asarray(level)[()])).limit_denominator(10**9)
    if is_concrete(counts):
        return jnp.array([math.ceil((n + 1) * exact) for n in counts.tolist()])
    ranks = -(-np.arange(1, most + 2) * exact.numerator // exact.denominator)
    return jnp.asarray(ranks)[counts]


def _complement(log_probs: Array) -> Array:
    return jnp.maximum(-jnp.expm1(log_probs), 0)


def _label_scores(log_probs: Array) -> Array:
    """`1 - p`, and `-log p` where that comes within a few roundings of 1. Both rise as p falls."""
    saturation = math.log(_ROUNDINGS * jnp.finfo(log_probs.dtype).eps)
    return jnp.where(log_probs < saturation, -log_probs, _complement(log_probs))


def _interval_scores(
    prediction: RegressionPrediction, y: ArrayLike, where: ArrayLike | None
) -> Masked:
    """`|y - mean| / std`, rounded up so that the interval at this threshold does hold y.

    Rounding to the nearest could leave y just outside, and with it every target that ties with y.
    """
    targets, mask = as_values(y, prediction.mean.shape, where)
    elements = RegressionElements.of(prediction, Masked(targets, mask))
    # The barrier keeps the compiler from cancelling `mean + (y - mean)`, whose rounding matters.
    error = jax.lax.optimization_barrier(jax.lax.stop_gradient(elements.error))
    std = jnp.sqrt(jax.lax.stop_gradient(elements.var))
    is_exact = (std == binary_unit(std)) & (prediction.mean + error == targets)
    slack = _ROUNDINGS * jnp.finfo(error.dtype).eps
    return Masked(elements.distance * jnp.where(is_exact, 1, 1 + slack), mask)


def interval(
    prediction: RegressionPrediction, threshold: ArrayLike
) -> tuple[Float[Array, "N ..."], Float[Array, "N ..."]]:
    """`mean ± threshold * std`, as `(low, high)`."""
    check_kind(prediction, RegressionPrediction)
    threshold = as_positive(threshold, "threshold", zero=True, infinite=True)
    factor = per_output(threshold, "threshold", prediction.mean.shape)
    half_width = jnp.where(jnp.isinf(factor), jnp.inf, factor * prediction.std)
    return prediction.mean - half_width, prediction.mean + half_width


def label_sets(
    prediction: ClassificationPrediction, threshold: ArrayLike
) -> Bool[Array, "N ... C"]:
    """The labels with `1 - probs <= threshold`. A set may be empty.

    A threshold above 13, which `fit` gives where `1 - probs` saturates, bounds `-log probs`.
    `Bernoulli` gains a last axis for the labels 0 and 1. A NaN probability rules nothing out.
    """
    check_kind(prediction, ClassificationPrediction)
    threshold = as_positive(threshold, "threshold", zero=True, infinite=True)
    if threshold.ndim:
        raise ValueError(f"threshold must be a scalar, but has shape {threshold.shape}.")
    log_probs = prediction._by_class
    scores = jnp.where(threshold > _LEAST_LOG_SCORE, -log_probs, _complement(log_probs))
    return ~(scores > threshold)

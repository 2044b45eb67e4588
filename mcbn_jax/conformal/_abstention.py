"""Abstaining on doubtful rows, with a bound on the others' error (Angelopoulos et al., 2021)."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from scipy import special

from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import AnyArray, ArrayLike
from mcbn_jax._base.warn import warn
from mcbn_jax._checks.settings import as_positive, check_level, per_output
from mcbn_jax._data.targets import Targets
from mcbn_jax._math.densities import hits
from mcbn_jax.conformal._regions import complement
from mcbn_jax.metrics._elements import (
    ClassificationElements,
    RegressionElements,
    check_kind,
    targets_for,
)
from mcbn_jax.predictions import ClassificationPrediction, Prediction, RegressionPrediction

# A threshold lies this share below a row's doubt, so that no rounding lets that row's ties in.
_MARGIN = 1e-3


def fit_abstention(
    prediction: Prediction,
    y: ArrayLike,
    *,
    max_error: float,
    confidence: float = 0.9,
    where: ArrayLike | None = None,
    tolerance: ArrayLike | None = None,
) -> Float[np.ndarray, ""]:
    """A threshold on a row's doubt, below which the error is at most `max_error`.

    A row's doubt is `1 - max(probs)`, or for a regression `std`. Its error is 1 if its label is
    wrong, or if its mean is off by more than `tolerance`. For a row with several targets, such as
    pixels, both are averages. About √n / 2 thresholds are tried on the n rows, each by a binomial
    test at that share of `1 - confidence`, and the largest that passes is taken. It runs outside
    `jit`.

    Args:
        prediction: The prediction on calibration rows, which are drawn independently.
        y: Their targets.
        max_error: The highest expected error among the new rows that are accepted, such as 0.05.
        confidence: The chance, over the calibration rows, that the threshold keeps to that.
        where: Which targets to use, with the shape of `y` or of its leading axes.
        tolerance: For a regression, the largest miss that is no error, in the targets' units. A
            scalar, or one for each output.

    Returns:
        The threshold, for `accepts`. If none passes it is 0, which accepts no row, with a warning.

    Examples:
        >>> logits = jnp.linspace(-9, 9, 400)
        >>> labels = jax.random.bernoulli(jax.random.key(0), jax.nn.sigmoid(logits))
        >>> prediction = mcbn.summarize(logits[None], mcbn.Bernoulli())
        >>> threshold = mcbn.conformal.fit_abstention(prediction, labels, max_error=0.05)
        >>> is_accepted = mcbn.conformal.accepts(prediction, threshold)
        >>> bool(is_accepted[0]), bool(is_accepted[200])
        (True, False)
    """
    targets = targets_for(prediction, y, where)
    if not is_concrete(prediction, targets, max_error, confidence, tolerance):
        raise TypeError("fit_abstention computes on the host. Call it outside jit.")
    check_level(max_error, "max_error")
    check_level(confidence, "confidence")
    if isinstance(prediction, RegressionPrediction) == (tolerance is None):
        raise TypeError(
            "Pass `tolerance=` for a regression, and only for that: it is the largest miss that "
            "counts as no error."
        )
    tolerance = as_positive(0 if tolerance is None else tolerance, "tolerance", zero=True)
    errors, has_target = map(np.asarray, _errors(prediction, targets, tolerance))
    doubts, errors = np.asarray(_doubts(prediction))[has_target], errors[has_target]
    if np.isnan(doubts).any():
        raise ValueError("prediction holds NaN. Drop those rows, or mask them with `where=`.")

    order = np.argsort(doubts)
    num_tried = max(1, math.isqrt(len(order)) // 2)
    ranks = np.arange(1, num_tried) * len(order) // num_tried
    thresholds = np.append(doubts[order[ranks]] * (1 - _MARGIN), np.inf).astype(doubts.dtype)
    # Given a threshold, the rows below it are a fair sample of all that it would accept.
    counts = np.searchsorted(doubts[order], thresholds)
    totals = np.append(0, np.cumsum(errors[order], dtype=np.float64))[counts]
    p_values = special.bdtr(np.ceil(totals).astype(int), counts, max_error)
    if math.prod(np.shape(targets.y)[1:]) > 1:
        p_values *= math.e  # Bentkus's (2004) bound, for errors between 0 and 1.
    passed = thresholds[p_values <= (1 - confidence) / num_tried]
    if not len(passed):
        warn(
            f"These {len(order):,} rows cannot show an error of at most {max_error:g} under any "
            "threshold, so no row will be accepted. Pass more rows, or raise max_error. The doubt "
            "must vary between rows, and that of a regression's standard pass seldom does."
        )
    return np.asarray(passed.max(initial=0))


def accepts(prediction: Prediction, threshold: ArrayLike) -> Bool[Array, " N"]:
    """Which rows to answer: those whose doubt is below the threshold. NaN is never accepted.

    Args:
        prediction: The prediction on the queries.
        threshold: The scalar from `fit_abstention`.

    Returns:
        A mask with an entry for each row.
    """
    if not isinstance(prediction, RegressionPrediction):
        check_kind(prediction, ClassificationPrediction)
    threshold = as_positive(threshold, "threshold", zero=True, infinite=True)
    if threshold.ndim:
        raise ValueError(f"threshold must be a scalar, but has shape {threshold.shape}.")
    return _accepts(prediction, threshold)


@jit()
def _accepts(prediction: Prediction, threshold: AnyArray) -> Bool[Array, " N"]:
    return _doubts(prediction) < threshold


@jit()
def _doubts(prediction: Prediction) -> Float[Array, " N"]:
    if isinstance(prediction, RegressionPrediction):
        doubts = jnp.where(jnp.isnan(prediction.mean), jnp.nan, prediction.std)
    else:
        doubts = complement(prediction._by_class.max(-1))
    return doubts.mean(range(1, doubts.ndim))


@jit()
def _errors(
    prediction: Prediction, targets: Targets, tolerance: AnyArray
) -> tuple[Float[Array, " N"], Bool[Array, " N"]]:
    """The share of each row's targets that are missed, and whether it has any."""
    if isinstance(prediction, RegressionPrediction):
        error, _, mask = RegressionElements.of(prediction, targets)
        is_missed = jnp.abs(error) > per_output(tolerance, "tolerance", error.shape)
    else:
        log_probs, labels, mask = ClassificationElements.of(prediction, targets)
        is_missed = hits(log_probs, labels) != 1
    within_rows = range(1, mask.ndim)
    return is_missed.mean(within_rows, where=mask), mask.any(within_rows)

"""How well an uncertainty ranks the elements. Ties count as broken at random."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import AnyArray, ArrayLike, Scalar
from mcbn_jax._checks.inputs import as_array, as_float
from mcbn_jax._checks.narrowing import is_wide
from mcbn_jax._checks.targets import as_labels, as_mask, as_values, masked_mean

_BITS_OF_THE_SMALLEST_FLOAT = 2**23


def _as_scores(scores: ArrayLike, name: str) -> Float[Array, "..."]:
    """Floats in the order of `scores`, with no tie that rounding made."""
    array = as_array(scores, name)
    if is_wide(array):
        _, ranks = np.unique(array, return_inverse=True)
        return jnp.where(np.isnan(array), jnp.nan, _float_at(ranks.reshape(array.shape)))
    if jnp.issubdtype(array.dtype, jnp.integer):
        return _float_at(jnp.searchsorted(jnp.sort(array.reshape(-1)), array))
    return as_float(array, name)


def _float_at(ranks: AnyArray) -> Float[Array, "..."]:
    """Counts through the positive float32 numbers. A plain conversion would tie above 2**24."""
    bits = jnp.asarray(ranks, jnp.int32) + _BITS_OF_THE_SMALLEST_FLOAT
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def _ranked(scores: Array, others: Array, mask: Array) -> tuple[Array, Array, Array]:
    """The scores in order, `others` likewise, and how many are kept. The masked come last."""
    keys = jnp.where(mask, jnp.nan_to_num(scores), jnp.inf).reshape(-1)
    return *jax.lax.sort_key_val(keys, others.reshape(-1)), mask.sum()


def _unless_nan(result: Array, scores: Array, mask: Array) -> Array:
    return jnp.where((jnp.isnan(scores) & mask).any(), jnp.nan, result)


def _risks(
    uncertainty: ArrayLike, losses: ArrayLike, where: ArrayLike | None
) -> tuple[Array, Array]:
    uncertainty = _as_scores(uncertainty, "uncertainty")
    losses, mask = as_values(losses, uncertainty.shape, where, "losses")
    keys, losses, count = _ranked(uncertainty, losses, mask)
    totals = jnp.concatenate([jnp.zeros(1), jnp.cumsum(losses)])
    first, last = jnp.searchsorted(keys, keys, "left"), jnp.searchsorted(keys, keys, "right")
    kept = jnp.arange(1, len(keys) + 1)
    total = totals[first] + (totals[last] - totals[first]) * (kept - first) / (last - first)
    return _unless_nan(total / kept, uncertainty, mask), count


def risk_coverage(
    uncertainty: ArrayLike, losses: ArrayLike, *, where: ArrayLike | None = None
) -> tuple[Float[Array, " K"], Float[Array, " K"]]:
    """`(coverage, risk)`: the mean loss of the k least uncertain elements, for every k.

    The result has a point for each element kept, so `where` must not be traced.

    Args:
        uncertainty: A score for each element, such as `prediction.entropy` or `prediction.std`.
        losses: Each element's loss, such as `prediction.labels != y`.
        where: Which elements to use.

    Examples:
        >>> _, risk = mcbn.metrics.risk_coverage([0.1, 0.9], [False, True])
        >>> risk.tolist()
        [0.0, 0.5]
    """
    if not is_concrete(where):
        raise TypeError("where sets the curve's length, so it cannot be traced. `aurc` takes one.")
    risk, _ = _risks(uncertainty, losses, where)
    count = int(as_mask(where, as_array(uncertainty, "uncertainty").shape).sum())
    return jnp.arange(1, count + 1) / count, risk[:count]


def aurc(uncertainty: ArrayLike, losses: ArrayLike, *, where: ArrayLike | None = None) -> Scalar:
    """The area under `risk_coverage`: the mean of its risks. Lower is better."""
    risk, count = _risks(uncertainty, losses, where)
    return masked_mean(risk, jnp.arange(len(risk)) < count)


def auroc(scores: ArrayLike, positive: ArrayLike, *, where: ArrayLike | None = None) -> Scalar:
    """The chance that a positive element has a higher score than a negative one.

    Args:
        scores: A score for each element, such as `prediction.mutual_information`.
        positive: True for those it should flag: out of distribution, or wrong.
        where: Which elements to use.

    Examples:
        >>> mcbn.metrics.auroc([0.1, 0.4, 0.3, 0.8], [False, False, True, True]).item()
        0.75
    """
    scores = _as_scores(scores, "scores")
    labels, mask = as_labels(positive, scores.shape, 2, where, "positive")
    negatives, _, count = _ranked(scores, labels, mask & (labels == 0))
    positives = mask & (labels == 1)
    if is_concrete(count, positives) and not (count and np.any(positives)):
        raise ValueError("positive must mark some of the elements but not all. Pass both kinds.")
    finite = jnp.nan_to_num(scores)
    below = sum(jnp.searchsorted(negatives, finite, side) / count for side in ("left", "right"))
    result = masked_mean(jnp.asarray(below) / 2, positives)
    return _unless_nan(result, jnp.where(labels > 1, jnp.nan, scores), mask)

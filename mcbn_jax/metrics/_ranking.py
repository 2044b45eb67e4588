"""How well an uncertainty ranks the elements. Ties count as broken at random."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import copy_host_arrays, is_concrete, unsharded
from mcbn_jax._base.types import AnyArray, ArrayLike, Scalar
from mcbn_jax._data.arrays import as_array, as_float, is_wide
from mcbn_jax._data.targets import Targets, as_mask, divided, masked_mean, read_labels, read_values

_BITS_OF_THE_SMALLEST_FLOAT = 2**23


def _read_scores(scores: ArrayLike, name: str) -> AnyArray:
    """Reads scores. Those of 64 bits become floats in their order, so that none tie by rounding."""
    array = as_array(scores, name)
    if not is_wide(array):
        return copy_host_arrays(array)
    _, ranks = np.unique(array, return_inverse=True)
    floats = _float_at(ranks.reshape(array.shape))
    return np.where(np.isnan(array), np.float32(np.nan), floats)


def _as_floats(scores: AnyArray) -> Float[Array, "..."]:
    """Floats in the order of `scores`, with no tie that rounding made."""
    scores = unsharded(scores)
    if jnp.issubdtype(scores.dtype, jnp.integer):
        return jnp.asarray(_float_at(jnp.searchsorted(jnp.sort(scores.reshape(-1)), scores)))
    return as_float(scores, "scores")


def _float_at(ranks: AnyArray) -> Float[AnyArray, "..."]:
    """The positive float32 number of each rank. A plain conversion would tie above 2**24."""
    return (ranks + _BITS_OF_THE_SMALLEST_FLOAT).astype(np.int32).view(np.float32)


def _ranked(scores: Array, others: Array, mask: Array) -> tuple[Array, Array, Array]:
    """The scores in order, `others` likewise, and how many are kept. The masked come last."""
    keys = jnp.where(mask, jnp.nan_to_num(scores), jnp.inf).reshape(-1)
    return *jax.lax.sort_key_val(keys, others.reshape(-1)), mask.sum()


def _unless_nan(result: Array, scores: Array, mask: Array) -> Array:
    return jnp.where((jnp.isnan(scores) & mask).any(), jnp.nan, result)


@jit()
def _risks(uncertainty: AnyArray, targets: Targets) -> tuple[Array, Array]:
    """The mean loss of the k least uncertain elements for every k, and how many count."""
    uncertainty = _as_floats(uncertainty)
    losses, mask = targets.as_values(uncertainty.shape)
    keys, losses, count = _ranked(uncertainty, losses, mask)
    totals = jnp.concatenate([jnp.zeros(1), jnp.cumsum(losses)])
    first, last = jnp.searchsorted(keys, keys, "left"), jnp.searchsorted(keys, keys, "right")
    kept = jnp.arange(1, len(keys) + 1)
    total = totals[first] + (totals[last] - totals[first]) * (kept - first) / (last - first)
    return _unless_nan(total / kept, uncertainty, mask), count


def risk_coverage(
    uncertainty: ArrayLike, losses: ArrayLike, *, where: ArrayLike | None = None
) -> tuple[Float[Array, " K"], Float[Array, " K"]]:
    """The mean loss of the k least uncertain elements, for every k.

    The result has a point for each element kept, so `where` must not be traced.

    Args:
        uncertainty: A score for each element, such as `prediction.entropy` or `prediction.std`.
        losses: Each element's loss, such as `prediction.labels != y`.
        where: Which elements to use.

    Returns:
        `(coverage, risk)`: for each k, its share of the elements and their mean loss.

    Examples:
        >>> _, risk = mcbn.metrics.risk_coverage([0.1, 0.9], [False, True])
        >>> risk.tolist()
        [0.0, 0.5]
    """
    if not is_concrete(where):
        raise TypeError("where sets the curve's length, so it cannot be traced. `aurc` takes one.")
    uncertainty = _read_scores(uncertainty, "uncertainty")
    targets = read_values(losses, uncertainty.shape, where, "losses")
    risk, _ = _risks(uncertainty, targets)
    return _curve(risk, int(as_mask(where, uncertainty.shape).sum()))


@jit(1)
def _curve(risk: Float[Array, " N"], count: int) -> tuple[Float[Array, " K"], Float[Array, " K"]]:
    """The first `count` points. Apart from `_risks`, so that a new count compiles only this."""
    return divided(jnp.arange(1, count + 1), count), risk[:count]


def aurc(uncertainty: ArrayLike, losses: ArrayLike, *, where: ArrayLike | None = None) -> Scalar:
    """The area under `risk_coverage`: the mean of its risks.

    Args:
        uncertainty: A score for each element.
        losses: Each element's loss.
        where: Which elements count.

    Returns:
        A scalar in the units of `losses`. Lower is better.
    """
    uncertainty = _read_scores(uncertainty, "uncertainty")
    return _aurc(uncertainty, read_values(losses, uncertainty.shape, where, "losses"))


@jit()
def _aurc(uncertainty: AnyArray, targets: Targets) -> Scalar:
    risk, count = _risks(uncertainty, targets)
    return masked_mean(risk, jnp.arange(len(risk)) < count)


def auroc(scores: ArrayLike, positive: ArrayLike, *, where: ArrayLike | None = None) -> Scalar:
    """The chance that a positive element has a higher score than a negative one.

    Args:
        scores: A score for each element, such as `prediction.mutual_information`.
        positive: True for those it should flag: out of distribution, or wrong.
        where: Which elements to use.

    Returns:
        A scalar from 0 to 1, where chance gives 0.5.

    Examples:
        >>> mcbn.metrics.auroc([0.1, 0.4, 0.3, 0.8], [False, False, True, True]).item()
        0.75
    """
    scores = _read_scores(scores, "scores")
    result, has_both = _auroc(scores, read_labels(positive, scores.shape, 2, where, "positive"))
    if is_concrete(has_both) and not has_both:
        raise ValueError("positive must mark some of the elements but not all. Pass both kinds.")
    return result


@jit()
def _auroc(scores: AnyArray, targets: Targets) -> tuple[Scalar, Bool[Array, ""]]:
    """The area, and whether there are both positive and negative elements."""
    scores = _as_floats(scores)
    labels, mask = targets.as_labels(scores.shape, 2)
    negatives, _, count = _ranked(scores, labels, mask & (labels == 0))
    positives = mask & (labels == 1)
    finite = jnp.nan_to_num(scores)
    below = sum(
        divided(jnp.searchsorted(negatives, finite, side), count) for side in ("left", "right")
    )
    result = masked_mean(jnp.asarray(below) / 2, positives)
    has_both = (count > 0) & positives.any()
    return _unless_nan(result, jnp.where(labels > 1, jnp.nan, scores), mask), has_both

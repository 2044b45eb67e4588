"""From scores to probabilities, by comparing them with the scores of usual inputs."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mcbn_jax._base.types import AnyArray

# Scores are of about unit size. Closer ones count as tied, so that rounding cannot lift an input
# above the equal ones in the reference.
_TIE = 1e-3
# The shares of usual scores that lie above each knot. Saved monitors rely on them.
_TAILS = np.array([1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05])
_MEDIAN = 5
NUM_KNOTS = len(_TAILS)


def p_values(reference: Float[AnyArray, " n"], scores: Float[Array, " N"]) -> Float[Array, " N"]:
    """`(1 + #{reference >= score}) / (1 + n)`, for a sorted reference. NaN stays NaN."""
    num_below = jnp.searchsorted(reference, scores - _TIE, side="left")
    p = (1 + len(reference) - num_below).astype(scores.dtype) / (1 + len(reference))
    return jnp.where(jnp.isnan(scores), jnp.nan, p)


def knots_of(usual: Float[np.ndarray, " n"]) -> Float[np.ndarray, " K"]:
    """Quantiles for `surprise`, moved apart where scores are tied."""
    gaps = _TIE * np.arange(NUM_KNOTS)
    quantiles = np.quantile(usual.astype(np.float64), 1 - _TAILS)
    return (np.maximum.accumulate(quantiles - gaps) + gaps).astype(usual.dtype)


def surprise(knots: Float[AnyArray, " K"], scores: Float[Array, " N"]) -> Float[Array, " N"]:
    """`-log P(a usual score is as high)`. Past the last knot the tail is taken as exponential."""
    heights = jnp.asarray(-np.log(_TAILS), scores.dtype)
    slope = (heights[-1] - heights[_MEDIAN]) / (knots[-1] - knots[_MEDIAN])
    within = jnp.interp(jnp.minimum(scores, knots[-1]), knots, heights)
    return within + slope * jnp.maximum(scores - knots[-1], 0)

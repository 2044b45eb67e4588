"""Fitting a temperature in two sweeps over the data.

When the draws are not stored, each sweep costs T passes. So the first scores a coarse grid of
temperatures at once, the second a fine one around the best, and a polynomial does the rest.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mcbn_jax._checks.targets import pick
from mcbn_jax._math.moments import LogTotal, Valid
from mcbn_jax.likelihoods._classification import Classification, tempered

_POINTS = 11
_RANGE = math.log(100)
_STEP = 2 * _RANGE / (_POINTS - 1)
_NODES = np.polynomial.chebyshev.chebpts2(_POINTS)
_SPACING = 1 / 128
_FINE = np.linspace(-1, 1, round(2 / _SPACING) + 1)
# These take the losses at the nodes to their interpolant and its derivatives on the fine grid.
_BASIS = np.linalg.inv(np.polynomial.chebyshev.chebvander(_NODES, _POINTS - 1))
_INTERPOLANT = np.stack(
    [
        np.polynomial.chebyshev.chebval(_FINE, np.polynomial.chebyshev.chebder(_BASIS, order)).T
        for order in range(3)
    ]
).astype(np.float32)


def label_totals(
    outputs: Any,
    valid: Valid,
    likelihood: Classification,
    labels: Int[Array, "N ..."],
    temperatures: Float[Array, " K"],
) -> LogTotal:
    """The labels' probabilities summed over the draws, with shape [N, ..., K]."""
    logits = likelihood._logits(outputs)
    labels = jnp.broadcast_to(labels, logits.shape[:-1])
    totals = jax.lax.map(
        lambda t: LogTotal.of(pick(tempered(logits, t), labels), valid), temperatures
    )
    return LogTotal(*(jnp.moveaxis(part, 0, -1) for part in totals))


def row_losses(totals: LogTotal, num_draws: int, mask: Array) -> Float[Array, "N K"]:
    losses = jnp.where(mask[..., None], -totals.log_mean(num_draws), 0)
    return losses.sum(tuple(range(1, mask.ndim)))


def search(losses: Callable[[Array], Array]) -> tuple[Array, Array, dict[str, Array]]:
    """The best temperature, its loss and the bounds reached."""
    coarse = losses(jnp.exp(_STEP * np.arange(_POINTS) - _RANGE))
    centre = _STEP * jnp.clip(coarse.argmin(), 1, _POINTS - 2) - _RANGE
    result: tuple[Array, Array, dict[str, Array]] = _refine(
        coarse, centre, losses(jnp.exp(centre + _STEP * _NODES))
    )
    return result


@jax.jit
def _refine(coarse: Array, centre: Array, fine: Array) -> Any:
    curves = jnp.matmul(_INTERPOLANT, fine - fine.min(), precision="highest")
    best = curves[0].argmin()
    level, slope, curvature = curves[:, best]
    nudge = jnp.clip(-slope / jnp.where(curvature > 0, curvature, jnp.inf), -_SPACING, _SPACING)
    start = best * _SPACING - 1
    end = jnp.clip(start + nudge, -1, 1)
    point, loss = centre + _STEP * end, fine.min() + level + slope * (end - start) / 2
    cold, hot = coarse[jnp.array([0, -1])] <= jnp.maximum(loss, 0) + 1e-6
    point = jnp.select([cold & hot, cold, hot], [0.0, -_RANGE, _RANGE], point)
    loss = jnp.select([cold, hot], [coarse[0], coarse[-1]], loss)
    bounds = {
        "sharper is always better, as when no validation label is missed": cold & ~hot,
        "the logits say nothing of these labels": hot,
    }
    return jnp.where(jnp.isfinite(loss), jnp.exp(point), jnp.nan), loss, bounds

"""Fitting a temperature in two sweeps over the data.

When the draws are not stored, each sweep costs T passes. So the first scores a coarse grid of
temperatures at once, the second a fine one around the best, and a polynomial does the rest.
Both grids are in the log of the temperature. If they end at a bound, an eager fit sweeps a far
wider grid, and repeats the two around its best point.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.polynomial import chebyshev

from mcbn_jax._base.programs import quick_jit
from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import AnyArray, Samples, Scalar
from mcbn_jax._fitting import Bounds
from mcbn_jax._math.densities import pick
from mcbn_jax._math.moments import LogTotal, Valid
from mcbn_jax.likelihoods._classification import Classification, tempered

_POINTS = 11  # In each sweep.
_RANGE = math.log(100)  # The coarse grid reaches this far to either side of a temperature of 1.
_STEP = 2 * _RANGE / (_POINTS - 1)
# The fine grid, in coarse steps from its centre. Chebyshev's nodes keep the polynomial accurate.
_NODES = chebyshev.chebpts2(_POINTS)
# The polynomial is read at these places, in the same units.
_SPACING = 1 / 128
_PLACES = np.linspace(-1, 1, round(2 / _SPACING) + 1)
_ROUNDING = 1e-6  # Losses closer than this count as equal.
_WIDE_GRID = _RANGE * (np.arange(_POINTS) - _POINTS // 2)  # From 1e-10 to 1e10.
_CLEAR_GAIN = 0.01  # Logits of pure noise can lower the loss by a smaller share than this.

_Losses: TypeAlias = Callable[[Float[AnyArray, " K"]], Float[Array, " K"]]


class Fit(NamedTuple):
    """The best temperature, the loss there, and which ends of the range it reached."""

    temperature: Scalar
    loss: Scalar
    bounds: Bounds


class _Minimum(NamedTuple):
    """The lowest point of the polynomial. `place` is from -1 to 1."""

    place: Scalar
    loss: Scalar


def label_totals(
    samples: Samples,
    valid: Valid,
    likelihood: Classification,
    labels: Int[Array, "N ..."],
    temperatures: Float[Array, " K"],
) -> LogTotal:
    """The labels' probabilities summed over the draws, with shape [N, ..., K]."""
    logits = likelihood._logits(samples)
    labels = jnp.broadcast_to(labels, logits.shape[:-1])

    def total_at(temperature: Scalar) -> LogTotal:
        return LogTotal.of(pick(tempered(logits, temperature), labels), valid)

    totals = jax.lax.map(total_at, temperatures)
    return LogTotal(*(jnp.moveaxis(part, 0, -1) for part in totals))


def row_losses(totals: LogTotal, num_draws: int, mask: Array) -> Float[Array, "N K"]:
    """The negative log-likelihood of each row's labels, at each temperature."""
    losses = jnp.where(mask[..., None], -totals.log_mean(num_draws), 0)
    return losses.sum(tuple(range(1, mask.ndim)))


def search(losses_at: _Losses) -> Fit:
    """Minimizes a loss that is given for a whole grid of temperatures at a time."""
    fit = _search_around(0.0, losses_at)
    if is_concrete(fit) and _is_at_bound(fit):
        return _search_further(losses_at) or fit
    return fit


def _is_at_bound(fit: Fit) -> bool:
    return any(fit.bounds.values())


def _search_further(losses_at: _Losses) -> Fit | None:
    """The minimum for logits on another scale altogether, if there is a clear one."""
    wide = np.asarray(losses_at(np.exp(_WIDE_GRID)))
    at_the_ends = min(wide[0], wide[-1])
    if not wide.min() < at_the_ends - _ROUNDING:
        return None
    fit = _search_around(float(_WIDE_GRID[wide.argmin()]), losses_at)
    is_clear = float(fit.loss) < (1 - _CLEAR_GAIN) * at_the_ends
    return fit if is_clear and not _is_at_bound(fit) else None


def _search_around(origin: float, losses_at: _Losses) -> Fit:
    """The two sweeps, within `_RANGE` of the log temperature `origin`."""
    coarse = losses_at(np.exp(origin + _STEP * np.arange(_POINTS) - _RANGE))
    fine = losses_at(_fine_grid(origin, coarse))
    return _conclude(origin, coarse, fine)


def _centre(coarse: Float[Array, " K"]) -> Scalar:
    """The fine grid's centre: the coarse grid's best inner point, measured from the origin."""
    return _STEP * jnp.clip(coarse.argmin(), 1, _POINTS - 2) - _RANGE


@quick_jit()
def _fine_grid(origin: float, coarse: Float[Array, " K"]) -> Float[Array, " K"]:
    return jnp.exp(origin + _centre(coarse) + _STEP * _NODES)


@quick_jit()
def _conclude(origin: float, coarse: Float[Array, " K"], fine: Float[Array, " K"]) -> Fit:
    """The fine sweep's minimum, unless an end of the coarse grid does as well."""
    inside = _polynomial_minimum(fine)
    to_beat = jnp.maximum(inside.loss, 0) + _ROUNDING
    coldest_wins = coarse[0] <= to_beat
    hottest_wins = coarse[-1] <= to_beat
    is_flat = coldest_wins & hottest_wins
    log_temperature = jnp.select(
        [is_flat, coldest_wins, hottest_wins],
        [0.0, -_RANGE, _RANGE],
        default=_centre(coarse) + _STEP * inside.place,
    )
    loss = jnp.select([coldest_wins, hottest_wins], [coarse[0], coarse[-1]], default=inside.loss)
    bounds = {
        "sharper is always better, as when no validation label is missed": coldest_wins & ~is_flat,
        "the logits say nothing of these labels": hottest_wins,
    }
    temperature = jnp.exp(log_temperature) * jnp.exp(origin)
    return Fit(jnp.where(jnp.isfinite(loss), temperature, jnp.nan), loss, bounds)


def _polynomial_minimum(losses: Float[Array, " K"]) -> _Minimum:
    """Takes the best of `_PLACES`, and from there one step of Newton's method."""
    lowest = losses.min()  # Subtracting it keeps the digits in which the losses differ.
    values, slopes, curvatures = jnp.matmul(_interpolant(), losses - lowest, precision="highest")
    best = values.argmin()
    start = best * _SPACING - 1
    step = -slopes[best] / jnp.where(curvatures[best] > 0, curvatures[best], jnp.inf)
    end = jnp.clip(start + jnp.clip(step, -_SPACING, _SPACING), -1, 1)
    mean_slope = slopes[best] / 2  # On the way to a parabola's minimum the slope falls to 0.
    return _Minimum(end, lowest + values[best] + mean_slope * (end - start))


def _interpolant() -> Float[np.ndarray, "3 places K"]:
    """Takes losses at `_NODES` to the polynomial's value, slope and curvature at `_PLACES`."""
    to_coefficients = np.linalg.inv(chebyshev.chebvander(_NODES, _POINTS - 1))
    derivatives = [chebyshev.chebder(to_coefficients, order) for order in range(3)]
    return np.stack([chebyshev.chebval(_PLACES, d).T for d in derivatives]).astype(np.float32)

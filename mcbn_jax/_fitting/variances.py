"""Fitting `var = variance_scale * Var_t + noise_scale * noise`, output by output."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mcbn_jax._base.programs import numpy_if_small, quick_jit
from mcbn_jax._base.pytrees import take_rows, unsharded
from mcbn_jax._base.types import ArrayLike, Samples, Scalar
from mcbn_jax._checks.settings import num_outputs
from mcbn_jax._checks.units import check_unit, is_out_of_range
from mcbn_jax._data.targets import Targets, masked_mean, read_values
from mcbn_jax._fitting import Bounds, outliers
from mcbn_jax._fitting.newton import Point, minimize
from mcbn_jax._fitting.outliers import Outliers
from mcbn_jax._math import densities
from mcbn_jax._math.moments import Moments
from mcbn_jax.likelihoods._protocol import as_samples
from mcbn_jax.likelihoods._regression import Regression

OBJECTIVES = ("nll", "crps", "mixture")
_NOISE_RANGE = math.log(1e8)  # Either way from the squared mean absolute error.
_SCALE_RANGE = math.log(1e4)
_LEAST_SPREAD = 1e-10  # Below this variance, in the same units, the draws count as equal.
_ROOM = 2  # The search is in units of the errors, so only its result must fit a float.
# Where the search may start: a total variance in those units, and the share of it that is noise.
_TOTALS = (10, 1.5, 0.2, 0.01)
_NOISE_SHARES = (0.02, 0.5, 0.98)

_NO_NOISE = "the draws alone cover the errors, so the best noise is none (an infinite tau)"
_EQUAL_DRAWS = "the draws do not vary, so their scale cannot be told"
_NO_SPREAD = (
    "the draws' spread does not follow these errors, so the fit drops it, and with it any "
    "widening away from the data; a scale of 1 would keep that"
)
_PAST_FLOATS = "the noise is past what a float holds; rescale the targets and the outputs alike"
_TOO_LITTLE_SPREAD = "the draws vary far less than the errors; draw them with a smaller batch size"


class Fit(NamedTuple):
    """The best scales and their loss: scalars for one output, and a value for each of several."""

    noise_scale: Array
    inverse_noise_scale: Array
    variance_scale: Array
    loss: Array
    bounds: Bounds


class Residuals(NamedTuple):
    """One output's N elements, in units of its mean absolute error.

    Attributes:
        error: The target less the mean over the draws.
        deviations: Each draw less that mean. Only the mixture needs them, so T is otherwise 0.
        spread: The variance over the draws.
        noise: Each draw's noise variance before scaling, in the targets' own units.
        mask: Which elements count. The others hold values that keep the loss finite.
        unit: The mean absolute error.
    """

    error: Float[Array, " N"]
    deviations: Float[Array, "T N"]
    spread: Float[Array, " N"]
    noise: Float[Array, "#T N"]
    mask: Bool[Array, " N"]
    unit: Float[Array, ""]

    def loss(self, noise_scale: Array, variance_scale: Array, objective: str) -> Array:
        if objective == "mixture":
            errors = self.error[None] - densities.safe_sqrt(variance_scale) * self.deviations
            losses = -densities.mixture_log_density(errors, noise_scale * self.noise)
        else:
            var = variance_scale * self.spread + noise_scale * self.noise.mean(0)
            if objective == "crps":
                losses = densities.normal_crps(self.error, var)
            else:
                losses = -densities.normal_log_density(self.error, var)
        return masked_mean(losses, self.mask)

    def in_target_units(self, loss: Array, objective: str) -> Array:
        return loss * self.unit if objective == "crps" else loss + jnp.log(self.unit)


class _Sizes(NamedTuple):
    """Each row's errors, and the draws' standard deviations, in units of the noise."""

    errors: Float[Array, "N K D"]
    spread: Float[Array, "N K D"]

    @numpy_if_small
    @quick_jit()
    def outliers(self) -> Outliers:
        return Outliers.of(self.errors, self.spread)


def residuals(
    samples: Samples,
    y: ArrayLike,
    likelihood: Regression,
    objective: str,
    where: ArrayLike | None,
    name: str = "y",
) -> Residuals:
    """The `Residuals` of every output, stacked. `name` is what the user's call names `y`."""
    if objective not in OBJECTIVES:
        raise ValueError(f"objective must be one of {OBJECTIVES}, but got {objective!r}.")
    samples = as_samples(samples, likelihood)
    shape = jax.tree.leaves(samples)[0].shape[1:]
    targets = read_values(y, shape, where, name)
    if not math.prod(shape):
        raise ValueError(f"{name} has no rows, so there is nothing to fit. Pass validation data.")
    data, unit, sizes = _residuals(samples, targets, likelihood, objective == "mixture")
    outliers.warn_of(sizes.outliers().rows, name)
    check_unit(unit, f"The errors in {name}", "Rescale the targets and the outputs alike", _ROOM)
    return data


@quick_jit(3)
def _residuals(
    samples: Samples, targets: Targets, likelihood: Regression, keep_draws: bool
) -> tuple[Residuals, Float[Array, " D"], _Sizes]:
    """The residuals, whose unit is NaN if out of range, the unit as it was found, and the sizes."""
    samples = unsharded(samples)
    y, mask = targets.as_values(jax.tree.leaves(samples)[0].shape[1:])
    means, noise = likelihood._components(samples)

    def one_output(means: Array, noise: Array, y: Array, mask: Array) -> Residuals:
        means = jnp.where(mask[None], means, 0)
        noise = jnp.where(mask[None], noise, 1)
        mean = Moments.of(means, None).mean
        deviations = means - mean[None]
        # The mean absolute error. If that is 0, the draws' deviation, then |y|, and then 1.
        unit = jnp.ones((), y.dtype)
        for size in (y, jnp.abs(deviations).mean(0), y - mean):
            typical = masked_mean(jnp.abs(size), mask)
            unit = jnp.where(typical == 0, unit, typical)
        deviations /= unit
        spread = (deviations**2).mean(0)
        if not keep_draws:
            deviations, noise = deviations[:0], noise.mean(0, keepdims=True)
        return Residuals((y - mean) / unit, deviations, spread, noise, mask, unit)

    width = num_outputs(y.shape)
    noise = jnp.broadcast_to(noise, (len(noise), *y.shape))
    data = jax.vmap(one_output, in_axes=-1)(
        means.reshape(len(means), -1, width),
        noise.reshape(len(noise), -1, width),
        y.reshape(-1, width),
        mask.reshape(-1, width),
    )
    errors = jnp.where(mask, y - means.mean(0), 0)
    by_row = len(jnp.atleast_1d(y)), -1, width
    std = jnp.sqrt(noise.mean(0))
    sizes = _Sizes((errors / std).reshape(by_row), (means.std(0) / std).reshape(by_row))
    unit = jnp.where(is_out_of_range(data.unit, _ROOM), jnp.nan, data.unit)
    return data._replace(unit=unit), data.unit, sizes


@quick_jit(1)
def fit(data: Residuals, objective: str, fit_scale: bool) -> Fit:
    """Fits the stacked outputs one after another."""
    if len(data.unit) == 1:
        return _fit_one(take_rows(data, 0), objective, fit_scale)
    fits: Fit = jax.lax.map(lambda output: _fit_one(output, objective, fit_scale), data)
    return fits


def _fit_one(data: Residuals, objective: str, fit_scale: bool) -> Fit:
    """Searches over the logs of the two scales, with the noise brought to a typical size of 1."""
    typical_noise = masked_mean(data.noise.mean(0), data.mask)
    typical_noise = jnp.where(typical_noise == 0, 1, typical_noise)
    data = data._replace(noise=jnp.where(data.mask[None], data.noise / typical_noise, 1))
    typical_spread = masked_mean(data.spread, data.mask)
    draws_vary = typical_spread > _LEAST_SPREAD

    def loss(point: Point, data: Residuals) -> Scalar:
        log_noise, log_scale = point[0], point[1]
        return data.loss(jnp.exp(log_noise), jnp.exp(log_scale), objective)

    # A reach of 0 holds the variance scale at 1.
    reach = jnp.array([_NOISE_RANGE, jnp.where(draws_vary & fit_scale, _SCALE_RANGE, 0)])
    starts = _starts(jnp.where(draws_vary, typical_spread, 1)).astype(reach.dtype)
    point = minimize(loss, data, starts, lower=-reach, upper=reach)

    log_noise, log_scale = point
    noise_at_end, scale_at_end = jnp.abs(point) >= reach
    best_loss = data.in_target_units(loss(point, data), objective)
    # At the ends of its range the noise, or its inverse τ, may be past what a float holds.
    least = 2 * jnp.finfo(data.unit.dtype).tiny
    wanted = jnp.exp(log_noise) * data.unit**2
    noise = jnp.clip(wanted, least, 1 / least)
    return Fit(
        noise_scale=noise / typical_noise,
        inverse_noise_scale=typical_noise / noise,
        variance_scale=jnp.where(jnp.isnan(best_loss), jnp.nan, jnp.exp(log_scale)),
        loss=best_loss,
        bounds={
            _NO_NOISE: noise_at_end,
            _PAST_FLOATS: ~noise_at_end & ((wanted < least) | (wanted > 1 / least)),
            _EQUAL_DRAWS: fit_scale & ~draws_vary,
            _NO_SPREAD: scale_at_end & (log_scale < 0),
            _TOO_LITTLE_SPREAD: scale_at_end & (log_scale > 0),
        },
    )


def _starts(typical_spread: Scalar) -> Float[Array, "K 2"]:
    """Log scales that give the noise and the draws their shares of each total variance."""
    shares = [[total * share, total * (1 - share)] for total in _TOTALS for share in _NOISE_SHARES]
    log_variances = jnp.asarray(np.log(shares), jnp.float32)
    return log_variances - jnp.array([[0, jnp.log(typical_spread)]])

"""Fitting `var = variance_scale * Var_t + noise_scale * noise`, output by output."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mcbn_jax._base.pytrees import unsharded
from mcbn_jax._checks.targets import as_values, masked_mean
from mcbn_jax._fitting.newton import minimize
from mcbn_jax._math import densities
from mcbn_jax._math.moments import Moments
from mcbn_jax.likelihoods import Gaussian, Heteroscedastic
from mcbn_jax.likelihoods._protocol import as_samples

OBJECTIVES = ("nll", "crps", "mixture")
_NOISE_RANGE = math.log(1e8)  # Either way from the squared mean absolute error.
_SCALE_RANGE = math.log(1e4)
# Shares of the squared error for the noise and for the draws, from which the search may start.
_STARTS = np.log(
    [[size * p, size * (1 - p)] for size in (10, 1.5, 0.2, 0.01) for p in (0.02, 0.5, 0.98)]
).astype(np.float32)


class Residuals(NamedTuple):
    """One output's N elements, in units of its mean absolute error. What is masked is benign."""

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


def residuals(
    samples: Any, y: Any, likelihood: Gaussian | Heteroscedastic, objective: str, where: Any
) -> Residuals:
    """The `Residuals` of every output, stacked."""
    if objective not in OBJECTIVES:
        raise ValueError(f"objective must be one of {OBJECTIVES}, but got {objective!r}.")
    samples = as_samples(samples, likelihood)
    shape = jax.tree.leaves(samples)[0].shape[1:]
    y, mask = as_values(y, shape, where)
    if not y.size:
        raise ValueError("y has no rows, so there is nothing to fit. Pass validation data.")
    result: Residuals = _residuals(samples, y, mask, likelihood)
    return result


@jax.jit
def _residuals(samples: Any, y: Array, mask: Array, likelihood: Any) -> Residuals:
    samples, y, mask = unsharded((samples, y, mask))
    means, noise = likelihood._components(samples)

    def one_output(means: Array, noise: Array, y: Array, mask: Array) -> Residuals:
        means, noise = jnp.where(mask[None], means, 0), jnp.where(mask[None], noise, 1)
        mean = Moments.of(means, None).mean
        deviations = means - mean[None]
        unit = jnp.ones((), y.dtype)
        for size in (y, jnp.abs(deviations).mean(0), y - mean):  # The last that is not 0.
            typical = masked_mean(jnp.abs(size), mask)
            unit = jnp.where(typical == 0, unit, typical)
        deviations /= unit
        spread = (deviations**2).mean(0)
        return Residuals((y - mean) / unit, deviations, spread, noise, mask, unit)

    width = y.shape[-1] if y.ndim > 1 else 1
    noise = jnp.broadcast_to(noise, (len(noise), *y.shape))
    return jax.vmap(one_output, in_axes=-1)(
        means.reshape(len(means), -1, width),
        noise.reshape(len(noise), -1, width),
        y.reshape(-1, width),
        mask.reshape(-1, width),
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def fit(data: Residuals, objective: str, fit_scale: bool) -> tuple[Array, Array, Array, Any]:
    """The two scales, the loss and the bounds reached. They are scalars for a single output."""

    def one_output(data: Residuals) -> Any:
        noise_size = masked_mean(data.noise.mean(0), data.mask)
        noise_size = jnp.where(noise_size == 0, 1, noise_size)
        data = data._replace(noise=jnp.where(data.mask[None], data.noise / noise_size, 1))
        spread = masked_mean(data.spread, data.mask)
        varies = spread > 1e-10
        reach = jnp.array([_NOISE_RANGE, jnp.where(varies & fit_scale, _SCALE_RANGE, 0)])
        starts = jnp.asarray(_STARTS) - jnp.array([[0, jnp.log(jnp.where(varies, spread, 1))]])

        def loss(point: Array, data: Residuals) -> Array:
            return data.loss(jnp.exp(point[0]), jnp.exp(point[1]), objective)

        point = minimize(loss, data, starts.astype(reach.dtype), -reach, reach)
        at_end = jnp.abs(point) >= reach
        bounds = {
            "the draws alone cover the errors, so the best noise is none (an infinite tau)": at_end[
                0
            ],
            "the draws do not vary, so their scale cannot be told": fit_scale & ~varies,
            "the draws' spread does not follow these errors, so the fit drops it, and with it any "
            "widening away from the data; a scale of 1 would keep that": at_end[1] & (point[1] < 0),
            "the draws vary far less than the errors; try a smaller batch_size": (
                at_end[1] & (point[1] > 0)
            ),
        }
        value = data.in_target_units(loss(point, data), objective)
        noise_scale = jnp.exp(point[0]) * data.unit**2 / noise_size
        return noise_scale, jnp.where(jnp.isnan(value), jnp.nan, jnp.exp(point[1])), value, bounds

    result: tuple[Array, Array, Array, Any] = jax.lax.map(one_output, data)
    return jax.tree.map(lambda leaf: leaf[0], result) if len(data.unit) == 1 else result

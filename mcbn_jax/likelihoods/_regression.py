"""Likelihoods for real values: a Gaussian around each draw's mean."""

import abc
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mcbn_jax._base import pytrees
from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import AnyArray, ArrayLike, Samples, Shape, Shapes
from mcbn_jax._checks.settings import per_output
from mcbn_jax._data.arrays import as_float
from mcbn_jax._data.targets import Masked, Targets, read_values
from mcbn_jax._math import densities
from mcbn_jax._math.moments import Moments, Total, Valid, as_vectors, outer
from mcbn_jax.likelihoods._protocol import ONE, Likelihood
from mcbn_jax.predictions import RegressionPrediction


class Components(NamedTuple):
    """Each draw's Gaussian. The noise variance may lack the axes along which it is constant."""

    means: Float[Array, "T N ..."]
    noise: Float[Array, "#T #N ..."]


class _Summary(NamedTuple):
    """The moments of the draws' means, and the sum of their noise unless that is constant."""

    means: Moments
    noise: Total

    def merge(self, other: Self) -> Self:
        return type(self)(self.means.merge(other.means), self.noise.merge(other.noise))


class Regression(Likelihood[RegressionPrediction]):
    """`var = variance_scale * Var_t[mean_t] + E_t[noise_t]`. Subclasses say what the noise is."""

    variance_scale: AnyArray

    @abc.abstractmethod
    def _components(self, samples: Samples) -> Components: ...

    def _constant_noise(self, shape: Shape) -> Array | None:
        """The noise variance for outputs of `shape`, if it is the same in every draw."""
        return None

    def _scale(self, shape: Shape) -> Array:
        return per_output(self.variance_scale, "variance_scale", shape)

    def _reduce(self, samples: Samples, valid: Valid, full_cov: bool) -> _Summary:
        means, noise = self._components(samples)
        varying_noise = noise if self._constant_noise(means.shape[1:]) is None else None
        return _Summary(Moments.of(means, valid, full_cov), Total.of(varying_noise, valid))

    def _finish(self, summary: _Summary, num_draws: int) -> RegressionPrediction:
        mean = summary.means.mean
        scale = self._scale(mean.shape)
        constant = self._constant_noise(mean.shape)
        if constant is None:
            noise = summary.noise.value / num_draws
        else:
            noise = jnp.broadcast_to(constant, mean.shape)
        cov = None
        if summary.means.products is not None:
            cov = outer(densities.safe_sqrt(scale)) * summary.means.products / num_draws
            diagonal = jnp.broadcast_to(jnp.eye(cov.shape[-1], dtype=bool), cov.shape)
            cov += jnp.where(diagonal, as_vectors(noise)[..., None], 0)
        return RegressionPrediction(mean, scale * summary.means.var, noise, cov)

    def _influence(self, samples: Samples, prediction: RegressionPrediction) -> dict[str, Array]:
        means, noise = self._components(samples)
        mean = means - prediction.mean[None]
        epistemic = self._scale(means.shape[1:])[None] * mean**2 - prediction.epistemic_var[None]
        var = epistemic + (noise - prediction.aleatoric_var[None])
        std = var / (2 * jnp.where(prediction.std == 0, 1, prediction.std))[None]
        return {"mean": mean, "epistemic_var": epistemic, "std": std}

    def _mixture_log_probs(self, samples: Samples, y: ArrayLike, where: ArrayLike | None) -> Masked:
        shape = jax.tree.leaves(samples)[0].shape[1:]
        return self._mixture_density(samples, read_values(y, shape, where))

    @jit()
    def _mixture_density(self, samples: Samples, targets: Targets) -> Masked:
        means, noise = self._components(samples)
        y, mask = targets.as_values(means.shape[1:])
        means = jnp.where(mask[None], means, 0)
        noise = jnp.where(mask[None], noise, 1)
        mean = Moments.of(means, None).mean
        widened = densities.safe_sqrt(self._scale(mean.shape))[None] * (means - mean[None])
        return Masked(densities.mixture_log_density((y - mean)[None] - widened, noise), mask)


@pytrees.register
@dataclass(frozen=True, repr=False)
class Gaussian(Regression):
    """Regression with constant noise: `var = variance_scale * Var_t[f_t] + 1 / tau`.

    Attributes:
        tau: The precision of the noise, in units of 1/y². `Gaussian(inf)` is no noise.
        variance_scale: Widens the draws about their mean: draw t becomes
            `mean + sqrt(variance_scale) * (f_t - mean)`. The paper's method has 1.

    Each is a scalar or one value per output. `tau.fit` chooses both.

    Examples:
        >>> mcbn.Gaussian(tau=4.0)
        Gaussian(tau=4, variance_scale=1)
    """

    tau: AnyArray
    variance_scale: AnyArray = ONE

    if TYPE_CHECKING:

        def __init__(self, tau: ArrayLike, variance_scale: ArrayLike = 1.0) -> None: ...

    def __post_init__(self) -> None:
        self._settle("tau", per_output=True, infinite=True)
        self._settle("variance_scale", per_output=True, zero=True)

    def _constant_noise(self, shape: Shape) -> Array:
        return 1 / per_output(self.tau, "tau", shape)

    def _components(self, samples: Samples) -> Components:
        means = self._read(samples)
        return Components(means, self._constant_noise(means.shape[1:])[None])


@pytrees.register
@dataclass(frozen=True, repr=False)
class Heteroscedastic(Regression):
    """Regression where the model returns `(mean, variance)`.

    `var = variance_scale * Var_t[mean_t] + noise_scale * E_t[variance_t]`

    Attributes:
        variance_scale: Widens the drawn means about their average.
        noise_scale: Multiplies the variance that the model predicts.

    Each is a scalar or one value per output. `calibration.fit_scales` chooses both.
    """

    variance_scale: AnyArray = ONE
    noise_scale: AnyArray = ONE

    if TYPE_CHECKING:

        def __init__(
            self, variance_scale: ArrayLike = 1.0, noise_scale: ArrayLike = 1.0
        ) -> None: ...

    def __post_init__(self) -> None:
        self._settle("variance_scale", per_output=True, zero=True)
        self._settle("noise_scale", per_output=True, zero=True)

    def _read(self, samples: Samples) -> tuple[Array, Array]:
        if not isinstance(samples, tuple | list) or len(samples) != 2:
            raise TypeError(
                "Heteroscedastic needs a model that returns (mean, variance). For a single array "
                "of outputs use Gaussian(tau)."
            )
        mean, variance = (as_float(part, "samples") for part in samples)
        if mean.shape != variance.shape:
            raise ValueError(
                f"Heteroscedastic needs a mean and a variance of one shape, but got {mean.shape} "
                f"and {variance.shape}. Broadcast the variance in the model's call."
            )
        return mean, variance

    def _components(self, samples: Samples) -> Components:
        """A negative variance becomes NaN, which `_check_prediction` finds."""
        means, variance = self._read(samples)
        scale = per_output(self.noise_scale, "noise_scale", means.shape[1:])
        return Components(means, scale[None] * jnp.where(variance < 0, jnp.nan, variance))

    def _check_model(self, shapes: Shapes, activation: str | None) -> None:
        """`_read` refuses all but a pair."""

    def _check_prediction(self, prediction: RegressionPrediction) -> None:
        if not is_concrete(prediction):
            return
        if np.any(np.isnan(prediction.aleatoric_var) & np.isfinite(prediction.mean)):
            raise ValueError(
                "Heteroscedastic needs (mean, variance), but a variance is negative or NaN. If the "
                "model returns a log-variance, exponentiate it in the model's call."
            )

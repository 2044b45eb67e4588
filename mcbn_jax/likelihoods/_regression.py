"""Likelihoods for real values: a Gaussian around each draw's mean."""

import abc
from typing import TYPE_CHECKING, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import AnyArray, ArrayLike, Outputs, Samples, Shape, Shapes
from mcbn_jax._checks.settings import per_output
from mcbn_jax._data.arrays import as_float
from mcbn_jax._data.targets import Masked, Targets, read_values
from mcbn_jax._math import densities
from mcbn_jax._math.moments import Moments, as_vectors, outer
from mcbn_jax.likelihoods._correlated import Correlated
from mcbn_jax.likelihoods._protocol import ONE, Likelihood, not_one_array, settle
from mcbn_jax.likelihoods._reducers import JointSpread, Mean, MeanAndVariance, Spread
from mcbn_jax.predictions import RegressionPrediction


class Components(NamedTuple):
    """Each draw's Gaussian. The noise variance may lack the axes along which it is constant."""

    means: Float[Array, "T N ..."]
    noise: Float[Array, "#T #N ..."]


def as_one_draw(outputs: Outputs) -> Samples:
    return jax.tree.map(lambda leaf: leaf[None], outputs)


class Regression(Correlated, Likelihood[RegressionPrediction]):
    """`var = variance_scale * Var_t[mean_t] + E_t[noise_t]`. Subclasses say what the noise is."""

    if TYPE_CHECKING:  # Each subclass has this field, in its own position.

        @property
        def variance_scale(self) -> AnyArray: ...

    @abc.abstractmethod
    def _components(self, samples: Samples) -> Components: ...

    def _constant_noise(self, shape: Shape) -> Array | None:
        """The noise variance for outputs of `shape`, if it is the same in every draw."""
        return None

    def _scale(self, shape: Shape) -> Array:
        return per_output(self.variance_scale, "variance_scale", shape)

    def reduce(self, outputs: Outputs) -> tuple[MeanAndVariance, Mean | None]:
        """Asks for the spread of the draws' means, and for the mean of their noise.

        Args:
            outputs: What the model returns under one draw.

        Returns:
            A reducer of the means, and one of the noise variance, or None if that is constant.
        """
        means, noise = self._components(as_one_draw(self._read(outputs)))
        is_constant = self._constant_noise(means.shape[1:]) is not None
        return MeanAndVariance(means[0]), None if is_constant else Mean(noise[0])

    def finish(self, reduced: tuple[Spread | JointSpread, Array | None]) -> RegressionPrediction:
        """Adds the noise to the draws' variance.

        Args:
            reduced: The results of the pair that `reduce` returned.

        Returns:
            A Gaussian for each output.
        """
        means, noise = reduced
        shape = means.mean.shape
        scale = self._scale(shape)
        if noise is None:
            noise = jnp.broadcast_to(cast(Array, self._constant_noise(shape)), shape)
        cov = None
        if isinstance(means, JointSpread):
            cov = outer(densities.safe_sqrt(scale)) * means.cov
            diagonal = jnp.broadcast_to(jnp.eye(cov.shape[-1], dtype=bool), cov.shape)
            cov += jnp.where(diagonal, as_vectors(noise)[..., None], 0)
        return self._correlate(RegressionPrediction(means.mean, scale * means.var, noise, cov))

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


class Gaussian(Regression):
    """Regression with constant noise: `var = variance_scale * Var_t[f_t] + 1 / tau`.

    Attributes:
        tau: The precision of the noise, in units of 1/y². `Gaussian(inf)` is no noise.
        variance_scale: Widens the draws about their mean: draw t becomes
            `mean + sqrt(variance_scale) * (f_t - mean)`. The paper's method has 1.
        correlation: That of the noise between D outputs, [D, D], which `full_cov=True` includes.
            The paper's method has none.
        correlated_share: The share of the draws' variance that takes that correlation too, in place
            of their own. It is fitted above 0 only where the errors contradict theirs.

    The first two are each a scalar or one value per output. `tau.fit` chooses them all.

    Examples:
        >>> mcbn.Gaussian(tau=4.0)
        Gaussian(tau=4, variance_scale=1)
    """

    tau: AnyArray
    variance_scale: AnyArray = ONE

    if TYPE_CHECKING:

        def __init__(
            self,
            tau: ArrayLike,
            variance_scale: ArrayLike = 1.0,
            *,
            correlation: ArrayLike | None = None,
            correlated_share: ArrayLike | None = None,
        ) -> None: ...

    def __post_init__(self) -> None:
        settle(self, "tau", per_output=True, infinite=True)
        settle(self, "variance_scale", per_output=True, zero=True)
        self._settle_correlation()

    def _read(self, samples: Samples) -> Array:
        if isinstance(samples, tuple | dict):
            raise not_one_array(self, samples)
        return as_float(samples, "samples")

    def _check_model(self, shapes: Shapes, activation: str | None) -> None:
        if not hasattr(shapes, "dtype"):
            raise not_one_array(self, shapes)

    def _constant_noise(self, shape: Shape) -> Array:
        return 1 / per_output(self.tau, "tau", shape)

    def _components(self, samples: Samples) -> Components:
        means = self._read(samples)
        return Components(means, self._constant_noise(means.shape[1:])[None])


class Heteroscedastic(Regression):
    """Regression where the model returns `(mean, variance)`.

    `var = variance_scale * Var_t[mean_t] + noise_scale * E_t[variance_t]`

    Attributes:
        variance_scale: Widens the drawn means about their average.
        noise_scale: Multiplies the variance that the model predicts.
        correlation: As in `Gaussian`.
        correlated_share: As in `Gaussian`.

    The scales are each a scalar or one value per output. `calibration.fit_scales` chooses them all.
    """

    variance_scale: AnyArray = ONE
    noise_scale: AnyArray = ONE

    if TYPE_CHECKING:

        def __init__(
            self,
            variance_scale: ArrayLike = 1.0,
            noise_scale: ArrayLike = 1.0,
            *,
            correlation: ArrayLike | None = None,
            correlated_share: ArrayLike | None = None,
        ) -> None: ...

    def __post_init__(self) -> None:
        settle(self, "variance_scale", per_output=True, zero=True)
        settle(self, "noise_scale", per_output=True, zero=True)
        self._settle_correlation()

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

    def _check_prediction(self, prediction: RegressionPrediction) -> None:
        if not is_concrete(prediction):
            return
        if np.any(np.isnan(prediction.aleatoric_var) & np.isfinite(prediction.mean)):
            raise ValueError(
                "Heteroscedastic needs (mean, variance), but a variance is negative or NaN. If the "
                "model returns a log-variance, exponentiate it in the model's call."
            )

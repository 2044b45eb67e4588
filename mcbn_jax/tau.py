"""The noise precision τ of regression, chosen on validation data."""

from typing import Literal, overload

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import with_values
from mcbn_jax._base.types import AnyArray, ArrayLike, Samples
from mcbn_jax._checks.limits import MAX_GRID_POINTS
from mcbn_jax._checks.settings import as_count, as_positive, per_output
from mcbn_jax._data.arrays import as_array
from mcbn_jax._fitting import FitInfo, report, variances
from mcbn_jax._fitting.correlation import with_correlation
from mcbn_jax.likelihoods import Gaussian

__all__ = ["FitInfo", "fit", "score"]


@overload
def fit(
    samples: Samples,
    y: ArrayLike,
    *,
    objective: str = ...,
    fit_scale: bool = ...,
    correlated: bool = ...,
    where: ArrayLike | None = ...,
    full_output: Literal[False] = ...,
) -> Gaussian: ...
@overload
def fit(
    samples: Samples,
    y: ArrayLike,
    *,
    objective: str = ...,
    fit_scale: bool = ...,
    correlated: bool = ...,
    where: ArrayLike | None = ...,
    full_output: Literal[True],
) -> tuple[Gaussian, FitInfo]: ...
@overload
def fit(
    samples: Samples,
    y: ArrayLike,
    *,
    objective: str = ...,
    fit_scale: bool = ...,
    correlated: bool = ...,
    where: ArrayLike | None = ...,
    full_output: bool,
) -> Gaussian | tuple[Gaussian, FitInfo]: ...
def fit(
    samples: Samples,
    y: ArrayLike,
    *,
    objective: str = "nll",
    fit_scale: bool = True,
    correlated: bool = False,
    where: ArrayLike | None = None,
    full_output: bool = False,
) -> Gaussian | tuple[Gaussian, FitInfo]:
    """Fits `var = variance_scale * Var_t[samples] + 1 / tau` to held-out targets, for each output.

    The result does not depend on the targets' units. It is always finite: `1 / tau` stays within
    a factor of 1e8 of the squared mean absolute error, and the scale within 1e4 of 1. Reaching a
    bound raises a warning, or under `jit` shows in `info.at_bound`. In float32, errors of a size
    outside 2e-19 to 5e18 are refused, or under `jit` give NaN. An eager call warns of a few rows
    whose errors outweigh all others, and names them.

    Args:
        samples: Outputs of shape [T, N, ...], from `sample_outputs` on rows not trained on.
        y: Their targets.
        objective: `"nll"` or `"crps"` of one Gaussian, or `"mixture"`, the negative log-likelihood
            of the mixture over the draws. Fit by the score that you care about.
        fit_scale: Whether to fit the variance scale too. The paper does not, and uses CRPS.
        correlated: Whether to fit the noise's correlation between the outputs too, for
            `full_cov=True`. It is shrunk as far as the rows are few, and changes no variance.
        where: Which targets to use, with the shape of `y` or of its leading axes.
        full_output: Whether to return `(likelihood, FitInfo)`.

    Returns:
        A `Gaussian`, with scalars for one output and a value for each of several. With
        `full_output`, also its `FitInfo`.

    Examples:
        >>> samples = jnp.array([[-1.0, -1.0], [1.0, 1.0]])  # Variance 1, squared errors 5.
        >>> mcbn.tau.fit(samples, jnp.array([5**0.5, -(5**0.5)]), fit_scale=False)
        Gaussian(tau=0.25, variance_scale=1)
    """
    unfitted = Gaussian(1.0)
    data = variances.residuals(samples, y, unfitted, objective, where)
    best = variances.fit(data, objective, bool(fit_scale))
    fitted = with_values(unfitted, tau=best.inverse_noise_scale, variance_scale=best.variance_scale)
    if correlated:
        fitted = with_correlation(fitted, samples, y, where)
    return report(fitted, best.loss, best.bounds, full_output)


def score(
    samples: Samples,
    y: ArrayLike,
    taus: ArrayLike,
    *,
    objective: str = "nll",
    variance_scale: ArrayLike = 1.0,
    where: ArrayLike | None = None,
) -> Float[Array, "K ..."]:
    """The objective of `fit` at each of K values of τ, for plotting. Lower is better.

    Args:
        samples: As in `fit`.
        y: As in `fit`.
        taus: The K values.
        objective: As in `fit`.
        variance_scale: The factor on the draws' variance: a scalar, or one for each output.
        where: As in `fit`.

    Returns:
        Shape [K] for one output, and [K, D] for several.

    Examples:
        >>> [f"{s:.3f}" for s in mcbn.tau.score([[0.0]], [0.0], [1.0, 4.0], objective="crps")]
        ['0.234', '0.117']
    """
    data = variances.residuals(samples, y, Gaussian(1.0), objective, where)
    taus = as_array(taus, "taus")
    as_count(taus.size, "The number of values in taus", 0, maximum=MAX_GRID_POINTS)
    taus = as_positive(taus, "taus", infinite=True)
    if taus.ndim != 1:
        raise ValueError(f"taus must be a 1-D range of values, but has shape {taus.shape}.")
    scale = as_positive(variance_scale, "variance_scale", zero=True)
    return _scores(data, taus, scale, objective)


@jit(3)
def _scores(data: variances.Residuals, taus: AnyArray, scale: AnyArray, objective: str) -> Array:
    def one(data: variances.Residuals, scale: Array, tau: Array) -> Array:
        loss = data.loss(1 / (tau * data.unit**2), scale, objective)
        return data.in_target_units(loss, objective)

    num_outputs = len(data.unit)
    scale = per_output(scale, "variance_scale", (1, num_outputs))[0]
    scales = jnp.broadcast_to(scale, num_outputs)
    scores: Array = jax.lax.map(lambda tau: jax.vmap(one, (0, 0, None))(data, scales, tau), taus)
    return scores[:, 0] if num_outputs == 1 else scores

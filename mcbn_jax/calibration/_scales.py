"""The two scales of a model that predicts its own noise."""

from typing import Literal, overload

from mcbn_jax._base.pytrees import with_values
from mcbn_jax._base.types import ArrayLike, Samples
from mcbn_jax._fitting import FitInfo, report, variances
from mcbn_jax._fitting.correlation import with_correlation
from mcbn_jax.likelihoods import Heteroscedastic


@overload
def fit_scales(
    samples: Samples,
    y: ArrayLike,
    *,
    objective: str = ...,
    correlated: bool = ...,
    where: ArrayLike | None = ...,
    full_output: Literal[False] = ...,
) -> Heteroscedastic: ...
@overload
def fit_scales(
    samples: Samples,
    y: ArrayLike,
    *,
    objective: str = ...,
    correlated: bool = ...,
    where: ArrayLike | None = ...,
    full_output: Literal[True],
) -> tuple[Heteroscedastic, FitInfo]: ...
@overload
def fit_scales(
    samples: Samples,
    y: ArrayLike,
    *,
    objective: str = ...,
    correlated: bool = ...,
    where: ArrayLike | None = ...,
    full_output: bool,
) -> Heteroscedastic | tuple[Heteroscedastic, FitInfo]: ...
def fit_scales(
    samples: Samples,
    y: ArrayLike,
    *,
    objective: str = "nll",
    correlated: bool = False,
    where: ArrayLike | None = None,
    full_output: bool = False,
) -> Heteroscedastic | tuple[Heteroscedastic, FitInfo]:
    """Fits both scales of `Heteroscedastic` to held-out targets, for each output.

    Args:
        samples: The pair `(means, variances)` from `sample_outputs`, on rows not trained on.
        y: Their targets.
        objective: As in `tau.fit`.
        correlated: As in `tau.fit`.
        where: As in `tau.fit`.
        full_output: As in `tau.fit`.

    Returns:
        The fitted likelihood, or with `full_output` the pair `(likelihood, FitInfo)`.
    """
    unfitted = Heteroscedastic()
    data = variances.residuals(samples, y, unfitted, objective, where)
    best = variances.fit(data, objective, True)
    fitted = with_values(unfitted, variance_scale=best.variance_scale, noise_scale=best.noise_scale)
    if correlated:
        fitted = with_correlation(fitted, samples, y, where)
    return report(fitted, best.loss, best.bounds, full_output)

"""The two scales of a model that predicts its own noise."""

from typing import Any

from mcbn_jax._fitting import report, unchecked, variances
from mcbn_jax.likelihoods import Heteroscedastic


def fit_scales(
    samples: Any, y: Any, *, objective: str = "nll", where: Any = None, full_output: bool = False
) -> Any:
    """Fits both scales of `Heteroscedastic`, for each output.

    `samples` is the pair `(means, variances)` from `sample_outputs`. All else is as in `tau.fit`.
    """
    data = variances.residuals(samples, y, Heteroscedastic(), objective, where)
    noise, scale, loss, bounds = variances.fit(data, objective, True)
    return report(unchecked(Heteroscedastic(), scale, noise), loss, bounds, full_output)

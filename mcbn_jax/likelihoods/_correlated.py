"""What every regression likelihood knows of the correlation between its outputs."""

from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np

from mcbn_jax._base import pytrees
from mcbn_jax._base.types import AnyArray
from mcbn_jax._data.arrays import as_float
from mcbn_jax._math.densities import safe_sqrt
from mcbn_jax._math.moments import outer
from mcbn_jax.predictions import RegressionPrediction


@pytrees.register
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Correlated:
    """`Gaussian` describes these fields."""

    correlation: AnyArray | None = field(default=None, metadata={"optional": True})
    correlated_share: AnyArray | None = field(default=None, metadata={"optional": True})

    def _settle_correlation(self) -> None:
        if self.correlation is not None:
            object.__setattr__(self, "correlation", _as_correlation(self.correlation))
        if self.correlated_share is not None:
            object.__setattr__(self, "correlated_share", _as_share(self.correlated_share))

    def _correlate(self, prediction: RegressionPrediction) -> RegressionPrediction:
        """For a prediction in whose `cov`, if it has one, the noise is on the diagonal alone."""
        if self.correlation is None or prediction.cov is None:
            return prediction
        shape = prediction.cov.shape
        if len(self.correlation) != shape[-1]:
            raise ValueError(
                f"correlation is for {len(self.correlation)} outputs, but the model has "
                f"{shape[-1]}. Use the likelihood with the network that it was fitted for."
            )
        share = 0 if self.correlated_share is None else self.correlated_share
        std = safe_sqrt(prediction.aleatoric_var + share * prediction.epistemic_var)
        between = jnp.broadcast_to(self.correlation, shape) * outer(std)
        diagonal = jnp.broadcast_to(jnp.eye(shape[-1], dtype=bool), shape)
        cov = jnp.where(diagonal, prediction.cov, (1 - share) * prediction.cov + between)
        return pytrees.with_values(prediction, cov=cov)


def _as_correlation(value: AnyArray) -> AnyArray:
    matrix = as_float(value, "correlation")
    is_valid = matrix.ndim == 2 and len(matrix) == len(matrix.T)
    if is_valid and pytrees.is_concrete(matrix):
        host = np.asarray(matrix, np.float64)
        is_valid = np.allclose(host, host.T, atol=1e-5) and np.allclose(host.diagonal(), 1, 0, 1e-4)
        is_valid = is_valid and np.linalg.eigvalsh(host).min() > -1e-4
    if not is_valid:
        raise ValueError(
            "correlation must be a symmetric, positive semi-definite matrix with ones on its "
            "diagonal, such as np.corrcoef gives. Fit one with `correlated=True`."
        )
    return matrix


def _as_share(value: AnyArray) -> AnyArray:
    share = as_float(value, "correlated_share")
    if share.ndim or (pytrees.is_concrete(share) and not 0 <= np.asarray(share) <= 1):
        raise ValueError(f"correlated_share must be a number from 0 to 1, but got {value}.")
    return share

"""Fitting the correlation of the noise between outputs. It is an extension to the paper."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import is_concrete, unsharded, with_values
from mcbn_jax._base.types import ArrayLike, Samples, Scalar, Shape
from mcbn_jax._base.warn import warn
from mcbn_jax._checks.settings import as_count, num_outputs
from mcbn_jax._data.targets import Targets, read_values
from mcbn_jax._math.densities import safe_sqrt
from mcbn_jax.kernel._samples import unchecked_summary
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._correlated import Correlated
from mcbn_jax.likelihoods._protocol import as_samples
from mcbn_jax.predictions import RegressionPrediction

_Likelihood = TypeVar("_Likelihood", bound=Likelihood[Any])

_MAX_OUTPUTS = 2048
_FEWEST_PAIRS = 5
_LEAST_EIGENVALUE = 1e-3  # So that no combination of outputs is taken to be free of noise.
_MOST_EXPLAINED = 0.9  # Of the errors' variance in any direction, by the draws' own correlation.


def check_outputs(shape: Shape) -> None:
    """Refuses targets of this shape if their correlation cannot be fitted."""
    if len(shape) > 2 and shape[-1] == 1:
        raise ValueError(
            f"correlated=True relates the outputs of the last axis, and these have shape {shape}. "
            "Have the model return its steps in the last axis."
        )
    as_count(num_outputs(shape), "The number of correlated outputs", maximum=_MAX_OUTPUTS)


def with_correlation(
    likelihood: _Likelihood,
    samples: Samples,
    y: ArrayLike,
    where: ArrayLike | None,
    prediction: RegressionPrediction | None = None,
) -> _Likelihood:
    """The likelihood, with the correlation that its prediction of `y` lacks. One output has none.

    Args:
        likelihood: A fitted regression.
        samples: The outputs under each draw.
        y: The targets.
        where: Which of them to use.
        prediction: That of `y`, if it is not that of `samples`. Some rows will then do for those.
    """
    samples = as_samples(samples, likelihood)
    means = samples[0] if isinstance(samples, tuple) else samples
    shape = means.shape[1:] if prediction is None else prediction.mean.shape
    check_outputs(shape)
    if num_outputs(shape) == 1:
        return likelihood
    prediction = unchecked_summary(samples, likelihood) if prediction is None else prediction
    fitted, fewest = _fit(prediction, read_values(y, shape, where), means)
    if is_concrete(fewest) and jax.device_get(fewest) < _FEWEST_PAIRS:
        warn(
            f"Two outputs are labelled together in under {_FEWEST_PAIRS} rows, so their noise "
            "counts as uncorrelated, which may weaken the other correlations. Label more rows."
        )
    return with_values(likelihood, **vars(fitted))


@jit()
def _fit(
    prediction: RegressionPrediction, targets: Targets, means: Float[Array, "T n ... D"]
) -> tuple[Correlated, Scalar]:
    """What brings the prediction's mean correlation to its errors', and a pair's fewest rows."""
    prediction, means = unsharded((prediction, means))
    y, mask = targets.as_values(prediction.mean.shape)
    width = y.shape[-1]
    pairs = jnp.maximum(_products(mask.reshape(-1, width).astype(y.dtype)), 1)

    def in_stds(values: Array) -> Float[Array, "n D"]:
        return jnp.where(mask & (prediction.var > 0), values / prediction.std, 0).reshape(-1, width)

    def if_in_step(var: Array) -> Float[Array, "D D"]:
        """What this part of the variance adds to the correlation, if its own is 1."""
        return _products(in_stds(safe_sqrt(var))) / pairs

    of_draws = _correlation_of(means) * if_in_step(prediction.epistemic_var)
    wanted = _valid(_shrunk(in_stds(y - prediction.mean), pairs, towards=of_draws))
    # Draws that are scaled up to the errors' size may claim more, in some direction, than there is.
    root = jnp.linalg.cholesky(wanted)
    whitened = solve_triangular(root, solve_triangular(root, of_draws, lower=True).T, lower=True)
    explained = jnp.maximum(jnp.linalg.eigvalsh(whitened)[-1], _MOST_EXPLAINED)
    share = 1 - (_MOST_EXPLAINED / explained) ** 2
    of_noise = if_in_step(prediction.aleatoric_var + share * prediction.epistemic_var)
    needed = (wanted - (1 - share) * of_draws) / (of_noise + 1e-6)
    correlation = _valid(jnp.where(pairs < _FEWEST_PAIRS, 0, needed))
    return Correlated(correlation=correlation, correlated_share=share), pairs.min()


def _shrunk(
    errors: Float[Array, "n D"], pairs: Float[Array, "D D"], towards: Float[Array, "D D"]
) -> Float[Array, "D D"]:
    """The errors' correlation, shrunk as Schäfer and Strimmer (2005) do."""
    errors /= jnp.sqrt(jnp.diag(_products(errors) / pairs) + 1e-30)[None]
    observed, between = _products(errors) / pairs, ~jnp.eye(len(pairs), dtype=bool)
    # The sampling variance of a correlation r is that of the products, times (1 - r²)² / (1 + r²).
    of_products = (_products(errors**2) / pairs - observed**2) / pairs
    doubt = of_products * (1 - observed**2) ** 2 / (1 + observed**2) + 1 / pairs**2
    # Outputs that are seldom labelled together have little say, and are shrunk further.
    seen = pairs / pairs.max()
    gaps = (seen**2 * (observed - towards) ** 2).sum(where=between)
    shrinkage = (seen**2 * doubt).sum(where=between) / (gaps + 1e-30) / seen
    return jnp.where(
        pairs < _FEWEST_PAIRS, towards, observed + jnp.minimum(shrinkage, 1) * (towards - observed)
    )


def _valid(matrix: Float[Array, "D D"]) -> Float[Array, "D D"]:
    """A positive definite correlation that is near `matrix` off the diagonal."""
    bounded = jnp.fill_diagonal(jnp.clip(matrix, -1, 1), 1, inplace=False)
    values, vectors = jnp.linalg.eigh(bounded)
    roots = vectors * jnp.sqrt(jnp.maximum(values, _LEAST_EIGENVALUE))[None]
    return _products((roots / jnp.linalg.norm(roots, axis=1, keepdims=True)).T)


def _correlation_of(means: Float[Array, "T n ... D"]) -> Float[Array, "D D"]:
    """That of the draws, on average over the rows. One that is not finite counts as none."""
    deviations = means - means.mean(0, keepdims=True)
    scaled = jnp.nan_to_num(deviations / jnp.abs(deviations).max(0, keepdims=True))
    units = scaled / jnp.maximum(jnp.linalg.norm(scaled, axis=0, keepdims=True), 1)
    products = _products(units.reshape(-1, means.shape[-1]))
    size = jnp.sqrt(jnp.maximum(jnp.diag(products), 1))
    return products / jnp.outer(size, size)


def _products(columns: Float[Array, "n D"]) -> Float[Array, "D D"]:
    return jnp.matmul(columns.T, columns, precision="highest")

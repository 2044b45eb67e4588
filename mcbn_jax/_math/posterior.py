"""A Gaussian process over the draws, conditioned on training rows: the formulas for one output.

They take NumPy arrays while it is fitted, in float64, and JAX arrays when it predicts.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from mcbn_jax._base import pytrees
from mcbn_jax._base.types import AnyArray
from mcbn_jax._math.densities import namespace

NUM_KNOTS = 6
_MAX_COMPONENTS = 40
# These two are variances, against a typical one of 1.
_TINY = 1e-12
_NO_DIRECTION = 1e-6  # Below this spread, the direction of φ may be all rounding.


class Features(NamedTuple):
    """What the draws say of N elements, in units of `Posterior.unit`.

    Attributes:
        mean: The mean over the draws.
        phi: `(f_t - mean) / sqrt(T)`, rotated into `Posterior.basis`.
        head: The variance that the model predicts, or 1 if it predicts none.
    """

    mean: Float[AnyArray, " N"]
    phi: Float[AnyArray, "N T"]
    head: Float[AnyArray, " N"]

    @property
    def spread(self) -> Float[AnyArray, " N"]:
        """The variance over the draws."""
        return (self.phi**2).sum(1)

    def dot(self, weights: Float[AnyArray, " T"]) -> Float[AnyArray, " N"]:
        return _dot(self.phi, weights)

    def leverage(self, precisions: Float[AnyArray, " T"]) -> Float[AnyArray, " N"]:
        """`φᵀ A⁻¹ φ`, given the eigenvalues of A."""
        return _dot(self.phi**2, 1 / precisions)

    def noise_inputs(self, knots: Float[AnyArray, " K"]) -> Float[AnyArray, "N F"]:
        """The direction and the size of φ, a linear spline of the mean, and the model's noise."""
        xp = namespace(self.phi)
        spread = self.spread[:, None] + _NO_DIRECTION
        direction = self.phi[:, :_MAX_COMPONENTS] / xp.sqrt(spread)
        lower, upper = knots[None, :-1], knots[None, 1:]
        spline = xp.clip(self.mean[:, None], lower, upper) - lower
        log_head = xp.log(self.head[:, None] + _TINY)
        return xp.concatenate(
            [xp.ones_like(spread), direction, xp.log(spread), spline, log_head], 1
        )


def num_noise_inputs(num_draws: int) -> int:
    return min(num_draws, _MAX_COMPONENTS) + NUM_KNOTS + 2


def noise_function(
    inputs: Float[AnyArray, "N F"], weights: Float[AnyArray, " F"], limits: Float[AnyArray, " 2"]
) -> Float[AnyArray, " N"]:
    xp = namespace(inputs)
    return xp.exp(xp.clip(_dot(inputs, weights), limits[0], limits[1]))


class Predicted(NamedTuple):
    """What a fit says of N elements, in its unit. `shift` is added to the mean over the draws."""

    shift: Float[AnyArray, " N"]
    epistemic: Float[AnyArray, " N"]
    aleatoric: Float[AnyArray, " N"]


@pytrees.register
@dataclass(frozen=True, repr=False, eq=False)
class Posterior:
    """The fit of one output. docs/reference/method.md derives it.

    Attributes:
        is_conditioned: False if validation showed no gain. Only `plain_scales` then counts.
        unit: The typical spread of the draws. All else is in this unit.
        plain_scales: The plain fit's weights of the draws' variance, and of the noise.
        basis: The eigenvectors of ΦᵀΦ, as columns, the largest first.
        precisions: The eigenvalues of `A = ΦᵀΦ + k I`.
        weights: `A⁻¹ Φᵀ (y - mean)` in that basis, times the share of it that is applied.
        knots: Of the noise function's spline.
        noise_weights: Of the noise function's inputs.
        noise_limits: The least and the largest log of the noise function.
        scales: The weights of the leverage, the noise function, the model's noise, and 1.
        novelty_precisions: `precisions` with a small k, so that new directions count most.
        novelty_limits: Outside this range of novelty the guard sets in.
        novelty_scale: The variance that the guard asks for, for each unit of novelty.
        novelty_edge: Past this novelty it also asks for the draws' own variance.
    """

    is_conditioned: Bool[AnyArray, "..."]
    unit: Float[AnyArray, "..."]
    plain_scales: Float[AnyArray, "... 2"]
    basis: Float[AnyArray, "... T T"]
    precisions: Float[AnyArray, "... T"]
    weights: Float[AnyArray, "... T"]
    knots: Float[AnyArray, "... K"]
    noise_weights: Float[AnyArray, "... F"]
    noise_limits: Float[AnyArray, "... 2"]
    scales: Float[AnyArray, "... 4"]
    novelty_precisions: Float[AnyArray, "... T"]
    novelty_limits: Float[AnyArray, "... 2"]
    novelty_scale: Float[AnyArray, "..."]
    novelty_edge: Float[AnyArray, "..."]


def predict(fit: Posterior, features: Features) -> Predicted:
    """The conditioned prediction, or the plain one if the fit is not conditioned."""
    xp = namespace(features.phi)
    plain = Predicted(
        shift=xp.zeros_like(features.mean),
        epistemic=fit.plain_scales[0] * features.spread,
        aleatoric=fit.plain_scales[1] * features.head,
    )
    noise = noise_function(features.noise_inputs(fit.knots), fit.noise_weights, fit.noise_limits)
    aleatoric = fit.scales[1] * noise + fit.scales[2] * features.head + fit.scales[3]
    epistemic = fit.scales[0] * features.leverage(fit.precisions)
    epistemic += _widening(fit, features, epistemic + aleatoric, plain.epistemic + plain.aleatoric)
    conditioned = Predicted(features.dot(fit.weights), epistemic, aleatoric)
    pairs = zip(conditioned, plain, strict=True)
    return Predicted(*(xp.where(fit.is_conditioned, new, old) for new, old in pairs))


def _widening(fit: Posterior, features: Features, var: AnyArray, plain_var: AnyArray) -> AnyArray:
    """What the guard adds to `var` away from the data, where the noise function knows nothing.

    Novelty can also be too low: draws agree where a network saturates.
    """
    xp = namespace(var)
    novelty = features.leverage(fit.novelty_precisions) + _TINY
    excess = xp.maximum(fit.novelty_limits[0] / novelty, novelty / fit.novelty_limits[1])
    floor = xp.maximum(plain_var, fit.novelty_scale * novelty)
    floor = xp.maximum(floor, _ramp(novelty / fit.novelty_edge) * features.spread)
    return _ramp(excess) * xp.maximum(floor - var, 0)


def _ramp(ratio: AnyArray) -> AnyArray:
    """From 0 at a ratio of 1, to 1 at a ratio of 2."""
    return namespace(ratio).clip(ratio - 1, 0, 1)


def _dot(matrix: AnyArray, vector: AnyArray) -> AnyArray:
    if isinstance(matrix, np.ndarray):
        return matrix @ vector
    return jnp.matmul(matrix, vector, precision="highest")

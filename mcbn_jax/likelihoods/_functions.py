"""What `sample_functions` predicts with: a regression, and random sums of its draws."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from mcbn_jax._base.types import Outputs, PyTree, Samples, Shapes
from mcbn_jax._checks.settings import num_outputs
from mcbn_jax._math.densities import safe_sqrt
from mcbn_jax.likelihoods._conditioned import Conditioned
from mcbn_jax.likelihoods._protocol import Likelihood
from mcbn_jax.likelihoods._reducers import AllDraws
from mcbn_jax.predictions import RegressionPrediction


class Sampled(NamedTuple):
    """The functions' values, and the prediction whose mean and epistemic variance they have."""

    values: Float[Array, "N ... S"]
    prediction: RegressionPrediction


class Functions(Likelihood[Sampled]):
    """`weights` are standard normal, and all outputs share them, as they share the draws."""

    regression: Likelihood[RegressionPrediction]
    weights: Float[Array, "T S"]

    def _read(self, samples: Samples) -> Samples:
        return self.regression._read(samples)

    def _check_model(self, shapes: Shapes, activation: str | None) -> None:
        self.regression._check_model(shapes, activation)

    def _check_prediction(self, prediction: Sampled) -> None:
        self.regression._check_prediction(prediction.prediction)

    def reduce(self, outputs: Outputs) -> tuple[AllDraws, PyTree]:
        outputs = self._read(outputs)
        means = outputs[0] if isinstance(outputs, tuple) else outputs
        return AllDraws(means), self.regression.reduce(outputs)

    def finish(self, reduced: tuple[Float[Array, "N ... T"], PyTree]) -> Sampled:
        """The draws give each function's shape, and the prediction its size."""
        means, prediction = reduced[0], self.regression.finish(reduced[1])
        shape = prediction.mean.shape
        shifted = (means - means[..., :1]).reshape(-1, num_outputs(shape), len(self.weights))
        directions = shifted - shifted.mean(-1, keepdims=True)
        if isinstance(self.regression, Conditioned):
            directions = self.regression._narrowed(directions)
        size = safe_sqrt((directions**2).sum(-1, keepdims=True))
        sums = jnp.matmul(
            directions / jnp.where(size == 0, 1, size), self.weights, precision="highest"
        )
        # Where the draws agree, a guard may still ask for a variance.
        standard = jnp.where(size == 0, self.weights[None, :1], sums).reshape(
            *shape, sums.shape[-1]
        )
        std = safe_sqrt(prediction.epistemic_var)
        return Sampled(prediction.mean[..., None] + std[..., None] * standard, prediction)

"""Predictive distributions. Both are immutable pytrees."""

from dataclasses import dataclass
from typing import TypeAlias

import jax.numpy as jnp
from jax.scipy.special import ndtri
from jaxtyping import Array, Float, Int

from mcbn_jax._base import pytrees
from mcbn_jax._base.display import table
from mcbn_jax._base.types import ArrayLike
from mcbn_jax._checks.settings import check_level
from mcbn_jax._checks.targets import as_labels, as_values, pick
from mcbn_jax._math import densities


@pytrees.register
@dataclass(frozen=True)
class RegressionPrediction:
    """A Gaussian for each output. Everything but `cov` has the shape of the model's outputs.

    Attributes:
        mean: The mean over the draws.
        epistemic_var: The variance over the draws, after `variance_scale`.
        aleatoric_var: The variance of the noise.
        cov: With `full_cov=True`, the covariance between outputs, whose diagonal is `var`.
    """

    mean: Float[Array, "N ..."]
    epistemic_var: Float[Array, "N ..."]
    aleatoric_var: Float[Array, "N ..."]
    cov: Float[Array, "N ... D D"] | None = None

    @property
    def var(self) -> Float[Array, "N ..."]:
        """The predictive variance, `epistemic_var + aleatoric_var`."""
        return self.epistemic_var + self.aleatoric_var

    @property
    def std(self) -> Float[Array, "N ..."]:
        """The predictive standard deviation."""
        return densities.safe_sqrt(self.var)

    def interval(self, level: float) -> tuple[Float[Array, "N ..."], Float[Array, "N ..."]]:
        """The central interval `(low, high)` that holds `level` of the probability."""
        check_level(level)
        half_width = -ndtri((1 - level) / 2) * self.std
        return self.mean - half_width, self.mean + half_width

    def log_prob(self, y: ArrayLike) -> Float[Array, "N ..."]:
        """The log density of each target, output by output."""
        y, _ = as_values(y, self.mean.shape, maskable=False)
        return densities.normal_log_density(y - self.mean, self.var)

    def __repr__(self) -> str:
        return table(self, ("mean", "std", "epistemic_var", "aleatoric_var", "cov"))


@pytrees.register
@dataclass(frozen=True)
class ClassificationPrediction:
    """Probabilities averaged over the draws. Entropies are in nats.

    For `Categorical`, labels, entropies and `log_prob` drop the class axis. For `Bernoulli`
    everything has the shape of the model's outputs.

    Attributes:
        log_probs: The log of `probs`, accurate where they underflow.
        expected_entropy: The mean of the draws' entropies: the aleatoric uncertainty.
        log_complement: For `Bernoulli`, the log of `1 - probs`. None for `Categorical`.
    """

    log_probs: Float[Array, "N ..."]
    expected_entropy: Float[Array, "N ..."]
    log_complement: Float[Array, "N ..."] | None = None

    @property
    def _by_class(self) -> Float[Array, "N ... C"]:
        """Log probabilities with a class axis, which is of size 2 for `Bernoulli`."""
        if self.log_complement is None:
            return self.log_probs
        return jnp.stack([self.log_complement, self.log_probs], axis=-1)

    @property
    def probs(self) -> Float[Array, "N ..."]:
        """The probability of each class, or of each label being 1."""
        return jnp.exp(self.log_probs)

    @property
    def labels(self) -> Int[Array, "N ..."]:
        """The most probable label, or -1 where the probabilities are NaN."""
        by_class = self._by_class
        return jnp.where(jnp.isnan(by_class).any(-1), -1, by_class.argmax(-1))

    @property
    def entropy(self) -> Float[Array, "N ..."]:
        """The entropy of `probs`: the total uncertainty."""
        return densities.entropy(self._by_class)

    @property
    def mutual_information(self) -> Float[Array, "N ..."]:
        """`entropy - expected_entropy`: the epistemic uncertainty."""
        return jnp.maximum(self.entropy - self.expected_entropy, 0)

    def log_prob(self, y: ArrayLike) -> Float[Array, "N ..."]:
        """The log probability of each label."""
        by_class = self._by_class
        labels, _ = as_labels(y, by_class.shape[:-1], by_class.shape[-1], maskable=False)
        return pick(by_class, labels)

    def __repr__(self) -> str:
        return table(self, ("labels", "probs", "entropy", "mutual_information"))


Prediction: TypeAlias = RegressionPrediction | ClassificationPrediction

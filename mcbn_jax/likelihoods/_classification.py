"""Likelihoods for labels: the draws' probabilities, averaged."""

import abc
import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mcbn_jax._base import pytrees
from mcbn_jax._base.pytrees import unsharded
from mcbn_jax._base.types import AnyArray, ArrayLike, Samples, Shapes
from mcbn_jax._checks.errors import ModelError
from mcbn_jax._checks.targets import Masked, as_labels, pick
from mcbn_jax._math import densities
from mcbn_jax._math.moments import LogTotal, Total, Valid
from mcbn_jax.likelihoods._protocol import ONE, Likelihood
from mcbn_jax.predictions import ClassificationPrediction

_MAX_PROBABILITY = 1.001  # With rounding.
_SUM_TOLERANCE = 0.01  # How far from 1 the sum of rounded probabilities can be.
_ENOUGH_TO_SUSPECT = 100  # Fewer logits may well all lie in [0, 1].
_CALLER = 5  # The user's frame, seen from `_refuse_probabilities`.


class _Summary(NamedTuple):
    """The sums over the draws of their probabilities and of their entropies."""

    probs: LogTotal
    entropy: Total

    def merge(self, other: Self) -> Self:
        return type(self)(self.probs.merge(other.probs), self.entropy.merge(other.entropy))


def tempered(logits: Float[Array, "... C"], temperature: AnyArray) -> Float[Array, "... C"]:
    """The log-softmax of logits whose largest is 0, with a finite gradient where one is -inf."""
    impossible = jnp.isneginf(logits)
    scaled = jnp.where(impossible, -jnp.inf, jnp.where(impossible, 0, logits) / temperature)
    return scaled - jnp.log(jnp.exp(scaled).sum(-1, keepdims=True))


@dataclass(frozen=True, repr=False)
class Classification(Likelihood[ClassificationPrediction]):
    """`probs = E_t[softmax(logits_t / temperature)]`. Subclasses say where the classes are."""

    temperature: AnyArray = ONE
    from_logits: bool = field(default=True, kw_only=True, metadata={"static": True})

    if TYPE_CHECKING:

        def __init__(self, temperature: ArrayLike = 1.0, *, from_logits: bool = True) -> None: ...

    def __post_init__(self) -> None:
        self._settle("temperature", per_output=False)

    @abc.abstractmethod
    def _by_class(self, samples: Array) -> Float[Array, "T N ... C"]:
        """The model's logits or probabilities, with the classes on a last axis."""

    @abc.abstractmethod
    def _prediction(
        self, log_probs: Float[Array, "N ... C"], expected_entropy: Float[Array, "N ..."]
    ) -> ClassificationPrediction: ...

    @abc.abstractmethod
    def _refuse_probabilities(self, samples: np.ndarray) -> None:
        """Judges supposed logits that all lie in [0, 1]."""

    def _reported(self, by_class: Float[Array, "... C"]) -> Array:
        """The part of an array over the classes that `probs` reports."""
        return by_class

    def _logits(self, samples: Samples) -> Float[Array, "T N ... C"]:
        """Logits whose largest is 0, before temperature."""
        logits = self._by_class(self._read(samples))
        if not self.from_logits:
            # A saturated softmax has lost its logits; the floor keeps scores and fits finite.
            tiny = jnp.finfo(logits.dtype).tiny
            probs = jnp.where(logits > _MAX_PROBABILITY, jnp.nan, logits)
            logits = jnp.log(jnp.where((probs >= 0) & (probs < tiny), tiny, probs))
        top = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
        return jnp.where(jnp.isposinf(logits), 0, logits - top)

    def _log_probs(self, samples: Samples) -> Float[Array, "T N ... C"]:
        return tempered(self._logits(samples), self.temperature)

    def _reduce(self, samples: Samples, valid: Valid, full_cov: bool) -> _Summary:
        if full_cov:
            raise ValueError("full_cov is for regression. Leave it out for a classifier.")
        log_probs = self._log_probs(samples)
        entropy = densities.entropy(log_probs)
        return _Summary(LogTotal.of(log_probs, valid), Total.of(entropy, valid))

    def _finish(self, summary: _Summary, num_draws: int) -> ClassificationPrediction:
        log_probs = summary.probs.log_mean(num_draws)
        return self._prediction(log_probs, summary.entropy.value / num_draws)

    def _influence(
        self, samples: Samples, prediction: ClassificationPrediction
    ) -> dict[str, Array]:
        logs = self._log_probs(samples)
        mean_logs = prediction._by_class[None]
        probs = jnp.exp(logs) - jnp.exp(mean_logs)
        entropy = -(probs * jnp.where(jnp.isneginf(mean_logs), 0, mean_logs)).sum(-1)
        expected = densities.entropy(logs) - prediction.expected_entropy[None]
        return {
            "probs": self._reported(probs),
            "entropy": entropy,
            "mutual_information": entropy - expected,
        }

    def _mixture_log_probs(self, samples: Samples, y: ArrayLike, where: ArrayLike | None) -> Masked:
        log_probs = _mean_log_probs(self, samples)
        labels, mask = as_labels(y, log_probs.shape[:-1], log_probs.shape[-1], where)
        return Masked(pick(log_probs, labels), mask)

    def _check_model(self, shapes: Shapes, activation: str | None) -> None:
        super()._check_model(shapes, activation)
        if self.from_logits and activation:
            raise ModelError(self._not_logits(f"The model ends in a {activation}"))

    def _check_samples(self, samples: Array) -> None:
        """Tells logits from probabilities. A NaN counts for neither."""
        values = np.asarray(samples)
        low, high = np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)
        if self.from_logits and 0 <= low < high <= 1:
            self._refuse_probabilities(values)
        if not self.from_logits and (low < 0 or high > _MAX_PROBABILITY):
            raise ValueError(
                f"samples range from {low:.3g} to {high:.3g}, so they are not probabilities. "
                "For logits leave out from_logits=False."
            )

    def _not_logits(self, evidence: str) -> str:
        name = type(self).__name__
        return (
            f"{evidence}, so these are probabilities, but {name}() takes logits. "
            f"Pass {name}(from_logits=False)."
        )


@jax.jit
def _mean_log_probs(likelihood: Classification, samples: Array) -> Float[Array, "N ... C"]:
    return LogTotal.of(likelihood._log_probs(unsharded(samples)), None).log_mean(len(samples))


@pytrees.register
class Categorical(Classification):
    """One of C classes: `probs = E_t[softmax(logits_t / temperature)]`.

    Attributes:
        temperature: A positive scalar. `calibration.fit_temperature` chooses it.
        from_logits: False for a model that ends in a softmax.
    """

    def _by_class(self, samples: Array) -> Array:
        if samples.ndim < 3 or samples.shape[-1] < 2:
            raise ValueError(
                "Categorical needs at least two logits per row, [T, N, ..., C], but the outputs "
                f"have shape {samples.shape[1:]} for each draw. For one logit per row use "
                "Bernoulli(). Stored samples need a leading axis of draws: for one pass, "
                "samples[None]."
            )
        return samples

    def _prediction(self, log_probs: Array, expected_entropy: Array) -> ClassificationPrediction:
        return ClassificationPrediction(log_probs, expected_entropy)

    def _refuse_probabilities(self, samples: np.ndarray) -> None:
        if samples.shape[-1] < 2 or (np.abs(samples.sum(-1) - 1) > _SUM_TOLERANCE).any():
            return
        message = self._not_logits("samples are non-negative and sum to 1")
        if ((samples > 0) & (samples < 1)).any():
            raise ValueError(message)
        warnings.warn(message, stacklevel=_CALLER)  # Zeros and ones could be either.


@pytrees.register
class Bernoulli(Classification):
    """Independent binary labels: `probs = E_t[sigmoid(logits_t / temperature)]`.

    Attributes:
        temperature: A positive scalar. `calibration.fit_temperature` chooses it.
        from_logits: False for a model that ends in a sigmoid.
    """

    def _by_class(self, samples: Array) -> Array:
        """Each output becomes two classes, for the labels 0 and 1."""
        of_zero = jnp.zeros_like(samples) if self.from_logits else 1 - samples
        return jnp.stack([of_zero, samples], axis=-1)

    def _reported(self, by_class: Array) -> Array:
        return by_class[..., 1]

    def _prediction(self, log_probs: Array, expected_entropy: Array) -> ClassificationPrediction:
        return ClassificationPrediction(log_probs[..., 1], expected_entropy, log_probs[..., 0])

    def _refuse_probabilities(self, samples: np.ndarray) -> None:
        if samples.size >= _ENOUGH_TO_SUSPECT:
            warnings.warn(self._not_logits("samples all lie in [0, 1]"), stacklevel=_CALLER)

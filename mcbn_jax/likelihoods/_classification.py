"""Likelihoods for labels: the draws' probabilities, averaged."""

import abc
from dataclasses import field
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import unsharded
from mcbn_jax._base.types import AnyArray, ArrayLike, Outputs, Samples, Shapes
from mcbn_jax._base.warn import warn
from mcbn_jax._checks.errors import ModelError
from mcbn_jax._data.arrays import as_array, as_float, is_wide
from mcbn_jax._data.targets import Masked, Targets, read_labels
from mcbn_jax._math import densities
from mcbn_jax._math.moments import LogTotal
from mcbn_jax.likelihoods._evidence import (
    MAX_PROBABILITY,
    SUM_TOLERANCE,
    Evidence,
    Packed,
    Verdict,
    by_range,
    by_sums,
)
from mcbn_jax.likelihoods._protocol import ONE, Likelihood, check_outputs, not_one_array, settle
from mcbn_jax.likelihoods._reducers import LogMeanExp, Mean
from mcbn_jax.predictions import ClassificationPrediction

CHANNELS_FIRST = "channels first"
"""What an adapter names an output whose last axis is one that a convolution slides along."""
# Up to this temperature, a logit that saturation has lost moves no probability by more than 3e-4.
_HARMLESS_TEMPERATURE = 2
_IF_THEY_ARE_LOGITS = (
    "If they are logits after all, multiply them by 10 in the model, and the temperature too."
)


def tempered(logits: Float[Array, "... C"], temperature: AnyArray) -> Float[Array, "... C"]:
    """The log-softmax of logits whose largest is 0, with a finite gradient where one is -inf."""
    impossible = jnp.isneginf(logits)
    scaled = jnp.where(impossible, -jnp.inf, jnp.where(impossible, 0, logits) / temperature)
    return scaled - jnp.log(jnp.exp(scaled).sum(-1, keepdims=True))


class Classification(Likelihood[ClassificationPrediction]):
    """`probs = E_t[softmax(logits_t / temperature)]`. Subclasses say where the classes are."""

    temperature: AnyArray = ONE
    from_logits: bool = field(default=True, kw_only=True, metadata={"static": True})

    def __post_init__(self) -> None:
        settle(self, "temperature", per_output=False)

    @abc.abstractmethod
    def _by_class(self, outputs: Array) -> Float[Array, "N ... C"]:
        """One draw's logits or probabilities, with the classes on a last axis."""

    @abc.abstractmethod
    def _prediction(
        self, log_probs: Float[Array, "N ... C"], expected_entropy: Float[Array, "N ..."]
    ) -> ClassificationPrediction: ...

    @abc.abstractmethod
    def _by_label(self, outputs: Array) -> Float[Array, "N ... K"]:
        """One draw's outputs, with those for one label on a last axis."""

    @abc.abstractmethod
    def _remedy(self, activation: str | None) -> str:
        """What to do with probabilities that come from a softmax, a sigmoid, or one of the two."""

    def _read(self, samples: Samples) -> Array:
        if isinstance(samples, tuple | dict):
            raise not_one_array(self, samples)
        array = as_array(samples, "samples")
        if self.from_logits and is_wide(array) and array.dtype.kind == "f":
            # A logit below float32's range marks a class as impossible, which -inf does too.
            array = np.where(array < np.finfo(np.float32).min, -np.inf, array)
        return as_float(array, "samples")

    def _reported(self, by_class: Float[Array, "... C"]) -> Array:
        """The part of an array over the classes that `probs` reports."""
        return by_class

    def _logits(self, samples: Samples) -> Float[Array, "T N ... C"]:
        return jax.vmap(self._logits_of_a_draw)(self._read(samples))

    def _logits_of_a_draw(self, outputs: Array) -> Float[Array, "N ... C"]:
        """Logits whose largest is 0, before temperature."""
        logits = self._by_class(outputs)
        if not self.from_logits:
            logits = _log_of_probabilities(logits)
        top = jax.lax.stop_gradient(logits.max(-1, keepdims=True))
        return jnp.where(jnp.isposinf(logits), 0, logits - top)

    def _log_probs(self, samples: Samples) -> Float[Array, "T N ... C"]:
        return tempered(self._logits(samples), self.temperature)

    def reduce(self, outputs: Outputs) -> tuple[LogMeanExp, Mean]:
        """Asks for the means of the draws' probabilities and of their entropies.

        Args:
            outputs: What the model returns under one draw.

        Returns:
            A reducer of the log probabilities, with the classes last, and one of the entropies.
        """
        log_probs = tempered(self._logits_of_a_draw(self._read(outputs)), self.temperature)
        return LogMeanExp(log_probs), Mean(densities.entropy(log_probs))

    def finish(self, reduced: tuple[Array, Array]) -> ClassificationPrediction:
        """Makes the prediction.

        Args:
            reduced: The results of the pair that `reduce` returned.

        Returns:
            The averaged probabilities.
        """
        log_probs, expected_entropy = reduced
        return self._prediction(log_probs, expected_entropy)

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
        _, *shape, num_classes = jax.eval_shape(self._logits, samples).shape
        targets = read_labels(y, tuple(shape), num_classes, where)
        log_probs, evidence = _mean_log_probs(self, samples, targets)
        check_outputs(self, evidence)
        return log_probs

    def _check_model(self, shapes: Shapes, activation: str | None) -> None:
        if not hasattr(shapes, "dtype"):
            raise not_one_array(self, shapes)
        if activation == CHANNELS_FIRST:
            if isinstance(self, Categorical):
                raise ModelError(
                    f"The model's outputs have their channels first, as {shapes.shape[1:]} for a "
                    "row, but Categorical takes the last axis for the classes. Pass class_axis=1 "
                    "to from_torch, or class_axis=-1 if the positions are the classes."
                )
        elif self.from_logits and activation:
            finding = f"The model ends in a {activation}, so its outputs are probabilities"
            raise ModelError(self._not_logits(finding, activation))

    def _evidence(self, samples: Samples, mask: Array | None = None) -> Evidence:
        """A label says nothing if it has a NaN, or only zeros for several classes, like padding."""
        samples = self._read(samples)
        outputs, probs = jax.vmap(self._by_label)(samples), jax.vmap(self._by_class)(samples)
        if outputs.ndim == 2:  # The draws of one label, without a row axis.
            outputs, probs = outputs[:, None], probs[:, None]
        counts = ~jnp.isnan(outputs).any(-1)
        if outputs.shape[-1] > 1:
            counts &= (outputs != 0).any(-1)
        if mask is not None:
            counts &= jnp.atleast_1d(mask)[None]
        return Evidence.of(outputs, probs, counts)

    def _check_evidence(self, seen: Evidence) -> None:
        self._check_kind(seen)
        if self._is_saturated(seen) and np.asarray(self.temperature) > _HARMLESS_TEMPERATURE:
            self._warn_of_saturation()

    def _check_kind(self, seen: Evidence) -> None:
        """Refuses probabilities where logits are expected, and the reverse."""
        if self.from_logits:
            self._check_logits(seen)
        else:
            self._check_probabilities(seen)

    def _check_logits(self, seen: Evidence) -> None:
        verdict = by_range(seen)
        if verdict is Verdict.LOGITS:
            return
        finding = "The outputs all lie in [0, 1], so they look like probabilities"
        _act_on(verdict, f"{self._not_logits(finding, None)} {_IF_THEY_ARE_LOGITS}")

    def _check_probabilities(self, seen: Evidence) -> None:
        if seen.low < 0 or seen.high > MAX_PROBABILITY:
            raise ValueError(
                f"The outputs range from {seen.low:.3g} to {seen.high:.3g}, so they are not "
                "probabilities. For logits leave out from_logits=False."
            )
        if seen.sum_error > SUM_TOLERANCE:
            raise ValueError(
                "The outputs are not probabilities of one label: their sum over the last axis "
                f"misses 1 by up to {seen.sum_error:.2g}. If the classes are on another axis, move "
                "it last. For independent sigmoids pass Bernoulli(from_logits=False). For logits "
                "leave out from_logits=False."
            )

    def _is_saturated(self, seen: Evidence) -> bool:
        return not self.from_logits and bool(seen.num_saturated)

    def _warn_of_saturation(self) -> None:
        warn(
            "Some probabilities have saturated at exactly 0 or 1, so their logits are lost, and a "
            "temperature cannot act on them rightly. Have the model return its logits, and leave "
            "out from_logits=False."
        )

    def _not_logits(self, finding: str, activation: str | None) -> str:
        return f"{finding}, but {type(self).__name__}() takes logits. {self._remedy(activation)}"


def _act_on(verdict: Verdict, message: str) -> None:
    if verdict is Verdict.PROBABILITIES:
        raise ValueError(message)
    warn(message)


def _log_of_probabilities(probs: Float[Array, "... C"]) -> Float[Array, "... C"]:
    """NaN for a label whose values are no distribution. A softmax would make them look like one."""
    in_range = ((probs >= 0) & (probs <= MAX_PROBABILITY)).all(-1, keepdims=True)
    sums_to_one = jnp.abs(probs.sum(-1, keepdims=True) - 1) <= SUM_TOLERANCE
    # A saturated softmax has lost its logits; the floor keeps scores and fits finite.
    tiny = jnp.finfo(probs.dtype).tiny
    return jnp.where(in_range & sums_to_one, jnp.log(jnp.where(probs < tiny, tiny, probs)), jnp.nan)


@jit()
def _mean_log_probs(
    likelihood: Classification, samples: Array, targets: Targets
) -> tuple[Masked, Packed]:
    """The log of each label's mean probability, and the evidence of the outputs."""
    samples = unsharded(samples)
    log_probs = LogTotal.of(likelihood._log_probs(samples), None).log_mean(len(samples))
    labels, mask = targets.as_labels(log_probs.shape[:-1], log_probs.shape[-1])
    evidence = likelihood._evidence(samples, mask)
    return Masked(densities.pick(log_probs, labels), mask), evidence.packed()


class Categorical(Classification):
    """One of C classes: `probs = E_t[softmax(logits_t / temperature)]`.

    Attributes:
        temperature: A positive scalar. `calibration.fit_temperature` chooses it.
        from_logits: False for a model that ends in a softmax.
    """

    if TYPE_CHECKING:

        def __init__(self, temperature: ArrayLike = 1.0, *, from_logits: bool = True) -> None: ...

    def _by_class(self, outputs: Array) -> Array:
        if outputs.ndim < 2 or outputs.shape[-1] < 2:
            raise ValueError(
                "Categorical needs at least two logits per row, [T, N, ..., C], but the outputs "
                f"have shape {outputs.shape} for each draw. For one logit per row use "
                "Bernoulli(). Stored samples need a leading axis of draws: for one pass, "
                "samples[None]."
            )
        return outputs

    def _prediction(self, log_probs: Array, expected_entropy: Array) -> ClassificationPrediction:
        return ClassificationPrediction(log_probs, expected_entropy)

    def _by_label(self, outputs: Array) -> Array:
        return self._by_class(outputs)

    def _remedy(self, activation: str | None) -> str:
        for_softmax = "For a softmax pass Categorical(from_logits=False), with the classes last."
        for_sigmoids = "For independent sigmoids pass Bernoulli(from_logits=False)."
        return for_softmax if activation == "softmax" else f"{for_sigmoids} {for_softmax}"

    def _check_logits(self, seen: Evidence) -> None:
        verdict = by_sums(seen)
        if verdict is Verdict.LOGITS:
            super()._check_logits(seen)
            return
        finding = "The outputs are non-negative and sum to 1, so they look like probabilities"
        _act_on(verdict, self._not_logits(finding, "softmax"))


class Bernoulli(Classification):
    """Independent binary labels: `probs = E_t[sigmoid(logits_t / temperature)]`.

    Attributes:
        temperature: A positive scalar. `calibration.fit_temperature` chooses it.
        from_logits: False for a model that ends in a sigmoid.
    """

    if TYPE_CHECKING:

        def __init__(self, temperature: ArrayLike = 1.0, *, from_logits: bool = True) -> None: ...

    def _by_class(self, outputs: Array) -> Array:
        """Each output becomes two classes, for the labels 0 and 1."""
        of_zero = jnp.zeros_like(outputs) if self.from_logits else jnp.maximum(1 - outputs, 0)
        return jnp.stack([of_zero, outputs], axis=-1)

    def _reported(self, by_class: Array) -> Array:
        return by_class[..., 1]

    def _prediction(self, log_probs: Array, expected_entropy: Array) -> ClassificationPrediction:
        return ClassificationPrediction(log_probs[..., 1], expected_entropy, log_probs[..., 0])

    def _by_label(self, outputs: Array) -> Array:
        return outputs[..., None]

    def _remedy(self, activation: str | None) -> str:
        return "Pass Bernoulli(from_logits=False)."

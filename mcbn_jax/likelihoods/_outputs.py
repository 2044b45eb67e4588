"""Reading a model's outputs, with their leading axis of draws, under a likelihood."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._checks.inputs import as_float
from mcbn_jax.likelihoods import Bernoulli, Categorical, Gaussian, Heteroscedastic, Likelihood
from mcbn_jax.predictions import Prediction

_ENOUGH_TO_SUSPECT = 100
_MAX_PROBABILITY = 1.001  # With rounding.


def check_likelihood(likelihood: Any) -> None:
    if not isinstance(likelihood, Likelihood):
        raise TypeError(
            "likelihood must be an instance such as Gaussian(tau), Heteroscedastic(), "
            f"Categorical() or Bernoulli(), but got {likelihood!r}."
        )


def not_logits(likelihood: Categorical | Bernoulli, evidence: str) -> str:
    name = type(likelihood).__name__
    return (
        f"{evidence}, so these are probabilities, but {name}() takes logits. "
        f"Pass {name}(from_logits=False)."
    )


def not_one_array(outputs: Any, likelihood: Likelihood) -> TypeError:
    return TypeError(
        f"{type(likelihood).__name__} needs one array of outputs, but got a "
        f"{type(outputs).__name__}. For (mean, variance) use Heteroscedastic() and "
        "`calibration.fit_scales`. Otherwise pass one array from `sample_outputs` to `summarize`."
    )


def negative_variance() -> ValueError:
    return ValueError(
        "Heteroscedastic needs (mean, variance), but a variance is negative or NaN. If the model "
        "returns a log-variance, exponentiate it in the model's call."
    )


def _as_arrays(outputs: Any, likelihood: Likelihood) -> Any:
    """One float array, or for `Heteroscedastic` a pair of them."""
    if not isinstance(likelihood, Heteroscedastic):
        if isinstance(outputs, tuple | dict):
            raise not_one_array(outputs, likelihood)
        return as_float(outputs, "samples")
    if not isinstance(outputs, tuple | list) or len(outputs) != 2:
        raise TypeError(
            "Heteroscedastic needs a model that returns (mean, variance). For a single array "
            "of outputs use Gaussian(tau)."
        )
    mean, variance = (as_float(part, "samples") for part in outputs)
    if mean.shape != variance.shape:
        raise ValueError(
            f"Heteroscedastic needs a mean and a variance of one shape, but got {mean.shape} and "
            f"{variance.shape}. Broadcast the variance in the model's call."
        )
    return mean, variance


def as_samples(samples: Any, likelihood: Likelihood) -> Any:
    """Stored outputs of shape [T, N, ...], with their values checked if they are concrete."""
    check_likelihood(likelihood)
    if isinstance(samples, Prediction):
        raise TypeError("samples is a prediction. Pass each draw's outputs, from `sample_outputs`.")
    samples = _as_arrays(samples, likelihood)
    first = jax.tree.leaves(samples)[0]
    if not first.ndim or not len(first):
        raise ValueError(
            f"samples has shape {first.shape} and so no draws. It needs shape [T, N, ...] with T "
            "at least 1, as `sample_outputs` returns."
        )
    if isinstance(likelihood, Categorical | Bernoulli) and is_concrete(samples) and samples.size:
        _check_scale(np.asarray(samples), likelihood)
    return samples


def _check_scale(samples: np.ndarray, likelihood: Categorical | Bernoulli) -> None:
    """Tells logits from probabilities. A NaN counts for neither."""
    low, high = np.fmin.reduce(samples, axis=None), np.fmax.reduce(samples, axis=None)
    if not likelihood.from_logits:
        if low < 0 or high > _MAX_PROBABILITY:
            raise ValueError(
                f"samples range from {low:.3g} to {high:.3g}, so they are not probabilities. "
                "For logits leave out from_logits=False."
            )
    elif 0 <= low < high <= 1:
        if isinstance(likelihood, Categorical) and samples.shape[-1] > 1:
            off = np.abs(samples.sum(-1) - 1)
            if not (off > 0.01).any():
                message = not_logits(likelihood, "samples are non-negative and sum to 1")
                if ((samples > 0) & (samples < 1)).any():
                    raise ValueError(message)
                warnings.warn(message, stacklevel=4)  # Zeros and ones could be either.
        elif isinstance(likelihood, Bernoulli) and samples.size >= _ENOUGH_TO_SUSPECT:
            warnings.warn(not_logits(likelihood, "samples all lie in [0, 1]"), stacklevel=4)


def per_output(value: Any, name: str, shape: tuple[int, ...]) -> Array:
    """A likelihood's parameter, with the rank of outputs that have `shape` [N, ...]."""
    value = jnp.asarray(value)
    num_outputs = shape[-1] if len(shape) > 1 else 1
    if value.size not in (1, num_outputs):
        raise ValueError(
            f"{name} has {value.size} values, but the model has {num_outputs} output(s). Pass a "
            "scalar, or one value per output."
        )
    return value.reshape((1,) * (len(shape) - 1) + (-1,) if shape else ())


def means_and_noise(
    outputs: Any, likelihood: Gaussian | Heteroscedastic
) -> tuple[Float[Array, "T N ..."], Float[Array, "#T #N ..."]]:
    """Each draw's mean and noise variance. A negative variance becomes NaN."""
    outputs = _as_arrays(outputs, likelihood)
    if isinstance(likelihood, Gaussian):
        return outputs, 1 / per_output(likelihood.tau, "tau", outputs.shape[1:])[None]
    mean, variance = outputs
    scale = per_output(likelihood.noise_scale, "noise_scale", mean.shape[1:])
    return mean, scale[None] * jnp.where(variance < 0, jnp.nan, variance)


def class_logits(outputs: Any, likelihood: Categorical | Bernoulli) -> Float[Array, "T N ... C"]:
    """Logits whose largest is 0, before temperature. `Bernoulli` gains a class axis of size 2."""
    outputs = _as_arrays(outputs, likelihood)
    if isinstance(likelihood, Categorical) and (outputs.ndim < 3 or outputs.shape[-1] < 2):
        raise ValueError(
            "Categorical needs at least two logits per row, [T, N, ..., C], but the outputs have "
            f"shape {outputs.shape[1:]} for each draw. For one logit per row use Bernoulli(). "
            "Stored samples need a leading axis of draws: for one pass, samples[None]."
        )
    if not likelihood.from_logits:
        if isinstance(likelihood, Bernoulli):
            outputs = jnp.stack([1 - outputs, outputs], axis=-1)
        # A saturated softmax has lost its logits; the floor keeps scores and fits finite.
        tiny = jnp.finfo(outputs.dtype).tiny
        outputs = jnp.where(outputs > _MAX_PROBABILITY, jnp.nan, outputs)
        outputs = jnp.log(jnp.where((outputs >= 0) & (outputs < tiny), tiny, outputs))
    elif isinstance(likelihood, Bernoulli):
        outputs = jnp.stack([jnp.zeros_like(outputs), outputs], axis=-1)
    top = jax.lax.stop_gradient(outputs.max(-1, keepdims=True))
    return jnp.where(jnp.isposinf(outputs), 0, outputs - top)


def tempered(logits: Float[Array, "... C"], temperature: Any) -> Float[Array, "... C"]:
    """The log-softmax of `class_logits`, with a finite gradient where a logit is -inf."""
    impossible = jnp.isneginf(logits)
    scaled = jnp.where(impossible, -jnp.inf, jnp.where(impossible, 0, logits) / temperature)
    return scaled - jnp.log(jnp.exp(scaled).sum(-1, keepdims=True))

"""Predictive distributions. Both are immutable pytrees."""

from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jaxtyping import Array, Float, Int
from scipy import special

from mcbn_jax._base import pytrees
from mcbn_jax._base.display import table
from mcbn_jax._base.programs import jit
from mcbn_jax._base.types import AnyArray, ArrayLike, Shape
from mcbn_jax._checks.inputs import as_array, as_float
from mcbn_jax._checks.narrowing import USE_64_BITS, RangeError, narrowed
from mcbn_jax._checks.settings import check_level, per_output
from mcbn_jax._checks.targets import Targets, pick, read_labels, read_values
from mcbn_jax._math import densities
from mcbn_jax._math.moments import as_vectors

# A standard deviation must span this many steps of the mean's float type. Rounding then moves the
# mean by at most a twentieth of it.
_FEWEST_STEPS = 10
_OTHER_UNITS = f"Choose units nearer to 1, or {USE_64_BITS}."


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
    @jit()
    def std(self) -> Float[Array, "N ..."]:
        """The predictive standard deviation."""
        return densities.safe_sqrt(self.var)

    def interval(self, level: float) -> tuple[Float[Array, "N ..."], Float[Array, "N ..."]]:
        """The central interval `(low, high)` that holds `level` of the probability."""
        check_level(level)
        if pytrees.is_concrete(level):  # JAX's quantile takes long to compile.
            return self._within(-special.ndtri((1 - np.asarray(level)) / 2))
        return self._within(-ndtri((1 - level) / 2))

    @jit()
    def _within(self, num_stds: AnyArray) -> tuple[Float[Array, "N ..."], Float[Array, "N ..."]]:
        half_width = num_stds * self.std
        return self.mean - half_width, self.mean + half_width

    def log_prob(self, y: ArrayLike) -> Float[Array, "N ..."]:
        """The log density of each target, output by output."""
        return self._log_prob(read_values(y, self.mean.shape, maskable=False))

    @jit()
    def _log_prob(self, targets: Targets) -> Float[Array, "N ..."]:
        y, _ = targets.as_values(self.mean.shape)
        return densities.normal_log_density(y - self.mean, self.var)

    def rescale(self, scale: ArrayLike, offset: ArrayLike = 0.0) -> "RegressionPrediction":
        """The prediction of `y * scale + offset`, such as of targets in their original units.

        Args:
            scale: A scalar or one value per output. It may be negative, but not zero.
            offset: A scalar or one value per output.

        Raises:
            ValueError: If the result does not fit JAX's float type: a variance would overflow or
                underflow, or `offset` is so large that rounding the mean rivals the standard
                deviation. Under `jit` the result is not checked.

        Examples:
            >>> standardized = mcbn.summarize([[0.5]], mcbn.Gaussian(tau=4.0))
            >>> original = standardized.rescale(10.0, 100.0)
            >>> original.mean.item(), original.std.item()
            (105.0, 5.0)
        """
        scale = _as_coefficient(scale, "scale", zero=False)
        offset = _as_coefficient(offset, "offset", zero=True)
        prediction = jax.tree.map(lambda leaf: as_float(leaf, "the prediction"), self)
        rescaled: RegressionPrediction = _rescaled(prediction, scale, offset)
        if pytrees.is_concrete(self, scale, offset):
            _check_rescaling(self, np.asarray(scale), np.asarray(offset), rescaled.mean.dtype)
        return rescaled

    def __repr__(self) -> str:
        return table(self, ("mean", "std", "epistemic_var", "aleatoric_var", "cov"))


def _as_coefficient(value: ArrayLike, name: str, *, zero: bool) -> AnyArray:
    """`scale` or `offset` in JAX's float type. A bad value is refused, or is NaN if traced."""
    array = as_array(value, name)
    if array.ndim > 1:
        raise ValueError(
            f"{name} must be a scalar or one value per output, but has shape {array.shape}."
        )
    if not pytrees.is_concrete(array):
        array = array.astype(float)
        return jnp.where(jnp.isfinite(array) & (zero | (array != 0)), array, jnp.nan)
    wide = np.asarray(array, np.float64)
    if not np.all(np.isfinite(wide) & (zero | (wide != 0))):
        wanted = "finite" if zero else "finite and not zero"
        raise ValueError(f"{name} must be {wanted}, but got {value!s}.")
    narrow = narrowed(wide, name)
    if not zero and np.any(np.abs(narrow) < np.finfo(narrow.dtype).tiny):
        raise RangeError(
            f"{name} is {value!s}, which is too small for {narrow.dtype}. {_OTHER_UNITS}"
        )
    return narrow


@jax.jit
def _rescaled(
    prediction: RegressionPrediction, scale: AnyArray, offset: AnyArray
) -> RegressionPrediction:
    scale = per_output(scale, "scale", prediction.mean.shape)
    offset = per_output(offset, "offset", prediction.mean.shape)
    # One factor at a time, since the square of a scale may be out of range where the result is not.
    cov = prediction.cov
    if cov is not None:
        cov = cov * as_vectors(scale)[..., :, None] * as_vectors(scale)[..., None, :]
    return RegressionPrediction(
        mean=prediction.mean * scale + offset,
        epistemic_var=prediction.epistemic_var * scale * scale,
        aleatoric_var=prediction.aleatoric_var * scale * scale,
        cov=cov,
    )


def _check_rescaling(
    prediction: RegressionPrediction, scale: np.ndarray, offset: np.ndarray, dtype: np.dtype
) -> None:
    """Refuses a result that `dtype` cannot hold, by computing it in float64 on the host."""
    mean = np.asarray(prediction.mean, np.float64)
    var = np.asarray(prediction.epistemic_var, np.float64) + np.asarray(prediction.aleatoric_var)
    if not mean.size:
        return
    num_outputs = mean.shape[-1] if mean.ndim > 1 else 1
    mean, var = mean.reshape(-1, num_outputs), var.reshape(-1, num_outputs)
    precision = np.finfo(dtype)
    with np.errstate(over="ignore", under="ignore"):
        new_mean = mean * scale
        new_var = var * scale * scale
        overflows = np.isfinite(mean) & (np.abs(new_mean + offset) > precision.max)
    overflows |= np.isfinite(var) & (new_var > precision.max)
    underflows = (var >= precision.tiny) & (new_var < precision.tiny)
    if overflows.any() or underflows.any():
        fate = "a mean or a variance infinite" if overflows.any() else "a variance zero"
        raise RangeError(f"scale is {scale}, which would make {fate} in {dtype}. {_OTHER_UNITS}")
    for output, one_offset in enumerate(np.broadcast_to(offset, num_outputs)):
        _check_offset(new_mean[:, output], new_var[:, output], float(one_offset), dtype)


def _check_offset(mean: np.ndarray, var: np.ndarray, offset: float, dtype: np.dtype) -> None:
    """Refuses an offset whose rounding blurs one output's typical standard deviation."""
    mean = mean[np.isfinite(mean)]
    if not mean.size or abs(offset) <= np.abs(mean).max():
        return  # The means were about as coarse before.
    var = var[var > 0]
    # A prediction without any variance still has the differences between its rows to lose.
    spread = np.sqrt(np.median(var)) if var.size else mean.std()
    step = abs(offset) * float(np.finfo(dtype).eps)
    if 0 < spread < _FEWEST_STEPS * step:
        raise RangeError(
            f"offset is {offset:.3g}, where {dtype} has steps of about {step:.2g}. That is too "
            f"coarse for a prediction with a spread of {spread:.2g}. Leave out the offset and "
            f"subtract it from the targets, or {USE_64_BITS}."
        )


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
    def _label_shape(self) -> Shape:
        return self.log_probs.shape[:-1] if self.log_complement is None else self.log_probs.shape

    @property
    def _num_classes(self) -> int:
        return self.log_probs.shape[-1] if self.log_complement is None else 2

    @property
    def probs(self) -> Float[Array, "N ..."]:
        """The probability of each class, or of each label being 1."""
        return jnp.exp(self.log_probs)

    @property
    @jit()
    def labels(self) -> Int[Array, "N ..."]:
        """The most probable label, or -1 where the probabilities are NaN."""
        by_class = self._by_class
        return jnp.where(jnp.isnan(by_class).any(-1), -1, by_class.argmax(-1))

    @property
    @jit()
    def entropy(self) -> Float[Array, "N ..."]:
        """The entropy of `probs`: the total uncertainty."""
        return densities.entropy(self._by_class)

    @property
    @jit()
    def mutual_information(self) -> Float[Array, "N ..."]:
        """`entropy - expected_entropy`: the epistemic uncertainty."""
        return jnp.maximum(self.entropy - self.expected_entropy, 0)

    def log_prob(self, y: ArrayLike) -> Float[Array, "N ..."]:
        """The log probability of each label."""
        return self._log_prob(read_labels(y, self._label_shape, self._num_classes, maskable=False))

    @jit()
    def _log_prob(self, targets: Targets) -> Float[Array, "N ..."]:
        labels, _ = targets.as_labels(self._label_shape, self._num_classes)
        return pick(self._by_class, labels)

    def __repr__(self) -> str:
        return table(self, ("labels", "probs", "entropy", "mutual_information"))


Prediction: TypeAlias = RegressionPrediction | ClassificationPrediction

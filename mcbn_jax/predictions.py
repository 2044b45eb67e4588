"""Predictive distributions. Both are immutable pytrees."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple, Self, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jaxtyping import Array, Bool, Float, Int
from scipy import special

from mcbn_jax._base import pytrees
from mcbn_jax._base.display import table
from mcbn_jax._base.programs import jit, numpy_if_small
from mcbn_jax._base.types import AnyArray, ArrayLike, Shape
from mcbn_jax._base.warn import warn
from mcbn_jax._checks.settings import check_level, num_outputs, per_output
from mcbn_jax._checks.units import as_coefficient, check_rescaling, is_far_from_limits
from mcbn_jax._data.arrays import as_array, as_float
from mcbn_jax._data.targets import Targets, read_labels, read_values
from mcbn_jax._math import densities
from mcbn_jax._math.moments import LogTotal, Moments, as_vectors

_Array = TypeVar("_Array", bound=AnyArray)
_VARIANCES = ("epistemic_var", "aleatoric_var")
_TOTAL_TOLERANCE = 0.02  # Enough for half precision, and for rounded tables.


@pytrees.register
@dataclass(frozen=True)
class RegressionPrediction:
    """A Gaussian for each output. Everything but `cov` has the shape of the model's outputs.

    One built by hand takes arrays, lists, frames or tensors, and copies those on the host. A
    variance may have a shape that broadcasts to the mean's, such as a scalar or [D], and keeps it
    unless it is traced. A last axis of one element is added or dropped. Any other shape is refused.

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

    def __post_init__(self) -> None:
        if not _holds_values(self):
            return
        mean = _read(self.mean, "mean")
        variances = {name: _read(getattr(self, name), name) for name in _VARIANCES}
        if not mean.ndim:
            widest = max(variances.values(), key=np.ndim)
            mean = _broadcast(mean, widest.shape)
        for name, var in variances.items():
            variances[name] = _lined_up(var, name, mean.shape, "mean")
            if pytrees.is_concrete(var) and (jax.device_get(var) < 0).any():
                warn(f"{name} has negative values, which give NaN. Pass variances, not their logs.")
        cov = None if self.cov is None else _read_cov(self.cov, mean.shape)
        vars(self).update(variances, mean=mean, cov=cov)
        _expand_if_traced(self)

    def _expanded(self) -> Self:
        """With both variances in the shape of the mean."""
        shape = np.shape(self.mean)
        variances = {name: _broadcast(getattr(self, name), shape) for name in _VARIANCES}
        return pytrees.with_values(self, **variances)

    @property
    @numpy_if_small
    def var(self) -> Float[Array, "N ..."]:
        """The predictive variance, `epistemic_var + aleatoric_var`."""
        expanded = self._expanded()
        return expanded.epistemic_var + expanded.aleatoric_var

    @property
    @numpy_if_small
    @jit()
    def std(self) -> Float[Array, "N ..."]:
        """The predictive standard deviation."""
        return densities.safe_sqrt(self.var)

    def interval(self, level: float) -> tuple[Float[Array, "N ..."], Float[Array, "N ..."]]:
        """The central interval that holds `level` of the probability.

        Args:
            level: Between 0 and 1, such as 0.9.

        Returns:
            `(low, high)`, each with the shape of `mean`.
        """
        check_level(level)
        if pytrees.is_concrete(level):  # JAX's quantile takes long to compile.
            return self._within(-special.ndtri((1 - np.asarray(level)) / 2))
        return self._within(-ndtri((1 - level) / 2))

    @numpy_if_small
    @jit()
    def _within(self, num_stds: AnyArray) -> tuple[Float[Array, "N ..."], Float[Array, "N ..."]]:
        half_width = num_stds * densities.safe_sqrt(self.var)
        return self.mean - half_width, self.mean + half_width

    def log_prob(self, y: ArrayLike) -> Float[Array, "N ..."]:
        """The log density of each target, output by output.

        Args:
            y: Finite targets, with the shape of `mean`.

        Returns:
            An array with the shape of `mean`, in nats.
        """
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

        Returns:
            The prediction in the new units.

        Raises:
            ValueError: If the units do not fit JAX's float type: a variance would overflow or
                underflow, or `offset` is so large that rounding the mean rivals the standard
                deviation. A row that overflows by its own size comes out infinite. Under `jit` the
                result is not checked.

        Examples:
            >>> standardized = mcbn.summarize([[0.5]], mcbn.Gaussian(tau=4.0))
            >>> original = standardized.rescale(10.0, 100.0)
            >>> original.mean.item(), original.std.item()
            (105.0, 5.0)
        """
        scale = as_coefficient(scale, "scale", zero=False)
        offset = as_coefficient(offset, "offset", zero=True)
        expanded = self._expanded()
        prediction = jax.tree.map(lambda leaf: as_float(leaf, "the prediction"), expanded)
        rescaled = prediction._rescaled(scale, offset)
        expanded._check_rescaled(rescaled, scale, offset)
        return rescaled.prediction

    @jit()
    def _rescaled(self, scale: AnyArray, offset: AnyArray) -> "_Rescaled":
        scale = per_output(scale, "scale", self.mean.shape)
        offset = per_output(offset, "offset", self.mean.shape)
        # One factor at a time: the square of a scale may be out of range where the result is not.
        cov = self.cov
        if cov is not None:
            scales = as_vectors(scale)
            cov = (cov * scales[..., :, None] * scales[..., None, :]).reshape(cov.shape)
        new = RegressionPrediction(
            mean=self.mean * scale + offset,
            epistemic_var=self.epistemic_var * scale * scale,
            aleatoric_var=self.aleatoric_var * scale * scale,
            cov=cov,
        )
        is_blank = jnp.isnan(self.mean) & jnp.isnan(self.var)  # As padding is.
        return _Rescaled(new, jnp.all(is_blank | is_far_from_limits(new.mean, new.var, offset)))

    def _check_rescaled(self, rescaled: "_Rescaled", scale: AnyArray, offset: AnyArray) -> None:
        """Refuses a result that its dtype cannot hold. Only a doubtful one is read on the host."""
        if pytrees.is_concrete(rescaled.is_safe) and np.asarray(rescaled.is_safe):
            return
        if not pytrees.is_concrete(self, scale, offset):
            return
        mean = np.asarray(self.mean, np.float64)
        var = np.asarray(self.epistemic_var, np.float64) + np.asarray(self.aleatoric_var)
        dtype = rescaled.prediction.mean.dtype
        check_rescaling(mean, var, np.asarray(scale), np.asarray(offset), dtype)

    def __repr__(self) -> str:
        return table(self, ("mean", "std", "epistemic_var", "aleatoric_var", "cov"))


class _Rescaled(NamedTuple):
    """A prediction in other units, and whether it is plain that its dtype holds it."""

    prediction: RegressionPrediction
    is_safe: Bool[Array, ""]


@pytrees.register
@dataclass(frozen=True)
class ClassificationPrediction:
    """Probabilities averaged over the draws. Entropies are in nats.

    For `Categorical`, labels, entropies and `log_prob` drop the class axis. For `Bernoulli`
    everything has the shape of the model's outputs. One built by hand is read as a
    `RegressionPrediction` is, and its `expected_entropy` may broadcast.

    Attributes:
        log_probs: The log of `probs`, accurate where they underflow.
        expected_entropy: The mean of the draws' entropies: the aleatoric uncertainty.
        log_complement: For `Bernoulli`, the log of `1 - probs`. None for `Categorical`.
    """

    log_probs: Float[Array, "N ..."]
    expected_entropy: Float[Array, "N ..."]
    log_complement: Float[Array, "N ..."] | None = None

    def __post_init__(self) -> None:
        if not _holds_values(self):
            return
        log_probs = _read(self.log_probs, "log_probs")
        shape, complement = log_probs.shape[:-1], None
        if self.log_complement is not None:
            shape, complement = log_probs.shape, _read(self.log_complement, "log_complement")
            complement = _lined_up(complement, "log_complement", shape, "log_probs")
            complement = _broadcast(complement, shape)
        entropy = _read(self.expected_entropy, "expected_entropy")
        entropy = _lined_up(entropy, "expected_entropy", shape, "labels")
        vars(self).update(log_probs=log_probs, expected_entropy=entropy, log_complement=complement)
        _expand_if_traced(self)
        if pytrees.is_concrete(self):
            self._check_total()

    def _check_total(self) -> None:
        with np.errstate(over="ignore"):
            totals = np.exp(jax.device_get(self)._by_class).sum(-1, dtype=float)
        if (abs(totals - 1) > _TOTAL_TOLERANCE).any():
            warn(
                "The probabilities of a label do not sum to 1, so every score will be wrong. Pass "
                "np.log(probs), or the log_softmax of logits. For binary labels add "
                "log_complement=np.log1p(-probs)."
            )

    def _expanded(self) -> Self:
        """With `expected_entropy` in the shape of the labels."""
        entropy = _broadcast(self.expected_entropy, self._label_shape)
        return pytrees.with_values(self, expected_entropy=entropy)

    @property
    def _xp(self) -> ModuleType:
        """NumPy or `jax.numpy`, whichever the arrays belong to."""
        return densities.namespace(*jax.tree.leaves(self))

    @property
    def _by_class(self) -> Float[Array, "N ... C"]:
        """Log probabilities with a class axis, which is of size 2 for `Bernoulli`."""
        if self.log_complement is None:
            return self.log_probs
        return self._xp.stack([self.log_complement, self.log_probs], axis=-1)

    @property
    def _label_shape(self) -> Shape:
        return self.log_probs.shape[:-1] if self.log_complement is None else self.log_probs.shape

    @property
    def _num_classes(self) -> int:
        return self.log_probs.shape[-1] if self.log_complement is None else 2

    @property
    @numpy_if_small
    @jit()
    def probs(self) -> Float[Array, "N ..."]:
        """The probability of each class, or of each label being 1."""
        return self._xp.exp(self.log_probs)

    @property
    @numpy_if_small
    @jit()
    def labels(self) -> Int[Array, "N ..."]:
        """The most probable label, or -1 where the probabilities are NaN."""
        by_class = self._by_class
        return self._xp.where(self._xp.isnan(by_class).any(-1), -1, by_class.argmax(-1))

    @property
    @numpy_if_small
    @jit()
    def entropy(self) -> Float[Array, "N ..."]:
        """The entropy of `probs`: the total uncertainty."""
        return densities.entropy(self._by_class)

    @property
    @numpy_if_small
    @jit()
    def mutual_information(self) -> Float[Array, "N ..."]:
        """`entropy - expected_entropy`: the epistemic uncertainty."""
        aleatoric = self._expanded().expected_entropy
        return self._xp.maximum(densities.entropy(self._by_class) - aleatoric, 0)

    def log_prob(self, y: ArrayLike) -> Float[Array, "N ..."]:
        """The log probability of each label.

        Args:
            y: Whole numbers, with the shape of `labels`.

        Returns:
            An array with the shape of `labels`, in nats.
        """
        return self._log_prob(read_labels(y, self._label_shape, self._num_classes, maskable=False))

    @jit()
    def _log_prob(self, targets: Targets) -> Float[Array, "N ..."]:
        labels, _ = targets.as_labels(self._label_shape, self._num_classes)
        return densities.pick(self._by_class, labels)

    def __repr__(self) -> str:
        return table(self, ("labels", "probs", "entropy", "mutual_information"))


Prediction: TypeAlias = RegressionPrediction | ClassificationPrediction
_Mixed = TypeVar("_Mixed", RegressionPrediction, ClassificationPrediction)


def mix(predictions: Sequence[_Mixed] | _Mixed) -> _Mixed:
    """The prediction of an ensemble, from those of its members, which weigh the same.

    What the members disagree on is epistemic, and the aleatoric part is their average. With E and
    Var over the members:

        mean = E[mean]        epistemic_var = E[epistemic_var] + Var[mean]        probs = E[probs]

    Args:
        predictions: A list or a tuple of them, for the same rows. Or one whose arrays have a
            leading axis of members, as from `jax.vmap`.

    Returns:
        A prediction of the same kind. It has a `cov` if the members do.

    Examples:
        >>> members = [mcbn.RegressionPrediction([mean], 0.5, 2.0) for mean in (-1.0, 1.0)]
        >>> mixed = mcbn.mix(members)
        >>> mixed.epistemic_var.item(), mixed.aleatoric_var.item()
        (1.5, 2.0)
    """
    is_listed = isinstance(predictions, list | tuple)
    given = cast(Sequence[_Mixed], predictions if is_listed else [predictions])
    if not given or not all(isinstance(each, Prediction) for each in given):
        raise TypeError(
            "mix takes a non-empty list of predictions, or one that is stacked over the members. "
            "Make a list of a generator. For several heads, mix each head's."
        )
    members: list[_Mixed] = [each._expanded() for each in given]
    members = jax.tree.map(lambda leaf: as_float(leaf, "predictions"), members)
    if len({str(pytrees.shapes(vars(each))) for each in members}) > 1:
        raise ValueError(
            "The members' predictions differ in their kind, their shapes or in having a cov. "
            "Predict the same rows with each, and pass full_cov= to all or to none."
        )
    if is_listed:
        return _mixed(members)
    if not all(leaf.ndim > 1 and len(leaf) for leaf in jax.tree.leaves(members)):
        raise ValueError("mix got one prediction with no axis of members. Pass a list of several.")
    return _mixed(members[0])


@jit()
def _mixed(members: list[_Mixed] | _Mixed) -> _Mixed:
    stacked = members
    if isinstance(members, list):
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *members)
    mixed = jax.tree.map(lambda leaf: leaf.mean(0), stacked)
    if isinstance(stacked, RegressionPrediction):
        means = Moments.of(stacked.mean, None, full_cov=stacked.cov is not None)
        if means.products is not None:
            mixed = pytrees.with_values(mixed, cov=mixed.cov + means.products / means.size)
        epistemic = mixed.epistemic_var + means.var
        return pytrees.with_values(mixed, mean=means.mean, epistemic_var=epistemic)
    logs = {name: getattr(stacked, name) for name in ("log_probs", "log_complement")}
    averages = jax.tree.map(lambda each: LogTotal.of(each, None).log_mean(len(each)), logs)
    return pytrees.with_values(mixed, **averages)


def _holds_values(prediction: Prediction) -> bool:
    """Whether it is a prediction, and not a tree that describes one, as `in_axes` and shapes do."""
    return any(
        hasattr(field, "__array__") or isinstance(field, float | list | tuple)
        for field in vars(prediction).values()
    )


def _expand_if_traced(prediction: Prediction) -> None:
    """`jax.vmap` puts its axis before each array's own, so one that lacks some would be misread."""
    if not pytrees.is_concrete(prediction):
        vars(prediction).update(vars(prediction._expanded()))


def _read(field: ArrayLike, name: str) -> AnyArray:
    """A JAX array as it is, and anything else as a copy on the host, in its own precision."""
    array = as_array(field, name)
    if isinstance(array, jax.Array):
        return array
    return np.array(array, float if array.dtype.kind in "biu" else array.dtype)


def _lined_up(field: AnyArray, name: str, shape: Shape, owner: str) -> AnyArray:
    """A field that broadcasts to `shape`, which is that of `owner`.

    It is not broadcast here, since `jax.vmap` may be told that it lacks the mapped axis.
    """
    if _broadcasts(field.shape, shape):
        return field
    if shape != (*field.shape, 1) and field.shape != (*shape, 1):
        raise ValueError(
            f"{name} has shape {field.shape}, which does not fit the shape of {owner}, {shape}. "
            "Give it that shape, or one that broadcasts to it, such as a scalar's."
        )
    return field.reshape(shape)


def _read_cov(field: ArrayLike, shape: Shape) -> AnyArray:
    """The covariances of outputs that have `shape`: one for each row, or one for all."""
    cov, width = _read(field, "cov"), num_outputs(shape)
    wanted = (*(shape[:-1] if len(shape) > 1 else shape), width, width)
    is_of_one_row = len(shape) == 1 and cov.shape == 2 * shape
    if not (is_of_one_row or (cov.shape[-2:] == wanted[-2:] and _broadcasts(cov.shape, wanted))):
        raise ValueError(
            f"cov has shape {cov.shape}, but a mean of shape {shape} calls for {wanted}. Pass the "
            "covariance between each row's outputs, or leave cov out."
        )
    return cov


def _broadcasts(shape: Shape, target: Shape) -> bool:
    """Whether an array of `shape` broadcasts to `target` without enlarging it."""
    sizes = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in sizes)


def _broadcast(field: _Array, shape: Shape) -> _Array:
    if np.shape(field) == shape:
        return field
    return densities.namespace(field).broadcast_to(field, shape)

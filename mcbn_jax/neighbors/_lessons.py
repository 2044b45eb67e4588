"""What is kept of each training row's target, and how the nearest rows correct a prediction.

Labels and real values each have a class of lessons, with the same methods: `of` a prediction,
`near` a query, `fit` on validation rows, and `corrected`.
"""

import functools
from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Integer
from scipy import optimize, special

from mcbn_jax._base.types import AnyArray
from mcbn_jax._fitting.shares import fit_shares
from mcbn_jax._math.densities import entropy, namespace, pick
from mcbn_jax.calibration._labelled import Rows
from mcbn_jax.likelihoods._conditioned import covariance
from mcbn_jax.neighbors._space import Found
from mcbn_jax.predictions import ClassificationPrediction, Prediction, RegressionPrediction
from mcbn_jax.storage._codec import stored

NUM_NEIGHBORS = 50
_TINY = 1e-30


@stored("reach")
class Reach(NamedTuple):
    """How far a row's neighbors count. All are squared distances, but for the bandwidth.

    Attributes:
        bandwidth: h in the weights.
        usual: d₀, the median distance from a validation row to its nearest neighbor.
        edges: Beyond this distance, or this radius, the data end.
    """

    bandwidth: Float[AnyArray, ""]
    usual: Float[AnyArray, ""]
    edges: Float[AnyArray, " 2"]

    @classmethod
    def of(cls, found: Found, bandwidth: float) -> Self:
        nearest = found.distances[:, 0]
        fields = bandwidth, np.median(nearest), np.quantile([nearest, found.radius], 0.99, axis=1)
        return cls(*(np.asarray(each + _TINY, np.float32) for each in fields))


class Near(NamedTuple):
    """What the neighbors say of each of a query's L targets.

    Attributes:
        first: Their weighted labels, or their weighted residual.
        second: The network's weighted probabilities for them, or their weighted squared residual.
        distance: That of the nearest, as a multiple of the usual one.
        remoteness: From 0 within the data, to 1 at twice its edge.
    """

    first: Float[AnyArray, "N L ..."]
    second: Float[AnyArray, "N L ..."]
    distance: Float[AnyArray, "N 1"]
    remoteness: Float[AnyArray, "N 1"]


def _weights(found: Found, reach: Reach, is_known: Bool[Array, "N k L"]) -> Float[Array, "N k L"]:
    """`softmax(-(D - d) / (h (d + d₀)))`, over the neighbors that have the target."""
    nearest = found.distances[:, :1]
    logs = (nearest - found.distances) / (reach.bandwidth * (nearest + reach.usual))
    weights = jnp.exp(logs)[..., None] * is_known
    return weights / (weights.sum(1, keepdims=True) + _TINY)


def _near(found: Found, reach: Reach, first: Array, second: Array) -> Near:
    nearest = found.distances[:, :1]
    excess = jnp.maximum(nearest / reach.edges[0], found.radius[:, None] / reach.edges[1])
    return Near(first, second, nearest / reach.usual, jnp.clip(excess - 1, 0, 1))


def _total_by_class(
    count: int, classes: Integer[Array, "..."], values: Float[Array, "..."]
) -> Array:
    """A scatter is quickest where there is a quick one. ONNX export takes the general form."""

    def scattered(classes: Array, values: Array) -> Array:
        return jnp.zeros(count, values.dtype).at[classes].add(values, mode="drop")

    def compared(classes: Array, values: Array) -> Array:
        return jnp.where(classes[:, None] == jnp.arange(count)[None], values[:, None], 0).sum(0)

    flat = classes.reshape(-1).astype(jnp.int32), values.reshape(-1)
    return jax.lax.platform_dependent(*flat, cpu=scattered, cuda=scattered, default=compared)


class Fitted(NamedTuple):
    """The coefficients of a correction, and its summed NLL on the rows that they were fitted on."""

    coefficients: np.ndarray
    loss: float


_KEPT_CLASSES = 8  # Of each label, the likeliest.
_SMOOTHING = 0.02
_NO_CHANGE = np.array([1.0, 0.0, 0.0])
_LEAST_OWN_WEIGHT = 0.05  # It stays positive, so that an impossible class stays impossible.
_LEAST_LOG = -1e3


@stored("label_lessons")
class LabelLessons(NamedTuple):
    """Each row's L labels, and the network's likeliest classes with their probabilities.

    With Y the neighbors' weighted labels and P the network's weighted probabilities for them,

        logits = a log(probs) + b log(Y + 0.02) + c log(P + 0.02)

    A label that is missing has the number of classes.
    """

    labels: Integer[AnyArray, "M L"]
    classes: Integer[AnyArray, "M L K"]
    probs: Float[AnyArray, "M L K"]

    @classmethod
    def of(cls, prediction: ClassificationPrediction, rows: Rows) -> Self:
        logs, count = _by_label(prediction), prediction._num_classes
        classes = np.argsort(-logs, axis=-1)[..., :_KEPT_CLASSES]
        labels = np.where(rows.mask, rows.y.astype(int), count).reshape(logs.shape[:2])
        probs = np.exp(np.take_along_axis(logs, classes, -1)).astype(np.float16)
        integers = np.min_scalar_type(count)
        return cls(labels.astype(integers), classes.astype(integers), probs)

    def near(self, found: Found, reach: Reach, num_classes: int) -> Near:
        labels, classes, probs = (jnp.asarray(each)[found.slots] for each in self)
        weights = _weights(found, reach, labels < num_classes)

        totals = jax.vmap(jax.vmap(functools.partial(_total_by_class, num_classes), in_axes=1))
        votes, answers = totals(labels, weights), totals(classes, weights[..., None] * probs)
        return _near(found, reach, votes, answers)

    @staticmethod
    def fit(prediction: Prediction, near: Near, rows: Rows) -> Fitted:
        """a, b and c, under a standard normal prior about no change."""
        assert isinstance(prediction, ClassificationPrediction)
        mask = rows.mask.reshape(len(rows.mask), -1)
        labels = rows.y.reshape(mask.shape)[mask].astype(np.intp)
        own = np.maximum(_by_label(prediction)[mask], _LEAST_LOG)
        others = (np.log(each[mask] + _SMOOTHING) for each in (near.first, near.second))
        terms = np.stack([own, *others]).astype(np.float64)
        of_labels = pick(terms, labels[None]).sum(1)

        def loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
            logs = special.log_softmax(np.tensordot(coefficients, terms, 1), axis=-1)
            change = coefficients - _NO_CHANGE
            gradient = np.tensordot(terms, np.exp(logs), 2) - of_labels + change
            return change @ change / 2 - pick(logs, labels).sum(), gradient

        bounds = [(_LEAST_OWN_WEIGHT, None), (None, None), (None, None)]
        best = optimize.minimize(loss_and_gradient, _NO_CHANGE, jac=True, bounds=bounds)
        return Fitted(best.x, best.fun)

    @staticmethod
    def corrected(
        prediction: Prediction,
        near: Near,
        coefficients: Float[AnyArray, " 3"],
        is_applied: Bool[AnyArray, ""],
    ) -> ClassificationPrediction:
        """Away from the data it fades to no change. The mutual information stays as it was."""
        assert isinstance(prediction, ClassificationPrediction)
        own, votes, answers = coefficients
        share = (1 - near.remoteness)[..., None]
        offsets = votes * jnp.log(near.first + _SMOOTHING)
        offsets += answers * jnp.log(near.second + _SMOOTHING)
        logits = (1 + share * (own - 1)) * _by_label(prediction) + share * offsets
        logs = jax.nn.log_softmax(logits).reshape(prediction._by_class.shape)
        aleatoric = jnp.maximum(entropy(logs) - prediction.mutual_information, 0)
        if prediction.log_complement is None:
            new = ClassificationPrediction(logs, aleatoric)
        else:
            new = ClassificationPrediction(logs[..., 1], aleatoric, logs[..., 0])
        return jax.tree.map(lambda a, b: jnp.where(is_applied, a, b), new, prediction)


def _by_label(prediction: ClassificationPrediction) -> Float[AnyArray, "N L C"]:
    logs = prediction._by_class
    return logs if logs.ndim == 3 else logs[:, None]


_MOST_OF_THE_RESIDUAL = 3


@stored("value_lessons")
class ValueLessons(NamedTuple):
    """Each row's residuals r, which are NaN where a target is missing. For each output,

    mean' = mean + α Σ w r        var' = a Σ w r² + b d / d₀ + c epistemic + e noise + f
    """

    residuals: Float[AnyArray, "M L"]

    @classmethod
    def of(cls, prediction: Prediction, rows: Rows) -> Self:
        assert isinstance(prediction, RegressionPrediction)
        residuals = np.where(rows.mask, rows.y - prediction.mean, np.nan)
        return cls(_by_output(residuals).astype(prediction.mean.dtype))

    def near(self, found: Found, reach: Reach, num_classes: int) -> Near:
        residuals = jnp.asarray(self.residuals)[found.slots]
        weights = _weights(found, reach, ~jnp.isnan(residuals))
        residuals = jnp.nan_to_num(residuals)
        return _near(found, reach, (weights * residuals).sum(1), (weights * residuals**2).sum(1))

    @staticmethod
    def fit(prediction: Prediction, near: Near, rows: Rows) -> Fitted:
        """α by weighted least squares, shrunk by one row's worth, and the rest by likelihood."""
        assert isinstance(prediction, RegressionPrediction)
        errors, terms = _by_output(rows.y - prediction.mean), np.asarray(_terms(prediction, near))

        def of_one(output: int) -> tuple[np.ndarray, float]:
            kept = _by_output(rows.mask)[:, output]
            error, shift = errors[kept, output], near.first[kept, output].astype(np.float64)
            variances = terms[kept, output].T.astype(np.float64)
            weights = 1 / (variances[[0, 2, 3]].sum(0) + _TINY)
            evidence = weights @ shift**2 + np.mean(weights * error**2) + _TINY
            share = np.clip(weights @ (shift * error) / evidence, 0, _MOST_OF_THE_RESIDUAL)
            shares = fit_shares(error - share * shift, variances)
            return np.r_[share, shares.weights], shares.losses.sum()

        coefficients, losses = zip(*map(of_one, range(errors.shape[1])), strict=True)
        return Fitted(np.stack(coefficients), sum(losses))

    @staticmethod
    def corrected(
        prediction: Prediction,
        near: Near,
        coefficients: Float[AnyArray, "L 6"],
        is_applied: Bool[AnyArray, " L"],
    ) -> RegressionPrediction:
        """Away from the data the mean goes back, and the variance is at least what it was.

        The epistemic variance stays, unless the new variance has no room for it.
        """
        assert isinstance(prediction, RegressionPrediction)
        share, weights = coefficients[None, :, 0], coefficients[None, :, 1:]
        var = (_terms(prediction, near) * weights).sum(-1)
        var += near.remoteness * jnp.maximum(_by_output(prediction.var) - var, 0)
        mean = _by_output(prediction.mean) + (1 - near.remoteness) * share * near.first
        epistemic = jnp.minimum(_by_output(prediction.epistemic_var), var - weights[..., -1])
        old = prediction.mean, prediction.epistemic_var, prediction.aleatoric_var
        mean, epistemic, aleatoric = (
            jnp.where(is_applied[None], new, _by_output(field)).reshape(field.shape)
            for new, field in zip((mean, epistemic, var - epistemic), old, strict=True)
        )
        cov = covariance(prediction, epistemic, aleatoric)
        return RegressionPrediction(mean, epistemic, aleatoric, cov)


def _terms(prediction: RegressionPrediction, near: Near) -> Float[AnyArray, "N L 5"]:
    """Those of the new variance."""
    xp = namespace(prediction.mean)
    epistemic, noise = _by_output(prediction.epistemic_var), _by_output(prediction.aleatoric_var)
    ones = xp.ones_like(noise)
    return xp.stack([near.second, near.distance * ones, epistemic, noise, ones], axis=-1)


def _by_output(values: AnyArray) -> AnyArray:
    return values if values.ndim == 2 else values[:, None]


Lessons: TypeAlias = LabelLessons | ValueLessons

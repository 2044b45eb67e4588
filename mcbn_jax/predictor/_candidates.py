"""The ways to predict that `fit` chooses among, each calibrated and scored on the tuning rows."""

import abc
import dataclasses
import enum
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, cast

import jax
import numpy as np
from jaxtyping import Float, Int

from mcbn_jax import calibration
from mcbn_jax._base.pytrees import length
from mcbn_jax._base.types import Inputs
from mcbn_jax._base.warn import Caution, Topic, collecting, warn
from mcbn_jax._checks.settings import num_outputs
from mcbn_jax._data.chunks import map_chunks
from mcbn_jax._engine.devices import as_options
from mcbn_jax._engine.tiling import MIB
from mcbn_jax._fitting import shares
from mcbn_jax._math.densities import hits, normal_log_density, pick
from mcbn_jax.kernel import predict, sample_outputs, summarize
from mcbn_jax.likelihoods import Conditioned, Gaussian, Heteroscedastic, Likelihood
from mcbn_jax.likelihoods._classification import Classification
from mcbn_jax.network import Stats
from mcbn_jax.predictions import ClassificationPrediction, Prediction, RegressionPrediction
from mcbn_jax.predictor._job import Job, Model, Rows, piece_size
from mcbn_jax.predictor._units import Units, for_each_output


class Scores(NamedTuple):
    """Sums over each row's targets. Rows are independent, and the targets within one are not.

    Attributes:
        nll: The negative log-likelihood.
        misses: The labels that were misclassified. It is 0 for a regression.
        counts: The number of targets.
    """

    nll: Float[np.ndarray, " N"]
    misses: Float[np.ndarray, " N"]
    counts: Int[np.ndarray, " N"]

    @property
    def mean_nll(self) -> float:
        return float(self.nll.sum() / self.counts.sum())


class Difference(NamedTuple):
    """A mean difference for each target, and its standard error over the rows."""

    mean: float
    error: float

    def exceeds(self, num_errors: float) -> bool:
        return self.mean > num_errors * self.error


def difference(sums: Float[np.ndarray, " N"], counts: Int[np.ndarray, " N"]) -> Difference:
    """The mean difference and its error, from each row's sum and its number of targets."""
    num_rows, total = len(sums), counts.sum()
    mean = float(sums.sum() / total)
    squares = ((sums - mean * counts) ** 2).sum() * num_rows / (num_rows - 1)
    return Difference(mean, math.sqrt(squares) / total)


def by_row(nll: np.ndarray, misses: np.ndarray, mask: np.ndarray) -> Scores:
    """Sums the scores of the elements that `mask` keeps, within each row."""
    within = tuple(range(1, mask.ndim))

    def total(values: np.ndarray) -> np.ndarray:
        return np.where(mask, values, 0).sum(within, np.float64)

    return Scores(total(nll), total(misses), mask.sum(within))


def of_labels(prediction: ClassificationPrediction, y: np.ndarray, mask: np.ndarray) -> Scores:
    """The scores of a classifier, on labels that have been checked."""
    log_probs, labels = np.asarray(jax.device_get(prediction)._by_class), y.astype(np.intp)
    return by_row(-pick(log_probs, labels), hits(log_probs, labels) != 1, mask)


def loses_accuracy(scores: Scores, standard: Scores) -> bool:
    """Whether it misses more labels, by over two standard errors."""
    return difference(scores.misses - standard.misses, scores.counts).exceeds(2)


_CONDITIONING_PARAMETERS = 3  # It fits about this many more numbers than the other candidates.
NOT_FINITE = (
    "The model's outputs on x_val are not all finite, so nothing can be fitted. Check params for "
    "NaN, or mask those targets with `where=`."
)


class Kind(enum.IntEnum):
    """Saved files hold these numbers."""

    STANDARD = 0
    PLAIN = 1
    RECENTERED = 2
    CONDITIONED = 3

    @property
    def label(self) -> str:
        return "standard pass" if self is Kind.STANDARD else f"{self.name.lower()} draws"

    def charge(self, num_rows: int) -> float:
        """How far its mean NLL on the tuning rows flatters it, as in Akaike's criterion."""
        return _CONDITIONING_PARAMETERS / num_rows if self is Kind.CONDITIONED else 0.0


class Candidate(NamedTuple):
    """A calibrated way to predict.

    Attributes:
        kind: Which one it is.
        stats: Its draws.
        likelihood: Its likelihood, in the units of the model's outputs.
        scores: Its scores on the tuning rows, in the targets' units.
        cautions: What calibrating it warned of. The user hears of it only if it is chosen.
        is_restrained: Whether its temperature was kept from falling as far as the rows suggest.
    """

    kind: Kind
    stats: Stats
    likelihood: Likelihood
    scores: Scores
    cautions: tuple[Caution, ...] = ()
    is_restrained: bool = False


@dataclass(frozen=True)
class Tuner(abc.ABC):
    """Calibrates candidates. There is a subclass for each task.

    Attributes:
        model: The network.
        rows: The tuning rows.
        piece: How many rows each call of the network takes.
    """

    model: Model
    rows: Rows
    piece: int

    @abc.abstractmethod
    def calibrate(self, kind: Kind, stats: Stats, standard: Candidate | None) -> Candidate:
        """The candidate with these draws. `standard` is None while that one is calibrated."""

    def predict(self, stats: Stats, likelihood: Likelihood, x: Inputs) -> Prediction:
        """On the host, and in the units of the model's outputs."""
        net, params, keywords = self.model
        return map_chunks(
            lambda rows: predict(net, params, stats, rows, likelihood, **keywords), x, self.piece
        )


# The outputs of all draws are stored up to the lesser of these.
_MAX_STORED_BYTES = 512 * MIB
_MAX_STORED_BUDGETS = 8
# Only a missed label speaks against sharpening. The temperature may halve for this many of them.
_MISSES_PER_HALVING = 2

_Stored: TypeAlias = Float[np.ndarray, "N T ..."]
# The temperature's fit tells logits from probabilities, on more rows than a piece has.
_unchecked_summary = jax.jit(summarize)


@dataclass(frozen=True)
class ClassificationTuner(Tuner):
    """Fits a temperature. It runs each candidate's passes once, if their outputs are small.

    Attributes:
        likelihood: The kind to fit.
        row_bytes: The size of one row's outputs under one draw.
    """

    likelihood: Classification
    row_bytes: int

    def calibrate(self, kind: Kind, stats: Stats, standard: Candidate | None) -> Candidate:
        with collecting() as cautions:
            fitted, predict_with = self._fit_temperature(stats)
            scores = self._scores(predict_with(fitted))
            lowest = _lowest_temperature(scores, standard)
            is_restrained = float(fitted.temperature) < lowest
            if is_restrained:
                fitted = dataclasses.replace(fitted, temperature=np.asarray(lowest))
                scores = self._scores(predict_with(fitted))
        if is_restrained:
            cautions = [each for each in cautions if each.topic is not Topic.AT_BOUND]
        return Candidate(kind, stats, fitted, scores, tuple(cautions), is_restrained)

    def predict(self, stats: Stats, likelihood: Likelihood, x: Inputs) -> Prediction:
        if self._can_store(stats):  # These programs are compiled already.
            return self._summarize(self._outputs(stats, x), likelihood)
        return super().predict(stats, likelihood, x)

    def _fit_temperature(
        self, stats: Stats
    ) -> tuple[Classification, Callable[[Likelihood], Prediction]]:
        """The fit, and how to predict the tuning rows with it or with another temperature."""
        x, y, mask = self.rows
        if self._can_store(stats):
            stored = self._outputs(stats, x)
            samples = stored.swapaxes(0, 1)
            fitted = calibration.fit_temperature(samples, y, self.likelihood, where=mask)
            return fitted, functools.partial(self._summarize, stored)
        net, params, keywords = self.model
        fitted = calibration.fit_temperature_streaming(
            net, params, stats, x, y, self.likelihood, where=mask, **keywords
        )
        return fitted, functools.partial(self.predict, stats, x=x)

    def _can_store(self, stats: Stats) -> bool:
        budget = as_options(**self.model.keywords).budget
        limit = min(_MAX_STORED_BYTES, _MAX_STORED_BUDGETS * budget)
        return length(stats) * length(self.rows) * self.row_bytes <= limit

    def _outputs(self, stats: Stats, x: Inputs) -> _Stored:
        net, params, keywords = self.model

        def rows_first(rows: Inputs) -> _Stored:
            return np.asarray(sample_outputs(net, params, stats, rows, **keywords)).swapaxes(0, 1)

        return map_chunks(rows_first, x, self.piece)

    def _summarize(self, stored: _Stored, likelihood: Likelihood) -> Prediction:
        return map_chunks(
            lambda part: _unchecked_summary(part.swapaxes(0, 1), likelihood), stored, self.piece
        )

    def _scores(self, prediction: Prediction) -> Scores:
        return of_labels(cast(ClassificationPrediction, prediction), self.rows.y, self.rows.mask)


def _lowest_temperature(scores: Scores, standard: Candidate | None) -> float:
    """It is 1 without a miss. Missing more than the standard pass does buys no lower one."""
    misses = scores.misses.sum()
    if standard is not None:
        misses = min(misses, standard.scores.misses.sum())
    return 0.5 ** float(misses / _MISSES_PER_HALVING)


_MAX_ELEMENTS = 2**20  # Of each output. More pixels would not move two weights.


@dataclass(frozen=True)
class RegressionTuner(Tuner):
    """Fits `var = variance_scale * Var_t + noise` for each output, so that neither term vanishes.

    Attributes:
        has_variance_head: Whether the noise is a multiple of the model's own, or a constant.
        units: Those of the targets, in float64.
    """

    has_variance_head: bool
    units: Units

    def calibrate(self, kind: Kind, stats: Stats, standard: Candidate | None) -> Candidate:
        mask, count = self.rows.mask, num_outputs(self.rows.mask.shape)
        with collecting() as cautions:
            unscaled = self._on_tuning_rows(stats, self._likelihood(np.ones((count, 2))))
        errors = self.units.undo(self.rows.y) - np.asarray(unscaled.mean)
        terms = np.stack([unscaled.epistemic_var, unscaled.aleatoric_var], axis=-1)
        _check_outputs(errors[mask], terms[mask])
        columns = errors.reshape(-1, count), terms.reshape(-1, count, 2), mask.reshape(-1, count)
        weights = np.stack([_weights(*(each[:, d] for each in columns)) for d in range(count)])
        scores = self._scores(errors, (terms * weights).sum(-1))
        return Candidate(kind, stats, self._likelihood(weights), scores, tuple(cautions))

    def condition(self, stats: Stats, training: Rows) -> Candidate | None:
        """None if no output gained, since it is then the plain fit."""
        with collecting() as cautions:
            likelihood = self._conditioned(stats, training)
        for caution in cautions:  # Outliers may be why it is not chosen.
            if caution.topic is Topic.OUTLIERS:
                warn(*caution)
        if not np.asarray(likelihood.is_conditioned).any():
            return None
        with collecting() as of_predicting:
            prediction = self._on_tuning_rows(stats, likelihood)
        errors = self.units.undo(self.rows.y) - np.asarray(prediction.mean)
        scores = self._scores(errors, np.asarray(prediction.var))
        return Candidate(Kind.CONDITIONED, stats, likelihood, scores, (*cautions, *of_predicting))

    def _conditioned(self, stats: Stats, training: Rows) -> Conditioned:
        net, params, keywords = self.model
        # Without units a memory map stays on disk.
        y_train = training.y if self.units.is_identity else self.units.undo(training.y)
        try:
            return calibration.condition(
                net,
                params,
                stats,
                training.x,
                y_train,
                self.rows.x,
                self.units.undo(self.rows.y),
                where=_unless_all(self.rows.mask),
                where_train=_unless_all(training.mask),
                **keywords,
            )
        except ValueError as error:
            error.add_note(
                "fit was conditioning its num_samples draws on y_train. Leave out y_train to fit "
                "without that; beside a loader, pass x_val and y_val as arrays."
            )
            raise

    def _on_tuning_rows(self, stats: Stats, likelihood: Likelihood) -> RegressionPrediction:
        return cast(RegressionPrediction, self.predict(stats, likelihood, self.rows.x))

    def _likelihood(self, weights: Float[np.ndarray, "D 2"]) -> Likelihood:
        variance_scale, noise = map(for_each_output, weights.T)
        if self.has_variance_head:
            return Heteroscedastic(variance_scale, noise)
        return Gaussian(1 / noise, variance_scale)

    def _scores(self, errors: np.ndarray, var: np.ndarray) -> Scores:
        mask = self.rows.mask
        nll = -normal_log_density(np.where(mask, errors, 0), np.where(mask, var, 1))
        return by_row(nll + np.log(self.units.scale), np.zeros(()), mask)


def _unless_all(mask: np.ndarray) -> np.ndarray | None:
    return None if mask.all() else mask


def _weights(
    errors: Float[np.ndarray, " N"], terms: Float[np.ndarray, "N 2"], mask: np.ndarray
) -> Float[np.ndarray, " 2"]:
    """For one output. Draws that do not vary here keep the paper's scale of 1."""
    kept = np.flatnonzero(mask)
    if len(kept) > _MAX_ELEMENTS:
        kept = np.random.default_rng(0).choice(kept, _MAX_ELEMENTS, replace=False)
    weights = shares.fit_shares(errors[kept], terms[kept].T).weights
    return np.where(weights > 0, weights, 1)


def _check_outputs(errors: Float[np.ndarray, " N"], terms: Float[np.ndarray, "N 2"]) -> None:
    if not (np.isfinite(errors).all() and np.isfinite(terms).all()):
        raise ValueError(NOT_FINITE)
    if not (terms[:, 1] > 0).all():
        raise ValueError(
            "The model's variance is 0 for some rows of x_val, which no scale can widen. Add a "
            "small floor to it in the model's call."
        )


def tuner_for(job: Job) -> Tuner:
    common = job.model, job.parts.tuning, piece_size(job.parts)
    if isinstance(job.template, Classification):
        return ClassificationTuner(*common, job.template, job.row_bytes)
    assert job.units is not None
    return RegressionTuner(*common, isinstance(job.template, Heteroscedastic), job.units)

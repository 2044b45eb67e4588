"""Calibrating the candidates of a classifier."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias, cast

import numpy as np
from jaxtyping import Float

from mcbn_jax import calibration
from mcbn_jax._base.pytrees import length
from mcbn_jax._base.types import Inputs
from mcbn_jax._base.warn import Topic, collecting
from mcbn_jax._engine.options import as_options
from mcbn_jax._engine.tiling import MIB
from mcbn_jax.kernel import sample_outputs, summarize
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._classification import Classification
from mcbn_jax.network import Stats
from mcbn_jax.predictions import ClassificationPrediction, Prediction
from mcbn_jax.predictor._candidates import Candidate, Kind, Tuner
from mcbn_jax.predictor._model import in_pieces
from mcbn_jax.predictor._scores import Scores, of_labels

# The outputs of all draws are stored up to the lesser of these.
_MAX_STORED_BYTES = 512 * MIB
_MAX_STORED_BUDGETS = 8
# Only a missed label speaks against sharpening. The temperature may halve for this many of them.
_MISSES_PER_HALVING = 2

_Stored: TypeAlias = Float[np.ndarray, "N T ..."]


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

        return in_pieces(rows_first, x, self.piece)

    def _summarize(self, stored: _Stored, likelihood: Likelihood) -> Prediction:
        return in_pieces(
            lambda part: summarize(part.swapaxes(0, 1), likelihood), stored, self.piece
        )

    def _scores(self, prediction: Prediction) -> Scores:
        return of_labels(cast(ClassificationPrediction, prediction), self.rows.y, self.rows.mask)


def _lowest_temperature(scores: Scores, standard: Candidate | None) -> float:
    """It is 1 without a miss. Missing more than the standard pass does buys no lower one."""
    misses = scores.misses.sum()
    if standard is not None:
        misses = min(misses, standard.scores.misses.sum())
    return 0.5 ** float(misses / _MISSES_PER_HALVING)

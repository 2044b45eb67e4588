"""Calibrating the candidates of a regression."""

from dataclasses import dataclass
from typing import cast

import numpy as np
from jaxtyping import Float

from mcbn_jax import calibration
from mcbn_jax._base.warn import collecting
from mcbn_jax._checks.settings import num_outputs
from mcbn_jax._fitting import shares
from mcbn_jax.likelihoods import Conditioned, Gaussian, Heteroscedastic, Likelihood
from mcbn_jax.network import Stats
from mcbn_jax.predictions import RegressionPrediction
from mcbn_jax.predictor._candidates import NOT_FINITE, Candidate, Kind, Tuner
from mcbn_jax.predictor._scores import Scores, by_row
from mcbn_jax.predictor._units import Units, for_each_output
from mcbn_jax.predictor._validation import Rows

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
            if not np.asarray(likelihood.is_conditioned).any():
                return None
            prediction = self._on_tuning_rows(stats, likelihood)
        errors = self.units.undo(self.rows.y) - np.asarray(prediction.mean)
        scores = self._scores(errors, np.asarray(prediction.var))
        return Candidate(Kind.CONDITIONED, stats, likelihood, scores, tuple(cautions))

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
                "without that."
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
        nll = shares.losses(np.where(mask, errors, 0), np.where(mask, var, 1))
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

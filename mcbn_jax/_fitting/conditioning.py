"""Choosing one output's `Posterior` on validation data. It runs on the host, in float64."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from mcbn_jax._base.types import AnyArray
from mcbn_jax._fitting.noise import Noise, fit_noise
from mcbn_jax._fitting.shares import Shares, fit_shares, losses
from mcbn_jax._math import posterior
from mcbn_jax._math.posterior import Features, Posterior

# Values of k, as multiples of the draws' mean variance on the training rows.
_RIDGES = np.logspace(-3, 3, 7)
_NOVELTY_RIDGE = 0.03
# Quantiles of the validation rows' novelty: where the guard may set in, and where the data end.
_ONSETS = (0.5, 0.8, 0.95)
_FIRST, _HIGH, _LAST = 0.01, 0.95, 0.99
# An earlier guard is worth this much validation loss, in nats: in all, and for each element.
_GUARD_TOLERANCE, _GUARD_TOLERANCE_EACH = 2.0, 0.005
_LEAST_GAIN = 1.0  # Over the plain fit, in nats in all.
_NOISE_FLOOR = 0.1  # Of the model's mean noise. It bounds the weight of any one row.
_MAX_LEVERAGE = 0.999
_TINY = 1e-12


class Elements(NamedTuple):
    """Elements of one output.

    Attributes:
        mean: The mean over the draws.
        phi: `(f_t - mean) / sqrt(T)`.
        head: The variance that the model predicts, or None.
        error: The target less the mean.
    """

    mean: Float[np.ndarray, " N"]
    phi: Float[np.ndarray, "N T"]
    head: Float[np.ndarray, " N"] | None
    error: Float[np.ndarray, " N"]

    def features(self, unit: float, basis: Float[np.ndarray, "T T"]) -> Features:
        head = np.ones_like(self.mean) if self.head is None else self.head / unit**2
        return Features(self.mean / unit, self.phi @ basis / unit, head + _TINY)

    def weights(self, validation: Self) -> Float[np.ndarray, " N"]:
        """Rows count by the inverse of the noise that the model predicts for them."""
        if self.head is None or validation.head is None or not validation.head.any():
            return np.ones_like(self.mean)
        return 1 / (self.head / validation.head.mean() + _NOISE_FLOOR)


class Sums(NamedTuple):
    """All that the posterior needs of the training rows. W holds their weights.

    Attributes:
        gram: `Φᵀ W Φ`.
        projection: `Φᵀ W (y - mean)`.
        weight: The trace of W.
    """

    gram: Float[np.ndarray, "T T"]
    projection: Float[np.ndarray, " T"]
    weight: float

    @classmethod
    def of(cls, rows: Elements, validation: Elements) -> Self:
        weights = rows.weights(validation)
        roots = rows.phi * np.sqrt(weights)[:, None]
        return cls(roots.T @ roots, (weights * rows.error) @ rows.phi, weights.sum())

    def merge(self, other: Self) -> Self:
        return type(self)(
            self.gram + other.gram, self.projection + other.projection, self.weight + other.weight
        )


class _Scored(NamedTuple):
    fit: Posterior
    loss: float


class Search:
    """The candidates for one output, and the choice among them.

    Args:
        sums: Of all training rows.
        training: Some of those rows, for the noise function.
        validation: The rows that choose.
        objective: One of `shares.OBJECTIVES`.
    """

    def __init__(
        self, sums: Sums, training: Elements, validation: Elements, objective: str
    ) -> None:
        spread = np.trace(sums.gram) / sums.weight
        self._unit = float(np.sqrt(spread or np.mean(validation.error**2) or 1))
        eigenvalues, basis = np.linalg.eigh(sums.gram / self._unit**2)
        self._eigenvalues, self._basis = np.maximum(eigenvalues[::-1], 0), basis[:, ::-1]
        self._projection = sums.projection @ self._basis / self._unit**2
        self._objective = objective
        self._has_head = training.head is not None

        self._train = training.features(self._unit, self._basis)
        self._train_errors = training.error / self._unit
        self._train_weights = training.weights(validation)
        self._val = validation.features(self._unit, self._basis)
        self._val_errors = validation.error / self._unit
        self._knots = np.quantile(self._train.mean, np.linspace(0, 1, posterior.NUM_KNOTS))
        self._train_inputs = np.asarray(self._train.noise_inputs(self._knots))
        self._val_inputs = self._val.noise_inputs(self._knots)
        self._plain = self._fit_shares(self._val_errors, [self._val.spread, self._val.head])

    def best(self) -> Posterior:
        """The best candidate under its guard, or the plain fit if that is as good."""
        chosen = min(self._candidates(), key=lambda candidate: candidate.loss)
        guarded = [self._guarded(chosen.fit, onset) for onset in _ONSETS]
        plain = self._scored(dataclasses.replace(chosen.fit, is_conditioned=np.array(False)))
        count = len(self._val_errors)
        nat = 1 if self._objective == "nll" else plain.loss / count / 2
        tolerance = nat * (_GUARD_TOLERANCE + _GUARD_TOLERANCE_EACH * count)
        least = min(each.loss for each in guarded)
        most = min(least + tolerance, plain.loss - nat * _LEAST_GAIN)
        return next((each.fit for each in guarded if each.loss <= most), plain.fit)

    def _candidates(self) -> Iterator[_Scored]:
        """For each k, with the draws' own mean and with the corrected one."""
        unchanged = np.zeros_like(self._projection)
        own_noise = fit_noise(self._train_inputs, self._train_errors)
        for ridge in _RIDGES:
            precisions = self._eigenvalues + ridge
            yield self._candidate(precisions, unchanged, own_noise)
            weights = self._projection / precisions
            noise = fit_noise(self._train_inputs, self._left_out(precisions, weights))
            yield self._candidate(precisions, weights, noise)

    def _left_out(self, precisions: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Each training residual, had its row been left out of the conditioning."""
        leverage = np.minimum(self._train_weights * self._train.leverage(precisions), _MAX_LEVERAGE)
        return (self._train_errors - self._train.dot(weights)) / (1 - leverage)

    def _candidate(self, precisions: np.ndarray, weights: np.ndarray, noise: Noise) -> _Scored:
        val, ones = self._val, np.ones_like(self._val_errors)
        errors = self._val_errors - val.dot(weights)
        head = val.head if self._has_head else 0 * ones
        noise_values = posterior.noise_function(self._val_inputs, *noise)
        scales = self._fit_shares(errors, [val.leverage(precisions), noise_values, head, ones])
        novelty_precisions = self._eigenvalues + _NOVELTY_RIDGE
        novelty = val.leverage(novelty_precisions) + _TINY
        first, high, last = np.quantile(novelty, [_FIRST, _HIGH, _LAST])
        fit = Posterior(
            is_conditioned=np.array(True),
            unit=np.array(self._unit),
            plain_scales=self._plain.weights,
            basis=self._basis,
            precisions=precisions,
            weights=weights,
            knots=self._knots,
            noise_weights=noise.weights,
            noise_limits=noise.limits,
            scales=scales.weights,
            novelty_precisions=novelty_precisions,
            novelty_limits=np.array([first, high]),
            novelty_scale=np.mean(errors**2) / high,
            novelty_edge=last,
        )
        return _Scored(fit, scales.losses.sum())

    def _guarded(self, fit: Posterior, onset: float) -> _Scored:
        novelty = self._val.leverage(fit.novelty_precisions) + _TINY
        limits = np.quantile(novelty, [_FIRST, onset])
        return self._scored(dataclasses.replace(fit, novelty_limits=limits))

    def _scored(self, fit: Posterior) -> _Scored:
        shift, epistemic, aleatoric = map(np.asarray, posterior.predict(fit, self._val))
        each = losses(self._val_errors - shift, epistemic + aleatoric, self._objective)
        return _Scored(fit, each.sum())

    def _fit_shares(self, errors: AnyArray, terms: list[AnyArray]) -> Shares:
        return fit_shares(np.asarray(errors), np.stack(terms), self._objective)

"""Choosing one output's `Posterior` on validation data. It runs on the host, in float64."""

import copy
import dataclasses
import functools
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int
from scipy import optimize, special

from mcbn_jax._base.pytrees import take_rows
from mcbn_jax._base.types import AnyArray
from mcbn_jax._fitting.shares import Shares, fit_shares
from mcbn_jax._math import posterior
from mcbn_jax._math.densities import normal_losses
from mcbn_jax._math.posterior import Features, Posterior

# Values of k, as multiples of the draws' mean variance on the training rows.
_RIDGES = np.logspace(-3, 3, 7)
_NOVELTY_RIDGE = 0.03
# Quantiles of the validation rows' novelty: where the guard may set in, and where the data end.
_ONSETS = (0.5, 0.8, 0.95)
_FIRST, _HIGH, _LAST = 0.01, 0.95, 0.99
_CHANCE = 2.0  # A difference of this many nats, over all validation rows, may well be chance.
_GUARD_TOLERANCE = 0.005  # An earlier guard is also worth this many nats for each element.
_NOISE_FLOOR = 0.1  # Of the model's mean noise. It bounds the weight of any one row.
_MAX_LEVERAGE = 0.999
_TINY = 1e-12
# For the fit of the noise function.
_NOISE_PENALTY = 100  # On standardized inputs' weights, against twice the summed NLL.
_LEAST_SQUARE = 1e-4  # Of the mean square. An exact hit must not pull the variance to 0.
_LEAST_SIZE = 5e-3  # An input that varies far less may be all rounding, and must not be magnified.
_MAX_EXPONENT = 50  # Keeps a long step of the search finite.


class Elements(NamedTuple):
    """Elements of one output.

    Attributes:
        mean: The mean over the draws.
        phi: `(f_t - mean) / sqrt(T)`.
        head: The variance that the model predicts, or None.
        error: The target less the mean.
        row: The number of the row that it is in.
    """

    mean: Float[np.ndarray, " N"]
    phi: Float[np.ndarray, "N T"]
    head: Float[np.ndarray, " N"] | None
    error: Float[np.ndarray, " N"]
    row: Int[np.ndarray, " N"]

    def features(self, unit: float, basis: Float[np.ndarray, "T T"]) -> Features:
        head = np.ones_like(self.mean) if self.head is None else self.head / unit**2
        return Features(self.mean / unit, self.phi @ basis / unit, head + _TINY)

    def weights(self, validation: Self) -> Float[np.ndarray, " N"]:
        """Each row's weight: the inverse of the noise that the model predicts for it."""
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


class _Noise(NamedTuple):
    """The arguments of `noise_function`."""

    weights: Float[np.ndarray, " F"]
    limits: Float[np.ndarray, " 2"]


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
        self._knots = np.quantile(self._train.mean, np.linspace(0, 1, posterior.NUM_KNOTS))
        self._train_inputs = np.asarray(self._train.noise_inputs(self._knots))
        self._noise = functools.cache(self._noise_of)  # The fits without a fold share these.
        self._validate_on(validation)

    def without(self, rows: Int[np.ndarray, " n"]) -> Self:
        """The same search, on the validation elements outside these rows."""
        search = copy.copy(self)
        search._validate_on(take_rows(self._validation, ~np.isin(self._validation.row, rows)))
        return search

    def _validate_on(self, validation: Elements) -> None:
        self._validation = validation
        self._val = validation.features(self._unit, self._basis)
        self._val_errors = validation.error / self._unit
        self._val_inputs = self._val.noise_inputs(self._knots)
        self._plain = self._fit_shares(self._val_errors, [self._val.spread, self._val.head])

    def best(self) -> Posterior:
        """The consensus of the candidates under its guard, or the plain fit if none beats that."""
        own_noise = self._noise(1, 0)  # Without a correction, k does not matter.
        uncorrected = [self._candidate(ridge, 0, own_noise).loss for ridge in _RIDGES]
        corrected = [self._candidate(ridge, 1, self._noise(ridge, 1)).loss for ridge in _RIDGES]
        candidates = np.array([uncorrected, corrected])
        fit = self._consensus(candidates)
        plain = self._scored(dataclasses.replace(fit, is_conditioned=np.array(False)))
        if candidates.min() >= plain.loss:
            return plain.fit
        guarded = [self._guarded(fit, onset) for onset in _ONSETS]
        least = min(plain.loss, *(each.loss for each in guarded))
        tolerance = self._nat * (_CHANCE + _GUARD_TOLERANCE * len(self._val_errors))
        return next((each.fit for each in guarded if each.loss <= least + tolerance), plain.fit)

    @property
    def _nat(self) -> float:
        """How much of the objective is worth about one nat of likelihood."""
        return 1.0 if self._objective == "nll" else self._plain.losses.mean() / 2

    def _consensus(self, candidates: Float[np.ndarray, "2 K"]) -> Posterior:
        """Averages k, and whether to correct the mean, by the candidates' validation losses.

        On a small validation set that does better than taking the best one.
        """
        votes = special.softmax(-candidates / (self._nat * _CHANCE))
        ridge = np.exp(votes.sum(0) @ np.log(_RIDGES))
        share = votes[1].sum()
        return self._candidate(ridge, share, self._noise(ridge, share)).fit

    def _noise_of(self, ridge: float, share: float) -> _Noise:
        """The noise function of the training residuals, each as if its row had been left out."""
        precisions = self._eigenvalues + ridge
        leverage = np.minimum(self._train_weights * self._train.leverage(precisions), _MAX_LEVERAGE)
        residuals = self._train_errors - self._train.dot(self._projection / precisions)
        left_out = share * residuals / (1 - leverage) + (1 - share) * self._train_errors
        return _fit_noise(self._train_inputs, left_out)

    def _candidate(self, ridge: float, share: float, noise: _Noise) -> _Scored:
        """The fit with k = `ridge` and this share of the mean's correction, without a guard."""
        precisions = self._eigenvalues + ridge
        weights = share * self._projection / precisions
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
        losses = normal_losses(self._val_errors - shift, epistemic + aleatoric, self._objective)
        return _Scored(fit, losses.values.sum())

    def _fit_shares(self, errors: AnyArray, terms: list[AnyArray]) -> Shares:
        return fit_shares(np.asarray(errors), np.stack(terms), self._objective)


def _fit_noise(inputs: Float[np.ndarray, "N F"], residuals: Float[np.ndarray, " N"]) -> _Noise:
    """A log-linear model of the residuals' variance, by penalized Gaussian likelihood.

    Its values are held within their 1st and 99th percentiles. The first input is 1. The last is
    the log of the model's own noise, which the penalty favours.
    """
    centre, size = inputs.mean(0), np.hypot(inputs.std(0), _LEAST_SIZE)
    centre[0], size[0] = 0, 1
    design = (inputs - centre) / size
    squares = residuals**2 + _LEAST_SQUARE * (np.mean(residuals**2) or 1)
    targets = np.log(squares) - inputs[:, -1]
    ridge = np.full(design.shape[1], _NOISE_PENALTY / len(design))
    ridge[0] = 0

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logs = design @ weights
        ratios = np.exp(np.minimum(targets - logs, _MAX_EXPONENT))
        loss = np.mean(logs + ratios) + 0.5 * ridge @ weights**2
        return loss, (1 - ratios) @ design / len(design) + ridge * weights

    start = np.zeros(design.shape[1])
    start[0] = np.log(np.exp(targets).mean())
    best = optimize.minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", tol=1e-6)
    weights = best.x / size
    weights[0] -= weights @ centre
    weights[-1] += 1
    return _Noise(weights, np.quantile(inputs @ weights, [0.01, 0.99]))

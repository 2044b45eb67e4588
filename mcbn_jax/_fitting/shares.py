"""Fitting `var = Σ_j weight_j * term_j` so that no term drops out. It runs on the host."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import optimize

from mcbn_jax._math.densities import normal_losses

OBJECTIVES = ("nll", "crps")

# The prior on the terms' shares of the variance is a Dirichlet that is worth this many rows a term.
_PRIOR_ROWS = 0.5
_LOG_RANGE = math.log(1e8)  # Of each weight, either way from the mean squared error.


class Shares(NamedTuple):
    """Each term's weight, and each element's loss under them, in the errors' own units."""

    weights: Float[np.ndarray, " J"]
    losses: Float[np.ndarray, " N"]


def fit_shares(
    errors: Float[np.ndarray, " N"], terms: Float[np.ndarray, "J N"], objective: str = "nll"
) -> Shares:
    """The weights of non-negative terms with the least loss, under a weak prior on their shares.

    A term that is 0 throughout gets the weight 0. At least one must be positive throughout.
    """
    errors, terms = np.asarray(errors, np.float64), np.asarray(terms, np.float64)
    unit = np.sqrt(np.mean(errors**2)) or np.finfo(np.float32).eps
    sizes = terms.mean(1)
    used = sizes > 0
    weights = np.zeros(len(terms))
    found = _minimize(errors / unit, terms[used] / sizes[used, None], objective)
    weights[used] = found * unit**2 / sizes[used]
    return Shares(weights, normal_losses(errors, weights @ terms, objective).values)


def _minimize(errors: np.ndarray, terms: np.ndarray, objective: str) -> Float[np.ndarray, " J"]:
    """The best weights, for errors and terms whose typical size is 1."""
    count = len(terms)
    # Near its optimum the CRPS is about a quarter as curved as the NLL.
    prior = _PRIOR_ROWS / len(errors) / (1 if objective == "nll" else 4)

    def loss_and_gradient(log_weights: np.ndarray) -> tuple[float, np.ndarray]:
        weights = np.exp(log_weights)
        shares = weights / weights.sum()
        var = weights @ terms
        values, slopes = normal_losses(errors, var, objective)
        gradient = weights * (terms @ (slopes / var)) / len(errors)
        return values.mean() - prior * np.log(shares).sum(), gradient - prior * (1 - count * shares)

    start = np.full(count, -math.log(count))
    bounds = [(-_LOG_RANGE, _LOG_RANGE)] * count
    best = optimize.minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds)
    return np.exp(best.x)

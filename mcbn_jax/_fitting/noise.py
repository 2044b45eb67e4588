"""A log-linear model of the noise variance, fitted to residuals on the host."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import optimize

_RIDGE = 100  # On the weights of standardized inputs, against twice the summed NLL.
_LEAST_SQUARE = 1e-4  # Of the mean square. An exact hit must not pull the variance to 0.
_LEAST_SIZE = 5e-3  # An input that varies far less may be all rounding, and must not be magnified.
_MAX_EXPONENT = 50  # Keeps a long step of the search finite.


class Noise(NamedTuple):
    """The arguments of `noise_function`."""

    weights: Float[np.ndarray, " F"]
    limits: Float[np.ndarray, " 2"]


def fit_noise(inputs: Float[np.ndarray, "N F"], residuals: Float[np.ndarray, " N"]) -> Noise:
    """By penalized Gaussian likelihood, held within its 1st and 99th percentiles.

    The first input is 1. The last is the log of the model's own noise, which the penalty favours.
    """
    centre, size = inputs.mean(0), np.hypot(inputs.std(0), _LEAST_SIZE)
    centre[0], size[0] = 0, 1
    design = (inputs - centre) / size
    squares = residuals**2 + _LEAST_SQUARE * (np.mean(residuals**2) or 1)
    targets = np.log(squares) - inputs[:, -1]
    ridge = np.full(design.shape[1], _RIDGE / len(design))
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
    return Noise(weights, np.quantile(inputs @ weights, [0.01, 0.99]))

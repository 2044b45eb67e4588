"""The methods that are compared, each fitted on one set of training and validation rows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

import mcbn_jax as mcbn
from benchmarks.common import Params, Samples
from benchmarks.uci import networks
from benchmarks.uci.data import Data, Part
from benchmarks.uci.networks import Setting
from mcbn_jax import metrics

Sampler: TypeAlias = Callable[[Part], Samples]
"""The outputs of every pass over a part's held-out rows, in the data's units."""
Method: TypeAlias = Callable[[Part], mcbn.RegressionPrediction]
"""Predicts a part's held-out rows, in the data's units."""


class Trained(NamedTuple):
    """A network, and the part whose training rows it saw. That part's other rows validate."""

    data: Data
    val: Part
    setting: Setting
    variables: Params


class Calibrated(NamedTuple):
    likelihood: mcbn.Likelihood[mcbn.RegressionPrediction]
    loss: float


def calibrate(samples: Samples, y: np.ndarray, objective: str = "nll") -> Calibrated:
    """τ and the variance scale, or both scales of a variance head."""
    fit = mcbn.calibration.fit_scales if isinstance(samples, tuple) else mcbn.tau.fit
    likelihood, info = fit(samples, y, objective=objective, full_output=True)
    return Calibrated(likelihood, float(info.loss))


def calibrated(sample: Sampler, val: Part, objective: str = "nll") -> Method:
    likelihood = calibrate(sample(val), val.y, objective).likelihood
    return lambda part: mcbn.summarize(sample(part), likelihood)


def sampler(model: Trained, draws: int) -> Sampler:
    """MCBN, or Monte Carlo dropout if the network has dropout. It samples each part once."""
    found: dict[bytes, Samples] = {}

    def sample(part: Part) -> Samples:
        rows = part.x.tobytes()
        if rows not in found:
            found[rows] = networks.samples(
                model.data, part, model.setting, model.variables, 0, draws
            )
        return found[rows]

    return sample


def sampled(model: Trained, draws: int) -> Method:
    return calibrated(sampler(model, draws), model.val)


def ensemble(model: Trained, members: Sequence[Params]) -> Method:
    """The standard passes of networks like `model`. One member makes it the standard pass."""
    module = model.setting.model(model.data)

    def sample(part: Part) -> Samples:
        outputs = [networks.standard_pass(module, variables, part.x) for variables in members]
        return part.in_units(jax.tree.map(lambda *leaves: np.stack(leaves), *outputs))

    return calibrated(sample, model.val)


def conditioned(model: Trained, draws: int, objective: str = "nll") -> Method:
    """The draws of `sampled`, conditioned on the training rows."""
    data, val, setting, params = model
    net = mcbn.from_linen(setting.model(data))
    stats = mcbn.sample_stats(
        jax.random.key(0),
        net,
        params,
        val.x_train,
        batch_size=setting.batch_size,
        num_samples=draws,
    )
    y_val = (val.y - val.y_mean) / val.y_std
    noise = mcbn.calibration.condition(
        net, params, stats, val.x_train, val.y_train, val.x, y_val, objective=objective
    )
    return lambda part: mcbn.predict(net, params, stats, part.x, noise).rescale(
        val.y_std, val.y_mean
    )


def one_call(model: Trained) -> Method:
    """`mcbn.fit` with its defaults. It tunes on only half of the validation rows."""
    data, val, setting, params = model
    predictor = mcbn.fit(
        jax.random.key(0),
        mcbn.from_linen(setting.model(data)),
        params,
        val.x_train,
        val.x,
        val.y,
        mcbn.Heteroscedastic() if setting.heteroscedastic else mcbn.Gaussian(1.0),
        batch_size=setting.batch_size,
        y_train=val.in_units(val.y_train),
        target_scale=val.y_std,
        target_offset=val.y_mean,
        progress=False,
    )
    return lambda part: predictor.predict(part.x)


def scores(method: Method, test: Part) -> dict[str, float]:
    return {name: float(value) for name, value in _scores(method(test), test.y).items()}


@jax.jit
def _scores(prediction: mcbn.RegressionPrediction, y: jax.Array) -> dict[str, jax.Array]:
    return {
        "pll": metrics.log_likelihood(prediction, y),
        "crps": metrics.crps(prediction, y),
        "rmse": metrics.rmse(prediction, y),
        "coverage": metrics.coverage(prediction.interval(0.9), y),
    }

"""The methods that are compared, each fitted on one set of training and validation rows."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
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


def mixed(members: Sequence[Method]) -> Method:
    return lambda part: mcbn.mix([member(part) for member in members])


def one_call(model: Trained, neighbors: bool = False) -> mcbn.Predictor[mcbn.RegressionPrediction]:
    """`mcbn.fit` with its defaults."""
    data, val, setting, params = model
    return mcbn.fit(
        jax.random.key(0),
        mcbn.from_linen(setting.model(data)),
        params,
        val.x_train,
        val.x,
        val.y,
        mcbn.Heteroscedastic if setting.heteroscedastic else mcbn.Gaussian,
        batch_size=setting.batch_size,
        y_train=val.in_units(val.y_train),
        neighbors=neighbors,
        target_scale=val.y_std,
        target_offset=val.y_mean,
        progress=False,
    )


def predicting(predictor: mcbn.Predictor[mcbn.RegressionPrediction]) -> Method:
    return lambda part: predictor.predict(part.x)


@functools.cache
def _members_as_draws(module: nn.Module) -> mcbn.Network:
    """The layer `member` picks one of the stacked networks. The first describes the rows."""
    net = mcbn.from_linen(module)

    def member(stacked: Params, index: jax.Array | int) -> Params:
        return jax.tree.map(lambda leaf: leaf[index], stacked)

    def batch_stats(stacked: Params, x: jax.Array) -> mcbn.Stats:
        return net.batch_stats(member(stacked, 0), x) | {"member": _numbered(np.zeros(()))}

    def apply(stacked: Params, stats: mcbn.Stats, x: jax.Array) -> Samples:
        return module.apply(member(stacked, stats["member"].mean[0].astype(int)), x)

    def row_stats(stacked: Params, stats: mcbn.Stats, x: jax.Array) -> mcbn.Stats:
        assert net.row_stats is not None
        own = {path: layer for path, layer in stats.items() if path != "member"}
        return net.row_stats(member(stacked, 0), own, x) | {"member": _numbered(np.zeros(len(x)))}

    return mcbn.from_functions(batch_stats, apply, row_stats=row_stats)


def _numbered(numbers: np.ndarray) -> mcbn.LayerStats:
    return mcbn.LayerStats(jnp.float32(numbers[..., None]), jnp.ones((*numbers.shape, 1)))


def ensemble_with_neighbors(model: Trained, members: Sequence[Params]) -> Method:
    data, val, setting, _ = model
    module, count = setting.model(data), len(members)
    running = mcbn.running_stats(mcbn.from_linen(module), members[0], val.x)
    stats = jax.tree.map(lambda leaf: leaf.repeat(count, 0), running)
    stats["member"] = _numbered(np.arange(count))
    trained = _members_as_draws(module), jax.tree.map(lambda *m: jnp.stack(m), *members), stats
    rows = val.x_train, val.y_train, val.x, (val.y - val.y_mean) / val.y_std
    kind = mcbn.Heteroscedastic if setting.heteroscedastic else mcbn.Gaussian
    memory = mcbn.neighbors.fit(*trained, *rows, kind, progress=False)

    def predict(part: Part) -> mcbn.RegressionPrediction:
        prediction = mcbn.neighbors.predict(*trained, part.x, memory)
        return cast(mcbn.RegressionPrediction, prediction).rescale(val.y_std, val.y_mean)

    return predict


def scores(method: Method, test: Part) -> dict[str, float]:
    """`pll_new` leaves out the rows whose inputs are those of a training row."""
    known = {row.tobytes() for row in test.x_train}
    is_new = np.array([row.tobytes() not in known for row in test.x])
    return {name: float(value) for name, value in _scores(method(test), test.y, is_new).items()}


@jax.jit
def _scores(
    prediction: mcbn.RegressionPrediction, y: jax.Array, is_new: jax.Array
) -> dict[str, jax.Array]:
    return {
        "pll": metrics.log_likelihood(prediction, y),
        "pll_new": metrics.log_likelihood(prediction, y, where=is_new),
        "new": is_new.mean(),
        "crps": metrics.crps(prediction, y),
        "rmse": metrics.rmse(prediction, y),
        "coverage": metrics.coverage(prediction.interval(0.9), y),
    }

"""What a type checker sees of the public functions. tests/test_types.py runs mypy on this file."""

from collections.abc import Iterator
from typing import Any, assert_type

import jax
import numpy as np

import mcbn_jax as mcbn
from mcbn_jax import ClassificationPrediction, RegressionPrediction, calibration
from mcbn_jax.likelihoods._protocol import LikelihoodTree


def predictions(net: mcbn.Network, stats: mcbn.Stats, x: np.ndarray, some: mcbn.Likelihood) -> None:
    noise, key = mcbn.Gaussian([1.0, 2.0]), jax.random.key(0)
    assert_type(mcbn.predict(net, None, stats, x, noise), RegressionPrediction)
    assert_type(mcbn.predict(net, None, stats, x, mcbn.Bernoulli()), ClassificationPrediction)
    assert_type(mcbn.predict(net, None, stats, x, some), mcbn.Prediction)
    assert_type(mcbn.summarize(x, mcbn.Heteroscedastic()), RegressionPrediction)
    assert_type(mcbn.summarize(x, mcbn.Categorical(2.0)), ClassificationPrediction)
    assert_type(mcbn.predict_batches(net, None, stats, [x], noise), Iterator[RegressionPrediction])
    at_once = mcbn.sample_and_predict(key, net, None, x, x, noise, batch_size=2, num_samples=2)
    assert_type(at_once, RegressionPrediction)
    assert_type(at_once.std, jax.Array)
    assert_type(at_once.rescale([2.0, 3.0], 1.0), RegressionPrediction)
    assert_type(mcbn.metrics.compare(at_once, at_once, x)["nll"], mcbn.metrics.ScoreComparison)
    assert_type(mcbn.standard_error(net, None, stats, x, noise), dict[str, jax.Array])


def heads(net: mcbn.Network, stats: mcbn.Stats, x: np.ndarray) -> None:
    tree = {"class": mcbn.Categorical(), "size": mcbn.Gaussian(1.0)}
    assert_type(mcbn.predict(net, None, stats, x, tree), Any)
    assert_type(mcbn.summarize((x, x), (mcbn.Bernoulli(), None)), Any)
    assert_type(mcbn.predict_batches(net, None, stats, [x], tree), Iterator[Any])
    mcbn.save("draws.npz", stats, tree)


class Exceeds(mcbn.Likelihood[dict[str, jax.Array]]):
    limit: float

    def reduce(self, outputs: jax.Array) -> mcbn.Mean:
        return mcbn.Mean(outputs > self.limit)

    def finish(self, reduced: jax.Array) -> dict[str, jax.Array]:
        return {"share": reduced}


def your_own(net: mcbn.Network, stats: mcbn.Stats, x: np.ndarray) -> None:
    assert_type(mcbn.predict(net, None, stats, x, Exceeds(limit=2.0)), dict[str, jax.Array])
    mcbn.warm_up(net, None, stats, x, Exceeds(2.0), max_rows=4)
    Exceeds()  # type: ignore[call-arg]


def fits(net: mcbn.Network, stats: mcbn.Stats, x: np.ndarray, y: list[int]) -> None:
    assert_type(mcbn.tau.fit(x, y), mcbn.Gaussian)
    assert_type(mcbn.tau.fit(x, y, full_output=True), tuple[mcbn.Gaussian, mcbn.tau.FitInfo])
    assert_type(calibration.fit_scales((x, x), y), mcbn.Heteroscedastic)
    assert_type(calibration.fit_temperature(x, y), mcbn.Categorical)
    assert_type(
        calibration.fit_temperature(x, y, mcbn.Bernoulli(), full_output=True),
        tuple[mcbn.Bernoulli, calibration.FitInfo],
    )
    assert_type(calibration.fit_temperature_streaming(net, None, stats, x, y), mcbn.Categorical)
    assert_type(calibration.condition(net, None, stats, x, y, x, y), mcbn.Conditioned)
    predictor = mcbn.fit(jax.random.key(0), net, None, x, x, y, mcbn.Gaussian, batch_size=32)
    assert_type(predictor.predict(x), mcbn.RegressionPrediction)
    assert_type(mcbn.load("draws.npz"), tuple[mcbn.Stats, mcbn.Likelihood | LikelihoodTree | None])


def mistakes(x: np.ndarray) -> None:
    """Each line must be an error, since mypy reports an ignore that is not needed."""
    print(mcbn.summarize(x, mcbn.Gaussian(1.0)).probs)  # type: ignore[attr-defined]
    mcbn.summarize(x, mcbn.Gaussian)  # type: ignore[call-overload]
    mcbn.metrics.rmse(mcbn.summarize(x, mcbn.Categorical()), x)  # type: ignore[arg-type]
    calibration.fit_temperature(x, x, mcbn.Gaussian(1.0))  # type: ignore[call-overload]

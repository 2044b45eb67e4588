"""How long a fresh process takes to its first answer, which is nearly all compilation.

The unit is a *plain compile*: the first call of `jax.jit(model.apply)` for the paper's MLP, in a
fresh process too. Imports and loading the weights are not timed, and no persistent cache is used.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from flax import serialization

import mcbn_jax as mcbn
from benchmarks.common import Params

_ROOT = Path(__file__).parents[2]
_ROUNDS = 5
_FEATURES = 13
_CLASSES = 3
_BATCH_SIZE = 32
_DRAWS = 128  # As many as `mcbn.fit` takes by default.
_EPOCHS = 20
_TRAIN, _VAL, _TEST = slice(0, 1000), slice(1000, 1400), slice(1400, 1500)

_Result = TypeVar("_Result")


class _Problem(NamedTuple):
    model: mcbn.models.MLP
    x: np.ndarray
    y: np.ndarray


class _Setup(NamedTuple):
    """What a process has before its clock starts."""

    problem: _Problem
    params: Params
    key: jax.Array


class _Cost(NamedTuple):
    seconds: float
    programs: int


class _Stopwatch:
    """Records the cost of each step of one process."""

    def __init__(self) -> None:
        self.costs: dict[str, _Cost] = {}
        self._programs = 0
        jax.monitoring.register_event_duration_secs_listener(self._listen)

    def _listen(self, event: str, duration_secs: float, **_: str | int) -> None:
        self._programs += event.endswith("backend_compile_duration")

    def time(self, step: str, function: Callable[[], _Result]) -> _Result:
        self._programs = 0
        start = time.perf_counter()
        result: _Result = jax.block_until_ready(function())
        self.costs[step] = _Cost(time.perf_counter() - start, self._programs)
        return result


def _problem(is_classifier: bool) -> _Problem:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(_TEST.stop, _FEATURES)).astype(np.float32)
    signal = x[:, :_CLASSES]
    noisy = signal + (0.3 + 0.2 * np.abs(signal)) * rng.normal(size=signal.shape).astype(np.float32)
    if is_classifier:
        return _Problem(mcbn.models.MLP(_CLASSES), x, noisy.argmax(1))
    return _Problem(mcbn.models.MLP(), x, noisy[:, :1])


def _plain(setup: _Setup, watch: _Stopwatch) -> None:
    model, x, _ = setup.problem
    watch.time("a plain compile", lambda: jax.jit(model.apply)(setup.params, x[_TEST]))


def _steps(setup: _Setup, watch: _Stopwatch) -> None:
    (model, x, y), params, key = setup
    net = mcbn.from_linen(model)
    stats = watch.time(
        "`sample_stats`",
        lambda: mcbn.sample_stats(
            key, net, params, x[_TRAIN], batch_size=_BATCH_SIZE, num_samples=_DRAWS
        ),
    )
    samples = watch.time(
        "`sample_outputs`", lambda: mcbn.sample_outputs(net, params, stats, x[_VAL])
    )
    noise = watch.time("`tau.fit`", lambda: mcbn.tau.fit(samples, y[_VAL]))
    prediction = watch.time("`predict`", lambda: mcbn.predict(net, params, stats, x[_TEST], noise))
    watch.time("`interval`", lambda: prediction.interval(0.9))
    seconds, programs = zip(*watch.costs.values(), strict=True)
    watch.costs["those five in all"] = _Cost(sum(seconds), sum(programs))


def _fit(setup: _Setup, likelihood: type[mcbn.Likelihood], y_train: np.ndarray | None) -> object:
    (model, x, y), params, key = setup
    return mcbn.fit(
        key,
        mcbn.from_linen(model),
        params,
        x[_TRAIN],
        x[_VAL],
        y[_VAL],
        likelihood,
        batch_size=_BATCH_SIZE,
        y_train=y_train,
        progress=False,
    )


def _regression(setup: _Setup, watch: _Stopwatch) -> None:
    watch.time("`fit`, regression", lambda: _fit(setup, mcbn.Gaussian, None))


def _conditioned(setup: _Setup, watch: _Stopwatch) -> None:
    y_train = setup.problem.y[_TRAIN]
    watch.time("`fit`, regression with `y_train`", lambda: _fit(setup, mcbn.Gaussian, y_train))


def _classification(setup: _Setup, watch: _Stopwatch) -> None:
    watch.time("`fit`, classification", lambda: _fit(setup, mcbn.Categorical, None))


class _Scenario(NamedTuple):
    """What one process does."""

    run: Callable[[_Setup, _Stopwatch], None]
    is_classifier: bool = False


_SCENARIOS = {
    "plain": _Scenario(_plain),
    "steps": _Scenario(_steps),
    "regression": _Scenario(_regression),
    "conditioned": _Scenario(_conditioned),
    "classification": _Scenario(_classification, is_classifier=True),
}


def _weights(is_classifier: bool, quick: bool) -> bytes:
    """Trained, since what `fit` goes on to try depends on the model's quality."""
    model, x, y = _problem(is_classifier)
    key = jax.random.key(0)
    if quick:
        params = jax.jit(model.init)(key, x[:2])
    else:
        params, _ = mcbn.training.fit(
            key,
            model,
            x[_TRAIN],
            y[_TRAIN],
            batch_size=_BATCH_SIZE,
            num_epochs=_EPOCHS,
            loss="cross_entropy" if is_classifier else "squared_error",
            progress=False,
        )
    return bytes(serialization.msgpack_serialize(jax.device_get(params)))


def _in_a_fresh_process(scenario: str, weights: bytes) -> dict[str, _Cost]:
    finished = subprocess.run(
        [sys.executable, "-m", "benchmarks.speed.first_answer", scenario],
        input=weights,
        stdout=subprocess.PIPE,
        cwd=_ROOT,
        env=os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"},
        check=True,
    )
    return {step: _Cost(*cost) for step, cost in json.loads(finished.stdout).items()}


def measure(quick: bool = False) -> list[dict[str, str]]:
    """A table row for each step and total: the median of rounds in which the processes take turns.

    A quick run has one round, an untrained model, and no `fit`.
    """
    names = ["plain", "steps"] if quick else list(_SCENARIOS)
    kinds = {_SCENARIOS[name].is_classifier for name in names}
    weights = {is_classifier: _weights(is_classifier, quick) for is_classifier in kinds}
    rounds: list[dict[str, _Cost]] = []
    for _ in range(1 if quick else _ROUNDS):
        costs: dict[str, _Cost] = {}
        for name in names:
            costs |= _in_a_fresh_process(name, weights[_SCENARIOS[name].is_classifier])
        rounds.append(costs)
    seconds = {step: statistics.median(each[step].seconds for each in rounds) for step in rounds[0]}
    return [
        {
            "": step,
            "seconds": f"{seconds[step]:.2f}",
            "plain compiles": f"{seconds[step] / seconds['a plain compile']:.1f}",
            "programs": str(cost.programs),
        }
        for step, cost in rounds[0].items()
    ]


def _be_the_fresh_process(name: str) -> None:
    """Reads the weights from standard input, and prints the costs."""
    scenario = _SCENARIOS[name]
    params = jax.device_put(serialization.msgpack_restore(sys.stdin.buffer.read()))
    setup = _Setup(_problem(scenario.is_classifier), params, jax.random.key(0))
    watch = _Stopwatch()
    scenario.run(setup, watch)
    print(json.dumps(watch.costs))


if __name__ == "__main__":
    _be_the_fresh_process(sys.argv[1])

"""Requests of every size: how much they compile, and how fast a warm one is."""

import functools
import json
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

import mcbn_jax as mcbn

_ROOT = Path(__file__).parents[2]
_FEATURES = 13
_BATCH_SIZE = 32
_CALLS_IN_A_TURN = 5
_TIMED_EVERY = 3  # Of the sizes. Each needs an exact program to compare with.

_Variables: TypeAlias = Mapping[str, Any]
_Serve: TypeAlias = Callable[[jax.Array], object]


class _Scale(NamedTuple):
    sizes: range
    num_draws: int
    num_plain_compiles: int
    num_turns: int


_FULL = _Scale(range(1, 101), num_draws=500, num_plain_compiles=9, num_turns=20)
_QUICK = _Scale(range(9, 11), num_draws=4, num_plain_compiles=1, num_turns=1)


class _Server(NamedTuple):
    """An eager call, and the same under `jax.jit`, which compiles for each request's own size."""

    name: str
    eager: _Serve
    exact: _Serve


def measure(quick: bool) -> list[dict[str, str]]:
    """The table's rows, from a fresh process that has no persistent cache."""
    command = [
        sys.executable,
        "-m",
        "benchmarks.speed.request_sizes",
        *(["--quick"] if quick else []),
    ]
    finished = subprocess.run(command, cwd=_ROOT, check=True, stdout=subprocess.PIPE, text=True)
    rows: list[dict[str, str]] = json.loads(finished.stdout.splitlines()[-1])
    return rows


def _seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def _plain_compile(params: _Variables, x: jax.Array, repeats: int) -> float:
    """The median seconds of the first call of `jax.jit(model.apply)`."""

    def once() -> float:
        jax.clear_caches()
        return _seconds(functools.partial(jax.jit(mcbn.models.MLP().apply), params, x))

    return float(np.median([once() for _ in range(repeats)]))


def _servers(params: _Variables, data: np.ndarray, scale: _Scale) -> list[_Server]:
    key, model = jax.random.key(0), mcbn.models.MLP()
    net, noise = mcbn.from_linen(model), jax.device_put(mcbn.Gaussian(1.0))
    stats = mcbn.sample_stats(
        key, net, params, data, batch_size=_BATCH_SIZE, num_samples=scale.num_draws
    )
    arguments, traced = (net, params, stats), jax.jit(mcbn.predict)
    plain = _Server(
        f"predict, T {scale.num_draws}",
        eager=lambda x: mcbn.predict(*arguments, x, noise),
        exact=lambda x: traced(*arguments, x, noise),
    )
    if scale is _QUICK:
        return [plain]

    y = 100 + 10 * (np.asarray(model.apply(params, data)) + np.sin(data[:, :1]))
    (x_train, x_val), (y_train, y_val) = np.split(data, 2), np.split(y, 2)
    predictor = mcbn.fit(
        *(key, net, params, x_train, x_val, y_val, mcbn.Gaussian),
        batch_size=_BATCH_SIZE,
        y_train=y_train,
        target_scale=10.0,
        target_offset=100.0,
        progress=False,
    )
    traced_interval = jax.jit(mcbn.Predictor.interval)
    fitted = _Server(
        f"Predictor.interval, {predictor.report.choice}",
        eager=predictor.interval,
        exact=functools.partial(traced_interval, predictor),
    )
    return [plain, fitted]


def _first_calls(serve: _Serve, requests: list[jax.Array]) -> tuple[int, float]:
    """The programs that the requests compile, and the seconds that they take in all."""
    events: list[str] = []

    def listen(event: str, duration_secs: float, **_: str | int) -> None:
        events.append(event)

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(listen)
    seconds = sum(_seconds(functools.partial(serve, x)) for x in requests)
    jax.monitoring.unregister_event_duration_listener(listen)
    return sum(event.endswith("backend_compile_duration") for event in events), seconds


def _warm_seconds(server: _Server, x: jax.Array, num_turns: int) -> tuple[float, float]:
    """The times of the eager and the exact call: the median, over turns, of a turn's least."""
    calls = functools.partial(server.eager, x), functools.partial(server.exact, x)
    eager, exact = (jax.tree.leaves(call()) for call in calls)
    np.testing.assert_allclose(eager, exact, rtol=1e-3, atol=1e-4)
    times = [
        [min(_seconds(call) for _ in range(_CALLS_IN_A_TURN)) for call in calls]
        for _ in range(num_turns)
    ]
    eager_seconds, exact_seconds = np.median(times, axis=0)
    return eager_seconds, exact_seconds


def _rows(scale: _Scale) -> list[dict[str, str]]:
    data = np.random.default_rng(0).normal(size=(1000, _FEATURES)).astype(np.float32)
    requests = [jax.device_put(data[:num_rows]) for num_rows in scale.sizes]
    params = jax.jit(mcbn.models.MLP().init)(jax.random.key(0), data)
    rows = []
    for server in _servers(params, data, scale):
        plain_compile = _plain_compile(params, requests[0], scale.num_plain_compiles)
        num_programs, seconds = _first_calls(server.eager, requests)
        timed = requests[::_TIMED_EVERY]
        eager, exact = np.transpose([_warm_seconds(server, x, scale.num_turns) for x in timed])
        ratios = eager / exact
        rows.append(
            {
                "": f"{server.name}, {scale.sizes[0]} to {scale.sizes[-1]} rows",
                "programs": str(num_programs),
                "plain compiles": f"{seconds / plain_compile:.0f}",
                "warm call, ms": f"{1000 * eager.mean():.3g}",
                "warm / exact, mean": f"{ratios.mean():.2f}x",
                "warm / exact, worst": f"{ratios.max():.2f}x at {len(timed[ratios.argmax()])}",
            }
        )
    return rows


if __name__ == "__main__":
    jax.config.update("jax_enable_compilation_cache", False)
    print(json.dumps(_rows(_QUICK if "--quick" in sys.argv else _FULL)))

"""Memory and time of the paper's MLP as rows and draws grow. Run it on an idle Linux machine."""

import functools
import tempfile
import time
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import mcbn_jax as mcbn
from benchmarks.common import Params, Run, parser, temporary_bytes
from benchmarks.speed.timing import race, timer

FEATURES, BATCH = 13, 65_536
NOISE = mcbn.Gaussian(1.0)
CONDITIONING_DRAWS, VALIDATION_ROWS = 64, 2000
_SECONDS_BETWEEN_LOOKS = 0.02


class Model(NamedTuple):
    net: mcbn.Network
    params: Params
    stats: mcbn.Stats

    @classmethod
    def of(cls, x: np.ndarray, num_draws: int) -> "Model":
        mlp, key = mcbn.models.MLP(), jax.random.key(0)
        net, params = mcbn.from_linen(mlp), mlp.init(key, np.zeros((2, FEATURES)))
        stats = mcbn.sample_stats(key, net, params, x, batch_size=32, num_samples=num_draws)
        return cls(net, params, stats)


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int


def own_memory() -> int:
    """Resident bytes less the pages of mapped files, which the system takes back at will."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))


def measure(work: Callable[[], object], repeats: int = 1) -> Cost:
    """The mean time of `work`, and the peak of `own_memory` meanwhile."""
    start, peak = time.perf_counter(), own_memory()
    with futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(lambda: [work() for _ in range(repeats)])
        while futures.wait([running], _SECONDS_BETWEEN_LOOKS).not_done:
            peak = max(peak, own_memory())
        running.result()
    return Cost((time.perf_counter() - start) / repeats, peak)


def cost_table(costs: dict[tuple[int, int], Cost]) -> list[dict[str, object]]:
    first = next(iter(costs.values()))
    return [
        {
            "rows": f"{rows:,}",
            "T": draws,
            "seconds": f"{cost.seconds:.1f}",
            "against the first": f"{cost.seconds / first.seconds:.1f}x",
            "peak of the process, MiB": f"{cost.peak_bytes / 2**20:.0f}",
        }
        for (rows, draws), cost in costs.items()
    ]


def stream(model: Model, x: np.ndarray) -> None:
    batches = (x[i : i + BATCH] for i in range(0, len(x), BATCH))
    predictions = mcbn.predict_batches(*model, batches, NOISE)
    assert sum(np.isfinite(prediction.mean).sum() for prediction in predictions) == len(x)


def streaming(run: Run, x: np.ndarray, draws: int) -> None:
    rows = len(x) // 10
    models = {count: Model.of(x, count) for count in (draws, 10 * draws)}
    for model in models.values():
        stream(model, x[: min(rows, 2 * BATCH)])
    # Equal work for each, or the short case would more often miss a machine's slow spell.
    repeats = {(rows, draws): 10, (10 * rows, draws): 1, (rows, 10 * draws): 1}
    costs = {
        (n, t): measure(functools.partial(stream, models[t], x[:n]), count)
        for (n, t), count in repeats.items()
    }
    run.table("streaming", cost_table(costs))


def one_call(run: Run, x: np.ndarray) -> None:
    table = []
    for n, t in [(1000, 2)] if run.quick else [(8192, 500), (81_920, 500), (8192, 5000)]:
        size = temporary_bytes(mcbn.predict, *Model.of(x, t), x[:n], NOISE)
        table.append({"rows": f"{n:,}", "T": t, "temporary memory, MiB": f"{size / 2**20:.1f}"})
    run.table("memory", table)


def conditioning(run: Run, x: np.ndarray) -> None:
    """The targets are made up, since the work does not depend on them."""
    model, rows = Model.of(x, CONDITIONING_DRAWS), len(x) // 10
    x_val = x[-VALIDATION_ROWS:]
    y, y_val = (part[:, 0] * part[:, 1] for part in (x[:rows], x_val))

    def fit(n: int) -> mcbn.Conditioned:
        return mcbn.calibration.condition(*model, x[:n], y[:n], x_val, y_val)

    costs = {}
    for n in (rows // 10, rows):
        conditioned = fit(n)  # It compiles.
        costs[n, CONDITIONING_DRAWS] = measure(functools.partial(fit, n))
    run.table("conditioning", cost_table(costs))

    table = []
    for n in (1,) if run.quick else (1, 256, 8192):
        predict = functools.partial(mcbn.predict, *model, np.array(x[:n]))
        timers = {
            "Gaussian": timer(functools.partial(predict, NOISE)),
            "Conditioned": timer(functools.partial(predict, conditioned)),
        }
        seconds = race(timers, rounds=1 if run.quick else 20)
        ratio = seconds["Conditioned"] / seconds["Gaussian"]
        times = {f"`{name}`, ms": f"{1000 * value:.3g}" for name, value in seconds.items()}
        table.append({"rows": f"{n:,}"} | times | {"ratio": f"{ratio:.2f}"})
    run.table("conditioned_time", table)


def main() -> None:
    args = parser(__doc__, data=False).parse_args()
    run, (rows, draws) = Run("scale", args), (1000, 2) if args.quick else (1_000_000, 32)
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory(dir=run.work) as folder:
        x = np.memmap(Path(folder) / "rows", np.float32, "w+", shape=(10 * rows, FEATURES))
        for i in range(0, len(x), BATCH):
            x[i : i + BATCH] = rng.standard_normal(x[i : i + BATCH].shape, np.float32)
        x.flush()
        streaming(run, x, draws)
        one_call(run, x)
        conditioning(run, x)
    run.record(batch=BATCH, seed=0)


if __name__ == "__main__":
    main()

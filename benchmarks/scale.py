"""Memory and time of the paper's MLP as rows and draws grow. Run it on an idle Linux machine."""

import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import mcbn_jax as mcbn
from benchmarks.common import Run, parser, temporary_bytes

FEATURES, BATCH = 13, 65_536
NOISE = mcbn.Gaussian(1.0)


def own_memory() -> int:
    """Resident bytes less the pages of mapped files, which the system takes back at will."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))


def stream(model: tuple[Any, Any, Any], x: np.ndarray) -> tuple[float, int]:
    """Seconds, and the peak of `own_memory`."""
    batches = (x[i : i + BATCH] for i in range(0, len(x), BATCH))
    start, peak, rows = time.perf_counter(), 0, 0
    for prediction in mcbn.predict_batches(*model, batches, NOISE):
        rows += int(np.isfinite(prediction.mean).sum())
        peak = max(peak, own_memory())
    assert rows == len(x)
    return time.perf_counter() - start, peak


def main() -> None:
    args = parser(__doc__, data=False).parse_args()
    run, (rows, draws) = Run("scale", args), (1000, 2) if args.quick else (1_000_000, 32)
    mlp, key, rng = mcbn.models.MLP(), jax.random.key(0), np.random.default_rng(0)
    net, params = mcbn.from_linen(mlp), mlp.init(key, np.zeros((2, FEATURES)))
    with tempfile.TemporaryDirectory(dir=run.work) as folder:
        x = np.memmap(Path(folder) / "rows", np.float32, "w+", shape=(10 * rows, FEATURES))
        for i in range(0, len(x), BATCH):
            x[i : i + BATCH] = rng.standard_normal(x[i : i + BATCH].shape, np.float32)
        x.flush()

        def model(count: int) -> tuple[Any, Any, Any]:
            return (
                net,
                params,
                mcbn.sample_stats(key, net, params, x, batch_size=32, num_samples=count),
            )

        models = {count: model(count) for count in (draws, 10 * draws)}
        for each in models.values():
            stream(each, x[: min(rows, 2 * BATCH)])
        cases = [(rows, draws), (10 * rows, draws), (rows, 10 * draws)]
        found = {}
        for (n, t), repeats in zip(cases, (10, 1, 1), strict=True):
            # Equal work for each, or the short case would more often miss a machine's slow spell.
            times, peaks = zip(*(stream(models[t], x[:n]) for _ in range(repeats)), strict=True)
            found[n, t] = float(np.mean(times)), max(peaks)
        run.table(
            "streaming",
            [
                {
                    "rows": f"{n:,}",
                    "T": t,
                    "seconds": f"{seconds:.1f}",
                    "against the first": f"{seconds / found[cases[0]][0]:.1f}x",
                    "peak of the process, MiB": f"{peak / 2**20:.0f}",
                }
                for (n, t), (seconds, peak) in found.items()
            ],
        )
        memory = []
        for n, t in cases if args.quick else [(8192, 500), (81_920, 500), (8192, 5000)]:
            size = temporary_bytes(mcbn.predict, *model(t), x[:n], NOISE)
            memory.append(
                {"rows": f"{n:,}", "T": t, "temporary memory, MiB": f"{size / 2**20:.1f}"}
            )
        run.table("memory", memory)
    run.record(batch=BATCH, seed=0)


if __name__ == "__main__":
    main()

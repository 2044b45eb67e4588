"""Interleaved timing, so that a machine's slow spells fall on every contender alike."""

import json
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeAlias, cast

import jax
import numpy as np

Timer: TypeAlias = Callable[[int], float]
"""Runs something that many times, and returns the seconds in all."""

SETTLING_SECONDS = 0.05
"""PyTorch's threads spin for a moment after their last task."""

_SHORTEST_SAMPLE = 0.05


def timer(function: Callable[[], Any]) -> Timer:
    def run(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            jax.block_until_ready(function())
        return time.perf_counter() - start

    return run


def race(timers: dict[str, Timer], rounds: int) -> dict[str, float]:
    """Each contender's median seconds per call. All must have been run once already.

    A shared host has rare fast spells too. The least time would reward whoever met one.
    """
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, run in timers.items():
            count = max(1, int(_SHORTEST_SAMPLE / min(samples[name], default=1)))
            samples[name].append(run(count) / count)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


class Peer:
    """`peer.py`, running under another Python."""

    def __init__(self, python: Path, arrays: dict[str, Any], work: Path) -> None:
        np.savez(work / "peer.npz", **arrays)
        command = [str(python), "-m", "benchmarks.speed.peer", str(work / "peer.npz")]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.answers = cast(IO[str], self.process.stdout)
        line = self.answers.readline()
        if not line:
            raise SystemExit(f"The peer did not start under {python}. See benchmarks/README.md.")
        self.facts = json.loads(line)

    def __call__(self, count: int) -> float:
        print(count, file=self.process.stdin, flush=True)
        seconds = float(self.answers.readline())
        time.sleep(SETTLING_SECONDS)
        return seconds

    def close(self) -> None:
        self.process.communicate()

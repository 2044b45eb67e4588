"""One row of the MLP in a tight loop, and between other work, as in a server."""

import statistics
from collections.abc import Callable

import jax
import numpy as np

import mcbn_jax as mcbn
from benchmarks.speed.cells import Row, ms, times
from benchmarks.speed.timing import timer
from benchmarks.speed.workloads import Setup, Workload

_OTHER_WORK_BYTES = 32 * 2**20  # Enough to push the call's code and data out of the caches.


def measure(workload: Workload, num_calls: int) -> list[Row]:
    setup, other = Setup(workload), np.zeros(_OTHER_WORK_BYTES, np.uint8)
    traced = jax.jit(mcbn.predict)
    timers = {
        "predict": timer(setup.predict),
        "under jit": timer(lambda: traced(*setup.operands)),
        "plain vmap": timer(setup.vmap),
    }

    def row(title: str, between: Callable[[], object]) -> Row:
        samples: dict[str, list[float]] = {name: [] for name in timers}
        for _ in range(num_calls):
            for name, run in timers.items():
                between()
                samples[name].append(run(1))
        medians = {name: statistics.median(seconds) for name, seconds in samples.items()}
        ratio = {"predict / plain vmap": times(medians["predict"] / medians["plain vmap"])}
        return {"": title} | {name: ms(seconds) for name, seconds in medians.items()} | ratio

    return [
        row("in a tight loop", lambda: None),
        row("between other work", lambda: np.invert(other, out=other)),
    ]

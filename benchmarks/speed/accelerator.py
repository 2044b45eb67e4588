"""Times the automatic tile, other tiles and a plain `vmap` on JAX's default device.

It needs no data and no peer, and writes under --work only, never to the manual.
"""

import functools
from collections.abc import Callable

import jax
import numpy as np

import mcbn_jax as mcbn
from benchmarks.common import Run, hardware, parser
from benchmarks.speed.cells import Row, ms, times
from benchmarks.speed.timing import race, timer
from benchmarks.speed.workloads import QUICK, WORKLOADS, Setup, Workload

_AUTOMATIC = "automatic tile"
_ON_ANY_DEVICE = ("mlp-row", "mlp-bulk", "resnet8-bulk", "resnet20-image")
# Enough work to fill an accelerator, and too much for a CPU.
_LARGE = (
    Workload("MLP, T 500, 131,072 rows", mcbn.models.MLP(), (131072, 13), 500, ()),
    Workload("ResNet-20, T 32, 512 images", mcbn.models.ResNet(depth=20), (512, 32, 32, 3), 32, ()),
)
_ANY_TILE = 2**40  # As `memory_budget`, it leaves a tile's limit to the device.


def _tiles(workload: Workload) -> list[tuple[int, int]]:
    """From one draw of all rows to all draws of few rows, and everything at once."""
    draws, rows = workload.num_draws, workload.shape[0]
    tiles = [(1, rows), (max(1, draws // 8), rows), (draws, max(1, rows // 8)), (draws, rows)]
    return list(dict.fromkeys(tiles))


def _result(setup: Setup, function: Callable[[], object]) -> np.ndarray | None:
    """None if the device has too little memory."""
    try:
        return setup.comparable(function())
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None


def _measure(workload: Workload, rounds: int) -> list[Row]:
    setup = Setup(workload)
    contenders: dict[str, Callable[[], object]] = {_AUTOMATIC: setup.predict}
    for tile in _tiles(workload):
        tiled = functools.partial(setup.predict, tile=tile, memory_budget=_ANY_TILE)
        contenders[f"tile={tile}"] = tiled
    contenders["plain vmap"] = setup.vmap
    with jax.default_matmul_precision("highest"):
        exact = setup.comparable(setup.predict())
    results = {name: _result(setup, function) for name, function in contenders.items()}
    timers = {name: timer(contenders[name]) for name in results if results[name] is not None}
    medians = race(timers, rounds)

    rows = []
    for name, result in results.items():
        row = {"": workload.name, "run as": name}
        if result is None:
            row["ms"] = "out of memory"
        else:
            row["ms"] = ms(medians[name])
            row["against automatic"] = times(medians[name] / medians[_AUTOMATIC])
            row["error"] = f"{np.abs(result - exact).max() / np.abs(exact).max():.0e}"
        rows.append(row)
    return rows


def main() -> None:
    options = parser(__doc__, data=False)
    options.add_argument("--rounds", type=int, default=3, help="each figure is the median of these")
    args = options.parse_args()
    if args.rounds < 1:
        options.error("--rounds must be at least 1.")
    platform = jax.default_backend()
    print(f"Device: {platform}, {hardware()}. JAX {jax.__version__}.", flush=True)

    workloads = [WORKLOADS[name] for name in _ON_ANY_DEVICE]
    if args.quick:
        workloads = [QUICK["mlp-bulk"]]
    elif platform != "cpu":
        workloads += _LARGE
    rows = []
    for workload in workloads:
        print(f"Measuring {workload.name}.", flush=True)
        rows += _measure(workload, args.rounds)

    run = Run("accelerator", args, in_manual=False)
    run.table("tiles", rows)
    run.record(rounds=args.rounds, seed=0)
    print(f"The table is in {run.results}.")


if __name__ == "__main__":
    main()

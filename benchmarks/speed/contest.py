"""One workload: `predict` against its peers and the floor, all timed in the same rounds."""

import functools
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import mcbn_jax as mcbn
from benchmarks.common import Run, temporary_bytes
from benchmarks.speed.cells import PEER, Row, Tables, mib, ms, peer_ratios, times
from benchmarks.speed.timing import Peer, race, timer
from benchmarks.speed.workloads import Setup, Workload, flops

TABLES = ("times", "ratios", "costs")
_SQUARE = 2048
_RIVALS = ("Flax loop", "plain vmap")
_COLUMNS = ("predict", "under jit", PEER, *_RIVALS, "with mesh")


def measure(run: Run, workload: Workload, peer_python: Path | None, rounds: int) -> Tables:
    """The workload's row of each of `TABLES`."""
    setup = Setup(workload)
    first_call = timer(setup.predict)(1)
    contenders = _contenders(setup, workload)
    results = {name: function() for name, function in contenders.items()}

    square = jnp.ones((64 if run.quick else _SQUARE,) * 2)
    others: dict[str, Callable[[], object]] = {
        "draw": setup.draw,
        "square": functools.partial(jax.jit(jnp.matmul), square, square),
    }
    jax.block_until_ready([function() for function in others.values()])
    timers = {name: timer(function) for name, function in (contenders | others).items()}

    peer = None
    if peer_python:
        arrays = setup.arrays | {"x": setup.x, "batches": setup.batches}
        peer = timers[PEER] = Peer(peer_python, arrays, run.work)
        results[PEER] = peer.facts["result"]
    expected = setup.comparable(results["predict"])
    for name, result in results.items():
        np.testing.assert_allclose(setup.comparable(result), expected, 1e-3, 1e-4, err_msg=name)
    medians = race(timers, rounds)
    if peer:
        peer.close()

    rate = 2 * len(square) ** 3 / medians["square"]
    floor = workload.num_draws * sum(map(flops, setup.products)) / rate
    tile = min(map(str, workload.tiles), key=medians.__getitem__, default="predict")
    rows = {
        "times": _times(medians, tile, floor),
        "ratios": _ratios(medians, tile, floor),
        "costs": _costs(setup, medians, first_call, rate) | (_peer_costs(peer) if peer else {}),
    }
    return {table: [{"": workload.name} | row] for table, row in rows.items()}


def _contenders(setup: Setup, workload: Workload) -> dict[str, Callable[[], object]]:
    contenders: dict[str, Callable[[], object]] = {
        "predict": setup.predict,
        "under jit": functools.partial(jax.jit(mcbn.predict), *setup.operands),
        "Flax loop": setup.loop,
        "plain vmap": setup.vmap,
    }
    for tile in workload.tiles:
        contenders[str(tile)] = functools.partial(setup.predict, tile=tile)
    if workload.with_mesh and jax.device_count() > 1:
        mesh = jax.make_mesh((jax.device_count(),), ("devices",))
        contenders["with mesh"] = functools.partial(setup.predict, mesh=mesh)
    return contenders


def _times(medians: dict[str, float], tile: str, floor: float) -> Row:
    row = {name: ms(medians[name]) for name in _COLUMNS if name in medians}
    return row | {"best tile": f"{ms(medians[tile])} at {tile}", "floor": ms(floor)}


def _ratios(medians: dict[str, float], tile: str, floor: float) -> Row:
    ours = medians["predict"]
    row = peer_ratios(medians) if PEER in medians else {}
    row |= {f"{name} / predict": times(medians[name] / ours) for name in _RIVALS}
    row["predict / best tile"] = times(ours / medians[tile])
    row["predict / floor"] = times(ours / floor)
    return row


def _costs(setup: Setup, medians: dict[str, float], first_call: float, rate: float) -> Row:
    vmap_bytes = temporary_bytes(setup.plain_vmap, setup.params, setup.nested, setup.x)
    return {
        "compile, s": f"{first_call - medians['predict']:.1f}",
        "predict, MiB": mib(temporary_bytes(mcbn.predict, *setup.operands)),
        "plain vmap, MiB": mib(vmap_bytes),
        "sample_stats, ms": ms(medians["draw"]),
        "product rate, GFLOP/s": f"{rate / 1e9:.0f}",
    }


def _peer_costs(peer: Peer) -> Row:
    return {
        "peer, MiB": mib(peer.facts["peak_bytes"]),
        "peer's fit, ms": ms(peer.facts["draw_seconds"]),
    }

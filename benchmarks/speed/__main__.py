"""Times `predict` against its peers and the floor. Run it on an idle machine."""

import collections
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

import mcbn_jax as mcbn
from benchmarks.common import Run, parser, temporary_bytes
from benchmarks.speed.timing import Peer, race, timer
from benchmarks.speed.workloads import QUICK, WORKLOADS, Setup, Workload, flops

PEER = "torch-uncertainty"
SQUARE = 2048
# What `predict` compiles ungrouped convolutions with, and XLA's own choice.
LIBRARIES = {"Eigen": {"xla_cpu_experimental_ynn_fusion_type": ""}, "XLA's default": None}


def ms(seconds: float) -> str:
    return f"{1e3 * seconds:,.0f}" if seconds >= 0.1 else f"{1e3 * seconds:.3g}"


def mib(size: float) -> str:
    return f"{size / 2**20:,.1f}"


def times(ratio: float) -> str:
    return f"{ratio:,.0f}x" if ratio >= 100 else f"{ratio:.2f}x"


def measure(run: Run, workload: Workload, peer_python: Path | None, rounds: int) -> dict[str, Any]:
    setup, square = Setup(workload), jnp.ones((64 if run.quick else SQUARE,) * 2)
    operands = setup.net, setup.params, setup.stats, setup.x, setup.likelihood
    first_call = timer(setup.predict)(1)
    tiles = {str(tile): functools.partial(setup.predict, tile=tile) for tile in workload.tiles}
    contenders: dict[str, Any] = {
        "predict": setup.predict,
        "under jit": functools.partial(jax.jit(mcbn.predict), *operands),
        "Flax loop": setup.loop,
        "plain vmap": setup.vmap,
    } | tiles
    if jax.device_count() > 1 and len(setup.x) > 1:
        mesh = jax.make_mesh((jax.device_count(),), ("devices",))
        contenders["with mesh"] = functools.partial(setup.predict, mesh=mesh)
    results = {name: function() for name, function in contenders.items()}
    others: dict[str, Any] = {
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
    for name, result in results.items():
        np.testing.assert_allclose(
            setup.comparable(result), setup.comparable(results["predict"]), 1e-3, 1e-4, err_msg=name
        )
    best = race(timers, rounds)
    if peer:
        peer.close()

    rate = 2 * len(square) ** 3 / best["square"]
    floor = workload.num_draws * sum(map(flops, setup.products)) / rate
    tile, ours = min(tiles, key=best.__getitem__, default="predict"), best["predict"]
    rivals = [name for name in (PEER, "Flax loop", "plain vmap") if name in best]
    costs = {
        "compile, s": f"{first_call - ours:.1f}",
        "predict, MiB": mib(temporary_bytes(mcbn.predict, *operands)),
        "plain vmap, MiB": mib(
            temporary_bytes(setup.plain_vmap, setup.params, setup.nested, setup.x)
        ),
        "sample_stats, ms": ms(best["draw"]),
        "product rate, GFLOP/s": f"{rate / 1e9:.0f}",
    }
    if peer:
        costs |= {
            "peer, MiB": mib(peer.facts["peak_bytes"]),
            "peer's fit, ms": ms(peer.facts["draw_seconds"]),
        }
    return {
        "times": {
            name: ms(best[name])
            for name in ("predict", "under jit", *rivals, "with mesh")
            if name in best
        }
        | {"best tile": f"{ms(best[tile])} at {tile}", "floor": ms(floor)},
        "ratios": {f"{name} / predict": times(best[name] / ours) for name in rivals}
        | {"predict / best tile": times(ours / best[tile]), "predict / floor": times(ours / floor)},
        "costs": costs,
        "peer": peer and peer.facts["versions"],
    }


def profile(run: Run, workload: Workload, rounds: int) -> None:
    """XLA's rate on each of a ResNet's convolutions alone, and the cost of its last block."""
    setup = Setup(workload)
    last = max(name for name in setup.params["params"] if name.startswith("block_"))
    net = mcbn.from_linen(setup.model, layers=[last])
    functions: dict[str, Any] = {
        "predict": setup.predict,
        "one pass": functools.partial(jax.jit(setup.model.apply), setup.params, setup.x),
        "last block": functools.partial(
            mcbn.predict, net, setup.params, setup.draw(net), setup.x, setup.likelihood
        ),
    }
    kinds = collections.defaultdict(list)
    for product in setup.products[:-1]:
        (_, size, _, inputs), kernel = (v.aval.shape for v in product.invars)
        kinds[f"{kernel[0]}x{kernel[0]}, {inputs} to {kernel[-1]} channels, {size} px"].append(
            product
        )
    for name, (product, *_) in kinds.items():
        convolve = functools.partial(product.primitive.bind, **product.params)
        arrays = [jnp.ones(v.aval.shape) for v in product.invars]
        for library, options in LIBRARIES.items():
            compiled = jax.jit(convolve, compiler_options=options)
            functions[f"{name}, {library}"] = functools.partial(compiled, *arrays)
    jax.block_until_ready([function() for function in functions.values()])
    best = race({name: timer(function) for name, function in functions.items()}, rounds)

    totals = {
        name: best[f"{name}, Eigen"] * len(group) * workload.num_draws
        for name, group in kinds.items()
    }
    rows = [
        {
            "convolution": name,
            "layers": len(group),
            **{
                f"GFLOP/s, {library}": f"{flops(group[0]) / best[f'{name}, {library}'] / 1e9:.0f}"
                for library in LIBRARIES
            },
            "ms for T passes": ms(totals[name]),
        }
        for name, group in kinds.items()
    ]
    summary = {"all convolutions, alone": sum(totals.values()), "predict": best["predict"]}
    run.table(
        "profile", rows + [{"convolution": k, "ms for T passes": ms(v)} for k, v in summary.items()]
    )
    share = sum(map(flops, setup.products[-3:-1])) / sum(map(flops, setup.products))
    row = {
        "all layers": ms(best["predict"]),
        "last block only": ms(best["last block"]),
        "one pass + T blocks": ms(best["one pass"] * (1 + workload.num_draws * share)),
    }
    run.table("last_block", [row])


def main() -> None:
    options = parser(__doc__, data=False)
    options.add_argument("--peer", type=Path, help=f"the Python of an environment with {PEER}")
    options.add_argument("--rounds", type=int, default=10, help="each figure is the best of these")
    args = options.parse_args()
    run, workloads = Run("speed", args), QUICK if args.quick else WORKLOADS
    results = {w.name: measure(run, w, args.peer, args.rounds) for w in tqdm(workloads)}
    for table in ("times", "ratios", "costs"):
        run.table(table, [{"": name} | result[table] for name, result in results.items()])
    profile(run, workloads[-1], args.rounds)
    run.record(
        peer=results[workloads[0].name]["peer"],
        rounds=args.rounds,
        devices=jax.device_count(),
        seed=0,
    )


if __name__ == "__main__":
    main()

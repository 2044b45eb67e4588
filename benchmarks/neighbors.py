"""What neighbors cost: to predict, and to fit on more and more rows. Run it on idle Linux.

The data are made up and the networks untrained, since the work depends on neither.
"""

import functools
import warnings
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import mcbn_jax as mcbn
from benchmarks.common import Params, Run, parser
from benchmarks.scale import measure, own_memory
from benchmarks.speed.timing import race, timer

MIB = 2**20
KEY = jax.random.key(0)
NUM_VALIDATION, NUM_CLASSES, BATCH = 500, 1000, 250
# The channels of ResNet-50's 53 normalization layers: the stem's, then each stage's.
STAGES = {64: 3, 128: 4, 256: 6, 512: 3}
WIDTHS = [64] + [n for w, blocks in STAGES.items() for n in [4 * w] + [w, w, 4 * w] * blocks]


def predicting(run: Run) -> None:
    rng, kept = np.random.default_rng(0), 200 if run.quick else 20_000
    models = {"ResNet-8": (mcbn.models.ResNet(), (32, 32, 3)), "MLP": (mcbn.models.MLP(10), (13,))}
    table = []
    for name, (model, shape) in list(models.items())[run.quick :]:
        x, y = rng.standard_normal((kept, *shape), np.float32), rng.integers(10, size=kept)
        net, params = mcbn.from_linen(model), model.init(KEY, x[:2])
        trained = net, params, mcbn.running_stats(net, params, x)
        queries = rng.standard_normal((1024, *shape), np.float32)
        memory = mcbn.neighbors.fit(*trained, x, y, queries[:200], y[:200], mcbn.Categorical())
        plain = jax.jit(model.apply)
        for count in (1,) if run.quick else (1, 64, 1024):
            rows = jnp.asarray(queries[:count])
            timers = {
                "plain pass": timer(functools.partial(plain, params, rows)),
                "neighbors": timer(
                    functools.partial(mcbn.neighbors.predict, *trained, rows, memory)
                ),
            }
            race(timers, rounds=1)  # It compiles.
            seconds = race(timers, rounds=1 if run.quick else 15)
            times = {f"{title}, ms": f"{1000 * value:.3g}" for title, value in seconds.items()}
            ratio = f"{seconds['neighbors'] / seconds['plain pass']:.2f}"
            table.append({"network": name, "rows": f"{count:,}"} | times | {"ratio": ratio})
    run.table("predicting", table)


def _row_stats(params: Params, stats: mcbn.Stats | None, x: Array) -> mcbn.Stats:
    products = {path: x @ weights for path, weights in params["layers"].items()}
    return {path: mcbn.LayerStats(each, jnp.square(each)) for path, each in products.items()}


def stand_in(widths: list[int]) -> tuple[mcbn.Network, Params, mcbn.Stats]:
    """A network whose passes cost next to nothing, with layers of these widths."""
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    layers = {f"layer{i}": normal((16, width)) / 4 for i, width in enumerate(widths)}
    stats = {
        p: mcbn.LayerStats(jnp.zeros((1, n)), jnp.ones((1, n)))
        for p, n in zip(layers, widths, strict=True)
    }
    net = mcbn.from_functions(
        lambda params, x: jax.tree.map(lambda leaf: leaf.mean(0), _row_stats(params, None, x)),
        lambda params, stats, x: (x - stats["layer0"].mean[None, :16]) @ params["head"],
        row_stats=_row_stats,
    )
    return net, jax.device_put({"layers": layers, "head": normal((16, NUM_CLASSES))}), stats


def _loader(num_rows: int, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    rng = np.random.default_rng(seed)
    for _ in range(num_rows // BATCH):
        yield rng.standard_normal((BATCH, 16), np.float32), rng.integers(NUM_CLASSES, size=BATCH)


def fitting(run: Run) -> None:
    net, params, stats = stand_in(WIDTHS[:2] if run.quick else WIDTHS)
    kept = 250 if run.quick else 50_000
    memories: dict[int, mcbn.neighbors.Memory] = {}

    def fit(num_rows: int) -> None:
        training, val = _loader(num_rows, 0), _loader(NUM_VALIDATION, 1)
        memories[num_rows] = mcbn.neighbors.fit(
            net, params, stats, training, None, val, None, mcbn.Categorical(), max_rows=kept
        )

    fit(kept)  # It compiles.
    table = []
    for num_rows in (kept, 10 * kept):
        memories.clear()
        before = own_memory()
        cost = measure(functools.partial(fit, num_rows))
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(memories[num_rows]))
        table.append(
            {
                "training rows": f"{num_rows:,}",
                "seconds": f"{cost.seconds:.0f}",
                "growth of the process at its peak, MiB": f"{(cost.peak_bytes - before) / MIB:.0f}",
                "result, MiB": f"{size / MIB:.0f}",
            }
        )
    run.table("fitting", table)


def main() -> None:
    run = Run("neighbors", parser(__doc__, data=False).parse_args())
    warnings.simplefilter("ignore", UserWarning)
    fitting(run)
    predicting(run)
    run.record(seed=0)


if __name__ == "__main__":
    main()

"""How many random draws a few thinned ones are worth, on inputs that `thin` never saw.

The error is the root mean square relative error of the draws' standard deviation on test rows,
against 20,000 draws that are independent of the pools.
"""

from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np

import mcbn_jax as mcbn
from benchmarks.common import Run
from benchmarks.uci.paper import Experiment

COUNTS = (8, 16, 32, 64, 128)
RANDOM_COUNTS = (8, 16, 32, 64, 128, 256, 512)
POOL, PROBES, REFERENCE, REPEATS = 1000, 512, 20_000, 3


def errors(experiment: Experiment) -> dict[str, list[float]]:
    setting, part, params = experiment.choice[0], experiment.test, experiment.final_networks()[0]
    net, x = mcbn.from_linen(setting.model(experiment.data)), part.x[:500]

    def draw(seed: int) -> mcbn.Stats:
        key = jax.random.key(seed)
        return mcbn.sample_stats(
            key, net, params, part.x_train, batch_size=setting.batch_size, num_samples=POOL
        )

    def outputs(stats: mcbn.Stats) -> np.ndarray:
        return np.asarray(mcbn.sample_outputs(net, params, stats, x))

    def error(groups: list[np.ndarray]) -> float:
        return float(np.sqrt(np.mean([(group.std(0) / reference - 1) ** 2 for group in groups])))

    parts, repeats = (2, 1) if experiment.run.quick else (REFERENCE // POOL, REPEATS)
    reference = np.concatenate([outputs(draw(100 + i)) for i in range(parts)]).std(0)
    pools = [draw(seed) for seed in range(repeats)]
    random = np.concatenate([outputs(draw(200 + i)) for i in range(parts)])
    probes = part.x_train[:PROBES]
    return {
        "random": [
            error(np.split(random[: len(random) // n * n], len(random) // n)) for n in RANDOM_COUNTS
        ],
        "thinned": [
            error([outputs(mcbn.thin(net, params, pool, probes, num_samples=n)) for pool in pools])
            for n in COUNTS
        ],
    }


def _worth(result: Any) -> float:
    """The number of random draws with the error of 32 thinned ones, on the log-log curve."""
    target = -np.log(result["thinned"][COUNTS.index(32)])
    return float(np.exp(np.interp(target, -np.log(result["random"]), np.log(RANDOM_COUNTS))))


def report(run: Run, results: dict[str, list[Any]]) -> None:
    rows = [
        {
            "": name,
            "32 random": f"{result['random'][2]:.1%}",
            "128 random": f"{result['random'][4]:.1%}",
            "32 thinned": f"{result['thinned'][2]:.1%}",
            "worth, in random draws": f"{_worth(result):.0f}",
        }
        for name, (result,) in results.items()
    ]
    median = np.median([_worth(result) for (result,) in results.values()])
    run.table("thinning", [*rows, {"": "median", "worth, in random draws": f"{median:.0f}"}])

    figure, ax = plt.subplots(figsize=(5.5, 3.8), layout="constrained")
    for kind, counts, color in (("random", RANDOM_COUNTS, "C0"), ("thinned", COUNTS, "C1")):
        curves = 100 * np.array([result[kind] for (result,) in results.values()])
        ax.loglog(counts, curves.T, color=color, alpha=0.2, lw=1)
        ax.loglog(counts, np.median(curves, axis=0), "o-", color=color, label=f"{kind}, median")
    ax.minorticks_off()
    ax.set_xticks(RANDOM_COUNTS, list(map(str, RANDOM_COUNTS)))
    ax.set_yticks([2, 5, 10, 20], ["2%", "5%", "10%", "20%"])
    ax.set(
        xlabel="passes", ylabel="error in the standard deviation", title="A line for each UCI set"
    )
    ax.legend(frameon=False)
    figure.savefig(run.figures / "thinning.png", dpi=100)

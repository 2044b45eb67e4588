"""MCBN against standard batch normalization on CIFAR-10. Run it again to resume.

The test file is split three ways: rows that choose settings and fit temperatures, rows that
calibrate the conformal sets, and rows that are scored.
"""

import functools
import itertools
from dataclasses import asdict, dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

import mcbn_jax as mcbn
from benchmarks.common import Run, load, parser
from benchmarks.images.train import Recipe, scale, train
from mcbn_jax import conformal, metrics

LAYERS = {"all layers": None, "last block": ["block_2"], "stem": ["stem"]}
SCORES = ("accuracy %", "NLL", "ECE %", "AURC %", "set size", "coverage %", "AUROC")


@dataclass(frozen=True)
class Protocol:
    recipe: Recipe
    passes: tuple[int, ...] = (1, 2, 4, 8, 16, 32, 64, 128)
    batch_sizes: tuple[int, ...] = (4, 8, 16, 32, 128)
    searched_passes: int = 32
    pool: int = 512
    probes: int = 256
    thinned: int = 16
    resamples: int = 500
    seed: int = 0


FULL = Protocol(Recipe(epochs=50, batch_size=32, learning_rate=0.05))
QUICK = Protocol(Recipe(1, 8, 0.05), (2,), (8,), 2, 4, 8, 2, 5)


def _edges(num_rows: int) -> list[int]:
    """Where the validation rows end, and then the conformal ones. The rest are scored."""
    return [round(0.3 * num_rows), num_rows // 2]


class Methods:
    """Logits [T, N, C] of each method, for the rows of the test file and then the foreign ones."""

    def __init__(self, run: Run, protocol: Protocol, data: Any, x: np.ndarray) -> None:
        self.run, self.protocol, self.x = run, protocol, x
        self.model, self.x_train = mcbn.models.ResNet(), scale(data["x"])
        self.params, self.history = train(
            self.model, self.x_train, data["y"], protocol.recipe, run.work / "resnet8.msgpack"
        )

    def _drawn(self, layers: str, batch_size: int, count: int) -> tuple[Any, Any, Any]:
        net, key = (
            mcbn.from_linen(self.model, layers=LAYERS[layers]),
            jax.random.key(self.protocol.seed),
        )
        stats = mcbn.sample_stats(
            key, net, self.params, self.x_train, batch_size=batch_size, num_samples=count
        )
        return net, self.params, stats

    def standard(self) -> np.ndarray:
        apply = jax.jit(self.model.apply)
        parts = (apply(self.params, self.x[i : i + 100]) for i in range(0, len(self.x), 100))
        return np.concatenate(list(parts))[None]

    def random(self, layers: str, batch_size: int, count: int, rows: int | None = None) -> Any:
        return self.run.step(
            f"{layers}-{batch_size}-{count}-{rows}",
            lambda: mcbn.sample_outputs(*self._drawn(layers, batch_size, count), self.x[:rows]),
        )

    def thinned(self) -> Any:
        def compute() -> Any:
            p = self.protocol
            net, params, pool = self._drawn("all layers", p.recipe.batch_size, p.pool)
            stats = mcbn.thin(net, params, pool, self.x[: p.probes], num_samples=p.thinned)
            return mcbn.sample_outputs(net, params, stats, self.x)

        return self.run.step("thinned", compute)


def search(methods: Methods, y_val: np.ndarray) -> dict[tuple[str, int], list[float]]:
    """The validation NLL of each choice of layers and batch size, without and with temperature."""
    p, losses = methods.protocol, {}
    for layers, size in tqdm(list(itertools.product(LAYERS, p.batch_sizes)), desc="searching"):
        losses[layers, size] = _nlls(
            methods.random(layers, size, p.searched_passes, len(y_val)), y_val
        )
    return losses


def _nlls(logits: np.ndarray, y: np.ndarray) -> list[float]:
    _, info = mcbn.calibration.fit_temperature(logits, y, full_output=True)
    return [float(metrics.nll(mcbn.summarize(logits, mcbn.Categorical()), y)), float(info.loss)]


@jax.jit
def _scores(test: Any, y: Any, foreign: Any, threshold: Any, resamples: Any) -> jax.Array:
    def one(rows: Any) -> jax.Array:
        prediction, labels = jax.tree.map(lambda leaf: leaf[rows[0]], (test, y))
        sets = conformal.label_sets(prediction, threshold)
        entropies = jnp.concatenate([prediction.entropy, foreign.entropy[rows[1]]])
        return jnp.stack(
            [
                100 * metrics.accuracy(prediction, labels),
                metrics.nll(prediction, labels),
                100 * metrics.ece(prediction, labels),
                100 * metrics.aurc(prediction.entropy, prediction.labels != labels),
                sets.sum(-1).mean(),
                100 * metrics.coverage(sets, labels),
                metrics.auroc(entropies, jnp.arange(len(entropies)) >= len(labels)),
            ]
        )

    return jax.lax.map(one, resamples)


def evaluate(logits: np.ndarray, y: np.ndarray, tempered: bool, protocol: Protocol) -> Any:
    """The scores, then those of each bootstrap resample. Every method gets the same resamples."""
    edges = _edges(len(y))
    y_val, y_calibration, y_test = np.split(y, edges)
    parts = np.split(logits, [*edges, len(y)], axis=1)
    likelihood = (
        mcbn.calibration.fit_temperature(parts[0], y_val) if tempered else mcbn.Categorical()
    )
    calibration, test, foreign = (mcbn.summarize(part, likelihood) for part in parts[1:])
    rng = np.random.default_rng(protocol.seed)
    sizes = len(y_test), len(foreign.labels)
    resamples = [
        np.vstack([np.arange(n), rng.integers(n, size=(protocol.resamples, n))]) for n in sizes
    ]
    threshold = conformal.fit(calibration, y_calibration, level=0.9)
    information = np.concatenate([test.mutual_information, foreign.mutual_information])
    return {
        "scores": _scores(test, y_test, foreign, threshold, resamples),
        "temperature": float(likelihood.temperature),
        "information": float(metrics.auroc(information, np.arange(sum(sizes)) >= sizes[0])),
    }


def report(
    run: Run, protocol: Protocol, logits: dict[str, Any], y: np.ndarray, tempered: bool
) -> None:
    title = "tempered" if tempered else "plain"
    results = {
        name: run.step(
            f"{title}/{name}", functools.partial(evaluate, values, y, tempered, protocol)
        )
        for name, values in tqdm(logits.items(), desc=f"scoring {title}")
    }
    rows, differences = [], []
    for name, result in results.items():
        digits = [3 if score in ("NLL", "AUROC") else 2 for score in SCORES]
        row = {s: f"{v:.{d}f}" for s, v, d in zip(SCORES, result["scores"][0], digits, strict=True)}
        row["AUROC by MI"] = f"{result['information']:.3f}" if len(logits[name]) > 1 else ""
        rows.append(
            {"": name} | ({"temperature": f"{result['temperature']:.2f}"} if tempered else {}) | row
        )
        gaps = result["scores"] - results["standard BN"]["scores"]
        columns = zip(
            SCORES, gaps[0], *np.percentile(gaps[1:], [2.5, 97.5], axis=0), digits, strict=True
        )
        cells = {s: f"{gap:+.{d}f} [{low:.{d}f}, {high:.{d}f}]" for s, gap, low, high, d in columns}
        differences.append({"": name} | cells)
    run.table(title, rows)
    run.table(f"{title}_differences", differences[1:])


def main() -> None:
    args = parser(__doc__).parse_args()
    run, protocol = Run("cifar", args), QUICK if args.quick else FULL
    data, test, foreign = (
        load(args.data / f"{n}.npz") for n in ("cifar10_train", "cifar10_test", "cifar100_test")
    )
    order = np.random.default_rng(protocol.seed).permutation(len(test["y"]))
    y, x = test["y"][order], scale(np.concatenate([test["x"][order], foreign["x"]]))
    methods, size, most = (
        Methods(run, protocol, data, x),
        protocol.recipe.batch_size,
        protocol.passes[-1],
    )

    logits = {"standard BN": run.step("standard", methods.standard)}
    y_val = y[: _edges(len(y))[0]]
    losses = search(methods, y_val)
    cell = "{:.3f} / {:.3f}".format
    rows = [
        {"stochastic": layers}
        | {f"batch {s}": cell(*losses[layers, s]) for s in protocol.batch_sizes}
        for layers in LAYERS
    ]
    standard = cell(*_nlls(logits["standard BN"][:, : len(y_val)], y_val))
    run.table("search", [*rows, {"stochastic": "none", f"batch {size}": standard}])

    everything = methods.random("all layers", size, most)
    logits |= {f"MCBN, T = {count}": everything[:count] for count in protocol.passes}
    logits[f"thinned, T = {protocol.thinned}"] = methods.thinned()
    logits[f"last block, T = {most}"] = methods.random("last block", size, most)
    for tempered in (False, True):
        (layers, best), count = (
            min(losses, key=lambda k: losses[k][tempered]),
            protocol.searched_passes,
        )
        chosen = {
            f"chosen: {layers}, batch {best}, T = {count}": methods.random(layers, best, count)
        }
        report(run, protocol, logits | chosen, y, tempered)
    run.record(
        protocol=asdict(protocol),
        last_epochs_loss_and_accuracy=methods.history[-3:].round(4).tolist(),
    )


if __name__ == "__main__":
    main()

"""`mcbn.fit` on four classifiers, beside its peers. Run it again to resume.

It needs the `torch` extra, timm, probmetrics with numba, and laplace-torch.
"""

import functools
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import jax
import numpy as np
import torch

import mcbn_jax as mcbn
from benchmarks.classifiers import peers
from benchmarks.classifiers.peers import LogProbs
from benchmarks.classifiers.tasks import QUICK, TASKS, Rows, Sources, Task, as_inputs
from benchmarks.classifiers.training import trained
from benchmarks.common import Run, parser
from benchmarks.shift.corruptions import CORRUPTIONS, LEVELS, corrupt
from benchmarks.speed.timing import race, timer

BASELINE = "temperature"
FITS = {"`fit`": False, "`fit`, neighbors": True}
ENSEMBLES = {"ensemble of two": 2, "ensemble of five": 5}
PASSES = ENSEMBLES | {"mirroring": 2}
NUM_CORRUPTED, NUM_TIMED = 2000, 256


class Experiment:
    """One task. `x` holds the validation rows, and then each of the `scored` sets."""

    def __init__(self, run: Run, name: str, task: Task, sources: Sources) -> None:
        self.run, self.name, self.task = run, name, task
        self.train, self.val, test = task.read(sources)
        self.scored = {"clean": test}
        if name.endswith("CIFAR-10") or run.quick:
            self.scored |= {level: _corrupted(test, level) for level in LEVELS}
        self.x = np.concatenate([rows.x for rows in (self.val, *self.scored.values())])

    def module(self, seed: int) -> torch.nn.Module:
        return trained(self.task, self.train, seed, self.run.work / self.name / f"seed{seed}.pt")

    def logits(self, seed: int, is_mirrored: bool = False) -> np.ndarray:
        def compute() -> np.ndarray:
            x = np.ascontiguousarray(self.x[:, :, ::-1]) if is_mirrored else self.x
            return peers.passes(self.module(seed), x).logits

        return self.run.step(f"{self.name}/logits{seed}{'-mirrored' * is_mirrored}", compute)

    def predictor(self, neighbors: bool) -> mcbn.Predictor[mcbn.ClassificationPrediction]:
        path = self.run.work / self.name / f"predictor-{neighbors}.npz"
        net, params = mcbn.from_torch(self.module(0), as_inputs(self.val.x[:2]))
        if not path.exists():
            data = as_inputs(self.train.x), as_inputs(self.val.x), self.val.y
            mcbn.fit(
                *(jax.random.key(0), net, params, *data, mcbn.Categorical),
                batch_size=self.task.batch_size,
                y_train=self.train.y,
                neighbors=neighbors,
            ).save(path)
        return mcbn.Predictor.load(path, net, params)

    def methods(self) -> dict[str, Callable[[], LogProbs]]:
        y = self.val.y

        def of_fit(neighbors: bool) -> LogProbs:
            return np.asarray(
                self.predictor(neighbors).predict(as_inputs(self.x[len(y) :])).log_probs
            )

        def averaged(*members: tuple[int, bool]) -> LogProbs:
            return peers.tempered(np.stack([self.logits(*each) for each in members]), y)

        def laplace() -> LogProbs:
            module = self.module(0)
            known, others = (peers.passes(module, x).features for x in (self.train.x, self.x))
            return peers.laplace(peers.last_layer(module), (known, self.train.y), others, y)

        found = {BASELINE: lambda: averaged((0, False))}
        found |= {title: functools.partial(of_fit, each) for title, each in FITS.items()}
        if not self.run.quick:
            found["matrix scaling"] = lambda: peers.matrix_scaled(self.logits(0), y)
            found["last-layer Laplace"] = laplace
        if self.x.ndim == 4:
            found["mirroring"] = lambda: averaged((0, False), (0, True))
        for title, count in ENSEMBLES.items():
            if count <= self.task.num_members:
                found[title] = functools.partial(averaged, *((i, False) for i in range(count)))
        return found

    def predictions(self, title: str) -> dict[str, mcbn.ClassificationPrediction]:
        logs = self.run.step(f"{self.name}/{title.replace('`', '')}", self.methods()[title])
        parts = np.split(logs, np.cumsum([len(rows.y) for rows in self.scored.values()]))
        summaries = (mcbn.summarize(part[None], mcbn.Categorical()) for part in parts)
        return dict(zip(self.scored, summaries, strict=False))

    def cost(self, neighbors: bool) -> dict[str, object]:
        """The choice, and its time as a multiple of the standard pass's."""
        predictor, x = self.predictor(neighbors), as_inputs(self.x[:NUM_TIMED])
        model = predictor.net, predictor.params
        stats = mcbn.running_stats(*model, x)
        timers = {
            "standard": timer(lambda: mcbn.predict(*model, stats, x, mcbn.Categorical())),
            "chosen": timer(lambda: predictor.predict(x)),
        }
        race(timers, rounds=1)  # It compiles.
        seconds, report = race(timers, rounds=5), predictor.report
        ratio = seconds["chosen"] / seconds["standard"]
        return {"choice": report.choice, "verdict": report.verdict, "time": f"{ratio:.1f}"}


def _corrupted(rows: Rows, level: str) -> Rows:
    """Each image gets one of the corruptions on which nothing was developed."""
    names = [name for name, each in CORRUPTIONS.items() if not each.is_for_development]
    parts = zip(np.array_split(rows.x[:NUM_CORRUPTED], len(names)), names, strict=True)
    return Rows(
        np.concatenate([corrupt(x, name, level) for x, name in parts]), rows.y[:NUM_CORRUPTED]
    )


def _cells(experiment: Experiment, title: str, scored: str) -> dict[str, str]:
    """The changes from a temperature alone, with paired 95% intervals."""
    own, baseline = (experiment.predictions(each)[scored] for each in (title, BASELINE))
    comparison = mcbn.metrics.compare(own, baseline, experiment.scored[scored].y)
    nll, accuracy = comparison["nll"], comparison["accuracy"]
    if title == BASELINE:
        return {"nll": f"NLL {nll.value:.3f}", "accuracy": f"{100 * accuracy.value:.1f}%"}

    def interval(score: mcbn.metrics.ScoreComparison, unit: float) -> str:
        return "{:+.1f} [{:.1f}, {:.1f}]".format(*(100 * np.array(score[2:]) / unit))

    return {"nll": interval(nll, float(nll.other)), "accuracy": interval(accuracy, 1)}


def tables(run: Run, experiments: list[Experiment]) -> None:
    titles = list(experiments[0].methods())
    for score in ("nll", "accuracy"):
        rows = [
            {"": title, "passes": "below" if title in FITS else str(PASSES.get(title, 1))}
            | {
                e.name: _cells(e, title, "clean")[score]
                for e in experiments
                if title in e.methods()
            }
            for title in titles
        ]
        run.table(score, rows)
    shifted = [(e, level) for e in experiments for level in LEVELS if level in e.scored]
    rows = [
        {"": title}
        | {
            f"{e.name}, {level}": _cells(e, title, level)["nll"]
            for e, level in shifted
            if title in e.methods()
        }
        for title in titles
    ]
    run.table("corrupted", rows)
    rows = [
        {"": e.name, "call": title}
        | dict(run.step(f"{e.name}/cost-{neighbors}", functools.partial(e.cost, neighbors)))
        for e in experiments
        for title, neighbors in FITS.items()
    ]
    run.table("cost", rows)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--tasks", nargs="+", choices=TASKS, help="by default, all four")
    options.add_argument(
        "--fashion",
        type=Path,
        default=Path("/usr/share/datasets/fashion-mnist"),
        help="the folder of Fashion-MNIST's four files",
    )
    args = options.parse_args()
    run, tasks = Run("classifiers", args), QUICK if args.quick else TASKS
    sources = Sources(args.data, args.fashion)
    experiments = [Experiment(run, name, tasks[name], sources) for name in args.tasks or tasks]
    for experiment in experiments:
        for title in experiment.methods():
            experiment.predictions(title)
    if args.tasks:
        print("Done. Run without --tasks to write the tables.")
        return
    tables(run, experiments)
    packages = ["torch"] if args.quick else ["torch", "timm", "probmetrics", "laplace-torch"]
    run.record(
        seeds="the members have seeds 0 to 4, and all else uses the first",
        recipes={name: task[2:] for name, task in tasks.items()},
        packages={package: metadata.version(package) for package in packages},
    )


if __name__ == "__main__":
    main()

"""Whether `adapt` harms a pretrained ResNet-18, whose training had heavy augmentation.

The photos are split three ways: clean ones give the draws, a few are adapted to, and others are
scored, by one pass under the average of the draws. It needs the `torch` extra and timm.
"""

import functools
import warnings
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path

import jax
import numpy as np
from tqdm.auto import tqdm

import mcbn_jax as mcbn
from benchmarks.common import Run
from benchmarks.images.downloaded import MEAN, MEMORY_BUDGET, STD, load_model
from benchmarks.shift import tables
from benchmarks.shift.corruptions import CORRUPTIONS, corrupt
from benchmarks.shift.foreign import read_photos
from benchmarks.shift.scoring import average


@dataclass(frozen=True)
class Protocol:
    model: str = "resnet18.a1_in1k"
    drawing_rows: int = 160
    adapting_rows: int = 32
    scored_rows: int = 200
    batch_size: int = 32
    num_draws: int = 8
    seed: int = 0


QUICK = Protocol(model="tiny", drawing_rows=24, adapting_rows=4, scored_rows=8, batch_size=4)


def _standardized(images: np.ndarray) -> np.ndarray:
    return np.moveaxis((images / np.float32(255) - MEAN) / STD, -1, 1)


class Experiment:
    """A `corruption` of None stands for clean photos."""

    def __init__(self, run: Run, protocol: Protocol, data: Path) -> None:
        self.run, self.protocol = run, protocol
        photos = read_photos(data / "photos.zip")
        order = np.random.default_rng(protocol.seed).permutation(len(photos.y))
        ends = np.cumsum([protocol.drawing_rows, protocol.adapting_rows, protocol.scored_rows])
        self.drawing, self.adapting, self.scored = map(photos.take, np.split(order, ends)[:-1])
        module, _ = load_model(protocol.model)
        self.net, self.params = mcbn.from_torch(module, _standardized(self.drawing.x[:2]))

    @functools.cached_property
    def draws(self) -> mcbn.Stats:
        """Recentered on the model's running statistics."""

        def draw() -> dict[str, dict[str, jax.Array]]:
            key, x = jax.random.key(self.protocol.seed), _standardized(self.drawing.x)
            size, count = self.protocol.batch_size, self.protocol.num_draws
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The draws disagree")
                stats = mcbn.sample_stats(
                    key, self.net, self.params, x, batch_size=size, num_samples=count
                )
            stats = mcbn.recenter(stats, mcbn.running_stats(self.net, self.params, x))
            return {path: layer._asdict() for path, layer in stats.items()}

        stored = self.run.step("peers/draws", draw)
        return {path: mcbn.LayerStats(**layer) for path, layer in stored.items()}

    def _inputs(self, x: np.ndarray, corruption: str | None, seed: int) -> np.ndarray:
        return _standardized(corrupt(x, corruption, "severe", seed) if corruption else x)

    def _hits(self, stats: mcbn.Stats, corruption: str | None) -> np.ndarray:
        x = self._inputs(self.scored.x, corruption, self.protocol.seed)
        (logits,) = mcbn.sample_outputs(
            self.net, self.params, average(stats), x, memory_budget=MEMORY_BUDGET
        )
        return 100.0 * (np.argmax(logits, -1) == self.scored.y)

    def unadapted(self, corruption: str | None) -> np.ndarray:
        """For each scored photo, 100 if its label is right and otherwise 0."""
        name = f"peers/{corruption or 'clean'}"
        return self.run.step(name, lambda: self._hits(self.draws, corruption))

    def adapted(self, corruption: str | None, same_classes: bool = False) -> tuple[np.ndarray, int]:
        """The same after `adapt`, and the number of layers that it moved."""

        def compute() -> list[np.ndarray | int]:
            warnings.filterwarnings("ignore", "x differs clearly")
            stats, adaptation = mcbn.shift.adapt(
                self.net,
                self.params,
                self.draws,
                self._inputs(self.adapting.x, corruption, self.protocol.seed + 1),
                batch_size=self.protocol.batch_size,
                likelihood=mcbn.Categorical(),
                x_usual=_standardized(self.drawing.x),
                same_classes=same_classes,
                full_output=True,
                memory_budget=MEMORY_BUDGET,
            )
            num_moved = int(adaptation.num_moved)
            hits = self._hits(stats, corruption) if num_moved else self.unadapted(corruption)
            return [hits, num_moved]

        hits, num_moved = self.run.step(f"library/{corruption or 'clean'}-{same_classes}", compute)
        return hits, num_moved


def _row(experiment: Experiment, title: str, corruptions: list[str | None]) -> tables.Row:
    """The mean over these corruptions. The standard error is over the photos, in pairs."""
    before = np.mean([experiment.unadapted(each) for each in corruptions], axis=0)
    hits, moved = zip(*map(experiment.adapted, corruptions), strict=True)
    after = np.mean(hits, axis=0)
    forced = [experiment.adapted(each, same_classes=True)[0] for each in corruptions]
    error = (after - before).std(ddof=1) / np.sqrt(len(before))
    return {
        "data": title,
        "unadapted": f"{before.mean():.1f}",
        "`adapt` with usual rows": f"{after.mean():.1f}",
        "change": f"{after.mean() - before.mean():+z.1f} ± {error:.1f}",
        "layers moved": f"{np.mean(moved):.3g}",
        "with `same_classes=True`": f"{np.mean(forced):.1f}",
    }


def report(run: Run, data: Path) -> None:
    protocol = QUICK if run.quick else Protocol()
    experiment = Experiment(run, protocol, data)
    cases: dict[str, list[str | None]] = {"clean": [None]}
    cases |= {tables.title(name, "severe"): [name] for name in CORRUPTIONS}
    cases |= {f"**severe, {half}**": [*names] for half, names in tables.HALVES.items()}
    rows = [_row(experiment, *case) for case in tqdm(cases.items(), desc=protocol.model)]
    run.table("accuracy", rows)
    packages = ["torch"] if run.quick else ["torch", "timm"]
    run.record(protocol=asdict(protocol), packages={p: metadata.version(p) for p in packages})

"""Pretrained ImageNet classifiers, with draws from photos that they never trained on.

The photos are split three ways: some give the draws, some fit the temperatures, and the rest are
scored. It needs the `torch` extra and timm. Run it again to resume.
"""

import functools
import warnings
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import torch
from tqdm.auto import tqdm

import mcbn_jax as mcbn
from benchmarks.common import Run, parser
from benchmarks.images.photo_archive import read_archive

STANDARD = "standard pass"
# The preprocessing that both models were trained with.
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)
ROWS_PER_STEP = 80
MEMORY_BUDGET = 2**29  # The default would fit only one photo in a tile, which is slow.


@dataclass(frozen=True)
class Protocol:
    models: tuple[str, ...] = ("resnet18.a1_in1k", "resnet50.a1_in1k")
    drawing_share: float = 0.25
    calibrating_share: float = 0.25
    batch_size: int = 32
    num_draws: int = 8
    resamples: int = 2000
    seed: int = 0


QUICK = Protocol(models=("tiny",), batch_size=4, num_draws=2, resamples=10)


class Photos(NamedTuple):
    """Standardized, in PyTorch's layout."""

    x: np.ndarray
    y: np.ndarray


class Method(NamedTuple):
    last_block_only: bool
    recentered: bool


METHODS = {
    "plain draws": Method(last_block_only=False, recentered=False),
    "recentered draws": Method(last_block_only=False, recentered=True),
    "last block, plain": Method(last_block_only=True, recentered=False),
    "last block, recentered": Method(last_block_only=True, recentered=True),
}


def read_photos(path: Path) -> Photos:
    archive = read_archive(path)
    x = (archive.x.astype(np.float32) / 255 - MEAN) / STD
    return Photos(np.moveaxis(x, -1, 1), archive.y)


def load_model(name: str) -> tuple[torch.nn.Module, str]:
    """The module in eval mode, and the path of its last residual block."""
    if name == "tiny":
        torch.manual_seed(0)
        nn = torch.nn
        blocks = [nn.Sequential(nn.Conv2d(n, 4, 3), nn.BatchNorm2d(4), nn.ReLU()) for n in (3, 4)]
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)]
        return nn.Sequential(*blocks, *head).eval(), "1"
    import timm

    module = timm.create_model(f"hf_hub:timm/{name}", pretrained=True).eval()
    return module, f"layer4/{len(module.layer4) - 1}"


class Experiment:
    """One model's logits, [T, N, C], for the calibrating photos and then the scored ones."""

    def __init__(self, run: Run, protocol: Protocol, name: str, photos: Photos) -> None:
        self.run, self.protocol, self.name = run, protocol, name
        self.module, self.last_block = load_model(name)
        order = np.random.default_rng(protocol.seed).permutation(len(photos.y))
        drawing, others = np.split(order, [round(protocol.drawing_share * len(order))])
        self.x_draw = photos.x[drawing]
        self.x, self.y = photos.x[others], photos.y[others]
        self.num_calibrating = round(protocol.calibrating_share * len(order))
        self.network = functools.cache(self._network)

    def _network(self, last_block_only: bool) -> tuple[mcbn.Network, object]:
        layers = [self.last_block] if last_block_only else None
        return mcbn.from_torch(self.module, self.x[:2], layers=layers)

    def draws(self, last_block_only: bool) -> tuple[mcbn.Stats, bool]:
        """The plain draws, and whether `sample_stats` warned of them."""

        def draw() -> dict[str, object]:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                stats = mcbn.sample_stats(
                    jax.random.key(self.protocol.seed),
                    *self.network(last_block_only),
                    self.x_draw,
                    batch_size=self.protocol.batch_size,
                    num_samples=self.protocol.num_draws,
                )
            warned = any("draws disagree" in str(warning.message) for warning in caught)
            return {"stats": {path: s._asdict() for path, s in stats.items()}, "warned": warned}

        stored = self.run.step(f"{self.name}/draws-{last_block_only}", draw)
        stats = {path: mcbn.LayerStats(**layer) for path, layer in stored["stats"].items()}
        return stats, stored["warned"]

    def logits(self, title: str) -> np.ndarray:
        def compute(x: np.ndarray) -> jax.Array:
            method = METHODS.get(title)
            net, params = self.network(method is not None and method.last_block_only)
            stats = standard = mcbn.running_stats(net, params, x)
            if method:
                stats, _ = self.draws(method.last_block_only)
                stats = mcbn.recenter(stats, standard) if method.recentered else stats
            return mcbn.sample_outputs(net, params, stats, x, memory_budget=MEMORY_BUDGET)

        parts = []
        for start in tqdm(range(0, len(self.x), ROWS_PER_STEP), desc=f"{self.name}, {title}"):
            step = functools.partial(compute, self.x[start : start + ROWS_PER_STEP])
            parts.append(self.run.step(f"{self.name}/{title}-{start}", step))
        return np.concatenate(parts, axis=1)

    def one_call(self) -> dict[str, object]:
        """What `mcbn.fit` makes of the same photos, and its scores on the scored ones."""
        x_val, x = np.split(self.x, [self.num_calibrating])
        y_val, y = np.split(self.y, [self.num_calibrating])
        predictor = mcbn.fit(
            jax.random.key(self.protocol.seed),
            *self.network(False),
            self.x_draw,
            x_val,
            y_val,
            mcbn.Categorical,
            batch_size=self.protocol.batch_size,
            num_samples=self.protocol.num_draws,
            memory_budget=MEMORY_BUDGET,
        )
        prediction = predictor.predict(x, memory_budget=MEMORY_BUDGET)
        sets = mcbn.conformal.label_sets(prediction, predictor.threshold)
        return {
            "choice": predictor.report.choice,
            "accuracy": float(mcbn.metrics.accuracy(prediction, y)),
            "nll": float(mcbn.metrics.nll(prediction, y)),
            "coverage": float(mcbn.metrics.coverage(sets, y)),
        }


class Scores(NamedTuple):
    """`hits` and `losses` have an entry for each scored photo."""

    temperature: float
    hits: np.ndarray
    losses: np.ndarray
    ece: float


def score(logits: np.ndarray, y: np.ndarray, num_calibrating: int, tempered: bool) -> Scores:
    calibrating, scored = np.split(logits, [num_calibrating], axis=1)
    y_calibrating, y_scored = np.split(y, [num_calibrating])
    likelihood = mcbn.Categorical()
    if tempered:
        likelihood = mcbn.calibration.fit_temperature(calibrating, y_calibrating)
    prediction = mcbn.summarize(scored, likelihood)
    return Scores(
        temperature=float(likelihood.temperature),
        hits=100.0 * (np.asarray(prediction.labels) == y_scored),
        losses=-np.asarray(prediction.log_prob(y_scored)),
        ece=100 * float(mcbn.metrics.ece(prediction, y_scored)),
    )


def difference(values: np.ndarray, standard: np.ndarray, protocol: Protocol, digits: int) -> str:
    """The mean difference, and its 95% interval from a paired bootstrap over the photos."""
    gaps = values - standard
    rng = np.random.default_rng(protocol.seed)
    resampled = rng.choice(gaps, (protocol.resamples, len(gaps))).mean(1)
    low, high = np.percentile(resampled, [2.5, 97.5])
    return f"{gaps.mean():+.{digits}f} [{low:.{digits}f}, {high:.{digits}f}]"


def table_rows(
    experiment: Experiment, logits: dict[str, np.ndarray], tempered: bool
) -> list[dict[str, str]]:
    protocol = experiment.protocol
    scores = {
        title: score(values, experiment.y, experiment.num_calibrating, tempered)
        for title, values in logits.items()
    }
    standard = scores[STANDARD]
    rows = []
    for title, found in scores.items():
        row = {"model": experiment.name.partition(".")[0], "method": title}
        if tempered:
            row["temperature"] = f"{found.temperature:.2f}"
        row["accuracy %"] = f"{found.hits.mean():.1f}"
        row["NLL"] = f"{found.losses.mean():.3f}"
        row["ECE %"] = f"{found.ece:.1f}"
        if title != STANDARD:
            row["change of accuracy"] = difference(found.hits, standard.hits, protocol, 1)
            row["change of NLL"] = difference(found.losses, standard.losses, protocol, 3)
        rows.append(row)
    return rows


def one_call_row(experiment: Experiment) -> dict[str, str]:
    found = experiment.run.step(f"{experiment.name}/fit", experiment.one_call)
    return {
        "model": experiment.name.partition(".")[0],
        "choice": found["choice"],
        "accuracy %": f"{100 * found['accuracy']:.1f}",
        "NLL": f"{found['nll']:.3f}",
        "coverage of the 90% label sets, %": f"{100 * found['coverage']:.1f}",
    }


def main() -> None:
    args = parser(__doc__).parse_args()
    run = Run("downloaded", args)
    protocol = QUICK if args.quick else Protocol()
    photos = read_photos(args.data / "photos.zip")
    tables: dict[str, list[dict[str, str]]] = {"plain": [], "tempered": [], "fit": []}
    warned = {}
    for name in protocol.models:
        experiment = Experiment(run, protocol, name, photos)
        logits = {title: experiment.logits(title) for title in (STANDARD, *METHODS)}
        tables["plain"] += table_rows(experiment, logits, tempered=False)
        tables["tempered"] += table_rows(experiment, logits, tempered=True)
        if name == protocol.models[0]:
            tables["fit"].append(one_call_row(experiment))
        warned[name] = {"all layers": experiment.draws(False)[1]}
        warned[name]["last block"] = experiment.draws(True)[1]
    for title, rows in tables.items():
        run.table(title, rows)
    packages = ["torch"] if args.quick else ["torch", "timm"]
    run.record(
        protocol=asdict(protocol),
        photos=len(photos.y),
        sample_stats_warned=warned,
        packages={package: metadata.version(package) for package in packages},
    )


if __name__ == "__main__":
    main()

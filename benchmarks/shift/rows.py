"""How well single images of another kind are told from clean ones, as AUROC."""

import functools
from typing import NamedTuple, Self

import numpy as np
from scipy import special, stats
from tqdm.auto import tqdm

import mcbn_jax as mcbn
from benchmarks.common import load
from benchmarks.images.train import scale
from benchmarks.shift import foreign, tables
from benchmarks.shift.cifar import Experiment, in_calls
from benchmarks.shift.corruptions import CORRUPTIONS, LEVELS

# Whether each of the library's monitors has the likelihood.
NOVELTY = {"`novelty`": False, "`novelty` with the likelihood": True}


class Mahalanobis(NamedTuple):
    """The distance to the nearest class, under one shared covariance (Lee et al., 2018)."""

    means: np.ndarray
    precision: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray, y: np.ndarray) -> Self:
        classes, index = np.unique(y, return_inverse=True)
        means = np.array([features[y == label].mean(0) for label in classes])
        covariance = np.cov(features - means[index], rowvar=False, bias=True)
        return cls(means, np.linalg.pinv(covariance, hermitian=True))

    def squared_distance(self, features: np.ndarray) -> np.ndarray:
        gaps = features[:, None] - self.means
        return (gaps @ self.precision * gaps).sum(-1).min(1)


def auroc(usual: np.ndarray, odd: np.ndarray) -> float:
    """The chance that an odd row scores higher than a usual one. A tie counts half."""
    wins = stats.mannwhitneyu(odd, usual, method="asymptotic").statistic
    return float(wins / (len(usual) * len(odd)))


class Scorers:
    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        x, y = experiment.training
        self.mahalanobis = Mahalanobis.fit(experiment.standard_pass("training", x).features, y)
        self.clean = self.oddness("clean", experiment.scored.x)

    def p_values(self, name: str, x: np.ndarray, with_likelihood: bool) -> np.ndarray:
        experiment = self.experiment

        def compute() -> np.ndarray:
            monitor = experiment.monitor(with_likelihood, 0)
            of_rows = functools.partial(
                mcbn.shift.novelty, experiment.net, experiment.params, monitor
            )
            return in_calls(of_rows, scale(x), experiment.protocol.rows_per_call)

        return experiment.run.step(f"library/rows/{name}-{with_likelihood}", compute)

    def oddness(self, name: str, x: np.ndarray) -> dict[str, np.ndarray]:
        """Each method's score of each image. Larger is odder."""
        probs, features = self.experiment.standard_pass(name, x)
        scores = {method: -self.p_values(name, x, flag) for method, flag in NOVELTY.items()}
        scores["entropy"] = special.entr(probs).sum(-1)
        scores["last-layer Mahalanobis"] = self.mahalanobis.squared_distance(features)
        return scores

    def aurocs(self, name: str, x: np.ndarray) -> tables.Scores:
        odd = self.oddness(name, x)
        return {method: auroc(self.clean[method], odd[method]) for method in odd}


def _foreign_sets(experiment: Experiment) -> dict[str, np.ndarray]:
    protocol, side = experiment.protocol, experiment.scored.x.shape[1]
    cifar100 = load(experiment.data / "cifar100_test.npz")["x"]
    others = foreign.sets(experiment.data, protocol.foreign_rows, side, protocol.seed)
    return {"CIFAR-100": cifar100[protocol.cifar100_development_rows :]} | others


def _flagged_row(scorers: Scorers) -> tables.Row:
    level, x = scorers.experiment.protocol.level, scorers.experiment.scored.x
    row = {"data": f"share of clean rows with p ≤ {level}"}
    for method, with_likelihood in NOVELTY.items():
        row[method] = f"{np.mean(scorers.p_values('clean', x, with_likelihood) <= level):.1%}"
    return row


def report(experiment: Experiment) -> None:
    scorers = Scorers(experiment)
    entries = {name: scorers.aurocs(name, x) for name, x in _foreign_sets(experiment).items()}
    rows = [{"data": name} | tables.cells(scores, ".3f") for name, scores in entries.items()]
    for level in LEVELS:
        scores = {
            name: scorers.aurocs(f"{level} {name}", experiment.corrupted(name, level).x)
            for name in tqdm(CORRUPTIONS, desc=f"single rows, {level}")
        }
        rows += tables.corruption_rows(level, scores, ".3f")
        entries[level] = tables.mean(scores.values())
    headline = tables.cells(tables.mean(entries.values()), ".3f")
    rows.append({"data": "**mean of the five sets and the two levels**"} | headline)
    rows.append(_flagged_row(scorers))
    experiment.run.table("rows", rows)

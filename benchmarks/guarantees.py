"""Whether `per_class` and abstention keep their guarantees, by simulation and beside MAPIE.

A made-up classifier is too sure of itself, and has a rare class. Each trial calibrates on new rows,
and is judged on a population so large that its shares count as exact.
"""

import importlib
import warnings
from typing import NamedTuple

import numpy as np
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin
from tqdm.auto import trange

import mcbn_jax as mcbn
from benchmarks.common import Run, parser, version

PRIORS = np.array([0.45, 0.3, 0.22, 0.03])
LEVEL, CONFIDENCE, MAX_ERROR = 0.9, 0.9, 0.05


class Rows(NamedTuple):
    probs: np.ndarray
    y: np.ndarray

    @classmethod
    def drawn(cls, rng: np.random.Generator, count: int) -> "Rows":
        y = rng.choice(len(PRIORS), count, p=PRIORS)
        evidence = 1.8 * np.eye(len(PRIORS))[y] + rng.standard_normal((count, len(PRIORS)))
        return cls(special.softmax(1.3 * (1.8 * evidence + np.log(PRIORS)), axis=1), y)

    @property
    def prediction(self) -> mcbn.ClassificationPrediction:
        return mcbn.summarize(np.log(self.probs)[None], mcbn.Categorical())

    @property
    def is_right(self) -> np.ndarray:
        return np.asarray(self.probs.argmax(1) == self.y)


class _Given(ClassifierMixin, BaseEstimator):
    """A fitted classifier whose inputs are its probabilities."""

    classes_, n_features_in_ = np.arange(len(PRIORS)), len(PRIORS)

    def fit(self, probs: np.ndarray, y: np.ndarray) -> "_Given":
        return self

    def predict_proba(self, probs: np.ndarray) -> np.ndarray:
        return probs

    def predict(self, probs: np.ndarray) -> np.ndarray:
        return np.asarray(probs.argmax(1))

    def __sklearn_is_fitted__(self) -> bool:
        return True


def _label_sets(rows: Rows, queries: Rows) -> dict[str, np.ndarray]:
    def ours(per_class: bool) -> np.ndarray:
        threshold = mcbn.conformal.fit(rows.prediction, rows.y, level=LEVEL, per_class=per_class)
        return np.asarray(mcbn.conformal.label_sets(queries.prediction, threshold))

    def of_peer(label: int) -> np.ndarray:
        """MAPIE covers a group by a calibration of its own."""
        peer = importlib.import_module("mapie.classification").SplitConformalClassifier(
            _Given(), confidence_level=LEVEL, prefit=True
        )
        peer.conformalize(rows.probs[rows.y == label], rows.y[rows.y == label])
        return np.asarray(peer.predict_set(queries.probs)[1][:, label, 0])

    sets = {"one threshold": ours(per_class=False), "`per_class=True`": ours(per_class=True)}
    if version("mapie"):
        sets["MAPIE, class by class"] = np.stack(list(map(of_peer, range(len(PRIORS)))), axis=1)
    return sets


def _accepted(rows: Rows, queries: Rows) -> dict[str, np.ndarray]:
    threshold = mcbn.conformal.fit_abstention(
        rows.prediction, rows.y, max_error=MAX_ERROR, confidence=CONFIDENCE
    )
    sureness, order = queries.probs.max(1), np.argsort(-rows.probs.max(1))
    errors = np.cumsum(~rows.is_right[order]) / np.arange(1, len(order) + 1)
    masks = {
        "the rows' own error": sureness
        >= rows.probs.max(1)[order][errors <= MAX_ERROR].min(initial=1),
        "`fit_abstention`": np.asarray(mcbn.conformal.accepts(queries.prediction, threshold)),
    }
    if version("mapie"):  # Accepting is its positive class, and so the accuracy is its precision.
        peer = importlib.import_module("mapie.risk_control").BinaryClassificationController(
            lambda sure: np.c_[1 - sure, sure], "precision", 1 - MAX_ERROR, CONFIDENCE
        )
        best = peer.calibrate(rows.probs.max(1), rows.is_right.astype(int)).best_predict_param
        masks["MAPIE"] = sureness >= (np.inf if best is None else best)
    return masks


def _coverage_rows(trials: int, count: int, queries: Rows) -> list[dict[str, str]]:
    scores: dict[str, list[list[float]]] = {}
    for seed in trange(1, trials + 1, desc="label sets"):
        for method, sets in _label_sets(
            Rows.drawn(np.random.default_rng(seed), count), queries
        ).items():
            by_class = [sets[queries.y == label, label].mean() for label in range(len(PRIORS))]
            scores.setdefault(method, []).append([*by_class, sets.sum(1).mean()])
    names = [*(f"class of {share:.0%}" for share in PRIORS), "labels in a set"]
    return [
        {"method": method} | {n: f"{v:.3f}" for n, v in zip(names, np.mean(each, 0), strict=True)}
        for method, each in scores.items()
    ]


def _abstention_rows(trials: int, count: int, queries: Rows) -> list[dict[str, str]]:
    scores: dict[str, list[tuple[bool, float]]] = {}
    for seed in trange(1, trials + 1, desc=f"abstaining, {count} rows"):
        for method, mask in _accepted(
            Rows.drawn(np.random.default_rng(seed), count), queries
        ).items():
            is_broken = (mask & ~queries.is_right).sum() > MAX_ERROR * mask.sum()
            scores.setdefault(method, []).append((is_broken, mask.mean()))
    names = "trials above the bound, %", "rows accepted, %"
    return [
        {"rows": f"{count:,}", "method": method}
        | {n: f"{100 * v:.1f}" for n, v in zip(names, np.mean(each, 0), strict=True)}
        for method, each in scores.items()
    ]


def main() -> None:
    args = parser(__doc__, data=False).parse_args()
    run, (trials, population) = Run("guarantees", args), (2, 500) if args.quick else (400, 100_000)
    queries = Rows.drawn(np.random.default_rng(0), population)
    with warnings.catch_warnings(action="ignore"):  # Both libraries warn where no threshold passes.
        run.table("per_class", _coverage_rows(trials, 1500, queries))
        rows = [row for n in (300, 1500, 10_000) for row in _abstention_rows(trials, n, queries)]
    run.table("abstention", rows)
    run.record(trials=trials, population=population, mapie=version("mapie"))


if __name__ == "__main__":
    main()

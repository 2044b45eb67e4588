"""The paper's splits and networks, with every method given the same rows.

Conditioning needs validation rows that its own network never saw. So the networks here are those of
the folds: each trains on four fifths of a split's training rows, and the last fifth validates it.
"""

import functools

import jax
import numpy as np

from benchmarks.common import Run, mean_and_error
from benchmarks.uci import methods
from benchmarks.uci.data import Part, fold
from benchmarks.uci.methods import Method, Trained
from benchmarks.uci.paper import Experiment
from benchmarks.uci.report import PAPER, Results, Scores, ahead, cell, means
from mcbn_jax import metrics

_TITLES = {"MCBN with scale": "mcbn", "conditioned": "conditioned", "dropout with scale": "dropout"}


def scores(mcbn: Experiment, dropout: Experiment) -> Scores:
    """Test scores, as means over the folds that chose the hyper-parameters."""
    by_fold = [_fold_scores(mcbn, dropout, k) for k in range(len(mcbn.folds) - 1)]
    return jax.tree.map(lambda *values: float(np.mean(values)), *by_fold)


def _fold_scores(mcbn: Experiment, dropout: Experiment, k: int) -> Scores:
    val, draws = mcbn.folds[k], mcbn.protocol.draws
    test = Part.of(mcbn.data, fold(mcbn.train_rows, k)[0], mcbn.test_rows)
    normalized, dropped = (
        Trained(each.data, val, each.choice[0], each.fold_network(k)) for each in (mcbn, dropout)
    )
    fits = {
        "mcbn": functools.partial(methods.calibrated, methods.sampler(normalized, draws), val),
        "conditioned": functools.partial(methods.conditioned, normalized, draws),
        "dropout": functools.partial(methods.calibrated, methods.sampler(dropped, draws), val),
    }
    return {name: _method_scores(fit("crps"), fit("nll"), val, test) for name, fit in fits.items()}


def _method_scores(by_crps: Method, by_nll: Method, val: Part, test: Part) -> dict[str, float]:
    """Each score under the fit by that score. The baseline has the method's own mean."""
    prediction = by_crps(test)
    baseline = metrics.constant_baseline(prediction, by_crps(val), val.y)
    return methods.scores(by_nll, test) | {
        "crps": float(metrics.crps(prediction, test.y)),
        "ncrps": float(metrics.normalized_crps(prediction, baseline, test.y)),
    }


def report(run: Run, results: Results) -> None:
    def columns(splits: list[Scores], score: str) -> dict[str, str]:
        return {title: cell(splits, method, score) for title, method in _TITLES.items()}

    def counts(score: str, marks: dict[str, float], sign: int = 1) -> dict[str, str]:
        return {t: ahead(results, method, score, marks, sign) for t, method in _TITLES.items()}

    def gap(splits: list[Scores], score: str) -> dict[str, str]:
        gaps = (split["conditioned"][score] - split["dropout"][score] for split in splits)
        return {"conditioned less dropout": mean_and_error(gaps)}

    for score, sign in (("crps", -1), ("pll", 1)):
        rows = [{"": n} | columns(s, score) | gap(s, score) for n, s in results.items()]
        wins = counts(score, means(results, "dropout", score), sign) | {"dropout with scale": ""}
        run.table(f"matched_{score}", [*rows, {"": "ahead of dropout"} | wins])
    theirs = PAPER["ncrps"][0]
    rows = [
        {"": name} | columns(splits, "ncrps") | {"paper's MCBN": f"{theirs[name]:.2f}"}
        for name, splits in results.items()
    ]
    run.table("matched_ncrps", [*rows, {"": "ahead of the paper"} | counts("ncrps", theirs)])

"""The tables of the two protocols, beside the published figures."""

from typing import Any, TypeAlias

import numpy as np

from benchmarks.common import Run, mean_and_error
from benchmarks.uci.data import NAMES

Scores: TypeAlias = dict[str, dict[str, float]]
"""One split's results, by method and score."""
Results: TypeAlias = dict[str, list[Any]]
"""Each data set's splits."""


def _published(*values: float) -> dict[str, float]:
    return dict(zip(NAMES, values, strict=True))


# Teye et al., Table 2 of the ICLR 2018 submission: MCBN, then MC dropout.
PAPER = {
    "ncrps": (
        _published(8.50, 3.91, 5.75, 2.85, 0.24, 2.66, 0.26, -56.39),
        _published(3.06, 0.93, 1.37, 1.82, -0.44, 0.99, 2.00, 21.42),
    ),
    "npll": (
        _published(10.49, -36.36, 10.89, 1.68, 0.33, 2.56, 0.19, 45.58),
        _published(5.51, 10.92, -14.28, -0.26, 3.52, 6.23, 2.91, -41.54),
    ),
}
# Gal's repository, and Lakshminarayanan et al. (2017) as later work quotes it.
DROPOUT = _published(-2.40, -2.93, -1.21, 1.14, -2.80, -2.87, -0.93, -1.25)
ENSEMBLES = _published(-2.41, -3.06, -1.38, 1.20, -2.79, -2.83, -0.94, -1.18)


def cell(splits: list[Any], row: str, score: str, digits: int | None = None) -> str:
    return mean_and_error((split[row][score] for split in splits), digits)


def means(results: Results, row: str, score: str) -> dict[str, float]:
    return {name: np.mean([s[row][score] for s in splits]) for name, splits in results.items()}


def ahead(results: Results, row: str, score: str, marks: dict[str, float], sign: int = 1) -> str:
    """On how many data sets the mean score is above that set's mark, or with sign -1 below it."""
    count = sum(
        sign * (mean - marks[name]) > 0 for name, mean in means(results, row, score).items()
    )
    return f"{count} of {len(results)}"


def paper(run: Run, mcbn: Results, dropout: Results, rebatched: Results) -> None:
    rows = {
        "MCBN as published": (mcbn, "published"),
        "MCBN with scale": (mcbn, "scaled"),
        "dropout with scale": (dropout, "scaled"),
    }
    for score in ("ncrps", "npll", "npll_mixture"):
        theirs = PAPER[score.removesuffix("_mixture")]
        table = [
            {"": name}
            | {title: cell(results[name], row, score) for title, (results, row) in rows.items()}
            | {
                "paper's MCBN": f"{theirs[0][name]:.2f}",
                "paper's dropout": f"{theirs[1][name]:.2f}",
            }
            for name in mcbn
        ]
        run.table(score, table)
    columns = {
        "RMSE": "rmse",
        "CRPS": "crps",
        "PLL": "pll",
        "PLL, mixture": "pll_mixture",
        "90% coverage": "coverage",
    }
    run.table(
        "raw",
        [
            {"": name, "method": title}
            | {c: cell(results[name], row, s) for c, s in columns.items()}
            for name in mcbn
            for title, (results, row) in rows.items()
        ],
    )

    run.table(
        "rebatched",
        [
            {
                "": name,
                "batch, τ alone": _sizes(splits, "published"),
                "CRPS %, τ alone": cell(splits, "published", "ncrps"),
                "batch, with scale": _sizes(splits, "scaled"),
                "CRPS %, with scale": cell(splits, "scaled", "ncrps"),
                "PLL %, with scale": cell(splits, "scaled", "npll"),
                "raw CRPS, with scale": cell(splits, "scaled", "crps"),
            }
            for name, splits in rebatched.items()
        ],
    )
    _conformal(run, mcbn)


def _sizes(splits: list[Any], row: str) -> str:
    return f"{np.median([split[row]['size'] for split in splits]):.0f}"


def _conformal(run: Run, results: Results) -> None:
    rows = []
    for name, splits in results.items():
        coverage = np.mean([split["conformal"]["coverage"] for split in splits])
        error = np.sqrt(splits[0]["conformal"]["variance"] / len(splits))
        rows.append(
            {
                "": name,
                "coverage": cell(splits, "conformal", "coverage", 3),
                "binomial standard error": f"{error:.3f}",
                "errors from 0.9": f"{(coverage - 0.9) / error:+.1f}",
                "width": cell(splits, "conformal", "width"),
                "median variance scale": f"{np.median([split['scale'] for split in splits]):.2g}",
            }
        )
    run.table("conformal", rows)


def gap(splits: list[Scores], method: str, other: str, score: str = "pll") -> str:
    return mean_and_error((s[method][score] - s[other][score] for s in splits), 3)


def mixed(run: Run, results: Results) -> None:
    run.table(
        "standard_mixed",
        [
            {
                "": name,
                "five conditioned, mixed": cell(splits, "mixed", "pll", 2),
                "less one conditioned": gap(splits, "mixed", "conditioned"),
                "less ensemble": gap(splits, "mixed", "ensemble"),
                "90% coverage": cell(splits, "mixed", "coverage", 3),
            }
            for name, splits in results.items()
        ],
    )


def standard(run: Run, results: Results) -> None:
    titles = {
        "standard pass": "single",
        "MCBN with scale": "mcbn",
        "conditioned": "conditioned",
        "`fit`": "fit",
        "`fit`, neighbors": "neighbors",
        "ensemble of five": "ensemble",
        "ensemble, neighbors": "ensemble_neighbors",
    }

    def columns(splits: list[Scores], score: str, digits: int | None = None) -> dict[str, str]:
        return {title: cell(splits, method, score, digits) for title, method in titles.items()}

    def counts(marks: dict[str, float]) -> dict[str, str]:
        return {title: ahead(results, method, "pll", marks) for title, method in titles.items()}

    table = [
        {"": name}
        | columns(splits, "pll", 2)
        | {
            "published dropout": f"{DROPOUT[name]:.2f}",
            "published ensembles": f"{ENSEMBLES[name]:.2f}",
        }
        for name, splits in results.items()
    ]
    over_ours = counts(means(results, "ensemble", "pll")) | {"ensemble of five": ""}
    over_published = counts({name: max(DROPOUT[name], ENSEMBLES[name]) for name in NAMES})
    table.append({"": "ahead of our ensemble"} | over_ours)
    table.append({"": "ahead of both published"} | over_published)
    run.table("standard_pll", table)
    run.table(
        "standard_gaps",
        [
            {
                "": name,
                "conditioned less MCBN with scale": gap(splits, "conditioned", "mcbn"),
                "conditioned less ensemble": gap(splits, "conditioned", "ensemble"),
                "conditioned, 90% coverage": cell(splits, "conditioned", "coverage", 3),
            }
            for name, splits in results.items()
        ],
    )
    run.table(
        "standard_fit",
        [
            {
                "": name,
                "less standard pass": gap(splits, "fit", "single"),
                "less conditioned": gap(splits, "fit", "conditioned"),
                "the same, at T = 128": gap(splits, "fit", "conditioned_as_fit"),
                "less ensemble": gap(splits, "fit", "ensemble"),
                "mean passes": f"{means(results, 'fit', 'passes')[name]:.0f}",
                "conformal coverage": cell(splits, "fit", "conformal", 3),
            }
            for name, splits in results.items()
        ],
    )
    run.table(
        "standard_neighbors",
        [
            {
                "": name,
                "less `fit` without": gap(splits, "neighbors", "fit"),
                "less ensemble": gap(splits, "neighbors", "ensemble"),
                "the same, without copies": gap(splits, "neighbors", "ensemble", "pll_new"),
                "copies": f"{1 - means(results, 'fit', 'new')[name]:.0%}",
                "less ensemble with neighbors": gap(splits, "neighbors", "ensemble_neighbors"),
                "mean passes": f"{means(results, 'neighbors', 'passes')[name]:.0f}",
                "conformal coverage": cell(splits, "neighbors", "conformal", 3),
            }
            for name, splits in results.items()
        ],
    )
    heads = means(results, "choice", "heteroscedastic")
    run.table(
        "standard_rmse",
        [
            {"": name} | columns(splits, "rmse") | {"variance head chosen": f"{heads[name]:.0%}"}
            for name, splits in results.items()
        ],
    )

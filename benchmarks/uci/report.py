"""The tables of the two protocols, beside the published figures."""

from typing import Any, TypeAlias

import numpy as np

from benchmarks.common import Run, mean_and_error
from benchmarks.uci.data import NAMES

Results: TypeAlias = dict[str, list[Any]]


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


def _cell(splits: list[Any], row: str, score: str, digits: int | None = None) -> str:
    return mean_and_error((split[row][score] for split in splits), digits)


def _ahead(results: Results, row: str, score: str, marks: dict[str, float]) -> str:
    """On how many data sets the mean score over the splits is above that set's mark: `5 of 8`."""
    means = {name: np.mean([s[row][score] for s in splits]) for name, splits in results.items()}
    count = sum(mean > marks[name] for name, mean in means.items())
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
            | {title: _cell(results[name], row, score) for title, (results, row) in rows.items()}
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
            | {c: _cell(results[name], row, s) for c, s in columns.items()}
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
                "CRPS %, τ alone": _cell(splits, "published", "ncrps"),
                "batch, with scale": _sizes(splits, "scaled"),
                "CRPS %, with scale": _cell(splits, "scaled", "ncrps"),
                "PLL %, with scale": _cell(splits, "scaled", "npll"),
                "raw CRPS, with scale": _cell(splits, "scaled", "crps"),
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
                "coverage": _cell(splits, "conformal", "coverage", 3),
                "binomial standard error": f"{error:.3f}",
                "errors from 0.9": f"{(coverage - 0.9) / error:+.1f}",
                "width": _cell(splits, "conformal", "width"),
                "median variance scale": f"{np.median([split['scale'] for split in splits]):.2g}",
            }
        )
    run.table("conformal", rows)


def standard(run: Run, results: Results) -> None:
    methods = {"MCBN": "mcbn", "one standard pass": "single", "ensemble of five": "ensemble"}
    best = {name: max(DROPOUT[name], ENSEMBLES[name]) for name in NAMES}
    table = [
        {"": name}
        | {title: _cell(splits, method, "pll", 2) for title, method in methods.items()}
        | {
            "published dropout": f"{DROPOUT[name]:.2f}",
            "published ensembles": f"{ENSEMBLES[name]:.2f}",
        }
        for name, splits in results.items()
    ]
    ahead = {title: _ahead(results, method, "pll", best) for title, method in methods.items()}
    run.table("standard_pll", [*table, {"": "ahead of both"} | ahead])
    run.table(
        "standard_rmse",
        [
            {"": name}
            | {title: _cell(splits, method, "rmse") for title, method in methods.items()}
            | {"variance head chosen": f"{np.mean([s['heteroscedastic'] for s in splits]):.0%}"}
            for name, splits in results.items()
        ],
    )

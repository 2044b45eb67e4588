"""Reproduces the paper's regression table, and more. Run it again to resume."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import jax
from tqdm.auto import tqdm

from benchmarks.common import Run, parser
from benchmarks.uci import (
    coverage,
    extrapolation,
    matched,
    networks,
    paper,
    report,
    sensitivity,
    standard,
    thinning,
)
from benchmarks.uci.data import NAMES, Data

PARTS = (
    "paper",
    "matched",
    "standard",
    "mixed",
    "extrapolation",
    "coverage",
    "sensitivity",
    "thinning",
)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--sets", nargs="+", choices=NAMES, help="by default, all eight")
    options.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    args = options.parse_args()
    run, names = Run("uci", args), args.sets or (["yacht"] if args.quick else NAMES)
    by_paper = paper.QUICK if args.quick else paper.Protocol()
    by_standard = standard.QUICK if args.quick else standard.Protocol()
    by_extrapolation = extrapolation.QUICK if args.quick else extrapolation.Protocol()
    by_coverage = coverage.QUICK if args.quick else coverage.Protocol()
    warnings.filterwarnings("ignore", "The fit reached a bound")

    jobs: list[tuple[str, str, str, Callable[[], Any]]] = []
    compute: Callable[[], Any]
    for name in names:
        data = Data.read(args.data, name)
        for split in range(by_paper.splits):
            mcbn, dropout = (
                paper.Experiment(run, by_paper, data, split, m) for m in ("mcbn", "dropout")
            )
            if "paper" in args.parts:
                jobs += [(e.method, name, f"{e.name}/scores", e.scores) for e in (mcbn, dropout)]
                jobs.append(("rebatched", name, f"{mcbn.name}/rebatched", mcbn.rebatched))
            if "matched" in args.parts:
                compute = functools.partial(matched.scores, mcbn, dropout)
                jobs.append(("matched", name, f"{mcbn.name}/matched", compute))
            if "sensitivity" in args.parts and name in sensitivity.NAMES:
                compute = functools.partial(sensitivity.scores, mcbn)
                jobs.append(("sensitivity", name, f"{mcbn.name}/sensitivity", compute))
            if "thinning" in args.parts and not split:
                compute = functools.partial(thinning.errors, mcbn)
                jobs.append(("thinning", name, f"{mcbn.name}/thinning", compute))
        for split in range(by_standard.num_splits(name)):
            experiment = standard.Experiment(run, by_standard, data, split)
            if "standard" in args.parts:
                jobs.append(("standard", name, f"{experiment.name}/methods", experiment.scores))
            if "mixed" in args.parts:
                jobs.append(("mixed", name, f"{experiment.name}/mixed", experiment.mixed_scores))
        for split in range(by_extrapolation.splits if "extrapolation" in args.parts else 0):
            compute = functools.partial(extrapolation.scores, run, by_extrapolation, data, split)
            jobs.append(("extrapolation", name, f"{name}/extrapolation{split}/methods", compute))
        if "coverage" in args.parts and (name == coverage.NAME or args.quick):
            compute = functools.partial(coverage.shares, data, by_coverage)
            jobs.append(("coverage", name, f"{name}/coverage", compute))

    results: dict[str, dict[str, list[Any]]] = {}
    for kind, name, step, job in (bar := tqdm(jobs, unit="split")):
        bar.set_description(step)
        if name not in results.get(kind, {}) and not args.quick:
            jax.clear_caches()  # The programs of all parts together pass Linux's limit on mappings.
        results.setdefault(kind, {}).setdefault(name, []).append(run.step(step, job))

    if args.sets and not args.quick:
        print("Done. Run without --sets to write the tables.")
        return
    if "paper" in args.parts:
        report.paper(run, results["mcbn"], results["dropout"], results["rebatched"])
    if "standard" in args.parts:
        report.standard(run, results["standard"])
    if "mixed" in results:
        report.mixed(run, results["mixed"])
    if "matched" in results:
        matched.report(run, results["matched"])
    if "extrapolation" in results:
        extrapolation.report(run, results["extrapolation"])
    if "coverage" in results:
        coverage.report(run, by_coverage, results["coverage"])
    if "sensitivity" in results:
        sensitivity.report(run, results["sensitivity"])
    if "thinning" in results:
        thinning.report(run, results["thinning"])
    run.record(
        seeds="split k of the paper's protocol has seed k; grid networks have seed 0",
        paper=asdict(by_paper),
        standard=asdict(by_standard),
        extrapolation=asdict(by_extrapolation),
        coverage=asdict(by_coverage),
        epochs=networks.EPOCHS,
    )


if __name__ == "__main__":
    main()

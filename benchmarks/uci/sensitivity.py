"""How the normalized CRPS of one trained network changes with the draws' batch size and number."""

from typing import Any

import mcbn_jax as mcbn
from benchmarks.common import Run, mean_and_error
from benchmarks.uci.paper import Experiment
from mcbn_jax import metrics

NAMES = ("boston", "concrete", "kin8nm", "yacht")
BATCH_SIZES = (8, 16, 32, 64, 128)
DRAWS = (2, 5, 10, 25, 100, 500)


def _ncrps(samples: Any, y: Any, val_samples: Any, y_val: Any, fit_scale: bool) -> float:
    noise = mcbn.tau.fit(val_samples, y_val, objective="crps", fit_scale=fit_scale)
    prediction = mcbn.summarize(samples, noise)
    baseline = metrics.constant_baseline(prediction, mcbn.summarize(val_samples, noise), y_val)
    return float(metrics.normalized_crps(prediction, baseline, y))


def scores(experiment: Experiment) -> dict[str, list[float]]:
    test, variables = experiment.test, experiment.final_networks()[0]
    result: dict[str, list[float]] = {"τ alone": [], "with scale": []}
    for size in BATCH_SIZES[: 1 if experiment.run.quick else None]:
        samples = experiment.samples(test, variables, 1, batch_size=size)
        validation = experiment.out_of_fold(batch_size=size)
        for fit_scale, row in enumerate(result.values()):
            row.append(_ncrps(samples, test.y, *validation, bool(fit_scale)))
    samples, (val_samples, y_val) = experiment.samples(test, variables, 1), experiment.out_of_fold()
    counts = DRAWS[-1:] if experiment.run.quick else DRAWS
    return result | {
        "draws": [_ncrps(samples[:t], test.y, val_samples[:t], y_val, True) for t in counts]
    }


def report(run: Run, results: dict[str, list[Any]]) -> None:
    def cells(splits: list[Any], row: str, columns: list[str]) -> dict[str, str]:
        by_column = zip(*(split[row] for split in splits), strict=True)
        return {c: mean_and_error(values, 1) for c, values in zip(columns, by_column, strict=False)}

    sizes, counts = [f"batch {size}" for size in BATCH_SIZES], [f"T = {t}" for t in DRAWS]
    run.table(
        "batch_size",
        [
            {"": name, "fit": row} | cells(splits, row, sizes)
            for name, splits in results.items()
            for row in ("τ alone", "with scale")
        ],
    )
    run.table(
        "draws", [{"": name} | cells(splits, "draws", counts) for name, splits in results.items()]
    )

"""Twelve hours of electricity demand ahead: whether sums and whole paths are covered.

A 1-D convolutional network trains on 2012 of Victoria's demand, and sees the last four days. Every
hour starts a window, and no target is in two of the parts that train, calibrate and score.
"""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from tqdm.auto import trange

import mcbn_jax as mcbn
from benchmarks.common import Params, Run, mean_and_error, parser

PAST, AHEAD, BATCH_SIZE, LEVEL = 96, 12, 64, 0.9
YEAR = 365 * 24
# The spans that calibrate and those that are scored, in years from the start of 2013.
WEEKS = [(week / 52, (week + 1) / 52) for week in range(104)]
SPLITS = {
    "2013, then 2014": ([(0.0, 1.0)], [(1.0, 2.0)]),
    "winter, then summer": ([(0.42, 0.67)], [(0.92, 1.17)]),
    "alternate weeks": (WEEKS[::2], WEEKS[1::2]),
}
FITS: dict[str, dict[str, Any]] = {
    "`fit`": {},
    "correlated and joint": {"correlated": True, "joint": True},
    "one pass": {"max_passes": 1},
    "one pass, correlated and joint": {"max_passes": 1, "correlated": True, "joint": True},
}


COLUMNS = "predicted correlation", "observed", "sums covered", "paths covered", "width", "joint NLL"


class Forecaster(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        for stride in (1, 2, 2):
            x = nn.Conv(16, (5,), stride, use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(not train, momentum=0.9)(x))
        x = nn.Dense(64, use_bias=False)(x.reshape(len(x), -1))
        return nn.Dense(AHEAD)(nn.relu(nn.BatchNorm(not train, momentum=0.9)(x)))


class Windows(NamedTuple):
    x: np.ndarray
    y: np.ndarray

    @classmethod
    def of(cls, series: np.ndarray, spans: np.ndarray) -> "Windows":
        """Those whose targets all lie in one span, which is a pair of hours."""
        spans = spans.round().astype(int).clip(PAST, len(series))
        now = np.concatenate([np.arange(start, end - AHEAD + 1) for start, end in spans])[:, None]
        return cls(series[now + np.arange(-PAST, 0)], series[now + np.arange(AHEAD), 0])


def read(path: Path, num_training: int) -> np.ndarray:
    """For each hour: the standardized demand and temperature, and the times of day and of week."""
    if not path.exists():
        raise SystemExit(f"{path} does not exist. benchmarks/README.md says how to build it.")
    hourly = np.loadtxt(path, delimiter=",", skiprows=1, usecols=(1, 2)).reshape(-1, 2, 2).mean(1)
    hourly = (hourly - hourly[:num_training].mean(0)) / hourly[:num_training].std(0)
    angles = 2 * np.pi * np.arange(len(hourly))[:, None] / [24, 168]
    return np.hstack([hourly, np.sin(angles), np.cos(angles)]).astype(np.float32)


def scores(predictor: mcbn.Predictor[mcbn.RegressionPrediction], test: Windows) -> dict[str, float]:
    prediction = jax.device_get(predictor.predict(test.x, full_cov=True))
    assert prediction.cov is not None
    total = mcbn.RegressionPrediction(
        prediction.mean.sum(1), prediction.cov.sum((1, 2)), 0 * test.y[:, 0]
    )
    std, errors = prediction.std, (test.y - prediction.mean) / prediction.std
    of_neighbours = np.diagonal(prediction.cov, 1, 1, 2) / (std[:, :-1] * std[:, 1:])
    band = predictor.interval(test.x)
    found = {
        "predicted correlation": of_neighbours.mean(),
        "observed": np.diagonal(np.corrcoef(errors.T), 1).mean(),
        "sums covered": mcbn.metrics.coverage(total.interval(LEVEL), test.y.sum(1)),
        "paths covered": mcbn.metrics.coverage(band, test.y, joint=True),
        "width": mcbn.metrics.interval_width(band),
        "joint NLL": mcbn.metrics.nll(prediction, test.y, joint=True),
    }
    return {name: float(value) for name, value in found.items()}


def _trained(key: jax.Array, train: Windows, epochs: int) -> Params:
    return mcbn.training.fit(
        key, Forecaster(), *train, batch_size=BATCH_SIZE, num_epochs=epochs, progress=False
    )[0]


def _fitted_scores(
    key: jax.Array, params: Params, train: Windows, val: Windows, test: Windows, fit: str
) -> dict[str, float]:
    arguments = key, mcbn.from_linen(Forecaster()), params, train.x, *val, mcbn.Gaussian
    keywords: dict[str, Any] = FITS[fit] | {"level": LEVEL, "progress": False}
    return scores(mcbn.fit(*arguments, batch_size=BATCH_SIZE, **keywords), test)


def main() -> None:
    args = parser(__doc__).parse_args()
    run = Run("forecast", args)
    seeds, epochs, first, year = (2, 1, 200, 200) if args.quick else (5, 20, YEAR + 24, YEAR)
    splits, fits = (dict([*SPLITS.items()][:1]), [*FITS][-1:]) if args.quick else (SPLITS, [*FITS])
    series = read(args.data / "vic_elec.csv", first)
    train = Windows.of(series, np.array([(0, first)]))
    results: dict[tuple[str, str], list[dict[str, float]]] = {}
    for seed in trange(seeds, desc="networks"):
        key = jax.random.key(seed)
        params = run.step(f"network{seed}", functools.partial(_trained, key, train, epochs))
        for split, spans in splits.items():
            val, test = (Windows.of(series, first + year * np.array(each)) for each in spans)
            for fit in fits:
                compute = functools.partial(_fitted_scores, key, params, train, val, test, fit)
                results.setdefault((split, fit), []).append(
                    run.step(f"{seed}/{split}/{fit}", compute)
                )
    rows = [
        {"calibrated, then scored": split, "call": fit}
        | {name: mean_and_error((s[name] for s in each), 3) for name in COLUMNS}
        for (split, fit), each in results.items()
    ]
    run.table("coverage", rows)
    run.record(seeds=seeds, epochs=epochs, batch_size=BATCH_SIZE, level=LEVEL)


if __name__ == "__main__":
    main()

"""One input of a regression drifts, or sticks. Each split has a new network, and the next input.

A split's rows train the network, calibrate its intervals, fit the monitor, adapt, or are scored.
No row does two of these, and the scored batches share no row.
"""

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from tqdm.auto import trange

import mcbn_jax as mcbn
from benchmarks.common import Params, Run, mean_and_error, version
from benchmarks.shift import drift_tests, tables
from benchmarks.uci.data import Data

COVERAGE = 0.9
# In standard deviations of the sensor. None stands for a sensor that always reads its mean.
FAULTS = {
    "none": 0.0,
    "drift of 0.1σ": 0.1,
    "drift of 0.3σ": 0.3,
    "drift of 1σ": 1.0,
    "stuck": None,
}


@dataclass(frozen=True)
class Protocol:
    sets: tuple[str, ...] = ("power", "protein")
    min_splits: int = 8  # It is raised until every sensor fails equally often.
    training_rows: int = 4000
    calibrating_rows: int = 700
    reference_rows: int = 2000
    reference_batches: int = 400
    adapting_rows: int = 256
    scored_batches: int = 80
    batch_size: int = 32
    hidden: tuple[int, ...] = (50, 50)
    epochs: int = 30
    l2: float = 1e-5
    num_draws: int = 64
    level: float = 0.05


QUICK = Protocol(
    sets=("power",),
    min_splits=2,
    training_rows=20,
    calibrating_rows=20,
    reference_rows=120,
    reference_batches=20,
    adapting_rows=8,
    scored_batches=5,
    batch_size=4,
    hidden=(4,),
    epochs=1,
    num_draws=8,
)


class Calibrated(NamedTuple):
    stats: mcbn.Stats
    noise: mcbn.Gaussian
    threshold: jax.Array


def with_fault(x: np.ndarray, sensor: int, fault: str) -> np.ndarray:
    """Of standardized rows."""
    drift, changed = FAULTS[fault], x.copy()
    changed[:, sensor] = 0 if drift is None else x[:, sensor] + drift
    return changed


class Split:
    """Inputs and targets are standardized by the training rows."""

    def __init__(self, run: Run, protocol: Protocol, data: Data, index: int) -> None:
        self.run, self.protocol, self.name = run, protocol, f"sensor/{data.name}-{index}"
        self.sensor = index % data.x.shape[1]
        self.train_key, self.draw_key, self.monitor_key = jax.random.split(jax.random.key(index), 3)
        p = protocol
        sizes = [p.training_rows, p.calibrating_rows, p.reference_rows, p.adapting_rows]
        ends = np.cumsum([*sizes, p.scored_batches * p.batch_size])
        order = np.random.default_rng(index).permutation(len(data.x))
        parts = np.split(order, ends)[:-1]
        self.training, self.calibrating, self.reference, self.adapting, self.scored = parts
        self.x, self.y = self._standardized(data.x), self._standardized(data.y)
        self.y_std = data.y[self.training].std()
        self.model = mcbn.models.MLP(hidden=protocol.hidden)
        self.net = mcbn.from_linen(self.model)

    def _standardized(self, values: np.ndarray) -> np.ndarray:
        known = values[self.training]
        return ((values - known.mean(0)) / known.std(0)).astype(np.float32)

    @functools.cached_property
    def params(self) -> Params:
        def train() -> Params:
            params, _ = mcbn.training.fit(
                self.train_key,
                self.model,
                self.x[self.training],
                self.y[self.training],
                batch_size=self.protocol.batch_size,
                num_epochs=self.protocol.epochs,
                l2=self.protocol.l2,
                progress=False,
            )
            return params

        return jax.device_put(self.run.step(f"networks/{self.name}", train))

    @functools.cached_property
    def calibrated(self) -> Calibrated:
        """The draws, the noise from the training rows, and a conformal threshold."""
        model, x = (self.net, self.params), self.x[self.training]
        size, count = self.protocol.batch_size, self.protocol.num_draws
        stats = mcbn.sample_stats(self.draw_key, *model, x, batch_size=size, num_samples=count)
        samples = mcbn.sample_outputs(*model, stats, x)
        noise = mcbn.tau.fit(samples, self.y[self.training], fit_scale=False)
        prediction = mcbn.predict(*model, stats, self.x[self.calibrating], noise)
        threshold = mcbn.conformal.fit(prediction, self.y[self.calibrating], level=COVERAGE)
        return Calibrated(stats, noise, threshold)

    @functools.cached_property
    def monitor(self) -> mcbn.shift.Monitor:
        x, size = self.x[self.reference], self.protocol.batch_size
        count = self.protocol.reference_batches
        return mcbn.shift.fit(
            self.monitor_key, self.net, self.params, x, batch_size=size, num_samples=count
        )

    def _readings(self, rows: np.ndarray, fault: str) -> np.ndarray:
        return with_fault(self.x[rows], self.sensor, fault)

    def alarm_rates(self, fault: str) -> tables.Scores:
        """In percent."""
        x = self._readings(self.scored, fault)
        batches = x.reshape(-1, self.protocol.batch_size, x.shape[1])

        def of_library() -> np.ndarray:
            model = (self.net, self.params, self.monitor)
            return np.array([mcbn.shift.detect(*model, batch).p_value for batch in batches])

        def of_peer() -> np.ndarray:
            return drift_tests.kolmogorov_smirnov(self.x[self.reference], batches)

        p_values = {"`detect`": self.run.step(f"library/{self.name}-{fault}-alarms", of_library)}
        if version("frouros"):
            p_values["KS on each input"] = self.run.step(f"peers/{self.name}-{fault}", of_peer)
        level = self.protocol.level
        return {method: 100 * float(np.mean(p <= level)) for method, p in p_values.items()}

    def _rmse_and_coverage(self, stats: mcbn.Stats, fault: str) -> list[float]:
        _, noise, threshold = self.calibrated
        x, y = self._readings(self.scored, fault), self.y[self.scored]
        prediction = mcbn.predict(self.net, self.params, stats, x, noise)
        coverage = mcbn.metrics.coverage(mcbn.conformal.interval(prediction, threshold), y)
        return [float(self.y_std * mcbn.metrics.rmse(prediction, y)), 100 * float(coverage)]

    def recovery(self, fault: str) -> tables.Scores:
        """The intervals are not calibrated again after adapting, which would need targets."""

        def compute() -> list[list[float]]:
            stats, x = self.calibrated.stats, self._readings(self.adapting, fault)
            size = self.protocol.batch_size
            adapted = mcbn.shift.adapt(self.net, self.params, stats, x, batch_size=size)
            return [self._rmse_and_coverage(each, fault) for each in (stats, adapted)]

        before, after = self.run.step(f"library/{self.name}-{fault}-recovery", compute)
        rmse, coverage = before
        adapted_rmse, adapted_coverage = after
        return {
            "RMSE": rmse,
            "RMSE after `adapt`": adapted_rmse,
            "coverage, %": coverage,
            "coverage after `adapt`, %": adapted_coverage,
        }


def _over_splits(scores: list[tables.Scores]) -> tables.Row:
    return {
        column: mean_and_error((each[column] for each in scores), 2 if "RMSE" in column else 1)
        for column in scores[0]
    }


def report(run: Run, protocol: Protocol, folder: Path) -> None:
    alarm_rows, recovery_rows = [], []
    for name in protocol.sets:
        data = Data.read(folder, name)
        num_sensors = data.x.shape[1]
        num_splits = num_sensors * math.ceil(protocol.min_splits / num_sensors)
        alarms: dict[str, list[tables.Scores]] = {fault: [] for fault in FAULTS}
        recoveries: dict[str, list[tables.Scores]] = {fault: [] for fault in FAULTS}
        for index in trange(num_splits, desc=name):
            split = Split(run, protocol, data, index)
            for fault in FAULTS:
                alarms[fault].append(split.alarm_rates(fault))
                recoveries[fault].append(split.recovery(fault))
        for fault in FAULTS:
            case = {"data": name, "fault": fault}
            alarm_rows.append(case | _over_splits(alarms[fault]))
            recovery_rows.append(case | _over_splits(recoveries[fault]))
    run.table("sensor_alarms", alarm_rows)
    run.table("sensor_recovery", recovery_rows)

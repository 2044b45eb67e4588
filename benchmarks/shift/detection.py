"""How often a small batch of images raises an alarm. Every method sees the same batches."""

import functools

import numpy as np
from tqdm.auto import tqdm

import mcbn_jax as mcbn
from benchmarks.common import version
from benchmarks.images.train import scale
from benchmarks.shift import drift_tests, tables
from benchmarks.shift.cifar import Experiment, StandardPass
from benchmarks.shift.corruptions import CORRUPTIONS, LEVELS

# How many classes are favoured, and the share of a batch that they are expected to take.
MIXES = {
    "one class takes half": (1, 0.5),
    "five classes only": (5, 1.0),
    "one class only": (1, 1.0),
}


def disjoint_batches(rng: np.random.Generator, num_rows: int, size: int) -> np.ndarray:
    """[B, size] indices."""
    count = num_rows // size
    return rng.permutation(num_rows)[: count * size].reshape(count, size)


def mixed_batch(
    rng: np.random.Generator, y: np.ndarray, size: int, num_favoured: int, share: float
) -> np.ndarray:
    """Indices of a batch in which classes chosen at random are expected to take `share`."""
    favoured = np.isin(y, rng.choice(np.unique(y), num_favoured, replace=False))
    weights = np.where(favoured, share / favoured.sum(), (1 - share) / (~favoured).sum())
    return rng.choice(len(y), size, replace=False, p=weights)


class Detectors:
    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment

    @functools.cached_property
    def reference(self) -> StandardPass:
        return self.experiment.standard_pass("reference", self.experiment.reference.x)

    @functools.cached_property
    def mmd(self) -> drift_tests.MMDTest:
        p = self.experiment.protocol
        return drift_tests.MMDTest(self.reference.features, p.batch_size, p.permutations, p.seed)

    def alarm_rates(
        self, case: str, source: str, x: np.ndarray, batches: np.ndarray, monitor_index: int = 0
    ) -> tables.Scores:
        """In percent. `source` names the images `x`, and `case` these batches of them."""
        experiment = self.experiment

        def of_library() -> np.ndarray:
            model = (experiment.net, experiment.params, experiment.monitor(False, monitor_index))
            return np.array([mcbn.shift.detect(*model, scale(x[rows])).p_value for rows in batches])

        def of_peers() -> list[np.ndarray]:
            probs, features = experiment.standard_pass(source, x)
            ks = drift_tests.kolmogorov_smirnov(self.reference.probs, probs[batches])
            return [ks, self.mmd(features[batches])]

        p_values = {"`detect`": experiment.run.step(f"library/detection/{case}", of_library)}
        if version("frouros"):
            ks, mmd = experiment.run.step(f"peers/detection/{case}", of_peers)
            p_values |= {"KS on the softmax": ks, "MMD on the last features": mmd}
        level = experiment.protocol.level
        return {method: 100 * float(np.mean(p <= level)) for method, p in p_values.items()}


def _false_alarm_rows(detectors: Detectors) -> list[tables.Row]:
    """Each shuffle of the clean rows meets a monitor with another key.

    The errors are those of a test at exactly the level: one as if all batches were independent, and
    one that counts each row once. Neither holds the chance in the reference rows themselves.
    """
    protocol, x = detectors.experiment.protocol, detectors.experiment.scored.x
    rates = []
    for shuffle in range(protocol.clean_shuffles):
        rng = np.random.default_rng([protocol.seed, shuffle])
        batches = disjoint_batches(rng, len(x), protocol.batch_size)
        rates.append(detectors.alarm_rates(f"clean-{shuffle}", "clean", x, batches, shuffle))
    disjoint = len(x) // protocol.batch_size
    total = disjoint * protocol.clean_shuffles
    spread = 100 * np.sqrt(protocol.level * (1 - protocol.level))
    errors = {
        f"binomial error of {total} batches": f"{spread / np.sqrt(total):.1f}",
        f"of the {disjoint} that share no row": f"{spread / np.sqrt(disjoint):.1f}",
    }
    return [
        {"method": method, "false alarms, %": f"{rate:.1f}"} | errors
        for method, rate in tables.mean(rates).items()
    ]


def _corruption_rows(detectors: Detectors, level: str) -> list[tables.Row]:
    experiment, protocol = detectors.experiment, detectors.experiment.protocol
    rates = {}
    for name in tqdm(CORRUPTIONS, desc=f"detecting, {level}"):
        x = experiment.corrupted(name, level).x
        rng = np.random.default_rng(protocol.seed)
        batches = disjoint_batches(rng, len(x), protocol.batch_size)
        rates[name] = detectors.alarm_rates(f"{level} {name}", f"{level} {name}", x, batches)
    return tables.corruption_rows(level, rates, ".0f")


def _mix_row(detectors: Detectors, mix: str) -> tables.Row:
    protocol, (x, y) = detectors.experiment.protocol, detectors.experiment.scored
    rng = np.random.default_rng(protocol.seed)
    batches = [
        mixed_batch(rng, y, protocol.batch_size, *MIXES[mix]) for _ in range(protocol.mixed_batches)
    ]
    rates = detectors.alarm_rates(mix, "clean", x, np.array(batches))
    return {"data": f"class mix: {mix}"} | tables.cells(rates, ".0f")


def report(experiment: Experiment) -> None:
    detectors = Detectors(experiment)
    experiment.run.table("false_alarms", _false_alarm_rows(detectors))
    rows = [row for level in LEVELS for row in _corruption_rows(detectors, level)]
    rows += [_mix_row(detectors, mix) for mix in MIXES]
    experiment.run.table("detection", rows)

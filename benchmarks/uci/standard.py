"""The standard 90/10 splits: one MCBN network against a deep ensemble of five.

The last 15% of a split's training rows choose the head and the hyper-parameters by MCBN's
likelihood, and calibrate both methods. The ensemble is the chosen network and four more seeds.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

import mcbn_jax as mcbn
from benchmarks.common import Run
from benchmarks.uci import networks
from benchmarks.uci.data import Data, Part, standard_splits
from benchmarks.uci.networks import Setting
from mcbn_jax import metrics


@dataclass(frozen=True)
class Protocol:
    splits: int = 20
    protein_splits: int = 5
    draws: int = 500
    choosing_draws: int = 100
    l2s: tuple[float, float] = (3e-3, 3e-5)
    batch_sizes: tuple[int, ...] = (32, 128)
    epoch_divisors: tuple[int, ...] = (1, 5)
    heads: tuple[bool, ...] = (False, True)
    member_seeds: tuple[tuple[int, int], ...] = ((1, 2), (3, 4))  # In pairs, as the grid is.

    def num_splits(self, name: str) -> int:
        return self.protein_splits if name == "protein" else self.splits


QUICK = Protocol(2, 2, 20, 20, batch_sizes=(32,), epoch_divisors=(40,), heads=(True,))


def _calibrated(samples: Any, y: np.ndarray) -> tuple[Any, float]:
    fit: Any = mcbn.calibration.fit_scales if isinstance(samples, tuple) else mcbn.tau.fit
    likelihood, info = fit(samples, y, full_output=True)
    return likelihood, float(info.loss)


def scores(run: Run, protocol: Protocol, data: Data, split: int) -> dict[str, Any]:
    *_, (rows, test_rows) = standard_splits(len(data.x), split + 1)
    train_rows, val_rows = np.split(rows, [round(0.85 * len(rows))])
    val, test = Part.of(data, train_rows, val_rows), Part.of(data, train_rows, test_rows)

    def trained(setting: Setting, seeds: Any, l2s: Any) -> list[Any]:
        name = f"{data.name}/standard{split}/{setting}-seed{seeds[0]}-l2{l2s[0]:g}"
        return list(
            run.step(name, functools.partial(networks.train, data, val, setting, seeds, l2s))
        )

    candidates = []
    for divisor, size, head in itertools.product(
        protocol.epoch_divisors, protocol.batch_sizes, protocol.heads
    ):
        setting = Setting(networks.EPOCHS[data.name] // divisor, size, heteroscedastic=head)
        for l2, variables in zip(protocol.l2s, trained(setting, (0, 0), protocol.l2s), strict=True):
            samples = networks.samples(data, val, setting, variables, 0, protocol.choosing_draws)
            candidates.append((_calibrated(samples, val.y)[1], setting, l2, variables))
    _, setting, l2, first = min(candidates, key=lambda candidate: candidate[0])
    members = [first, *(v for s in protocol.member_seeds for v in trained(setting, s, (l2, l2)))]

    def passes(part: Part, networks_used: list[Any]) -> Any:
        outputs = [networks.standard_pass(setting.model(data), v, part.x) for v in networks_used]
        return part.in_units(jax.tree.map(lambda *leaves: np.stack(leaves), *outputs))

    methods = {
        "mcbn": lambda part: networks.samples(data, part, setting, first, 0, protocol.draws),
        "single": lambda part: passes(part, [first]),
        "ensemble": lambda part: passes(part, members),
    }
    result: dict[str, Any] = {"heteroscedastic": setting.heteroscedastic}
    for method, sample in methods.items():
        prediction = mcbn.summarize(sample(test), _calibrated(sample(val), val.y)[0])
        result[method] = {
            "pll": float(metrics.log_likelihood(prediction, test.y)),
            "rmse": float(metrics.rmse(prediction, test.y)),
        }
    return result

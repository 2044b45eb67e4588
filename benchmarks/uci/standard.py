"""The standard 90/10 splits: one MCBN network against a deep ensemble of five.

The last 15% of a split's training rows choose the head and the hyper-parameters by MCBN's
likelihood, and calibrate every method. The ensemble is the chosen network and four more seeds.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from benchmarks.common import Params, Run
from benchmarks.uci import methods, networks
from benchmarks.uci.data import Data, Part, standard_splits
from benchmarks.uci.networks import Setting
from benchmarks.uci.report import Scores
from mcbn_jax import metrics


@dataclass(frozen=True)
class Protocol:
    splits: int = 20
    protein_splits: int = 5
    draws: int = 500
    draws_of_fit: int = 128
    choosing_draws: int = 100
    l2s: tuple[float, float] = (3e-3, 3e-5)
    batch_sizes: tuple[int, ...] = (32, 128)
    epoch_divisors: tuple[int, ...] = (1, 5)
    heads: tuple[bool, ...] = (False, True)
    member_seeds: tuple[tuple[int, int], ...] = ((1, 2), (3, 4))  # In pairs, as the grid is.

    def num_splits(self, name: str) -> int:
        return self.protein_splits if name == "protein" else self.splits


QUICK = Protocol(
    2, 2, 20, 20, 20, batch_sizes=(32,), epoch_divisors=(40,), heads=(True,), member_seeds=((1, 2),)
)


class Candidate(NamedTuple):
    setting: Setting
    l2: float
    variables: Params


class Experiment:
    """One split. Networks are trained on first use, and kept by `run`."""

    def __init__(self, run: Run, protocol: Protocol, data: Data, split: int) -> None:
        self.run, self.protocol, self.data = run, protocol, data
        self.name = f"{data.name}/standard{split}"
        *_, (rows, test_rows) = standard_splits(len(data.x), split + 1)
        train_rows, val_rows = np.split(rows, [round(0.85 * len(rows))])
        self.val = Part.of(data, train_rows, val_rows)
        self.test = Part.of(data, train_rows, test_rows)

    def _trained(
        self, setting: Setting, seeds: Sequence[int], l2s: Sequence[float]
    ) -> list[Params]:
        name = f"{self.name}/{setting}-seed{seeds[0]}-l2{l2s[0]:g}"
        train = functools.partial(networks.train, self.data, self.val, setting, seeds, l2s)
        return list(self.run.step(name, train))

    def _candidates(self) -> list[Candidate]:
        protocol, found = self.protocol, []
        grid = itertools.product(protocol.epoch_divisors, protocol.batch_sizes, protocol.heads)
        for divisor, size, head in grid:
            epochs = networks.EPOCHS[self.data.name] // divisor
            setting = Setting(epochs, size, heteroscedastic=head)
            trained = self._trained(setting, (0, 0), protocol.l2s)
            found += [Candidate(setting, *pair) for pair in zip(protocol.l2s, trained, strict=True)]
        return found

    def _loss(self, candidate: Candidate) -> float:
        draws = self.protocol.choosing_draws
        samples = networks.samples(
            self.data, self.val, candidate.setting, candidate.variables, 0, draws
        )
        return methods.calibrate(samples, self.val.y).loss

    @functools.cached_property
    def choice(self) -> Candidate:
        candidates = self._candidates()
        losses = self.run.step(f"{self.name}/losses", lambda: list(map(self._loss, candidates)))
        return candidates[int(np.argmin(losses))]

    def members(self) -> list[Params]:
        setting, l2, first = self.choice
        others = [self._trained(setting, seeds, (l2, l2)) for seeds in self.protocol.member_seeds]
        return [first, *itertools.chain(*others)]

    def mixed_scores(self) -> Scores:
        setting, _, first = self.choice
        model = methods.Trained(self.data, self.val, setting, first)
        members = self.members()
        each = [
            methods.conditioned(model._replace(variables=v), self.protocol.draws) for v in members
        ]
        compared = {
            "mixed": methods.mixed(each),
            "conditioned": each[0],
            "ensemble": methods.ensemble(model, members),
        }
        return {name: methods.scores(method, self.test) for name, method in compared.items()}

    def scores(self) -> Scores:
        setting, _, first = self.choice
        model = methods.Trained(self.data, self.val, setting, first)
        fits = {"fit": methods.one_call(model), "neighbors": methods.one_call(model, True)}
        compared = {name: methods.predicting(predictor) for name, predictor in fits.items()} | {
            "single": methods.ensemble(model, [first]),
            "mcbn": methods.sampled(model, self.protocol.draws),
            "conditioned": methods.conditioned(model, self.protocol.draws),
            "conditioned_as_fit": methods.conditioned(model, self.protocol.draws_of_fit),
            "ensemble": methods.ensemble(model, self.members()),
            "ensemble_neighbors": methods.ensemble_with_neighbors(model, self.members()),
        }
        result = {name: methods.scores(method, self.test) for name, method in compared.items()}
        for name, predictor in fits.items():
            covered = metrics.coverage(predictor.interval(self.test.x), self.test.y)
            result[name] |= {"conformal": float(covered), "passes": predictor.report.num_passes}
        return result | {"choice": {"heteroscedastic": float(setting.heteroscedastic)}}

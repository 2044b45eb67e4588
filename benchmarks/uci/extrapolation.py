"""Splits whose test rows are the top fifth of one feature, so that every method must extrapolate.

The other rows are shuffled, and a fifth of them validate.
"""

import functools
from dataclasses import dataclass

import numpy as np

from benchmarks.common import Params, Run, mean_and_error
from benchmarks.uci import methods, networks
from benchmarks.uci.data import Data, Part
from benchmarks.uci.methods import Trained
from benchmarks.uci.networks import Setting
from benchmarks.uci.report import Results, Scores, ahead, means

_TITLES = {
    "standard pass": "single",
    "MCBN with scale": "mcbn",
    "conditioned": "conditioned",
    "`fit`": "fit",
    "`fit`, neighbors": "neighbors",
    "dropout with scale": "dropout",
    "ensemble of five": "ensemble",
}


@dataclass(frozen=True)
class Protocol:
    splits: int = 4
    draws: int = 500
    l2: float = 1e-4
    dropout_rates: tuple[float, ...] = (0.05, 0.005)
    member_seeds: tuple[int, ...] = (0, 1, 2, 3, 4)
    epoch_divisor: int = 1


QUICK = Protocol(splits=2, draws=20, dropout_rates=(0.05,), member_seeds=(0,), epoch_divisor=40)


def parts(data: Data, split: int) -> tuple[Part, Part]:
    """The validation and the test part. Split k cuts the feature with the k-th most values."""
    num_values = np.array([len(np.unique(column)) for column in data.x.T])
    feature = np.argsort(-num_values, kind="stable")[split]
    rng = np.random.default_rng(split)
    shuffled = rng.permutation(len(data.x))  # It breaks ties.
    ascending = shuffled[np.argsort(data.x[shuffled, feature], kind="stable")]
    lower, test_rows = np.split(ascending, [round(0.8 * len(ascending))])
    train_rows, val_rows = np.split(rng.permutation(lower), [round(0.8 * len(lower))])
    return Part.of(data, train_rows, val_rows), Part.of(data, train_rows, test_rows)


def scores(run: Run, protocol: Protocol, data: Data, split: int) -> Scores:
    val, test = parts(data, split)
    epochs = networks.EPOCHS[data.name] // protocol.epoch_divisor
    setting = Setting(epochs, batch_size=32 if len(data.x) < 5000 else 128)

    def trained(setting: Setting, seeds: tuple[int, ...]) -> list[Params]:
        l2s = [protocol.l2] * len(seeds)
        train = functools.partial(networks.train, data, val, setting, seeds, l2s)
        return list(run.step(f"{data.name}/extrapolation{split}/{setting}", train))

    members = trained(setting, protocol.member_seeds)
    model = Trained(data, val, setting, members[0])
    with_dropout = [setting._replace(dropout=rate) for rate in protocol.dropout_rates]
    dropouts = [
        methods.sampled(Trained(data, val, each, trained(each, (0,))[0]), protocol.draws)
        for each in with_dropout
    ]
    compared = {
        "single": methods.ensemble(model, members[:1]),
        "mcbn": methods.sampled(model, protocol.draws),
        "conditioned": methods.conditioned(model, protocol.draws),
        "fit": methods.predicting(methods.one_call(model)),
        "neighbors": methods.predicting(methods.one_call(model, neighbors=True)),
        "dropout": max(dropouts, key=lambda method: methods.scores(method, val)["pll"]),
        "ensemble": methods.ensemble(model, members),
    }
    return {name: methods.scores(method, test) for name, method in compared.items()}


def report(run: Run, results: Results) -> None:
    def rows(score: str, sign: int) -> list[dict[str, str]]:
        return [
            {"": name}
            | {
                title: mean_and_error((sign * split[method][score] for split in splits), 2)
                for title, method in _TITLES.items()
            }
            for name, splits in results.items()
        ]

    plain = means(results, "mcbn", "pll")
    wins = {t: ahead(results, m, "pll", plain) for t, m in _TITLES.items() if m != "mcbn"}
    run.table("extrapolation_nll", [*rows("pll", -1), {"": "ahead of MCBN with scale"} | wins])
    run.table("extrapolation_coverage", rows("coverage", 1))

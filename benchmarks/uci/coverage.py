"""How often the intervals and label sets of `mcbn.fit` hold a new target, by the validation size.

One network learns protein's target, and one its quartile. Each fit gets other validation rows.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

import mcbn_jax as mcbn
from benchmarks.common import Run, mean_and_error
from benchmarks.uci.data import Data, Part
from benchmarks.uci.report import Results

NAME = "protein"
_BATCH_SIZE = 32


@dataclass(frozen=True)
class Protocol:
    sizes: tuple[int, ...] = (40, 100, 400)
    repeats: int = 30
    training_rows: int = 1000
    test_rows: int = 4096
    epochs: int = 50


QUICK = Protocol((20,), 2, training_rows=64, test_rows=32, epochs=1)


def shares(data: Data, protocol: Protocol) -> dict[str, list[list[float]]]:
    """For each case and size, every fit's coverage of test rows that are drawn anew for it."""
    rng = np.random.default_rng(0)
    part = Part.of(data, *np.split(rng.permutation(len(data.x)), [protocol.training_rows]))
    values = part.y_train, (part.y - part.y_mean) / part.y_std
    labels = [np.digitize(y[:, 0], np.quantile(part.y_train, [0.25, 0.5, 0.75])) for y in values]
    tasks: dict[str, tuple[Any, ...]] = {
        "intervals": (values, mcbn.models.MLP(), "squared_error", mcbn.Gaussian),
        "label sets": (labels, mcbn.models.MLP(4), "cross_entropy", mcbn.Categorical),
    }
    found: dict[str, list[list[float]]] = {}
    for title, ((y_train, y), model, loss, likelihood) in tasks.items():
        key, net = jax.random.key(0), mcbn.from_linen(model)
        params, _ = mcbn.training.fit(
            *(key, model, part.x_train, y_train),
            batch_size=_BATCH_SIZE,
            num_epochs=protocol.epochs,
            loss=loss,
            progress=False,
        )
        for neighbors, size in itertools.product((False, True), protocol.sizes):
            covered = []
            for _ in range(protocol.repeats):
                val, test, _ = np.split(rng.permutation(len(y)), [size, size + protocol.test_rows])
                predictor = mcbn.fit(
                    *(key, net, params, part.x_train, part.x[val], y[val], likelihood),
                    batch_size=_BATCH_SIZE,
                    y_train=y_train,
                    neighbors=neighbors,
                    progress=False,
                )
                cover = predictor.interval if title == "intervals" else predictor.label_sets
                covered.append(float(mcbn.metrics.coverage(cover(part.x[test]), y[test])))
            found.setdefault(title + ", neighbors" * neighbors, []).append(covered)
    return found


def report(run: Run, protocol: Protocol, results: Results) -> None:
    ((found,),) = results.values()
    rows = [
        {"validation rows": size}
        | {title: mean_and_error(by_size[i], 3) for title, by_size in sorted(found.items())}
        | {"lowest of one fit": f"{min(min(by_size[i]) for by_size in found.values()):.2f}"}
        for i, size in enumerate(protocol.sizes)
    ]
    run.table("coverage", rows)

"""A file of each kind that users store, and what each answered in the release that wrote it.

To pin a release, run this in a checkout of it: python -m tests.stored tests/data/stored_NAME
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import mcbn_jax as mcbn

KEY = jax.random.key(0)
PARAMS = {"w": np.array([[1.0, 0.5], [-0.5, 1.0], [0.25, -0.75]], np.float32)}


def normal(seed, *shape):
    """NumPy's legacy generator, whose stream never changes."""
    return np.random.RandomState(seed).normal(size=shape).astype(np.float32)


def batch_stats(params, batch):
    values = jax.tree.leaves(batch)[0].reshape(-1, 3)
    return {"norm": mcbn.LayerStats(values.mean(0), values.var(0))}


def apply(params, stats, x):
    x = jax.tree.leaves(x)[0]
    mean, var = (jnp.broadcast_to(part, x.shape) for part in stats["norm"])
    outputs = 3 * jnp.tanh((x - mean) / jnp.sqrt(var + 1e-5)) @ params["w"]
    return outputs.mean(1) if outputs.ndim == 3 else outputs


def with_variance(params, stats, x):
    mean = apply(params, stats, x)
    return mean, 0.1 + mean**2 / 10


def running_stats(params):
    return {"norm": mcbn.LayerStats(jnp.full(3, 1e-6), jnp.ones(3))}


NET = mcbn.from_functions(batch_stats, apply, running_stats=running_stats)
PAIR = mcbn.from_functions(batch_stats, with_variance, running_stats=running_stats)
TRAIN, VAL, QUERY = normal(0, 200, 3), normal(1, 200, 3), normal(2, 4, 3)


def frame(x):
    return pd.DataFrame(x, columns=["a", "b", "c"])


def truth(x):
    return 3 * np.tanh(x - 0.3) @ PARAMS["w"] + 0.2 * normal(3, len(x), 2)


def fit(net, form, y_val, likelihood, **keywords):
    keywords |= {"batch_size": 16, "num_samples": 8, "progress": False}
    return mcbn.fit(KEY, net, PARAMS, form(TRAIN), form(VAL), y_val, likelihood, **keywords)


def monitor(x, **keywords):
    return mcbn.shift.fit(KEY, NET, PARAMS, x, batch_size=4, num_samples=20, **keywords)


def draws():
    return mcbn.sample_stats(KEY, NET, PARAMS, TRAIN, batch_size=16, num_samples=8)


def conditioned_predictor(path):
    def in_units(x):
        return pd.DataFrame(truth(x) * [10, 0.5] + [100, -3], columns=["price", "rent"])

    units = {"target_scale": [10, 0.5], "target_offset": [100, -3]}
    fitted = fit(NET, frame, in_units(VAL), mcbn.Gaussian, y_train=in_units(TRAIN), **units)
    fitted.with_monitor(monitor(frame(VAL))).save(path)


def heteroscedastic_predictor(path):
    fit(PAIR, lambda x: {"x": x}, truth(VAL), mcbn.Heteroscedastic).save(path)


def categorical_predictor(path):
    fitted = fit(NET, np.asarray, truth(VAL).argmax(-1), mcbn.Categorical)
    fitted.with_monitor(monitor(VAL, likelihood=fitted.likelihood)).save(path)


def bernoulli_predictor(path):
    y = 3 * np.tanh(VAL) @ PARAMS["w"] + normal(4, 200, 2) > 0
    fit(NET, np.asarray, y, mcbn.Bernoulli).save(path)


def pooled_monitor(path):
    monitor(normal(5, 120, 12, 3)).save(path, params=PARAMS)


def conditioned_draws(path):
    stats = draws()
    noise = mcbn.calibration.condition(PAIR, PARAMS, stats, TRAIN, truth(TRAIN), VAL, truth(VAL))
    mcbn.save(path, stats, noise, params=PARAMS)


def draws_for_heads(path):
    mcbn.save(path, draws(), (mcbn.Bernoulli(2.0), mcbn.Gaussian([4.0, 2.0], 3.0)))


def of_predictor(net, x):
    def answers(path):
        predictor = mcbn.Predictor.load(path, net, PARAMS)
        report = predictor.report
        covering = predictor.label_sets if predictor.units is None else predictor.interval
        found = {
            "prediction": predictor.predict(x),
            "covering": covering(x),
            "words": [report.choice, report.verdict, str(report.outputs), str(predictor.columns)],
            "numbers": [report.num_passes, report.coverage, report.tuning_nll, len(report.notes)],
            "scores": [each and each.scores for each in (report.comparison, report.rejected)],
        }
        if predictor.monitor is not None:
            found["shift"] = predictor.detect(x), predictor.novelty(x)
        return found

    return answers


def of_monitor(path):
    loaded, x = mcbn.shift.Monitor.load(path, params=PARAMS), normal(6, 4, 12, 3)
    return mcbn.shift.detect(NET, PARAMS, loaded, x), mcbn.shift.novelty(NET, PARAMS, loaded, x)


def of_draws(path):
    stats, likelihood = mcbn.load(path)
    return mcbn.predict(PAIR, PARAMS, stats, QUERY, likelihood)


class Kind(NamedTuple):
    write: Callable
    answers: Callable

    @property
    def name(self):
        return self.write.__name__

    def answered(self, folder):
        """The answers of the file in `folder`, as arrays by their place in the pytree."""
        leaves = jax.tree.leaves_with_path(self.answers(folder / f"{self.name}.npz"))
        return {self.name + jax.tree_util.keystr(path): np.asarray(leaf) for path, leaf in leaves}


KINDS = [
    Kind(conditioned_predictor, of_predictor(NET, frame(QUERY)[["c", "a", "b"]])),
    Kind(heteroscedastic_predictor, of_predictor(PAIR, {"x": QUERY})),
    Kind(categorical_predictor, of_predictor(NET, QUERY)),
    Kind(bernoulli_predictor, of_predictor(NET, QUERY)),
    Kind(pooled_monitor, of_monitor),
    Kind(conditioned_draws, of_draws),
    Kind(draws_for_heads, of_draws),
]

if __name__ == "__main__":
    folder, answers = Path(sys.argv[1]), {}
    folder.mkdir()
    for kind in KINDS:
        kind.write(folder / f"{kind.name}.npz")
        answers |= kind.answered(folder)
    np.savez_compressed(folder / "answers.npz", **answers)

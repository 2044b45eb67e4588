"""Two normalization layers for rows or for sequences, their oracle in NumPy, and monitors."""

import functools

import jax.numpy as jnp
import numpy as np

import mcbn_jax as mcbn
from tests.helpers import KEY, normal

PARAMS = {"first": normal(4, 6, seed=1), "second": normal(6, 3, seed=2)}
SIZE, SAMPLES = 8, 100


def forward(xp, params, x, stats=None):
    """The layers' names are not in the order of the pass."""
    used = {}
    for name, weights in (("stem", params["first"]), ("head", params["second"])):
        x = x @ weights
        flat = x.reshape(-1, x.shape[-1])
        used[name] = stats[name] if stats else mcbn.LayerStats(flat.mean(0), flat.var(0))
        mean, var = (xp.broadcast_to(part, x.shape) for part in used[name])
        x = 2 * xp.tanh((x - mean) / xp.sqrt(var + 1e-5))
    return x.mean(1) if x.ndim == 3 else x, used


def batch_stats(params, batch):
    return forward(jnp, params, batch)[1]


def apply(params, stats, x):
    return forward(jnp, params, x, stats)[0]


NET = mcbn.from_functions(batch_stats, apply)


def sensors(*shape, seed=0):
    """Four noisy sensors of two quantities."""
    mixing = np.array([[1, 0, 0.6, 0.8], [0, 1, 0.8, -0.6]], np.float32)
    return normal(*shape, 2, seed=seed) @ mixing + 0.02 * normal(*shape, 4, seed=seed + 100)


ROWS, SEQUENCES = sensors(1200), sensors(1200, 12)
DRIFT = np.array([0.1, 0, 0, 0], np.float32)


def fit(x=ROWS, net=NET, params=PARAMS, **keywords):
    keywords = {"batch_size": SIZE, "num_samples": SAMPLES} | keywords
    return mcbn.shift.fit(KEY, net, params, x, **keywords)


@functools.cache
def monitor(kind="rows"):
    """That for rows weighs the entropy."""
    return fit(likelihood=mcbn.Categorical()) if kind == "rows" else fit(SEQUENCES)


def new(kind, *shape):
    return sensors(*shape, seed=5) if kind == "rows" else sensors(*shape, 12, seed=5)


def features(batch):
    stats = forward(np, PARAMS, batch.astype(float))[1]
    return {path: np.r_[mean, np.log(var + 1e-5) / 2] for path, (mean, var) in stats.items()}


def covariance(layer):
    """Of the standardized features, as a full matrix."""
    basis = np.asarray(layer.basis, float)
    others = np.eye(len(basis)) - basis @ basis.T
    return basis * np.asarray(layer.variances) @ basis.T + float(layer.residual) * others


def deviation(layer, values):
    return (values[: len(layer.center)] - np.asarray(layer.center)) / np.asarray(layer.scale)


def standardized(layer, squared):
    return (np.log1p(squared) - float(layer.location)) / float(layer.spread)


def layer_scores(metric, batch):
    scores = {}
    for path, values in features(batch).items():
        z = deviation(metric[path], values)
        scores[path] = standardized(metric[path], z @ np.linalg.solve(covariance(metric[path]), z))
    return scores


def soft_maximum(scores):
    return np.logaddexp.reduce(2 * np.array(list(scores.values()))) / 2


def rank(reference, score):
    return (1 + (np.asarray(reference) >= score - 1e-3).sum()) / (1 + len(reference))

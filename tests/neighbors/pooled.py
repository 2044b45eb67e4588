"""The tiny network on rows of four positions, data that it misses, and neighbors in plain NumPy."""

import functools

import jax
import numpy as np
from scipy import spatial, special

import mcbn_jax as mcbn
from tests.helpers import KEY, normal
from tests.predictor import tiny
from tests.predictor.tiny import PARAMS

NET = tiny.network(lambda *arguments: tiny.apply(*arguments).mean(1))
TRAIN, VAL, X = (
    normal(count, 1, 3, seed=seed) + normal(count, 4, 3, seed=seed + 10) / 2
    for seed, count in enumerate((1100, 200, 40))
)
STANDARD = mcbn.running_stats(NET, PARAMS, X)
DRAWS = mcbn.sample_stats(KEY, NET, PARAMS, TRAIN, batch_size=16, num_samples=6)


def values(x):
    """The network misses the first output alike for alike rows, and the second by noise alone."""
    missed = np.sin(1.5 * x[..., :1].mean(1)) * [1, 0]
    return tiny.truth(x).mean(1) + missed + 0.2 * normal(len(x), 2, seed=len(x))


def logits(x):
    return values(x) + 2 * np.sin(1.5 * x[..., :1].mean(1)) * [1, -1]


TARGETS = {
    mcbn.Gaussian: values,
    mcbn.Categorical: lambda x: logits(x).argmax(-1),
    mcbn.Bernoulli: lambda x: logits(x) > 0,
}


def fit(kind=mcbn.Gaussian, stats=STANDARD, **changes):
    arguments = {"x_train": TRAIN, "y_train": TARGETS[kind](TRAIN), "x_val": VAL, "net": NET}
    arguments |= {"y_val": TARGETS[kind](VAL), "likelihood": kind, "progress": False}
    return mcbn.neighbors.fit(params=PARAMS, stats=stats, **arguments | changes)


@functools.cache
def fitted(kind=mcbn.Gaussian, has_draws=False):
    return fit(kind, DRAWS if has_draws else STANDARD)


def predict(memory, x=X, stats=STANDARD, **keywords):
    return mcbn.neighbors.predict(NET, PARAMS, stats, x, memory, **keywords)


def white(x, stats):
    mean, var = jax.tree.map(lambda leaf: np.asarray(leaf).mean(0), stats["norm"])

    def features(x):
        table = np.c_[(x.mean(1) - mean) / var**0.5, np.log(x.var(1) / var + 1e-3) / 2]
        return 4 * np.arcsinh(table / 4)

    known = features(TRAIN)
    eigenvalues, vectors = np.linalg.eigh(np.corrcoef(known.T))
    return (features(x) - known.mean(0)) / known.std(0) @ vectors / np.sqrt(eigenvalues + 0.05)


def distances(x, stats, by_direction):
    """Squared, to every training row."""
    pair = white(x, stats), white(TRAIN, stats)
    if by_direction:
        return 2 * spatial.distance.cdist(*pair, "cosine")
    return spatial.distance.cdist(*pair, "sqeuclidean")


def neighborhood(memory, x, stats, by_direction):
    """The weight of every training row, d / d₀, and whether the query is within the data."""
    found, of_val = (distances(rows, stats, by_direction) for rows in (x, VAL))
    nearest, usual = found.min(1, keepdims=True), np.median(of_val.min(1))
    logs = -found / (float(memory._reach.bandwidth) * (nearest + usual))
    weights = special.softmax(np.where(found <= np.sort(found)[:, 49:50], logs, -np.inf), 1)
    radius, radii = ((white(rows, stats) ** 2).sum(1) for rows in (x, VAL))
    is_near = nearest[:, 0] < np.quantile(of_val.min(1), 0.99)
    return weights, nearest / usual, is_near & (radius < np.quantile(radii, 0.99))

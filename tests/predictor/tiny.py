"""A network of one normalization and one product, its oracle in NumPy, and data for it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import mcbn_jax as mcbn
from tests.helpers import KEY, normal

PARAMS = {"w": np.array([[1.0, 0.5], [-0.5, 1.0], [0.25, -0.75]], np.float32)}
SCALE, OFFSET = np.array([10.0, 0.5]), np.array([100.0, -3.0])
X_TRAIN, X_VAL, X = normal(500, 3), normal(400, 3, seed=1), normal(100, 3, seed=2)
ORDER = np.random.default_rng(np.asarray(jax.random.key_data(KEY))).permutation(400)
FOLDS = [np.isin(np.arange(400), ORDER[first::5]) for first in range(5)]  # As masks.
STANDARD = {"norm": mcbn.LayerStats(np.zeros((1, 3)), np.ones((1, 3)))}


def batch_stats(params, batch):
    batch = batch.reshape(-1, 3)
    return {"norm": mcbn.LayerStats(batch.mean(0), batch.var(0))}


def apply(params, stats, x, epsilon=1e-5):
    mean, var = (jnp.broadcast_to(part, x.shape) for part in stats["norm"])
    return (x - mean) / jnp.sqrt(var + epsilon) @ params["w"]


def row_stats(params, stats, x):
    rows = x.reshape(len(x), -1, 3)
    return {"norm": mcbn.LayerStats(rows.mean(1), rows.var(1))}


def running_stats(params):
    return {"norm": mcbn.LayerStats(jnp.full(3, 1e-6), jnp.ones(3))}


def network(apply=apply, batch_stats=batch_stats):
    return mcbn.from_functions(batch_stats, apply, running_stats=running_stats, row_stats=row_stats)


NET = network()


def outputs(stats, x):
    """Each draw's outputs, in float64."""
    draws = zip(*jax.tree.map(lambda leaf: np.asarray(leaf, float), stats["norm"]), strict=True)
    return np.stack([(x - mean) / np.sqrt(var + 1e-5) @ PARAMS["w"] for mean, var in draws])


def truth(x):
    return outputs(STANDARD, x)[0]


def noisier_far_out(x):
    """Targets whose noise grows with the inputs, as the draws' spread does."""
    std = 0.05 + 0.1 * (x**2 @ PARAMS["w"] ** 2)
    return truth(x) + std * normal(*std.shape, seed=3)


def unseen(values_by):
    """For each row, `values_by(rows)` from the rows outside its fold."""
    return sum(np.where(fold, values_by(~fold).T, 0).T for fold in FOLDS)


def wavy(x, seed=7):
    """Targets that the network misses alike for rows that are alike."""
    return truth(x) + np.sin(2 * x[:, :2]) + 0.1 * normal(len(x), 2, seed=seed)


Y_VAL = noisier_far_out(X_VAL)
EVENLY_NOISY = truth(X_VAL) + 0.3 * normal(400, 2, seed=3)


def fit(x_train=X_TRAIN, x_val=X_VAL, y_val=Y_VAL, likelihood=mcbn.Gaussian, net=NET, **keywords):
    keywords = {"batch_size": 16, "num_samples": 16, "progress": False} | keywords
    return mcbn.fit(KEY, net, PARAMS, x_train, x_val, y_val, likelihood, **keywords)


@functools.cache
def fitted():
    """In the targets' own units."""
    units = {"target_scale": SCALE, "target_offset": OFFSET}
    return fit(y_val=Y_VAL * SCALE + OFFSET, method="recentered draws", **units)


LABELS = (truth(X_VAL) + np.random.default_rng(4).gumbel(size=(400, 2)) / 2).argmax(-1)


@functools.cache
def classifier():
    return fit(y_val=LABELS, likelihood=mcbn.Categorical)

"""Rows that a model can take, for files that must hold none of the user's."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from mcbn_jax._base.pytrees import length, take_rows
from mcbn_jax._base.types import Inputs

_EXAMPLES = 128  # The real rows that say where values lie.
_TRIES_FOR_A_ROW = 16
_ENOUGH_FLOATS = 4  # With this many random floats, a row cannot equal a real one by chance.
_CHUNK = 4096  # Real rows to compare at once.


def made_up_rows(like: Inputs, real: Sequence[Inputs], count: int) -> Inputs:
    """`count` rows within the usual values of `like`, which are none of `real` if possible."""
    rng = np.random.default_rng(0)
    examples = take_rows(like, slice(_EXAMPLES))
    if _num_varying_floats(examples) >= _ENOUGH_FLOATS:
        return jax.tree.map(lambda leaf: _made_up(rng, leaf, count), examples)
    fresh: list[Inputs] = []
    for _ in range(_TRIES_FOR_A_ROW * count):
        row = jax.tree.map(lambda leaf: _made_up(rng, leaf, 1), examples)
        if not any(_holds(rows, row) for rows in real):
            fresh.append(row)
        if len(fresh) == count:
            break
    chosen = ((fresh or [row]) * count)[:count]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *chosen)


def _is_float(leaf: np.ndarray) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.floating)


def _num_varying_floats(rows: Inputs) -> int:
    floats = (leaf for leaf in jax.tree.leaves(rows) if _is_float(leaf) and leaf.itemsize >= 4)
    return sum(int((leaf != leaf[:1]).any(0).sum()) for leaf in floats)


def _made_up(rng: np.random.Generator, examples: np.ndarray, count: int) -> np.ndarray:
    """Each element is uniform within a standard deviation of its mean, and inside its range."""
    shape = (count, *examples.shape[1:])
    mean = examples.mean(0, dtype=np.float64)
    if examples.dtype == bool:
        return rng.random(shape) < mean
    std = examples.std(0, dtype=np.float64)
    low = np.maximum(mean - std, examples.min(0))
    high = np.minimum(mean + std, examples.max(0))
    values = low + (high - low) * rng.random(shape)
    return (values if _is_float(examples) else values.round()).astype(examples.dtype)


def _holds(rows: Inputs, row: Inputs) -> bool:
    pairs = list(zip(jax.tree.leaves(rows), jax.tree.leaves(row), strict=True))
    if any(leaf.shape[1:] != one.shape[1:] for leaf, one in pairs):
        return False
    for start in range(0, length(rows), _CHUNK):
        chunks = [(np.asarray(leaf[start : start + _CHUNK]), one) for leaf, one in pairs]
        equal = [(c.astype(one.dtype) == one).all(tuple(range(1, c.ndim))) for c, one in chunks]
        if np.all(equal, axis=0).any():
            return True
    return False

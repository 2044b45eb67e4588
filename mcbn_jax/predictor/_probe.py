"""Telling whether a network computes what another did, from its outputs on made-up rows."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from mcbn_jax._base.pytrees import length, take_rows
from mcbn_jax._base.types import Inputs, Params
from mcbn_jax.kernel import sample_outputs
from mcbn_jax.network import Network, Stats

_ROWS = 4
_DRAWS = 2
_EXAMPLES = 128  # The real rows that say where values lie.
_TRIES = 64
_ENOUGH_FLOATS = 4  # With this many random floats, a row cannot equal a real one by chance.
_CHUNK = 4096  # Real rows to compare at once.
_MAX_VALUES = 4096  # Of each array of outputs.
_STRIDE = 2654435761  # A prime, so that its multiples spread over an array of any shape.
# As shares of the largest output. They allow for the rounding of other hardware.
_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 3e-2

_sample_outputs = jax.jit(sample_outputs, static_argnums=0)


class Response(NamedTuple):
    """What a network gave for the probe: each array's shape for one row, and some of its values."""

    shapes: list[list[int]]
    values: list[Float[np.ndarray, " n"]]


def made_up_rows(like: Inputs, real: Sequence[Inputs]) -> Inputs:
    """A few rows within the usual values of `like`, that are none of `real` if that is possible."""
    rng = np.random.default_rng(0)
    examples = take_rows(like, slice(_EXAMPLES))
    if _num_varying_floats(examples) >= _ENOUGH_FLOATS:
        return jax.tree.map(lambda leaf: _made_up(rng, leaf, _ROWS), examples)
    fresh: list[Inputs] = []
    for _ in range(_TRIES):
        row = jax.tree.map(lambda leaf: _made_up(rng, leaf, 1), examples)
        if not any(_holds(rows, row) for rows in real):
            fresh.append(row)
        if len(fresh) == _ROWS:
            break
    chosen = ((fresh or [row]) * _ROWS)[:_ROWS]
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


def _first_draws(stats: Stats) -> Stats:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[:_DRAWS], stats)


def respond(net: Network, params: Params, stats: Stats, rows: Inputs) -> Response:
    with jax.default_matmul_precision("highest"):
        outputs = jax.tree.leaves(_sample_outputs(net, params, _first_draws(stats), rows))
    return Response([list(leaf.shape[2:]) for leaf in outputs], list(map(_some_values, outputs)))


def _some_values(outputs: jax.Array) -> Float[np.ndarray, " n"]:
    flat = np.asarray(outputs).reshape(-1)
    if len(flat) > _MAX_VALUES:
        flat = flat[np.arange(_MAX_VALUES, dtype=np.int64) * _STRIDE % len(flat)]
    return flat.astype(np.float64)


def default_tolerance(net: Network, params: Params, stats: Stats, rows: Inputs) -> float:
    """It is loose if any step is in half precision, whatever the types of weights and outputs."""
    with jax.default_matmul_precision("highest"):
        program = _sample_outputs.lower(net, params, _first_draws(stats), rows).as_text()
    return _HALF_PRECISION_TOLERANCE if "f16>" in program else _TOLERANCE


def gap(found: Response, saved: Response) -> float:
    """The largest difference, as a share of the largest output in the same array."""
    return max(map(_gap, found.values, saved.values))


def _gap(found: np.ndarray, saved: np.ndarray) -> float:
    is_finite = np.isfinite(saved)
    others_agree = np.array_equal(found[~is_finite], saved[~is_finite], equal_nan=True)
    if not others_agree or not np.isfinite(found[is_finite]).all():
        return np.inf
    found, saved = found[is_finite], saved[is_finite]
    size = max(np.abs(saved).max(initial=0), np.abs(found).max(initial=0))
    return float(np.abs(found - saved).max() / size) if size else 0.0

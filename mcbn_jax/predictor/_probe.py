"""Telling whether a network computes what another did, from its outputs on made-up rows."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from mcbn_jax._base.types import Inputs, Params
from mcbn_jax._data import made_up
from mcbn_jax.kernel import sample_outputs
from mcbn_jax.network import Network, Stats

_ROWS = 4
_DRAWS = 2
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
    """The probe: a few rows within the usual values of `like`, which are none of `real`."""
    return made_up.made_up_rows(like, real, _ROWS)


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

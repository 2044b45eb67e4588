"""Draws on their way into a file and out of it, alone or in a predictor."""

from typing import NamedTuple

import jax
import numpy as np

from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import PyTree
from mcbn_jax._base.warn import warn
from mcbn_jax._checks.stats import as_draws
from mcbn_jax._data.arrays import RangeError, is_wide, narrowed_rows
from mcbn_jax.likelihoods._heads import as_likelihood
from mcbn_jax.likelihoods._protocol import Likelihood, LikelihoodTree
from mcbn_jax.network import LayerStats, Stats
from mcbn_jax.storage._codec import stored

stored("layer_stats")(LayerStats)


@stored("draws")
class StoredDraws(NamedTuple):
    """What `save` writes, and `load` reads."""

    stats: Stats
    likelihood: Likelihood | LikelihoodTree | None


def check_concrete(*trees: PyTree) -> None:
    if not is_concrete(*trees):
        raise TypeError("save writes concrete arrays. Call it outside jit.")


def for_saving(stats: Stats, likelihood: Likelihood | LikelihoodTree | None) -> Stats:
    """The draws in float32 or float64. It refuses a likelihood that was fitted for others."""
    draws, _ = as_draws(stats)
    stats = jax.tree.map(
        lambda s: np.asarray(s, np.float64 if s.dtype == np.float64 else np.float32), draws
    )
    _check_values(stats)
    if likelihood is not None:
        as_likelihood(likelihood)._for_draws(draws)
    return stats


def after_loading(stats: Stats) -> Stats:
    """The checked draws: on the device, unless that would drop digits."""
    if not stats:
        raise ValueError("it holds no layer")
    leaves = jax.tree.leaves(as_draws(stats)[0])
    if any(leaf.dtype not in (np.float32, np.float64) for leaf in leaves):
        raise ValueError("its statistics are not float32 or float64")
    _check_values(stats)
    if not any(map(is_wide, leaves)):
        return jax.device_put(stats)
    try:
        narrowed_rows(stats, "stats")
    except RangeError as error:  # The file is intact, so it opens. A prediction would fail.
        warn(str(error))
    return stats


def _check_values(stats: Stats) -> None:
    for path, layer in stats.items():
        if not (np.isfinite(layer.mean).all() and np.isfinite(layer.var).all()):
            raise ValueError(f"stats of layer {path!r} are non-finite. Draw them again.")
        if (layer.var < 0).any():
            raise ValueError(f"stats of layer {path!r} have a negative variance. Draw them again.")

"""The half of `fit` that serves `novelty`."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from mcbn_jax._base import jax_internals
from mcbn_jax._base.pytrees import shapes, take_rows
from mcbn_jax._base.types import AnyArray, Inputs
from mcbn_jax._data.made_up import made_up_rows
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._protocol import LikelihoodTree
from mcbn_jax.network import LayerStats, Stats
from mcbn_jax.sampling._batch_stats import check_finite
from mcbn_jax.shift._features import EPSILON
from mcbn_jax.shift._gathering import Source
from mcbn_jax.shift._learning import learn
from mcbn_jax.shift._metric import score
from mcbn_jax.shift._parts import RowTest
from mcbn_jax.shift._ranking import knots_of
from mcbn_jax.shift._rows import Doubt, entropies, row_stats, stats_of_rows, with_entropy
from mcbn_jax.shift._usual import Split

MAX_ROWS = (2048, 1024, 4096)
"""The most that are used of each part of a `Split`."""

_COMPANIONS = 15
_EXAMPLES = 32  # The fewest rows that say in which layers a row has a variance.
# Rounding can leave a variance of this share of the squared mean where there is none.
_ROUNDING = 1e-6


class Classifier(NamedTuple):
    """What gives a row's entropy: a likelihood or a pytree of them, and one draw."""

    likelihood: Likelihood | LikelihoodTree
    stats: Stats


class FittedRows(NamedTuple):
    """The test, and what it takes to look at rows in the same way.

    Attributes:
        test: What `novelty` needs.
        copies: How often a row stands in the batch that gives its statistics.
        stats_of: The statistics of each of some rows, in the layers of the test.
        chunk_size: The number of rows that it has been compiled for.
        learning: The rows that the metric was learnt from.
    """

    test: RowTest
    copies: int
    stats_of: Callable[[Inputs], Stats]
    chunk_size: int
    learning: Int[np.ndarray, " n"]


class _View(NamedTuple):
    """The batch that a row is put into, and the layers that count."""

    copies: int
    companions: list[AnyArray]
    layers: list[str]


def fit_rows(source: Source, parts: Split, classifier: Classifier | None) -> FittedRows:
    parts = Split(*(rows[:most] for rows, most in zip(parts, MAX_ROWS, strict=True)))
    size = source.chunk_size(parts.tuning)
    view = _own_view(source, parts.learning[: max(size, _EXAMPLES)], size) or _view_in_company(
        source, parts
    )
    stats_of = functools.partial(_stats, source, view)

    learning = source.map(stats_of, parts.learning, size)
    tuning = source.map(stats_of, parts.tuning, size)
    check_finite(learning)
    check_finite(tuning)
    metric = learn(learning, tuning)
    scores = source.map(lambda x: score(metric, stats_of(x)), parts.reference, size)

    doubt = None
    if classifier is not None:
        score_knots = knots_of(np.asarray(score(metric, tuning)))
        entropy_knots = knots_of(_entropies(source, classifier, parts.tuning, size))
        doubt = Doubt(*classifier, score_knots, entropy_knots)
        scores = with_entropy(doubt, scores, _entropies(source, classifier, parts.reference, size))
    test = RowTest(metric, np.sort(scores), view.companions, doubt)
    return FittedRows(test, view.copies, stats_of, size, parts.learning)


def _stats(source: Source, view: _View, x: Inputs) -> Stats:
    net, params, options = source.net, source.params, source.options
    stats = stats_of_rows(net, options, view.copies, params, view.companions, x)
    return jax.device_get({path: stats[path] for path in view.layers})


def _own_view(source: Source, rows: Int[np.ndarray, " n"], size: int) -> _View | None:
    """A row by itself, if it then has a variance in some layer."""
    row = take_rows(source.read(rows[:1]), 0)
    copies = next((count for count in (1, 2) if _is_taken(source, count, [], row)), None)
    if copies is None:
        return None
    in_all_layers = _View(copies, [], list(source.draw))
    stats = source.map(functools.partial(_stats, source, in_all_layers), rows, size)
    layers = [path for path in stats if _tells_rows_apart(stats[path])]
    return _View(copies, [], layers) if layers else None


def _is_taken(source: Source, copies: int, companions: list[AnyArray], row: Inputs) -> bool:
    """Whether the model gives its usual layers for such a batch. It computes nothing."""
    stats_of = functools.partial(row_stats, source.net, copies)
    try:
        traced = jax_internals.trace(stats_of, source.params, companions, row)
    except Exception:  # PyTorch refuses one value for each channel, and a model may need pairs.
        return False
    return shapes(traced.types) == shapes(take_rows(source.draw, 0))


def _tells_rows_apart(layer: LayerStats) -> bool:
    """Behind a layer without variance, every row looks the same, or is not finite."""
    mean, var = (np.asarray(part, np.float64) for part in layer)
    if not (np.isfinite(mean).all() and np.isfinite(var).all()):
        return False
    has_variance = var > EPSILON + _ROUNDING * mean**2
    differs = np.ptp(var, axis=0) > EPSILON + _ROUNDING * (mean**2 + var).max(0)
    return bool((has_variance & differs).any())


def _view_in_company(source: Source, parts: Split) -> _View:
    """A model that cannot take the usual number of companions gets a whole batch."""
    real = [source.read(rows) for rows in parts]
    companions = jax.tree.leaves(made_up_rows(real[0], real, _COMPANIONS))
    if not _is_taken(source, 1, companions, take_rows(real[0], 0)):
        companions = jax.tree.leaves(made_up_rows(real[0], real, source.batch_size - 1))
    return _View(1, companions, list(source.draw))


def _entropies(
    source: Source, classifier: Classifier, rows: Int[np.ndarray, " n"], size: int
) -> Float[np.ndarray, " n"]:
    net, params, options = source.net, source.params, source.options
    of = functools.partial(entropies, net, options, params, classifier.stats, classifier.likelihood)
    values = np.asarray(source.map(of, rows, size))
    if not np.isfinite(values).all():
        raise ValueError(
            f"The model's outputs for row {rows[~np.isfinite(values)].min()} of x are not finite. "
            "Check params and their running statistics for NaN, or leave out likelihood."
        )
    return values

"""Taking apart the statistics of a layer that a pass calls several times, as in a `scan`."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from mcbn_jax._base.types import AnyArray
from mcbn_jax.network import LayerStats, Stats


class Call(NamedTuple):
    """One call of a layer. Most layers have only that with the number 0."""

    path: str
    number: int


def by_call(part: AnyArray) -> Float[np.ndarray, "T calls U"]:
    """A layer's means or variances. The units are the last axis that is longer than 1."""
    num_units = next((size for size in reversed(part.shape[1:]) if size > 1), 1)
    return np.asarray(part).reshape(len(part), -1, num_units)


def split(stats: Stats, layers: tuple[str, ...]) -> dict[Call, LayerStats]:
    """Each call's statistics, in the order of the pass."""
    parts: Stats = jax.tree.map(by_call, stats)
    counts = {path: parts[path].mean.shape[1] for path in layers}
    return {
        call: LayerStats(*(part[:, call.number] for part in parts[call.path]))
        for call in _in_order(counts)
    }


def _in_order(counts: dict[str, int]) -> Iterator[Call]:
    """Neighbouring layers with equally many calls are taken for the body of one loop."""
    for count, neighbours in itertools.groupby(counts, key=counts.__getitem__):
        for number, path in itertools.product(range(count), neighbours):
            yield Call(path, number)

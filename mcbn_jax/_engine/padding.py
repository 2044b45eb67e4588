"""Serving requests of every size from a few compiled programs.

An eager request is padded to a *capacity*. The program for that capacity is told how many rows are
real, and its loop over the rows stops after them. Which program runs depends on the request alone
and not on earlier ones, so equal requests give equal bits.
"""

from collections.abc import Callable, Hashable
from typing import TypeVar, cast

import jax
import numpy as np

from mcbn_jax._base import jax_internals
from mcbn_jax._base.pytrees import is_split, length
from mcbn_jax._base.types import AnyArray, Count, PyTree
from mcbn_jax._data.chunks import Padded, resized
from mcbn_jax._engine.passes import Query
from mcbn_jax._engine.tiling import MIB, MOST_UNPADDED_ROWS, capacity_for, next_power_of_two
from mcbn_jax.network import Network

_Result = TypeVar("_Result")

# Padded inputs or results are a second, larger copy. None above this size is made.
MOST_PADDED_BYTES = 64 * MIB
# From this many bytes on, a power of two rows gets a program of its own, whose tiles are larger.
_WORTH_ITS_OWN_PROGRAM = 32 * 1024


def run_padded(
    function: Callable[..., _Result | None],
    net: Network,
    settings: tuple[Hashable, ...],
    query: Query,
    *arrays: PyTree,
) -> Padded[_Result]:
    """`function(net, *settings, query, *arrays)`, with the query padded where that pays.

    The jitted `function` returns None for a padded query that `is_too_large_to_pad`.
    """
    if _should_pad(jax.tree.leaves(query.x)):
        result = _run_at_capacity(lambda query: function(net, *settings, query, *arrays), query)
        if result is not None:
            return Padded(safe_to_return(result, query), length(query.x))
    result = function(net, *settings, query, *arrays)
    return Padded(safe_to_return(cast(_Result, result), query), None)


def safe_to_return(result: _Result, query: Query) -> _Result:
    """Waits for it if weights or draws are on the host, where their owner may change them."""
    leaves = jax.tree.leaves((query.params, query.stats))
    is_on_host = any(issubclass(kind, np.ndarray) for kind in set(map(type, leaves)))
    return jax.block_until_ready(result) if is_on_host else result


def _run_at_capacity(run: Callable[[Query], _Result], query: Query) -> _Result:
    try:
        return run(padded(query))
    except Exception as error:
        failure = error
    jax.eval_shape(run, query)  # It raises the same fault, with the shapes that the user passed.
    raise failure


def padded(query: Query) -> Query:
    """The query at its capacity."""
    first = jax.tree.leaves(query.x)[0]
    num_rows = first.shape[0]
    x = resized(query.x, capacity_for(num_rows), via_host=True)
    return Query(query.params, query.stats, x, _count(num_rows, first))


def is_too_large_to_pad(query: Query, result_bytes: int, limit: int = MOST_PADDED_BYTES) -> bool:
    """Whether a padded request must run as it came, so that a `limit` counts its own rows alone."""
    return query.num_real is not None and result_bytes > min(limit, MOST_PADDED_BYTES)


def _should_pad(inputs: list[AnyArray]) -> bool:
    num_rows = inputs[0].shape[0]
    if not isinstance(num_rows, int) or num_rows <= MOST_UNPADDED_ROWS:
        return False
    # A traced call may be differentiated, and one that is being debugged should meet no NaN.
    if not jax_internals.is_eager() or jax.debug_nans.value:
        return False
    size = 0
    for array in inputs:
        if is_split(array):
            return False
        size += array.size * array.dtype.itemsize
    if num_rows == next_power_of_two(num_rows):
        return size < _WORTH_ITS_OWN_PROGRAM
    return size // num_rows * capacity_for(num_rows) <= MOST_PADDED_BYTES


def _count(num_rows: int, like: AnyArray) -> Count:
    """It goes where the rows are, so that a request on a device makes no implicit transfer."""
    count = np.array(num_rows, np.int32)
    return count if isinstance(like, np.ndarray) else jax_internals.put_like(count, like)

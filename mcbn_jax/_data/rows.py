"""Reading pytrees of arrays as rows."""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from mcbn_jax._base.pytrees import shapes
from mcbn_jax._base.types import AnyArray, Inputs
from mcbn_jax._checks.errors import ModelError
from mcbn_jax._data.arrays import as_array, narrowed

CUT_INTO_BATCHES = (
    "Cut the rows into batches, as in (x[i : i + 32] for i in range(0, len(x), 32)), or pass them "
    "whole to `sample_stats` or `predict`."
)


def _is_list_of_numbers(value: object) -> bool:
    if not isinstance(value, list):
        return False
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, numbers.Number | np.generic | list)


def as_rows(tree: Inputs, name: str) -> tuple[Inputs, int]:
    """A pytree of arrays that share a leading row axis, and the number of rows.

    Host arrays of 64 bits come back in the types that JAX would give them.
    """
    is_plain = type(tree) is np.ndarray and tree.dtype == np.float32
    if (is_plain or isinstance(tree, jax.Array)) and tree.shape:  # The usual request is ready.
        return tree, tree.shape[0]
    leaves, structure = jax.tree.flatten(tree, is_leaf=_is_list_of_numbers)
    return _rows(structure, [narrowed(as_array(leaf, name), name) for leaf in leaves], name)


def as_unread_rows(tree: Inputs, name: str) -> tuple[Inputs, int]:
    """Like `as_rows`, but it reads no value, so a memory map stays on disk.

    The rows that are then taken from it must go through `narrowed_rows`.
    """
    leaves, structure = jax.tree.flatten(tree, is_leaf=_is_list_of_numbers)
    return _rows(structure, [as_array(leaf, name) for leaf in leaves], name)


def _rows(structure: PyTreeDef, leaves: list[AnyArray], name: str) -> tuple[Inputs, int]:
    rows = jax.tree.unflatten(structure, leaves)
    lengths = {leaf.shape[:1] for leaf in leaves}
    if not lengths or () in lengths:
        raise ValueError(
            f"{name} needs a leading row axis on every array, but has shape {shapes(rows)}. "
            f"For a single row pass {name}[None]."
        )
    if len(lengths) > 1:
        raise ValueError(
            f"The arrays in {name} have unequal lengths: {shapes(rows)}. Each needs the same "
            "number of rows on its leading axis; broadcast what all rows share. For a packed "
            'graph (nodes, senders, receivers), see "Graphs" in docs/adapters.md.'
        )
    return rows, lengths.pop()[0]


def is_iterable_of_batches(x: object) -> bool:
    """Whether it can be iterated, and is neither an array nor a pytree of them."""
    is_array = hasattr(x, "shape") or hasattr(x, "__array__")
    is_container = jax.tree_util.is_tree_node(type(x)) or isinstance(x, tuple | Mapping | str)
    return isinstance(x, Iterable) and not is_array and not is_container


def check_batches(batches: object) -> None:
    """Refuses a container that would yield something other than batches, such as its keys."""
    has_keys = isinstance(batches, Mapping) or hasattr(batches, "columns")
    if has_keys or getattr(batches, "ndim", 2) < 2:
        raise TypeError(
            f"batches must yield batches of rows, and this {type(batches).__name__} does not. "
            f"{CUT_INTO_BATCHES}"
        )


@contextmanager
def suspecting_rows(batches: object, batch: Inputs) -> Iterator[None]:
    """Adds the remedy to a refusal of a `batch` that may be a single row of `batches`."""
    try:
        yield
    except ModelError as error:
        if hasattr(batches, "shape") or all(leaf.ndim == 1 for leaf in jax.tree.leaves(batch)):
            error.add_note(f"Does batches yield single rows? {CUT_INTO_BATCHES}")
        raise

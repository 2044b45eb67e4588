"""Reading a pytree of arrays as rows."""

import numbers
from collections.abc import Mapping

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from mcbn_jax._base.pytrees import shapes
from mcbn_jax._base.types import Inputs, PyTree
from mcbn_jax._data import frames
from mcbn_jax._data.arrays import as_array, owned
from mcbn_jax._data.frames import Columns, Names


def is_plain(x: PyTree) -> bool:
    """Whether it is one array of rows already, as the usual request is."""
    is_float32 = type(x) is np.ndarray and x.dtype == np.float32
    return (is_float32 or isinstance(x, jax.Array)) and x.shape != ()


def as_rows(tree: Inputs, name: str) -> tuple[Inputs, int]:
    """A pytree of arrays that share a leading row axis, and the number of rows.

    Host arrays come back as copies, in the types that JAX would give them.
    """
    if is_plain(tree):
        return owned(tree, name), tree.shape[0]
    rows, num_rows = as_uncopied_rows(tree, name)
    return jax.tree.map(lambda leaf: owned(leaf, name), rows), num_rows


def as_uncopied_rows(tree: Inputs, name: str) -> tuple[Inputs, int]:
    """Like `as_rows`, but it reads no value of an array, so a memory map stays on disk.

    The rows that are then taken from it must go through `as_rows` or `narrowed_rows`.
    """
    rows = as_arrays(tree, name)
    lengths = {array.shape[:1] for array in jax.tree.leaves(rows)}
    if not lengths or () in lengths:
        raise ValueError(
            f"{name} needs a leading row axis on every array, but has shape {shapes(rows)}. "
            f"For a single row pass {name}[None], or [{name}] if it is a Python number."
        )
    if len(lengths) > 1:
        raise ValueError(
            f"The arrays in {name} have unequal lengths: {shapes(rows)}. Each needs the same "
            "number of rows on its leading axis; broadcast what all rows share. For a packed "
            'graph (nodes, senders, receivers), see "Graphs" in docs/guide/adapters.md.'
        )
    return rows, lengths.pop()[0]


def as_arrays(tree: Inputs, name: str) -> PyTree:
    """An array in the place of all that stands for one."""
    leaves, structure = _flatten(tree, ())
    return jax.tree.unflatten(structure, [as_array(leaf, name) for leaf in leaves])


def num_arrays(x: Inputs, columns: Columns) -> int:
    return len(_flatten(x, columns)[0])


def is_list_of_numbers(value: object) -> bool:
    """Whether it is a list that stands for one array, and not one that holds several."""
    if not isinstance(value, list):
        return False
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, numbers.Number | np.generic | list)


def columns_of(x: Inputs) -> Columns:
    """The names of each frame's columns. It is empty if there is no frame."""
    columns = tuple(map(frames.names_of, _flatten(x, ())[0]))
    return columns if any(columns) else ()


def lined_up(x: Inputs, columns: Columns, name: str) -> Inputs:
    """The inputs, with each frame's columns in the remembered order.

    In a frame's place may stand a mapping from names to columns, one record, or a list of records.
    """
    if not any(columns):
        return x
    leaves, structure = _flatten(x, columns)
    if len(leaves) != len(columns):
        if not columns_of(x):
            return x
        raise ValueError(
            f"{name} holds {len(leaves)} frames or arrays, but the training inputs held "
            f"{len(columns)}. Pass them in the same form as in training."
        )
    pairs = zip(leaves, columns, strict=True)
    return jax.tree.unflatten(structure, [_in_order(leaf, names, name) for leaf, names in pairs])


def _in_order(leaf: PyTree, wanted: Names | None, name: str) -> PyTree:
    if wanted is None:
        return leaf
    if isinstance(leaf, list) and (not leaf or holds_records(leaf, (wanted,))):
        by_row = [frames.record_in_order(each, wanted, name) for each in leaf]
        return as_array(by_row, name).reshape(len(leaf), len(wanted))
    is_series = frames.as_series(leaf) is not None
    if is_series and len(wanted) == 1 and not holds_records(leaf, (wanted,)):
        return as_array(leaf, name)[:, None]
    if frames.as_record(leaf) is not None:
        by_column = as_array(frames.record_in_order(leaf, wanted, name), name)
        return by_column[None] if by_column.ndim == 1 else by_column.swapaxes(0, 1)
    return frames.in_order(leaf, wanted, name)


def holds_records(node: PyTree, columns: Columns) -> bool:
    """Whether it, or a list's first entry, holds values or columns, one under a remembered name."""
    if not any(columns):
        return False
    record = frames.as_record(node[0] if isinstance(node, list) and node else node)
    if record is None:
        return False
    known = {each for names in columns for each in names or ()}
    # The whole numbers in a Series' index are more likely to count rows than to name columns.
    keys = map(str, record) if isinstance(record, Mapping) else record.keys()
    return not known.isdisjoint(keys) and not any(_is_table(entry) for _, entry in record.items())


def _is_table(value: PyTree) -> bool:
    is_nested_list = isinstance(value, list) and bool(value) and isinstance(value[0], list)
    return is_nested_list or len(getattr(value, "shape", ())) > 1


def _flatten(tree: Inputs, columns: Columns) -> tuple[list[PyTree], PyTreeDef]:
    """What stands for each array. A mapping that JAX does not know becomes a dict."""

    def is_array(node: PyTree) -> bool:
        return is_list_of_numbers(node) or holds_records(node, columns)

    def plain(node: PyTree) -> PyTree:
        if isinstance(node, Mapping) and not is_array(node):
            return jax.tree.map(plain, dict(node), is_leaf=is_array)
        return node

    return jax.tree.flatten(jax.tree.map(plain, tree, is_leaf=is_array), is_leaf=is_array)

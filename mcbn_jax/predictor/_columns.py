"""Remembering the columns of DataFrames, and lining later ones up by name. It imports no pandas."""

from typing import Any, TypeAlias

import jax

from mcbn_jax._base.types import Inputs
from mcbn_jax._data.rows import _is_list_of_numbers

Names: TypeAlias = tuple[str, ...]
"""The labels of one frame's columns, as strings."""

Columns: TypeAlias = tuple[Names | None, ...]
"""The names for each array of the inputs, in pytree order. None for one that was no frame."""


def names_of(value: Any) -> Names | None:
    return tuple(map(str, value.columns)) if hasattr(value, "columns") else None


def columns_of(x: Inputs) -> Columns:
    return tuple(map(names_of, jax.tree.leaves(x, is_leaf=_is_list_of_numbers)))


def lined_up(x: Inputs, columns: Columns, name: str) -> Inputs:
    """The inputs, with each frame's columns in the remembered order."""
    leaves, structure = jax.tree.flatten(x, is_leaf=_is_list_of_numbers)
    if not any(columns) or not any(map(names_of, leaves)):
        return x
    if len(leaves) != len(columns):
        raise ValueError(
            f"{name} holds {len(leaves)} frames or arrays, but the training inputs held "
            f"{len(columns)}. Pass them in the same form as in training."
        )
    frames = [in_order(leaf, names, name) for leaf, names in zip(leaves, columns, strict=True)]
    return jax.tree.unflatten(structure, frames)


def in_order(frame: Any, wanted: Names | None, name: str) -> Any:
    """The `wanted` columns of a frame, and no others. An array is taken as it comes."""
    if wanted is None or names_of(frame) in (None, wanted):
        return frame
    return frame[_labels(list(frame.columns), wanted, name)]


def values_in_order(series: Any, wanted: Names | None, name: str) -> Any:
    """Like `in_order`, for a Series with a value for each column, such as `frame.std()`."""
    if wanted is None or not hasattr(series, "iloc") or hasattr(series, "columns"):
        return series
    if tuple(map(str, series.index)) == wanted:
        return series
    return series.loc[_labels(list(series.index), wanted, name)]


def _labels(labels: list[object], wanted: Names, name: str) -> list[object]:
    """The labels that spell the `wanted` names, in their order."""
    given = [str(label) for label in labels]
    missing = [each for each in wanted if each not in given]
    if missing:
        raise ValueError(
            f"{name} lacks the columns {missing}. Add or rename them, or pass an array in the "
            f"order {list(wanted)}."
        )
    repeated = sorted({each for each in wanted if given.count(each) > 1 or wanted.count(each) > 1})
    if repeated:
        raise ValueError(
            f"The columns of {name} cannot be lined up by name, since {repeated} stand for several "
            f"columns. Give each its own name, or pass an array in the order {list(wanted)}."
        )
    return [labels[given.index(each)] for each in wanted]

"""Frames of pandas, polars and pyarrow, through narwhals, and lining their columns up by name."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.stable.v2 import dependencies

Names: TypeAlias = tuple[str, ...]
"""The labels of one frame's columns, as strings."""

Columns: TypeAlias = tuple[Names | None, ...]
"""The names for each array of the inputs, in pytree order. None for one that was no frame."""


@dataclass(frozen=True)
class Frame:
    """A table, and the names of its columns. Unlike the table's own, they may repeat."""

    table: nw.DataFrame[Any]
    names: Names


def as_frame(value: Any) -> Frame | None:
    """None for anything that has no columns."""
    if isinstance(value, Frame):
        return value
    if not hasattr(type(value), "columns"):
        return None
    if dependencies.is_pandas_like_dataframe(value) and not value.columns.is_unique:
        numbered = value.set_axis(range(value.shape[1]), axis=1)
        return Frame(nw.from_native(numbered, eager_only=True), _as_names(value.columns))
    if dependencies.is_into_dataframe(value):
        table = nw.from_native(value, eager_only=True)
    elif hasattr(value, "to_struct_array"):  # A record batch of pyarrow.
        table = nw.from_arrow(value, backend="pyarrow")
    else:
        return None
    return Frame(table, _as_names(table.columns))


def as_series(value: Any) -> nw.Series[Any] | None:
    """None for anything but one column."""
    return nw.from_native(value, series_only=True) if dependencies.is_into_series(value) else None


def to_numpy(value: object) -> np.ndarray:
    """`np.asarray`, but a frame's columns meet in their common type, and what is missing is NaN."""
    if (series := as_series(value)) is not None:
        return _column(series)
    frame = as_frame(value)
    if frame is None and hasattr(value, "collect"):
        raise TypeError("it is lazy, so call .collect() first")
    if frame is None:
        return np.asarray(value)
    dtypes = frame.table.schema.dtypes()
    if all(dtype.is_numeric() for dtype in dtypes):
        return frame.table.to_numpy()
    for name, dtype in zip(frame.names, dtypes, strict=True):
        if dtype.is_temporal() or dtype.is_nested():
            raise TypeError(f"its column {name!r} is of type {dtype}")
    return np.stack([_column(frame.table[:, i]) for i in range(len(dtypes))], axis=1)


def _column(series: nw.Series[Any]) -> np.ndarray:
    values = series.to_numpy()
    if values.dtype != object:
        return values
    return np.where(series.is_null().to_numpy(), np.nan, values)


def names_of(value: object) -> Names | None:
    frame = as_frame(value)
    return None if frame is None else frame.names


def in_order(value: Any, wanted: Names | None, name: str) -> Any:
    """The `wanted` columns of a frame, and no others. Anything else is taken as it comes."""
    frame = None if wanted is None else as_frame(value)
    if frame is None or wanted is None or frame.names == wanted:
        return value
    return Frame(frame.table[:, _positions(frame.names, wanted, name)], wanted)


def mask_in_order(where: Any, wanted: Names | None) -> Any:
    """`in_order` for the mask of a frame of targets, unless it names its columns otherwise."""
    has_those_names = where is not None and wanted and set(wanted) <= set(names_of(where) or ())
    return in_order(where, wanted, "where") if has_those_names else where


def as_record(value: Any) -> Mapping[Hashable, Any] | None:
    """The entries of what has one for each column, or None.

    That is a mapping, a named tuple, a structured array, or a Series such as `frame.std()`.
    """
    if isinstance(value, Mapping) or dependencies.is_pandas_like_series(value):
        return value
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    if isinstance(value, np.ndarray | np.void) and value.dtype.names:
        return {field: value[field] for field in value.dtype.names}
    return None


def record_in_order(value: Any, wanted: Names | None, name: str) -> Any:
    """A record's entries for the `wanted` columns, as a list. Anything else stays as it is."""
    record = as_record(value)
    if wanted is None or record is None:
        return value
    entries = [entry for _, entry in record.items()]
    return [entries[position] for position in _positions(_as_names(record.keys()), wanted, name)]


class Categories(NamedTuple):
    """The values that a categorical column may take, and each entry's place among them, or -1."""

    values: Sequence[object]
    codes: np.ndarray

    @property
    def numbers(self) -> np.ndarray | None:
        """The values, if all are numbers, or whole ones spelled out as `read_csv` leaves them."""
        texts = (value for value in self.values if not isinstance(value, Real))
        are_numbers = all(re.fullmatch(r"-?\d+(\.0*)?", str(text)) for text in texts)
        return np.array(self.values, object).astype(float) if are_numbers else None


def as_categories(value: Any) -> Categories | None:
    """None unless it is one categorical column whose type fixes the order of the categories."""
    if (frame := as_frame(value)) is not None and len(frame.names) == 1:
        value = frame.table[:, 0].to_native()
    if hasattr(pandas := getattr(value, "array", value), "categories"):
        return Categories(list(pandas.categories), np.asarray(pandas.codes))
    arrow = value.combine_chunks() if hasattr(value, "combine_chunks") else value
    if hasattr(arrow, "dictionary"):
        return Categories(arrow.dictionary.to_pylist(), np.asarray(arrow.indices.fill_null(-1)))
    series = as_series(value)
    if series is None or not isinstance(series.dtype, nw.Enum):
        return None
    values = list(series.dtype.categories)
    places = {category: place for place, category in enumerate(values)}
    return Categories(values, np.array([places.get(entry, -1) for entry in series.to_list()], int))


def _as_names(labels: Iterable[object]) -> Names:
    return tuple(map(str, labels))


def _positions(given: Sequence[str], wanted: Names, name: str) -> list[int]:
    """Where each of the `wanted` names stands among the `given` ones."""
    if given == wanted:
        return list(range(len(wanted)))
    places = {each: place for place, each in enumerate(given)}
    missing = [each for each in wanted if each not in places]
    if missing:
        raise ValueError(
            f"{name} lacks the columns {missing}. Add or rename them, or pass an array in the "
            f"order {list(wanted)}."
        )
    counts = Counter(given) | Counter(wanted)
    repeated = sorted({each for each in wanted if counts[each] > 1})
    if repeated:
        raise ValueError(
            f"The columns of {name} cannot be lined up by name, since {repeated} stand for several "
            f"columns. Give each its own name, or pass an array in the order {list(wanted)}."
        )
    return [places[each] for each in wanted]

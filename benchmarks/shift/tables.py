"""Rows of tables that list the corruptions, and then the mean of each half and of all."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np

from benchmarks.shift.corruptions import CORRUPTIONS

Scores: TypeAlias = dict[str, float]
"""One figure for each method."""

Row: TypeAlias = dict[str, str]

HALVES = {
    "development half": [name for name, c in CORRUPTIONS.items() if c.is_for_development],
    "held-out half": [name for name, c in CORRUPTIONS.items() if not c.is_for_development],
    "all eight": list(CORRUPTIONS),
}


def mean(scores: Iterable[Scores]) -> Scores:
    listed = list(scores)
    return {method: float(np.mean([each[method] for each in listed])) for method in listed[0]}


def cells(scores: Scores, spec: str) -> Row:
    return {method: format(value, spec) for method, value in scores.items()}


def title(name: str, level: str) -> str:
    """A corruption's name in a table."""
    mark = " (development)" if CORRUPTIONS[name].is_for_development else ""
    return f"{level} {name}{mark}"


def corruption_rows(level: str, scores: Mapping[str, Scores], spec: str) -> list[Row]:
    rows = [{"data": title(name, level)} | cells(scores[name], spec) for name in CORRUPTIONS]
    for half, names in HALVES.items():
        average = mean(scores[name] for name in names)
        rows.append({"data": f"**{level}, {half}**"} | cells(average, spec))
    return rows

"""The result of `compare`, and its table."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np

from mcbn_jax._base import pytrees
from mcbn_jax._base.display import named_tuple, one_line
from mcbn_jax._base.types import AnyArray

_NAMES = ("prediction", "other")
_ORDER = ("nll", "crps", "rmse", "brier", "accuracy")  # `jit` sorts the keys of a dict.
_SHOWN_OUTPUTS = 8


class ScoreComparison(NamedTuple):
    """One score of two predictions. Each field is a scalar for one output, and [D] for several.

    Attributes:
        value: The score of the prediction.
        other: That of the other one.
        difference: `value - other`. Negative favours the prediction, except for accuracy.
        low: The lower end of the difference's interval.
        high: The upper end.
    """

    value: AnyArray
    other: AnyArray
    difference: AnyArray
    low: AnyArray
    high: AnyArray

    def __repr__(self) -> str:
        return named_tuple(self)


class _Table(NamedTuple):
    """Cells of text. The first `num_labels` columns hold labels, and the others numbers."""

    head: list[str]
    rows: list[list[str]]
    num_labels: int
    caption: str


@pytrees.register
@dataclass(frozen=True)
class Comparison:
    """Two predictions' scores on the same rows. `comparison["nll"]` is `comparison.scores["nll"]`.

    Attributes:
        scores: By name: `nll`, `crps` and `rmse`, or for labels `nll`, `brier` and `accuracy`.
        overall: The NLL over all outputs together, in scalars.
        num_rows: How many rows have an element that counts.
        level: The confidence level of each interval.
    """

    scores: dict[str, ScoreComparison]
    overall: ScoreComparison
    num_rows: int = field(metadata={"static": True})
    level: float = field(metadata={"static": True})

    def __getitem__(self, name: str) -> ScoreComparison:
        if name not in self.scores:
            raise KeyError(f"There is no score {name!r}. Choose from {sorted(self.scores)}.")
        return self.scores[name]

    def __repr__(self) -> str:
        return self._text() if self._has_numbers() else one_line(self)

    def _repr_html_(self) -> str | None:
        return self._html() if self._has_numbers() else None

    def _has_numbers(self) -> bool:
        """It has none while it is traced, or where it holds shapes."""
        leaves = jax.tree.leaves(self)
        kinds = jax.Array | np.ndarray | np.number | float
        are_arrays = all(isinstance(leaf, kinds) for leaf in leaves)
        return bool(leaves) and are_arrays and pytrees.is_concrete(leaves)

    def _text(
        self, names: tuple[str, str] = _NAMES, outputs: Sequence[object] | None = None
    ) -> str:
        """An aligned table. `names` labels the two predictions, and `outputs` the outputs."""
        table = self._table(names, outputs)
        lines = [table.head, *table.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]

        def aligned(cells: list[str]) -> str:
            padded = (
                cell.ljust(widths[i]) if i < table.num_labels else cell.rjust(widths[i])
                for i, cell in enumerate(cells)
            )
            return "  ".join(padded)

        return "\n".join([*map(aligned, lines), table.caption])

    def _html(
        self, names: tuple[str, str] = _NAMES, outputs: Sequence[object] | None = None
    ) -> str:
        """The table of `_text`, for a notebook."""
        table = self._table(names, outputs)

        def row(cells: list[str], tag: str) -> str:
            parts = []
            for i, cell in enumerate(cells):
                side = "left" if i < table.num_labels else "right"
                parts.append(f'<{tag} style="text-align: {side}">{html.escape(cell)}</{tag}>')
            return f"<tr>{''.join(parts)}</tr>"

        body = "".join(row(cells, "td") for cells in table.rows)
        return (
            f'<table><caption style="caption-side: bottom">{html.escape(table.caption)}</caption>'
            f"<thead>{row(table.head, 'th')}</thead><tbody>{body}</tbody></table>"
        )

    def _table(self, names: tuple[str, str], outputs: Sequence[object] | None) -> _Table:
        num_outputs = np.size(self["nll"].value)
        labels = [str(label) for label in (range(num_outputs) if outputs is None else outputs)]
        if len(labels) != num_outputs:
            raise ValueError(f"outputs has {len(labels)} names for {num_outputs} output(s).")
        head = ["output", "score", *names, "difference", f"{100 * self.level:g}% interval"]
        rows = [["all", "nll", *_cells(self.overall, 0)]] if num_outputs > 1 else []
        for output, label in enumerate(labels[:_SHOWN_OUTPUTS]):
            for name in sorted(self.scores, key=_ORDER.index):
                rows.append([label, name, *_cells(self[name], output)])
        exception = ", except for accuracy" if "accuracy" in self.scores else ""
        caption = f"On {self.num_rows:,} rows. Lower is better{exception}."
        if num_outputs > _SHOWN_OUTPUTS:
            caption += f" The first {_SHOWN_OUTPUTS} of {num_outputs:,} outputs are shown."
        if num_outputs == 1 and outputs is None:
            return _Table(head[1:], [cells[1:] for cells in rows], 1, caption)
        return _Table(head, rows, 2, caption)


def _cells(score: ScoreComparison, output: int) -> list[str]:
    value, other, difference, low, high = (np.asarray(part).flat[output] for part in score)
    return [f"{value:.4g}", f"{other:.4g}", f"{difference:+.3g}", f"[{low:+.3g}, {high:+.3g}]"]

"""What `fit` chose and whether it helps, in text and in a notebook."""

import html
import textwrap
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np

from mcbn_jax._base import pytrees
from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax.metrics import Comparison
from mcbn_jax.predictor._candidates import Kind
from mcbn_jax.predictor._columns import Names
from mcbn_jax.predictor._findings import CONFIDENCE, Contest, Findings, Note, in_words

_Verdict: TypeAlias = Literal["helps", "no gain", "too few rows to tell"]
_WIDTH = 100
_MOST_NAMED = 8  # Further outputs are counted.


@pytrees.register
@dataclass(frozen=True, repr=False, eq=False)
class FitReport:
    """What `fit` chose, and how it compares with the standard pass. Print it, or show it in a cell.

    Attributes:
        outputs: The names of the outputs, if the targets had any.
    """

    _of_choice: Contest
    _of_rejected: Contest | None
    _findings: Findings
    outputs: Names | None = field(default=None, metadata={"static": True})

    @property
    def choice(self) -> str:
        """`"standard pass"`, `"plain draws"`, `"recentered draws"` or `"conditioned draws"`."""
        return Kind(int(self._findings.chosen)).label

    @property
    def verdict(self) -> _Verdict:
        """`"helps"` if the held-out NLL is lower than the standard pass's over its whole interval.

        Otherwise it is `"no gain"`, or for a small validation set `"too few rows to tell"`.
        """
        if Note.TOO_FEW_ROWS in self._notes:
            return "too few rows to tell"
        return "helps" if self.comparison.overall.high < 0 else "no gain"

    @property
    def comparison(self) -> Comparison:
        """The choice against the standard pass, on the held-out rows and in the targets' units.

        If the choice is the standard pass, every difference is 0.
        """
        return self._compared(self._of_choice)

    @property
    def rejected(self) -> Comparison | None:
        """If the choice is the standard pass, the best of the other candidates against it."""
        return None if self._of_rejected is None else self._compared(self._of_rejected)

    @property
    def num_passes(self) -> int:
        """The passes of the network that each prediction costs."""
        return int(self._findings.num_passes)

    @property
    def tuning_nll(self) -> dict[str, float]:
        """The NLL on the tuning rows of each candidate that was tried, before any thinning."""
        losses = zip(Kind, self._findings.tuning_nll.tolist(), strict=True)
        return {kind.label: nll for kind, nll in losses if np.isfinite(nll)}

    @property
    def coverage(self) -> np.ndarray:
        """The share of held-out targets in their intervals or label sets; by output if several."""
        return np.asarray(self._findings.coverage)

    @property
    def notes(self) -> tuple[str, ...]:
        """Whatever else there is to know about this fit, a sentence or two each."""
        return in_words(self._notes, self._findings)

    @property
    def _notes(self) -> Note:
        return Note(int(self._findings.notes))

    @property
    def _shown(self) -> Comparison:
        """The standard pass beside itself would say nothing."""
        return self.comparison if self.rejected is None else self.rejected

    @property
    def _names(self) -> tuple[str, str]:
        return Kind(int(self._findings.challenger)).label, Kind.STANDARD.label

    def _compared(self, contest: Contest) -> Comparison:
        return Comparison(*contest, int(self._findings.num_rows[2]), CONFIDENCE)

    def _choice_line(self) -> str:
        passes, drawn = self.num_passes, int(self._findings.num_drawn)
        thinned = f", thinned from {drawn:,}" if 1 < passes < drawn else ""
        return f"{self.choice}, at {passes:,} pass{'es' * (passes > 1)} a prediction{thinned}."

    def _verdict_line(self) -> str:
        return " ".join([f"{self.verdict}.", self._reason(), *self._exceptions()])

    def _reason(self) -> str:
        overall, rival = self._shown.overall, self._names[0]
        if self.verdict == "too few rows to tell":
            return f"Pass at least {int(self._findings.rows_needed):,} validation rows."
        if self.verdict == "helps":
            return f"The held-out NLL is {-overall.difference:.3g} below the standard pass's."
        if self.rejected is None:
            return f"The {rival} won the tuning, but the held-out rows do not confirm it."
        if overall.high < 0:
            return (
                f"The {rival} have the lower NLL on the held-out rows, but were not clearly the "
                "better. More validation rows may settle it."
            )
        return "The draws are not clearly better than one calibrated pass."

    def _exceptions(self) -> list[str]:
        """A sentence for each group of outputs that differs from the overall verdict."""
        nll = self.comparison.scores["nll"]
        is_better, is_worse = np.atleast_1d(nll.high) < 0, np.atleast_1d(nll.low) > 0
        if len(is_better) == 1 or self.verdict == "too few rows to tell":
            return []
        if self.verdict == "helps":
            groups = {"There is no clear gain for": ~is_better & ~is_worse}
        else:
            groups = {"It does help for": is_better}
        groups["It is worse for"] = is_worse
        return [f"{words} {self._listed(found)}." for words, found in groups.items() if found.any()]

    def _listed(self, found: np.ndarray) -> str:
        names = [self.outputs[d] if self.outputs else f"output {d}" for d in np.flatnonzero(found)]
        more = len(names) - _MOST_NAMED
        return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")

    def _tuning_heading(self) -> str:
        return f"NLL on the {int(self._findings.num_rows[0]):,} tuning rows; lower is better"

    def _tuning_rows(self) -> list[tuple[str, str, str]]:
        """Each candidate's name, its NLL, and any remark."""
        losses = self.tuning_nll
        if 1 < self.num_passes < self._findings.num_drawn:
            losses[f"{self.choice}, thinned"] = float(self._findings.challenger_nll)
        charge = Kind.CONDITIONED.charge(int(self._findings.num_rows[0]))
        remarks = {Kind.CONDITIONED.label: f" + {charge:.4f} for fitting more to these rows"}
        return [(name, f"{nll:.4f}", remarks.get(name, "")) for name, nll in losses.items()]

    def _held_out_heading(self) -> str:
        heading = "Scores on the held-out rows"
        return heading if self.rejected is None else f"{heading}, with the best rejected candidate"

    def _coverage_line(self) -> str:
        kind = "intervals" if "rmse" in self.comparison.scores else "label sets"
        known = self.coverage[np.isfinite(self.coverage)]
        low, high = f"{known.min():.1%}", f"{known.max():.1%}"
        found = low if low == high else f"from {low} to {high}, by output,"
        level, num_rows = float(self._findings.level), int(self._findings.num_rows[1])
        return (
            f"The {100 * level:.4g}% conformal {kind}, set on {num_rows:,} other rows, cover "
            f"{found} of the held-out targets."
        )

    def __repr__(self) -> str:
        if not is_concrete(self):
            return "FitReport(traced)"
        rows = self._tuning_rows()
        left, right, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
        table = self._shown._text(names=self._names, outputs=self.outputs)
        lines = [
            _wrapped("Choice:  ", self._choice_line()),
            _wrapped("Verdict: ", self._verdict_line()),
            "",
            self._tuning_heading(),
            *(f"  {name:{left}}  {nll:>{right}}{remark}" for name, nll, remark in rows),
            "",
            self._held_out_heading(),
            textwrap.indent(table, "  "),
            "",
            _wrapped("", self._coverage_line()),
            *(_wrapped("Note: ", note) for note in self.notes),
        ]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        rows = (
            "<tr><th>{}</th><td>{}</td><td>{}</td></tr>".format(*row) for row in self._tuning_rows()
        )
        parts = [
            _paragraph("Choice: ", self._choice_line()),
            _paragraph("Verdict: ", self._verdict_line()),
            _paragraph("", self._tuning_heading()),
            f"<table>{''.join(rows)}</table>",
            _paragraph("", self._held_out_heading()),
            self._shown._html(names=self._names, outputs=self.outputs),
            _paragraph("", self._coverage_line()),
            *(_paragraph("Note: ", note) for note in self.notes),
        ]
        return f"<div>{''.join(parts)}</div>"


def _wrapped(label: str, text: str) -> str:
    indent = " " * len(label)
    return textwrap.fill(
        text, _WIDTH, initial_indent=label, subsequent_indent=indent, break_on_hyphens=False
    )


def _paragraph(label: str, text: str) -> str:
    bold = f"<b>{label}</b>" if label else ""
    return f"<p>{bold}{html.escape(text)}</p>"

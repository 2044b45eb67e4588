"""What `fit` chose and whether it helps: as arrays, in text and in a notebook."""

import enum
import html
import textwrap
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, Int

from mcbn_jax._base import pytrees
from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import AnyArray
from mcbn_jax._data.frames import Names
from mcbn_jax._fitting import outliers
from mcbn_jax.calibration._cross_fit import FEW_MISSES
from mcbn_jax.calibration._folds import CONFIDENCE
from mcbn_jax.metrics import Comparison, ScoreComparison


class Kind(enum.IntEnum):
    """The ways to predict. Saved files hold these numbers."""

    STANDARD = 0
    PLAIN = 1
    RECENTERED = 2
    CONDITIONED = 3
    STANDARD_WITH_NEIGHBORS = 4
    PLAIN_WITH_NEIGHBORS = 5
    RECENTERED_WITH_NEIGHBORS = 6
    CONDITIONED_WITH_NEIGHBORS = 7
    LINEARIZED_PLAIN = 8
    LINEARIZED_RECENTERED = 9
    LINEARIZED_CONDITIONED = 10
    LINEARIZED_PLAIN_WITH_NEIGHBORS = 11
    LINEARIZED_RECENTERED_WITH_NEIGHBORS = 12
    LINEARIZED_CONDITIONED_WITH_NEIGHBORS = 13

    @property
    def base(self) -> "Kind":
        """The same without neighbors."""
        return Kind[self.name.removesuffix("_WITH_NEIGHBORS")]

    @property
    def draws(self) -> "Kind":
        """The same without neighbors, and not linearized."""
        return Kind[self.base.name.removeprefix("LINEARIZED_")]

    @property
    def is_linearized(self) -> bool:
        return self.base is not self.draws

    @property
    def label(self) -> str:
        if self is not self.base:
            return f"{self.base.label} with neighbors"
        words = self.name.lower().replace("_", " ")
        return "standard pass" if self is Kind.STANDARD else f"{words} draws"


class Note(enum.IntFlag):
    """What a report may remark on. Saved files hold these numbers."""

    TOO_FEW_ROWS = 1
    INFINITE_THRESHOLD = 2
    NO_RUNNING_STATS = 4
    DRAWS_DISAGREE = 8
    SHORT_LOADER = 16
    Y_TRAIN_UNUSED = 32
    NOT_CONDITIONED = 64
    FEW_MISSES = 128
    LOST_ACCURACY = 256
    OVERRULED = 512  # Only in files of version 2.
    RARE_OUTPUT = 1024
    REPEATED_ROWS = 2048
    TRAINING_ROWS = 4096
    RARE_CLASS = 8192
    ASKED_FOR = 16384
    UNPROVEN = 32768
    HOLDS_ROWS = 65536
    NO_NEIGHBORS = 131072
    LOADER_ORDER = 262144
    PER_CLASS = 524288
    STALE = 1048576
    RECALIBRATED = 2097152
    ADAPTED = 4194304  # Before the report was made.
    JOINT = 8388608


class Contest(NamedTuple):
    """The arrays of a `Comparison`. Its number of rows is static, and so would recompile."""

    scores: dict[str, ScoreComparison]
    overall: ScoreComparison


class ByClass(NamedTuple):
    """How many labels each class had and how many were covered, and the share of empty sets."""

    labels: Int[AnyArray, "*classes"]
    covered: Int[AnyArray, "*classes"]
    empty: Float[AnyArray, ""]


class Findings(NamedTuple):
    """All of a report but its comparisons.

    In a file of version 2, `num_rows` counts the rows that tuned, set the threshold and were
    scored, and `tuning_nll` is from before thinning. Now the same rows serve all three.

    Attributes:
        chosen: The `Kind` of the predictor.
        challenger: The `Kind` of the best candidate other than the standard pass.
        num_passes: The passes that a prediction costs.
        num_drawn: The draws before thinning.
        tuning_nll: For each `Kind`. It is infinite for one that was not tried.
        challenger_nll: The challenger's, after any thinning.
        num_rows: The validation rows.
        rows_needed: About how many validation rows give a finite threshold and a verdict.
        level: The coverage wanted.
        coverage: That found on unseen rows: a scalar, or one for each output.
        notes: The sum of its `Note`s.
        outliers: The numbers of the first few in `x_val` and in `x_train`, and after them -1.
        by_class: For a classifier, unless its file is of version 2.
    """

    chosen: Int[AnyArray, ""]
    challenger: Int[AnyArray, ""]
    num_passes: Int[AnyArray, ""]
    num_drawn: Int[AnyArray, ""]
    tuning_nll: Float[AnyArray, " _"]
    challenger_nll: Float[AnyArray, ""]
    num_rows: Int[AnyArray, " _"]
    rows_needed: Int[AnyArray, ""]
    level: Float[AnyArray, ""]
    coverage: Float[AnyArray, "..."]
    notes: Int[AnyArray, ""]
    outliers: Int[AnyArray, "2 _"] = np.full((2, outliers.MOST_NAMED + 1), -1, np.int32)
    by_class: ByClass | None = None


_WORDS = {
    Note.HOLDS_ROWS: (
        "The predictor and its file hold features and targets of training rows, and may reveal "
        "those rows. Guard them as you do the data."
    ),
    Note.LOADER_ORDER: (
        "x_train was a loader, so the indices of `nearest` count the rows of one of its epochs. If "
        "it shuffles, they name no row of your data set. Fit from arrays to look rows up."
    ),
    Note.NO_NEIGHBORS: (
        "Neighbors were tried and not taken, so no training row was kept. To judge them, a "
        "classifier needs ten misclassified validation labels."
    ),
    Note.TOO_FEW_ROWS: (
        "The validation set is too small to tell whether anything helps: it has {rows:,} rows, "
        "and needs at least {needed:,}."
    ),
    Note.INFINITE_THRESHOLD: (
        "The validation set is too small for level={level:g}, so a conformal threshold is infinite "
        "and rules nothing out. It has {rows:,} rows, and needs about {needed:,}. Pass more, or "
        "lower level. With per_class=True, the rarest class is the one that needs more."
    ),
    Note.NO_RUNNING_STATS: (
        "The network has no running statistics, so the standard pass here is one pass under the "
        "average of the draws."
    ),
    Note.DRAWS_DISAGREE: (
        "The draws disagree with the model's running statistics, so x_train may be sorted, or "
        "unlike the data that the model trained on. Recentered draws allow for other data."
    ),
    Note.SHORT_LOADER: (
        "The loader ran out after {drawn:,} full batches. For more draws, chain several shuffled "
        "epochs."
    ),
    Note.Y_TRAIN_UNUSED: "y_train was not used, since a classifier needs it only for neighbors.",
    Note.NOT_CONDITIONED: "Conditioning on y_train was tried, and gained nothing for any output.",
    Note.FEW_MISSES: FEW_MISSES,
    Note.LOST_ACCURACY: "Candidates that clearly lost accuracy were ruled out.",
    Note.OVERRULED: (
        "The tuning rows favoured the draws, but the held-out rows show them to be clearly worse, "
        "so the standard pass was kept."
    ),
    Note.RARE_OUTPUT: (
        "Some output has a target in only a few rows, so its own scores and intervals are not "
        "to be relied on."
    ),
    Note.REPEATED_ROWS: (
        "Many validation rows are copies of each other, so the report's intervals are too narrow, "
        "and the coverage is less sure than it seems. Pass each row once."
    ),
    Note.TRAINING_ROWS: (
        "Many rows of x_val are also in x_train, so the scores and the coverage may be worse on "
        "new rows. Leave them out of x_val."
    ),
    Note.RARE_CLASS: (
        "Some class is rare in y_val, so the scores say little of it. Coverage is an average over "
        "all labels, and the label sets may nearly always leave that class out. per_class=True "
        "covers each."
    ),
}
STALE = (
    "This predictor has adapted since it was calibrated, so its threshold, its likelihood and its "
    "report are of the old data. Call `recalibrate(key, x, y)` on labelled new rows."
)


def in_words(notes: Note, findings: Findings) -> tuple[str, ...]:
    numbers = {
        "rows": sum(findings.num_rows.tolist()),
        "needed": int(findings.rows_needed),
        "level": float(findings.level),
        "drawn": int(findings.num_drawn),
    }
    return tuple(words.format(**numbers) for note, words in _WORDS.items() if note in notes)


def _outliers_in_words(findings: Findings) -> tuple[str, ...]:
    found = zip(np.asarray(findings.outliers), ("x_val", "x_train"), strict=True)
    return tuple(
        outliers.in_words(rows[rows >= 0].tolist(), name) for rows, name in found if rows[0] >= 0
    )


_Verdict: TypeAlias = Literal["helps", "no gain", "too few rows to tell"]
_TEXT_WIDTH = 100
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
        """`"standard pass"`, `"plain draws"`, `"recentered draws"` or `"conditioned draws"`.

        Draws may begin with `"linearized "`, and any of them may end in `" with neighbors"`.
        """
        return Kind(int(self._findings.chosen)).label

    @property
    def verdict(self) -> _Verdict:
        """`"helps"` if the NLL on unseen rows is below the standard pass's over its whole interval.

        It is `"too few rows to tell"` if `fit` took what usually wins, without such proof, or had
        under 20 rows. Otherwise it is `"no gain"`.
        """
        if self._notes & (Note.TOO_FEW_ROWS | Note.UNPROVEN):
            return "too few rows to tell"
        return "helps" if self.comparison.overall.high < 0 else "no gain"

    @property
    def comparison(self) -> Comparison:
        """The choice against the standard pass, on unseen rows and in the targets' units.

        If the choice is the standard pass, every difference is 0.
        """
        return self._compared(self._of_choice)

    @property
    def rejected(self) -> Comparison | None:
        """If the choice is the standard pass, the best other candidate, if any, against it."""
        return None if self._of_rejected is None else self._compared(self._of_rejected)

    @property
    def num_passes(self) -> int:
        """The passes of the network that each prediction costs. A backward one counts as two."""
        return int(self._findings.num_passes)

    @property
    def tuning_nll(self) -> dict[str, float]:
        """The NLL of each candidate that was tried, by which the choice was made."""
        if Note.ADAPTED in self._notes:
            (adapted, standard), overall = self._names, self.comparison.overall
            return {standard: float(overall.other), adapted: float(self._findings.challenger_nll)}
        losses = enumerate(self._findings.tuning_nll.tolist())
        return {Kind(kind).label: nll for kind, nll in losses if np.isfinite(nll)}

    @property
    def coverage(self) -> np.ndarray:
        """The share of unseen targets in their intervals or label sets; by output if several.

        After `joint=True` it is the share of the rows that are covered whole.
        """
        return np.asarray(self._findings.coverage)

    @property
    def class_coverage(self) -> np.ndarray | None:
        """`coverage` by class: [C], or [D, 2] for binary outputs. NaN for a class without labels.

        It is None for a regression.
        """
        if (by_class := self._findings.by_class) is None:
            return None
        labels = np.asarray(by_class.labels)
        return np.asarray(by_class.covered) / np.where(labels, labels, np.nan)

    @property
    def empty_share(self) -> float | None:
        """The share of unseen label sets that hold no label. It is None for a regression."""
        return self._findings.by_class and float(self._findings.by_class.empty)

    @property
    def notes(self) -> tuple[str, ...]:
        """Whatever else there is to know about this fit, a sentence or two each."""
        stale = (STALE,) if Note.STALE in self._notes else ()
        return stale + _outliers_in_words(self._findings) + in_words(self._notes, self._findings)

    @property
    def _notes(self) -> Note:
        return Note(int(self._findings.notes))

    def _noting(self, note: Note) -> "FitReport":
        notes = np.asarray(self._notes | note, np.int32)
        return replace(self, _findings=self._findings._replace(notes=notes))

    @property
    def _shown(self) -> Comparison:
        """The standard pass beside itself would say nothing."""
        return self.comparison if self.rejected is None else self.rejected

    @property
    def _names(self) -> tuple[str, str]:
        adapted = "adapted " if Note.ADAPTED in self._notes else ""
        return adapted + Kind(int(self._findings.challenger)).label, Kind.STANDARD.label

    def _compared(self, contest: Contest) -> Comparison:
        return Comparison(*contest, int(self._findings.num_rows[-1]), CONFIDENCE)

    def _choice_line(self) -> str:
        passes, drawn = self.num_passes, int(self._findings.num_drawn)
        is_thinned = 1 < passes < drawn and not Kind(int(self._findings.chosen)).is_linearized
        thinned = f", thinned from {drawn:,}" if is_thinned else ""
        asked = ", as `method` asked" if Note.ASKED_FOR in self._notes else ""
        if Note.RECALIBRATED in self._notes:
            asked = (
                ", adapted and recalibrated" if Note.ADAPTED in self._notes else ", recalibrated"
            )
        cost = f"{passes:,} pass{'es' * (passes > 1)} a prediction{thinned}"
        return f"{self.choice}{asked}, at {cost}."

    def _verdict_line(self) -> str:
        stale = "stale, see the note. It was: " if Note.STALE in self._notes else ""
        return " ".join([f"{stale}{self.verdict}.", self._reason(), *self._exceptions()])

    def _reason(self) -> str:
        overall, rival = self._shown.overall, self._names[0]
        if Note.TOO_FEW_ROWS in self._notes:
            return f"Pass at least {int(self._findings.rows_needed):,} validation rows."
        if Note.UNPROVEN in self._notes:
            return "The choice usually wins, and these rows leave room for a large gain."
        if self.verdict == "helps":
            return f"On unseen rows the NLL is {-overall.difference:.3g} below the standard pass's."
        if rival == Kind.STANDARD.label:
            return "Nothing else was tried."
        if overall.high < 0:
            return f"The gain of the {rival} was not enough to displace the standard pass."
        if overall.low > 0:
            return f"The unseen rows show a clear loss from the {rival}."
        return f"The unseen rows show no clear gain from the {rival}."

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
        return f"NLL on {int(self._findings.num_rows[0]):,} validation rows; lower is better"

    def _tuning_rows(self) -> dict[str, str]:
        losses, challenger_nll = self.tuning_nll, float(self._findings.challenger_nll)
        if np.isfinite(challenger_nll) and challenger_nll not in losses.values():  # Of version 2.
            losses[f"{self._names[0]}, thinned"] = challenger_nll
        return {name: f"{nll:.4f}" for name, nll in losses.items()}

    def _unseen_heading(self) -> str:
        heading = "Scores of rows that the calibration had not seen"
        return heading if self.rejected is None else f"{heading}, with the best rejected candidate"

    def _coverage_line(self) -> str:
        kind = "intervals" if "rmse" in self.comparison.scores else "label sets"
        known = self.coverage[np.isfinite(self.coverage)]
        low, high = f"{known.min():.1%}", f"{known.max():.1%}"
        found = low if low == high else f"from {low} to {high}, by output,"
        level = 100 * float(self._findings.level)
        each = " for each class" if Note.PER_CLASS in self._notes else ""
        covered = "rows, in all their known targets" if Note.JOINT in self._notes else "targets"
        line = f"The {level:.4g}% conformal {kind}{each} cover {found} of the unseen {covered}."
        return " ".join([line, *self._worst_class()])

    def _worst_class(self) -> list[str]:
        shares, by_class = self.class_coverage, self._findings.by_class
        if shares is None or by_class is None:
            return []
        place = np.unravel_index(np.nanargmin(shares), shares.shape)
        *output, label = place
        names = (self.outputs[d] if self.outputs else f"output {d}" for d in output)
        name = " of ".join([f"class {label}", *names])
        count = np.asarray(by_class.labels)[place]
        return [
            f"The worst is {name}, with {shares[place]:.1%} of its {count:,} labels.",
            f"{self.empty_share:.1%} of the sets are empty.",
        ]

    def __repr__(self) -> str:
        if not is_concrete(self):
            return "FitReport(traced)"
        rows = self._tuning_rows()
        left, right = (max(map(len, column)) for column in (rows, rows.values()))
        table = self._shown._text(names=self._names, outputs=self.outputs)
        lines = [
            _wrapped("Choice:  ", self._choice_line()),
            _wrapped("Verdict: ", self._verdict_line()),
            "",
            self._tuning_heading(),
            *(f"  {name:{left}}  {nll:>{right}}" for name, nll in rows.items()),
            "",
            self._unseen_heading(),
            textwrap.indent(table, "  "),
            "",
            _wrapped("", self._coverage_line()),
            *(_wrapped("Note: ", note) for note in self.notes),
        ]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        rows = ("<tr><th>{}</th><td>{}</td></tr>".format(*r) for r in self._tuning_rows().items())
        parts = [
            _paragraph("Choice: ", self._choice_line()),
            _paragraph("Verdict: ", self._verdict_line()),
            _paragraph("", self._tuning_heading()),
            f"<table>{''.join(rows)}</table>",
            _paragraph("", self._unseen_heading()),
            self._shown._html(names=self._names, outputs=self.outputs),
            _paragraph("", self._coverage_line()),
            *(_paragraph("Note: ", note) for note in self.notes),
        ]
        return f"<div>{''.join(parts)}</div>"


def _wrapped(label: str, text: str) -> str:
    indent = " " * len(label)
    return textwrap.fill(
        text, _TEXT_WIDTH, initial_indent=label, subsequent_indent=indent, break_on_hyphens=False
    )


def _paragraph(label: str, text: str) -> str:
    bold = f"<b>{label}</b>" if label else ""
    return f"<p>{bold}{html.escape(text)}</p>"

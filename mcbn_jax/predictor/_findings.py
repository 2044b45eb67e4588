"""What a fit found, as arrays. So a report is a pytree, and another report never recompiles."""

import enum
from typing import NamedTuple

from jaxtyping import Float, Int

from mcbn_jax._base.types import AnyArray
from mcbn_jax.metrics import ScoreComparison

CONFIDENCE = 0.95  # Of the intervals in a report.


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
    OVERRULED = 512
    RARE_OUTPUT = 1024


class Contest(NamedTuple):
    """The arrays of a `Comparison`. Its number of rows is static, and so would recompile."""

    scores: dict[str, ScoreComparison]
    overall: ScoreComparison


class Findings(NamedTuple):
    """All of a report but its comparisons.

    Attributes:
        chosen: The `Kind` of the predictor.
        challenger: The `Kind` of the best candidate other than the standard pass.
        num_passes: The predictor's draws.
        num_drawn: The draws before thinning.
        tuning_nll: For each `Kind`, before thinning. It is infinite for one that was not tried.
        challenger_nll: The challenger's, after any thinning.
        num_rows: The rows of each part of the `Split`.
        rows_needed: About how many validation rows give a finite threshold and a verdict.
        level: The coverage wanted.
        coverage: That found on the held-out rows: a scalar, or one for each output.
        notes: The sum of its `Note`s.
    """

    chosen: Int[AnyArray, ""]
    challenger: Int[AnyArray, ""]
    num_passes: Int[AnyArray, ""]
    num_drawn: Int[AnyArray, ""]
    tuning_nll: Float[AnyArray, " 4"]
    challenger_nll: Float[AnyArray, ""]
    num_rows: Int[AnyArray, " 3"]
    rows_needed: Int[AnyArray, ""]
    level: Float[AnyArray, ""]
    coverage: Float[AnyArray, "..."]
    notes: Int[AnyArray, ""]

    def check(self) -> None:
        """Refuses arrays from a file that do not have the shapes above, or hold no numbers."""
        shapes = {"tuning_nll": (4,), "num_rows": (3,), "coverage": self.coverage.shape}
        for name, array in self._asdict().items():
            if array.shape != shapes.get(name, ()) or array.dtype.kind not in "if":
                raise ValueError(f"its report's {name} has the wrong shape or type")


_WORDS = {
    Note.TOO_FEW_ROWS: (
        "The validation set is too small to tell whether the draws help: it has {rows:,} rows, "
        "and needs at least {needed:,}."
    ),
    Note.INFINITE_THRESHOLD: (
        "The validation set is too small for level={level:g}, so a conformal threshold is infinite "
        "and rules nothing out. It has {rows:,} rows, and needs about {needed:,}. Pass more, or "
        "lower level."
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
    Note.Y_TRAIN_UNUSED: "y_train was not used, since conditioning is for regression.",
    Note.NOT_CONDITIONED: "Conditioning on y_train was tried, and gained nothing for any output.",
    Note.FEW_MISSES: (
        "Hardly any tuning label is misclassified, so they cannot show how sure the model may be. "
        "The temperature was kept from falling as far as they suggest."
    ),
    Note.LOST_ACCURACY: "Draws that clearly lost accuracy on the tuning rows were ruled out.",
    Note.OVERRULED: (
        "The tuning rows favoured the draws, but the held-out rows show them to be clearly worse, "
        "so the standard pass was kept."
    ),
    Note.RARE_OUTPUT: (
        "Some output has a target in only a few held-out rows, so its own scores and intervals are "
        "not to be relied on."
    ),
}


def in_words(notes: Note, findings: Findings) -> tuple[str, ...]:
    numbers = {
        "rows": sum(findings.num_rows.tolist()),
        "needed": int(findings.rows_needed),
        "level": float(findings.level),
        "drawn": int(findings.num_drawn),
    }
    return tuple(words.format(**numbers) for note, words in _WORDS.items() if note in notes)

"""Predicting each validation row by a fit that did not see it, and judging by such predictions."""

import enum
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import jax
import numpy as np
from jaxtyping import Bool, Int

from mcbn_jax import metrics
from mcbn_jax._base.pytrees import take_rows
from mcbn_jax._base.warn import collecting
from mcbn_jax._data.chunks import joined
from mcbn_jax._data.targets import targets_per_output
from mcbn_jax.calibration._labelled import Rows
from mcbn_jax.predictions import Prediction

NUM_FOLDS = 5
CONFIDENCE = 0.95
# In nats for each target. An interval that reaches this far leaves room for a gain that matters.
_LARGE_GAIN = 0.03
# A smaller gain is not worth any cost, however sure: in nats, and as a share of a classifier's NLL.
_LEAST_GAIN = 0.005
_LEAST_SHARE = 0.01
# In nats. Draws pay most on a rare row that one pass is far too sure of, which few rows may lack.
_UNSEEN_ROW = 5

Fold: TypeAlias = Int[np.ndarray, " n"]
"""The numbers of its rows."""
_Fitted = TypeVar("_Fitted")
_Result = TypeVar("_Result")


def folds_of(num_rows: int, count: int = NUM_FOLDS) -> list[Fold]:
    """The rows are dealt like cards."""
    return [np.arange(first, num_rows, count) for first in range(min(count, num_rows))]


def without(mask: Bool[np.ndarray, "N ..."], fold: Fold) -> Bool[np.ndarray, "N ..."]:
    kept = mask.copy()
    kept[fold] = False
    return kept


def check_spread(
    mask: Bool[np.ndarray, "N ..."], *, by_output: bool, count: int = NUM_FOLDS
) -> None:
    """Refuses targets that some fit would be left without."""
    mask = mask if by_output else mask[..., None]
    folds = folds_of(len(mask), count)
    fewest = np.min([targets_per_output(without(mask, fold)) for fold in folds], 0)
    if not fewest.all():
        raise ValueError(
            f"The validation rows leave output {fewest.argmin()} no target, or too few to fit on "
            "some rows and predict the others. Pass more rows with a target for it."
        )


def unseen(
    predict: Callable[[_Fitted, Fold], _Result], fits: Sequence[_Fitted], folds: list[Fold]
) -> _Result:
    """All rows in their order, each predicted by the fit that its fold was left out of."""
    with collecting():  # The fit on all rows warns for them.
        parts = [jax.device_get(predict(*pair)) for pair in zip(fits, folds, strict=True)]
    order = np.argsort(np.concatenate(folds))
    return take_rows(joined(parts, len(order)), order)


def compare(prediction: Prediction, other: Prediction, rows: Rows) -> metrics.Comparison:
    with collecting():  # Of few rows and of outliers, which the fits report themselves.
        return metrics.compare(prediction, other, rows.y, where=rows.mask, level=CONFIDENCE)


class Presumption(enum.Enum):
    """How a method does on average. Without proof, it is taken up to this difference in NLL."""

    WINS = np.inf
    OFTEN_WINS = -_LEAST_GAIN
    TIES = -np.inf


def loses_accuracy(comparison: metrics.Comparison) -> bool:
    return "accuracy" in comparison.scores and bool(np.nanmean(comparison["accuracy"].high) < 0)


def is_worthwhile(comparison: metrics.Comparison, presumption: Presumption) -> bool:
    """Whether to pay for the first prediction: by a sure gain, or by a likely and large one."""
    nll = comparison.overall
    if loses_accuracy(comparison):
        return False
    if nll.high < 0:
        is_classifier = "accuracy" in comparison.scores
        return bool(-nll.difference > (_LEAST_SHARE * nll.other if is_classifier else _LEAST_GAIN))
    unseen_gain = _UNSEEN_ROW / comparison.num_rows if presumption is Presumption.WINS else 0
    return bool(unseen_gain - nll.low > _LARGE_GAIN and nll.difference < presumption.value)

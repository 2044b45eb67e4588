"""Fitting a correction on the validation rows, and keeping it where it gains on unseen ones."""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool

from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import length, take_rows
from mcbn_jax._base.types import AnyArray
from mcbn_jax._math.densities import hits
from mcbn_jax.calibration._folds import (
    Fold,
    Presumption,
    compare,
    folds_of,
    is_worthwhile,
    unseen,
    without,
)
from mcbn_jax.calibration._labelled import Rows
from mcbn_jax.neighbors._lessons import Lessons, Near, Reach
from mcbn_jax.neighbors._space import Found
from mcbn_jax.predictions import ClassificationPrediction, Prediction

_BANDWIDTHS = (0.05, 0.15, 0.4, 1.0)
_FEWEST_MISSES = 10  # Only missed labels can show that a correction is too sure.
_MOST_LOGITS = 2**21  # More would not move three coefficients.


class Setting(NamedTuple):
    reach: Reach
    coefficients: np.ndarray


class Tuned(NamedTuple):
    """The setting from all rows, where it applies, and each row as corrected without its fold."""

    setting: Setting
    is_corrected: Bool[np.ndarray, "..."]
    prediction: Prediction


def tune(lessons: Lessons, found: Found, base: Prediction, rows: Rows, num_classes: int) -> Tuned:
    """`base` is the prediction of the validation `rows`, and `found` are their neighbors."""
    folds, mask = folds_of(length(rows)), _some_targets(rows, num_classes)
    reaches = [Reach.of(take_rows(found, rows.has_target), each) for each in _BANDWIDTHS]
    nears = [jax.device_get(_near(lessons, found, reach, num_classes)) for reach in reaches]

    def best_on(mask: np.ndarray) -> Setting:
        fits = [lessons.fit(base, near, rows._replace(mask=mask)) for near in nears]
        best = np.argmin([fit.loss for fit in fits])
        return Setting(reaches[best], fits[best].coefficients)

    setting, others = best_on(mask), [best_on(without(mask, fold)) for fold in folds]

    def cross_fitted(gates: list[np.ndarray]) -> Prediction:
        def predict(pair: tuple[Setting, np.ndarray], fold: Fold) -> Prediction:
            corrected = _corrected(lessons, found, base, num_classes, *pair)
            return take_rows(jax.device_get(corrected), fold)

        return unseen(predict, list(zip(others, gates, strict=True)), folds)

    everywhere = cross_fitted([np.ones(setting.coefficients.shape[:-1], bool)] * len(folds))
    is_corrected = _gains(everywhere, base, rows)
    gates = [is_corrected] * len(folds)
    if is_corrected.size > 1:  # Picking the outputs is a fit too. Among many, some gain by chance.
        gates = [_gains(everywhere, base, rows._replace(mask=without(rows.mask, f))) for f in folds]
    return Tuned(setting, is_corrected, cross_fitted(gates))


def _some_targets(rows: Rows, num_classes: int) -> Bool[np.ndarray, "N ..."]:
    """The mask, thinned at random for a classifier with very many labels or classes."""
    share = _MOST_LOGITS / max(rows.mask.sum() * num_classes, 1)
    return rows.mask & (np.random.default_rng(0).random(rows.mask.shape) < share)


def _gains(corrected: Prediction, base: Prediction, rows: Rows) -> Bool[np.ndarray, "..."]:
    """For a classifier as a whole, and for each output of a regression."""
    comparison = compare(corrected, base, rows)
    if isinstance(base, ClassificationPrediction):
        misses = (hits(base._by_class, rows.y.astype(np.intp)) != 1)[rows.mask].sum()
        gains = is_worthwhile(comparison, Presumption.OFTEN_WINS)
        return np.asarray(gains and misses >= _FEWEST_MISSES)
    nll = jax.tree.map(np.atleast_1d, comparison["nll"])
    by_output = (replace(comparison, overall=take_rows(nll, d)) for d in range(length(nll)))
    return np.array([is_worthwhile(each, Presumption.OFTEN_WINS) for each in by_output])


@jit(3)
def _near(lessons: Lessons, found: Found, reach: Reach, num_classes: int) -> Near:
    return lessons.near(found, reach, num_classes)


@jit(3)
def _corrected(
    lessons: Lessons,
    found: Found,
    base: Prediction,
    num_classes: int,
    setting: Setting,
    is_applied: AnyArray,
) -> Prediction:
    near = lessons.near(found, setting.reach, num_classes)
    return lessons.corrected(base, near, setting.coefficients, is_applied)

"""What a predictor makes of the network's prediction, inside the program that computes it."""

from typing import NamedTuple

from jax.tree_util import Partial

from mcbn_jax import conformal
from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import AnyArray, PyTree
from mcbn_jax.kernel._predict import Launched
from mcbn_jax.predictions import (
    ClassificationPrediction,
    Prediction,
    RegressionPrediction,
    _Rescaled,
)
from mcbn_jax.predictor._units import Units


class Answer(NamedTuple):
    """One program gives both, so that `predict` and `interval` compile the network only once.

    Attributes:
        prediction: In the targets' units.
        covering: The conformal intervals of a regression, or the label sets of a classifier.
    """

    prediction: Prediction
    covering: PyTree


class _Derived(NamedTuple):
    """`rescaled` is None if the prediction is in the targets' units already."""

    rescaled: _Rescaled | None
    covering: PyTree


def derivation(units: Units | None, threshold: AnyArray) -> Partial:
    """The `derive` of `predict_padded`."""
    is_in_units = units is None or (is_concrete(units) and units.is_identity)
    return Partial(_derive, None if is_in_units else units, threshold)


def _derive(units: Units | None, threshold: AnyArray, prediction: Prediction) -> _Derived:
    if isinstance(prediction, ClassificationPrediction):
        return _Derived(None, conformal.label_sets(prediction, threshold))
    if units is None:
        return _Derived(None, conformal.interval(prediction, threshold))
    rescaled = prediction._rescaled(units.scale, units.offset)
    return _Derived(rescaled, conformal.interval(rescaled.prediction, threshold))


def answer_of(launched: Launched, units: Units | None, *, checks_values: bool) -> Answer:
    derived: _Derived = launched.derived
    if units is None or derived.rescaled is None:
        return Answer(launched.prediction, derived.covering)
    if checks_values:
        assert isinstance(launched.prediction, RegressionPrediction)
        launched.prediction._check_rescaled(derived.rescaled, units.scale, units.offset)
    return Answer(derived.rescaled.prediction, derived.covering)

"""Each row is predicted by a fit that did not see it, and the rule that judges by such rows."""

import jax
import numpy as np
import pytest

import mcbn_jax as mcbn
from mcbn_jax import calibration
from mcbn_jax.calibration._folds import Presumption, is_worthwhile
from mcbn_jax.metrics import Comparison, ScoreComparison
from tests.helpers import KEY, close, draw
from tests.predictor.tiny import LABELS, NET, PARAMS, X_TRAIN, X_VAL, Y_VAL, truth, wavy

MODEL = NET, PARAMS, mcbn.sample_stats(KEY, NET, PARAMS, X_TRAIN, batch_size=16, num_samples=16)
FOLD, OTHERS = np.arange(400) % 5 == 2, np.arange(400) % 5 != 2
EXAMPLES = {"x_train": X_TRAIN, "y_train": 1.3 * wavy(X_TRAIN, 8)}


@pytest.mark.parametrize(
    ("kind", "y", "keywords"),
    [
        (mcbn.Gaussian, Y_VAL, {}),
        (mcbn.Gaussian, 1.3 * wavy(X_VAL), EXAMPLES),
        (mcbn.Categorical, LABELS, {}),
    ],
    ids=["variances", "conditioned", "temperature"],
)
def test_a_fold_is_predicted_by_the_fit_on_the_other_rows(kind, y, keywords):
    found = calibration.cross_fit(*MODEL, X_VAL, y, kind, **keywords)
    without = calibration.cross_fit(*MODEL, X_VAL, y, kind, where=OTHERS, **keywords).likelihood
    close(draw(found.prediction, FOLD), mcbn.predict(*MODEL, X_VAL[FOLD], without), 2e-3)
    if keywords:
        close(found.likelihood, calibration.condition(*MODEL, *keywords.values(), X_VAL, y))


def test_logits_that_are_too_large_to_store_are_streamed(monkeypatch):
    expected = calibration.cross_fit(*MODEL, X_VAL, LABELS, mcbn.Categorical)
    monkeypatch.setattr("mcbn_jax.calibration._cross_fit._MAX_STORED_BYTES", 2000)
    found = calibration.cross_fit(*MODEL, X_VAL, LABELS, mcbn.Categorical)
    close(found.likelihood, expected.likelihood, 1e-3)
    of_odd_rows = calibration.fit_temperature(
        mcbn.sample_outputs(*MODEL, X_VAL[1::2]), LABELS[1::2]
    )
    close(
        draw(found.prediction, slice(0, None, 2)),
        mcbn.predict(*MODEL, X_VAL[::2], of_odd_rows),
        2e-3,
    )


def test_without_a_missed_label_the_temperature_does_not_fall():
    labels = np.asarray(mcbn.predict(*MODEL, X_VAL, mcbn.Categorical()).labels)
    is_clear = np.abs(truth(X_VAL) @ [1, -1]) > 0.5
    with pytest.warns(UserWarning, match="kept from falling"):
        found = calibration.cross_fit(*MODEL, X_VAL, labels, mcbn.Categorical, where=is_clear)
    assert found.likelihood.temperature == 1


def test_refusals():
    with pytest.raises(ValueError, match="Conditioning needs a regression"):
        calibration.cross_fit(*MODEL, X_VAL, LABELS, mcbn.Categorical, **EXAMPLES)
    with pytest.raises(ValueError, match="x_train beside y_train"):
        calibration.cross_fit(*MODEL, X_VAL, Y_VAL, mcbn.Gaussian, where_train=FOLD)
    with pytest.raises(ValueError, match="too few to fit on some rows"):
        calibration.cross_fit(*MODEL, X_VAL, Y_VAL, mcbn.Gaussian, where=FOLD)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda y: calibration.cross_fit(*MODEL, X_VAL, y, mcbn.Gaussian))(Y_VAL)


@pytest.mark.parametrize(
    ("difference", "error", "accuracy", "taken_by"),
    [
        (-0.1, 0.01, None, "WINS OFTEN_WINS TIES"),
        (-0.004, 0.001, None, ""),
        (-0.008, 0.001, 0, ""),
        (-0.1, 0.01, -0.1, ""),
        (-0.005, 0.005, None, "WINS"),
        (0.04, 0.005, None, ""),
        (-0.05, 0.1, None, "WINS OFTEN_WINS"),
        (0.15, 0.1, None, "WINS"),
        (0.23, 0.1, None, ""),
    ],
)
def test_a_gain_is_worthwhile_if_sure_or_likely_and_large(difference, error, accuracy, taken_by):
    def score(gap):
        return ScoreComparison(1 + gap, 1.0, gap, gap - 2 * error, gap + 2 * error)

    scores = {} if accuracy is None else {"accuracy": score(accuracy)}
    comparison = Comparison(scores, score(difference), 100, 0.95)
    assert [p.name for p in Presumption if is_worthwhile(comparison, p)] == taken_by.split()

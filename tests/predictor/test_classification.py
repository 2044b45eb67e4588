import jax
import numpy as np
import pytest
from scipy import optimize, special

import mcbn_jax as mcbn
from tests.helpers import close, normal
from tests.predictor import tiny
from tests.predictor.tiny import LABELS, ROWS, X_VAL, X, classifier, fit, truth

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def probs(stats, x, temperature):
    return special.softmax(tiny.outputs(stats, x) / temperature, -1).mean(0)


def test_the_temperature_and_the_label_sets():
    predictor = classifier()

    def of_labels(rows, temperature):
        return probs(predictor.stats, X_VAL, temperature)[rows, LABELS[rows]]

    best = optimize.minimize_scalar(
        lambda t: -np.log(of_labels(ROWS.tuning, t)).mean(), bounds=(0.1, 10)
    )
    close(predictor.likelihood.temperature, best.x, 1e-3)
    close(predictor.report.tuning_nll[predictor.report.choice], best.fun)
    temperature = float(predictor.likelihood.temperature)
    threshold = np.sort(1 - of_labels(ROWS.conformal, temperature))[90]
    close(predictor.threshold, threshold)
    close(predictor.label_sets(X), 1 - probs(predictor.stats, X, temperature) <= threshold)
    covered = 1 - of_labels(ROWS.held_out, temperature) <= threshold
    close(predictor.report.coverage, covered.mean())


def test_small_logits_are_stored_and_large_ones_streamed(monkeypatch):
    expected = classifier()
    with monkeypatch.context() as patch:
        patch.setattr("mcbn_jax.calibration.fit_temperature_streaming", None)
        patch.setattr("mcbn_jax.predictor._candidates.predict", None)
        fit(y_val=LABELS, likelihood=mcbn.Categorical)
    monkeypatch.setattr("mcbn_jax.predictor._candidates._MAX_STORED_BYTES", 2000)
    streamed = fit(y_val=LABELS, likelihood=mcbn.Categorical)
    close(streamed.report.tuning_nll, expected.report.tuning_nll)
    close(streamed.report.rejected, expected.report.rejected, 1e-3)


def test_without_a_missed_label_the_temperature_stays_at_one():
    labels = truth(X_VAL).argmax(-1)
    predictor = fit(y_val=labels, likelihood=mcbn.Categorical, y_train=np.zeros(500))
    assert predictor.likelihood.temperature == 1
    notes = " ".join(predictor.report.notes)
    assert "y_train was not used" in notes and "kept from falling" in notes


def sigmoids(params, stats, x):
    return jax.nn.sigmoid(tiny.apply(params, stats, x))


def test_binary_labels_from_probabilities():
    net, y = tiny.network(sigmoids), truth(X_VAL) + normal(400, 2, seed=5) > 0
    predictor = fit(net=net, y_val=y, likelihood=mcbn.Bernoulli(7.0, from_logits=False))
    logits = tiny.outputs(predictor.stats, X_VAL) / predictor.likelihood.temperature
    nll = -np.log(special.expit(np.where(y, logits, -logits)).mean(0))
    close(predictor.report.tuning_nll[predictor.report.choice], nll[ROWS.tuning].mean())
    close(predictor.report.comparison["nll"].value, nll[ROWS.held_out].mean(0))
    assert predictor.label_sets(X).shape == (100, 2, 2)
    with pytest.raises(ValueError, match="from_logits=False"):
        fit(net=net, y_val=y, likelihood=mcbn.Bernoulli)

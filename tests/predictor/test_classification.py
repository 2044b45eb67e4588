import collections

import jax
import numpy as np
import pytest
from scipy import optimize, special

import mcbn_jax as mcbn
from tests.helpers import close, normal
from tests.predictor import tiny
from tests.predictor.tiny import LABELS, X_TRAIN, X_VAL, X, classifier, fit, truth, unseen

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def probs(stats, x, temperature):
    return special.softmax(tiny.outputs(stats, x) / temperature, -1).mean(0)


def test_the_temperature_and_the_label_sets():
    predictor = classifier()

    def of_labels(temperature):
        return probs(predictor.stats, X_VAL, temperature)[np.arange(400), LABELS]

    def best(rows):
        return optimize.fminbound(lambda t: -np.log(of_labels(t)[rows]).mean(), 0.1, 10)

    close(predictor.likelihood.temperature, best(...), 1e-3)
    scores = 1 - unseen(lambda rows: of_labels(best(rows)))
    close(predictor.report.tuning_nll[predictor.report.choice], -np.log(1 - scores).mean())
    threshold = np.sort(scores)[360]
    close(predictor.threshold, threshold, 1e-3)
    close(predictor.label_sets(X), 1 - probs(predictor.stats, X, best(...)) <= threshold)
    covered = unseen(lambda rows: scores <= np.sort(scores[rows])[288])
    close(predictor.report.coverage, covered.mean())


def labels(x):
    return (truth(x) + 2 * np.sin(2 * x[:, :2])).argmax(-1)


def test_a_loader_of_pairs_gives_the_draws_and_then_the_neighbors():
    pairs = [(x, labels(x)) for x in np.split(X_TRAIN[:496], 31)]
    keywords = {"likelihood": mcbn.Categorical, "neighbors": True, "y_val": labels(X_VAL)}
    predictor = fit(pairs, **keywords)
    assert predictor.report.choice == "standard pass with neighbors"
    expected = fit(X_TRAIN[:496], y_train=labels(X_TRAIN[:496]), **keywords)
    close(predictor.predict(X), expected.predict(X))
    loaded = fit(collections.deque(pairs), **keywords)
    with pytest.warns(UserWarning, match="If it shuffles"):
        loaded.nearest(X)
    with pytest.raises(TypeError, match="read only once"):
        fit(iter(pairs), **keywords)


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
    close(predictor.report.comparison["nll"].value, nll.mean(0), 0.01)
    assert predictor.label_sets(X).shape == (100, 2, 2)
    with pytest.raises(ValueError, match="from_logits=False"):
        fit(net=net, y_val=y, likelihood=mcbn.Bernoulli)

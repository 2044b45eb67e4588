import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcbn_jax as mcbn
from mcbn_jax import metrics
from tests.helpers import close
from tests.metrics.samples import LABELS, LOGITS, NOISE, F, Y

REGRESSION = {
    name: getattr(metrics, name)
    for name in (
        "rmse",
        "crps",
        "nll",
        "calibration_error",
        "optimal_crps",
        "optimal_log_likelihood",
    )
} | {
    "coverage": lambda p, y, where: metrics.coverage(p.interval(0.5), y, where=where),
    "width": lambda p, y, where: metrics.interval_width(p.interval(0.5), where=where),
    "mixture": lambda p, y, where: metrics.mixture_log_likelihood(
        p.mean[None], y, NOISE, where=where
    ),
    "normalized": lambda p, y, where: metrics.normalized_crps(
        p, mcbn.RegressionPrediction(p.mean, 0, 9), y, where=where
    ),
    "aurc": lambda p, y, where: metrics.aurc(p.std, y, where=where),
}
CLASSIFICATION = {
    name: getattr(metrics, name) for name in ("accuracy", "log_likelihood", "brier", "ece")
}
CLASSIFICATION["auroc"] = lambda p, y, where: metrics.auroc(p.entropy, y > 1, where=where)


@pytest.mark.parametrize("name", [*REGRESSION, *CLASSIFICATION])
def test_where_hides_anything_and_jit_shows_what_it_does_not_hide(name):
    metric = (REGRESSION | CLASSIFICATION)[name]
    samples, y, likelihood, void = (
        (F, Y, NOISE, np.nan) if name in REGRESSION else (LOGITS, LABELS, mcbn.Categorical(), 255)
    )
    expected = metric(mcbn.summarize(samples[:, 10:], likelihood), y[10:], where=None)
    samples, y, where = samples.copy(), y.copy(), np.arange(40) >= 10
    samples[:, :10], y[:10] = np.nan, void
    prediction = mcbn.summarize(samples, likelihood)
    close(metric(prediction, y, where=where), expected)
    close(jax.jit(metric)(prediction, y, where=where), expected)
    assert np.isnan(jax.jit(metric)(prediction, y, where=jnp.ones(40, bool)))


def test_refusals():
    prediction = mcbn.summarize(F, NOISE)
    for where, match in [
        (np.ones(2, bool), "where has shape"),
        (np.zeros(40, bool), "every element"),
        (np.arange(40), "boolean"),
    ]:
        with pytest.raises(ValueError, match=match):
            metrics.crps(prediction, Y, where=where)
    with pytest.raises(TypeError, match="must be a ClassificationPrediction"):
        metrics.ece(prediction, Y)
    with pytest.raises(ValueError, match="one-hot"):
        metrics.nll(mcbn.summarize(LOGITS, mcbn.Categorical()), np.eye(4)[LABELS])

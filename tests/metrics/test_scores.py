import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scoringrules
from scipy import optimize, special, stats
from sklearn import calibration as sk_calibration
from sklearn import metrics as sk

import mcbn_jax as mcbn
from mcbn_jax import metrics
from tests.helpers import close, draw, normal

F, Y = normal(5, 40, 3, 2), 2 * normal(40, 3, 2, seed=1)
NOISE = mcbn.Gaussian(2.0, 1.5)
MEAN, STD = F.mean(0).astype(float), np.sqrt(1.5 * F.var(0) + 0.5)
LOGITS, LABELS = 3 * normal(2, 40, 3, 4), np.random.default_rng(0).integers(0, 4, (40, 3))


def crps(y, mean, std):
    return scoringrules.crps_normal(y, mean, std).mean()


def test_known_answers():  # Cases 15 to 17
    close(metrics.crps(mcbn.summarize([[0.0]], mcbn.Gaussian(1.0)), [0.0]), 0.23369, 1e-5)
    close(
        metrics.mixture_log_likelihood(np.zeros((3, 1)), [100.0], mcbn.Gaussian(1.0)),
        -5000.919,
        1e-6,
    )
    prediction = mcbn.summarize([[[np.log(19), 0.0], [0.0, -np.inf]]], mcbn.Categorical())
    close(metrics.ece(prediction, [0, 1], num_bins=10), 0.475)


def test_regression_scores():
    prediction = mcbn.summarize(F, NOISE)
    close(metrics.rmse(prediction, Y), sk.root_mean_squared_error(Y.ravel(), MEAN.ravel()))
    close(metrics.crps(prediction, Y), crps(Y, MEAN, STD))
    close(metrics.log_likelihood(prediction, Y), stats.norm.logpdf(Y, MEAN, STD).mean())
    means = np.moveaxis(MEAN + np.sqrt(1.5) * (F - MEAN), 0, -1)
    expected = scoringrules.logs_mixnorm(Y, means, np.full_like(means, 0.5**0.5))
    close(metrics.mixture_log_likelihood(F, Y, NOISE), -expected.mean())
    logs = stats.norm.logpdf(Y, F, np.exp(F / 2) * 2**0.5)
    mixture = metrics.mixture_log_likelihood((F, np.exp(F)), Y, mcbn.Heteroscedastic(1.0, 2.0))
    close(mixture, special.logsumexp(logs, 0).mean() - np.log(5))


def test_intervals():
    prediction, levels = mcbn.summarize(F, NOISE), np.arange(1, 20) / 20
    covered = np.array(
        [np.mean(np.abs(Y - MEAN) <= STD * stats.norm.ppf(0.5 + p / 2)) for p in levels]
    )
    close(metrics.coverage(prediction.interval(0.9), Y), covered[17])
    close(metrics.interval_width(prediction.interval(0.9)), 2 * 1.644854 * STD.mean())
    close(metrics.calibration_error(prediction, Y), np.abs(covered - levels).mean())


def test_the_baseline_the_optima_and_the_normalized_scores():
    prediction, errors = mcbn.summarize(F, NOISE), Y - MEAN
    baseline = metrics.constant_baseline(prediction, draw(prediction, slice(20)), Y[:20])

    def least(score):
        return optimize.minimize_scalar(score, bounds=(1e-3, 20), options={"xatol": 1e-9})

    std = [least(lambda s, d=d: crps(errors[:20, :, d], 0, s)).x for d in range(2)]
    close(baseline.std, np.broadcast_to(std, Y.shape), 1e-3)
    upper, lower = (
        least(lambda s: crps(1.0, 0, s)).fun * np.abs(errors).mean(),
        crps(errors, 0, np.array(std)),
    )
    close(metrics.optimal_crps(prediction, Y), upper)
    expected = 100 * (crps(Y, MEAN, STD) - lower) / (upper - lower)
    close(metrics.normalized_crps(prediction, baseline, Y), expected, 1e-3)
    score, lower, upper = (
        stats.norm.logpdf(errors, 0, s).mean() for s in (STD, std, np.abs(errors))
    )
    close(metrics.optimal_log_likelihood(prediction, Y), upper)
    expected = 100 * (score - lower) / (upper - lower)
    close(metrics.normalized_log_likelihood(prediction, baseline, Y), expected, 1e-3)
    assert np.isfinite(metrics.optimal_log_likelihood(prediction, prediction.mean))


def test_classification_scores():
    prediction = mcbn.summarize(LOGITS, mcbn.Categorical())
    probs, y = special.softmax(LOGITS.astype(float), -1).mean(0).reshape(-1, 4), LABELS.ravel()
    close(metrics.accuracy(prediction, LABELS), sk.accuracy_score(y, probs.argmax(-1)))
    close(metrics.nll(prediction, LABELS), sk.log_loss(y, probs))
    close(
        metrics.mixture_log_likelihood(LOGITS, LABELS, mcbn.Categorical()), -sk.log_loss(y, probs)
    )
    close(metrics.brier(prediction, LABELS), sk.brier_score_loss(y, probs))
    right, sure = sk_calibration.calibration_curve(
        probs.argmax(-1) == y, probs.max(-1), n_bins=15, strategy="uniform"
    )
    counts = np.histogram(probs.max(-1), np.linspace(0, 1, 16))[0]
    close(
        metrics.ece(prediction, LABELS),
        np.average(np.abs(right - sure), weights=counts[counts > 0]),
    )


def test_binary_scores():
    prediction, y = mcbn.summarize(F, mcbn.Bernoulli()), Y > 0
    probs = special.expit(F.astype(float)).mean(0).ravel()
    close(metrics.brier(prediction, y), sk.brier_score_loss(y.ravel(), probs))
    close(metrics.nll(prediction, y), sk.log_loss(y.ravel(), probs))
    close(metrics.accuracy(prediction, y), sk.accuracy_score(y.ravel(), probs > 0.5))


def test_ranking():
    scores, wrong = F[0].ravel(), (Y + F[0]).ravel() > 0
    close(metrics.auroc(scores.round(), wrong), sk.roc_auc_score(wrong, scores.round()))
    risk = np.cumsum(wrong[np.argsort(scores)]) / np.arange(1, 241)
    close(metrics.risk_coverage(scores, wrong), (np.arange(1, 241) / 240, risk))
    close(metrics.aurc(scores, wrong), risk.mean())
    close(
        metrics.risk_coverage([1, 1, 0, 5], [1, 0, 0, 9], where=[1, 1, 1, 0])[1], [0, 0.25, 1 / 3]
    )
    with pytest.raises(ValueError, match="both kinds"):
        metrics.auroc([1.0, 2.0], [True, True])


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
        p, metrics.constant_baseline(p, p, y, where=where), y, where=where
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

import jax
import numpy as np
import pytest
import scoringrules
from scipy import special, stats
from sklearn import calibration as sk_calibration
from sklearn import metrics as sk

import mcbn_jax as mcbn
from mcbn_jax import metrics
from tests.helpers import close, normal
from tests.metrics.samples import LABELS, LOGITS, MEAN, NOISE, STD, F, Y, crps


def test_known_answers():
    """Closed forms, with a density that underflows and a confidence on the last bin's edge."""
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


def test_the_crps_of_samples_is_that_of_all_their_pairs():
    samples, y, where = normal(9, 6, 2) ** 3, normal(6, 2, seed=1), normal(6, 2, seed=2) < 0.5
    by_pairs = np.abs(samples - y).mean(0) - np.abs(samples - samples[:, None]).mean((0, 1)) / 2
    close(metrics.crps(np.where(where, samples, np.nan), y, where=where), by_pairs[where].mean())
    gaussian = mcbn.RegressionPrediction(0 * y, 0.0, 1.0)
    close(jax.jit(metrics.crps)(normal(20_000, 6, 2), y), metrics.crps(gaussian, y), 5e-3)
    with pytest.raises(ValueError, match=r"shape \[S, N"):
        metrics.crps(y[:, 0], y[:, 0])

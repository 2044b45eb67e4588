"""A likelihood that the package has never seen works through the protocol alone."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import mcbn_jax as mcbn
from mcbn_jax._base import pytrees
from mcbn_jax._data.targets import Masked, as_values
from mcbn_jax._math.moments import Moments
from mcbn_jax.storage import _likelihoods
from tests.helpers import close, problem, same


@pytrees.register
@dataclass(frozen=True, repr=False)
class Poisson(mcbn.Likelihood[mcbn.RegressionPrediction]):
    """Counts, from a model of their log rate."""

    exposure: np.ndarray

    def __post_init__(self):
        self._settle("exposure", per_output=False)

    def _rates(self, samples):
        return self.exposure * jnp.exp(self._read(samples))

    def _reduce(self, samples, valid, full_cov):
        if full_cov:
            raise ValueError("Poisson has no covariance. Leave out full_cov.")
        return Moments.of(self._rates(samples), valid)

    def _finish(self, summary, num_draws):
        return mcbn.RegressionPrediction(summary.mean, summary.var, summary.mean)

    def _influence(self, samples, prediction):
        return {"mean": self._rates(samples) - prediction.mean[None]}

    def _mixture_log_probs(self, samples, y, where):
        counts, mask = as_values(y, samples.shape[1:], where)
        probs = jax.scipy.stats.poisson.pmf(counts[None], self._rates(samples))
        return Masked(jnp.log(probs.mean(0)), mask)


def test_it_predicts_streams_and_scores():
    net, params, draws, x = problem().args
    samples, counts = problem().oracle(), np.ones((7, 3))
    rates = 2 * np.exp(samples)
    expected = mcbn.RegressionPrediction(rates.mean(0), rates.var(0), rates.mean(0))
    close(mcbn.predict(net, params, draws, x, Poisson(2), tile=(4, 3)), expected)
    close(mcbn.summarize(samples, Poisson(2)), expected)
    close(next(mcbn.predict_batches(net, params, draws, [x], Poisson(2))), expected)
    close(mcbn.standard_error(net, params, draws, x, Poisson(2))["mean"], stats.sem(rates))
    log_probs = special.logsumexp(stats.poisson.logpmf(counts, rates), 0) - np.log(11)
    close(mcbn.metrics.mixture_log_likelihood(samples, counts, Poisson(2)), log_probs.mean())


def test_it_is_saved_once_it_is_exported(tmp_path, monkeypatch):
    with pytest.raises(TypeError, match="cannot store a Poisson"):
        mcbn.save(tmp_path / "draws", problem().stats, Poisson(2))
    monkeypatch.setitem(_likelihoods.KINDS, "Poisson", Poisson)
    mcbn.save(tmp_path / "draws", problem().stats, Poisson(2))
    _, loaded = mcbn.load(tmp_path / "draws")
    assert repr(loaded) == "Poisson(exposure=2)"
    same(loaded, Poisson(2))

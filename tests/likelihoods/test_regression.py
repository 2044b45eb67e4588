import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import mcbn_jax as mcbn
from tests.helpers import close, normal, same

F = 2 * normal(9, 5, 3)


def test_regression_against_scipy():
    prediction, y = mcbn.summarize(F, mcbn.Gaussian(4.0, 2.0)), normal(5, 3, seed=1)
    law = stats.norm(F.mean(0), np.sqrt(2 * F.var(0) + 0.25))
    close(prediction.std, law.std())
    close(prediction.interval(0.8), law.interval(0.8))
    close(prediction.log_prob(y), law.logpdf(y))
    assert prediction.cov is None


def test_heteroscedastic():
    variance = np.exp(normal(9, 5, 3, seed=1))
    prediction = mcbn.summarize((F, variance), mcbn.Heteroscedastic(2.0, [1, 2, 3]), full_cov=True)
    close(prediction.var, 2 * F.var(0) + [1, 2, 3] * variance.mean(0))
    close(jnp.diagonal(prediction.cov, axis1=1, axis2=2), prediction.var)
    with pytest.raises(ValueError, match="variance is negative"):
        mcbn.summarize((F, np.log(variance)), mcbn.Heteroscedastic())


def test_no_noise_and_no_spread():
    prediction = mcbn.summarize(np.ones((3, 2)), mcbn.Gaussian(np.inf))
    same(prediction.log_prob([1.0, 2.0]), [np.inf, -np.inf])
    assert not jax.grad(lambda f: mcbn.summarize(f, mcbn.Gaussian(np.inf)).std.sum())(
        jnp.ones((3, 2))
    ).any()

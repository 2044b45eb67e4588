import numpy as np
import pytest

from mcbn_jax._fitting.shares import fit_shares


@pytest.mark.parametrize("objective", ["nll", "crps"])
def test_it_finds_the_weights_that_made_the_errors(objective):
    rng = np.random.default_rng(0)
    terms = np.stack([rng.exponential(size=40_000), np.ones(40_000), np.zeros(40_000)])
    errors = 1e3 * rng.normal(size=40_000) * np.sqrt(2 * terms[0] + 0.5)
    found = fit_shares(errors, terms, objective).weights
    np.testing.assert_allclose(found, [2e6, 5e5, 0], rtol=0.06)


def test_a_term_that_the_errors_do_not_need_keeps_a_share():
    spread = np.linspace(0.5, 2, 100)
    _, noise = fit_shares(np.sqrt(spread), np.stack([spread, np.ones(100)])).weights
    assert 0.01 < noise < 0.5

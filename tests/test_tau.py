import jax
import numpy as np
import pytest

import mcbn_jax as mcbn
from tests.calibration.oracles import OBJECTIVES, SPREAD, F, Y, best, oracle
from tests.helpers import close, normal

pytestmark = pytest.mark.filterwarnings("error:The fit reached")


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("fit_scale", [True, False])
def test_the_fit_is_scipy_s_optimum(objective, fit_scale):
    (noise, scale), loss = best(lambda n, s: oracle(n, s if fit_scale else 1, objective))
    fit, info = mcbn.tau.fit(F, Y, objective=objective, fit_scale=fit_scale, full_output=True)
    close(1 / fit.tau, noise, 1e-3)
    close((fit.variance_scale, info.loss), (scale if fit_scale else 1, loss), 1e-3)
    assert not info.at_bound


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("unit", [1e3, 1e-3, 1e-12])
def test_units_do_not_matter(objective, unit):
    """A bound, a start or a tolerance that was absolute would tie the fit to the units of y."""
    plain, scaled = (mcbn.tau.fit(F * u, Y * u, objective=objective) for u in (1, unit))
    close((scaled.tau * unit**2, scaled.variance_scale), plain)


def test_each_output_is_fitted_alone_and_masks_hide_nan():
    f, y = np.stack([F, 10 * F], -1), np.stack([Y, 10 * Y], -1)
    f[:, :2] = y[:2] = np.nan
    (noise, scale), _ = best(lambda n, s: oracle(n, s, "nll", F[:, 2:], Y[2:]))
    fit = mcbn.tau.fit(f.reshape(20, 150, 2, 2), y.reshape(150, 2, 2), where=np.arange(150) > 0)
    close(fit.tau * np.array([1, 100]), np.full(2, 1 / noise), 1e-3)
    close(fit.variance_scale, np.full(2, scale), 1e-3)


def test_a_column_of_samples_and_flat_targets():
    """Outputs [N, 1] against targets [N] would silently be fitted on all N² pairs."""
    close(mcbn.tau.fit(F[..., None], Y), mcbn.tau.fit(F, Y))


@pytest.mark.parametrize("objective", ["nll", "crps"])
def test_an_infinite_tau_stays_finite_and_says_so(objective):
    y = F.mean(0) + 0.1 * F.std(0) * normal(300)
    with pytest.warns(UserWarning, match="reached a bound.*infinite tau"):
        fit = mcbn.tau.fit(F, y, objective=objective, fit_scale=False)
    assert 1e6 < fit.tau < np.inf


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_draws_that_do_not_vary(objective):
    f = np.broadcast_to(F[0], F.shape)
    with pytest.warns(UserWarning, match="do not vary"):
        fit = mcbn.tau.fit(f, Y, objective=objective)
    (noise, _), _ = best(lambda n, _: oracle(n, 1, objective, f))
    close((1 / fit.tau, fit.variance_scale), (noise, 1), 1e-3)
    with pytest.warns(UserWarning, match="reached a bound"):
        assert np.isfinite(mcbn.tau.fit(0 * f, 0 * Y, objective=objective).tau)


def test_a_spread_that_says_nothing_is_dropped_with_a_warning():
    with pytest.warns(UserWarning, match="the fit drops it"):
        fit = mcbn.tau.fit(F, F.mean(0) + normal(300) / np.sqrt(SPREAD))
    close(fit.variance_scale, 1e-4, 1e-6)


def test_under_jit_vmap_and_grad():
    def fit(y, where):
        return mcbn.tau.fit(F, y, fit_scale=False, where=where, full_output=True)

    y = np.stack([Y, F.mean(0), Y * np.nan])
    y[:, 0] = np.nan
    likelihoods, info = jax.jit(jax.vmap(fit, (0, None)))(y, np.arange(300) > 0)
    assert info.at_bound[:2].tolist() == [False, True]
    assert np.isnan(likelihoods.tau).tolist() == [False, False, True]
    # With the scale at 1 and no spread, tau is 1 / mean(y²).
    gradient = jax.grad(lambda y: mcbn.tau.fit(0 * F, y, fit_scale=False).tau)(Y)
    np.testing.assert_allclose(gradient, -2 * Y / 300 / np.mean(Y**2) ** 2, rtol=1e-3)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_the_score_over_a_range(objective):
    scores = mcbn.tau.score(F, Y, [0.1, 1, 10], objective=objective, variance_scale=2.0)
    close(scores, [oracle(1 / tau, 2, objective) for tau in (0.1, 1, 10)])


def test_refusals():
    with pytest.raises(ValueError, match="objective must be one of"):
        mcbn.tau.fit(F, Y, objective="mse")
    with pytest.raises(ValueError, match="y must be finite"):
        mcbn.tau.fit(F, Y * np.inf)
    with pytest.raises(ValueError, match="NaN or infinite outputs in samples"):
        mcbn.tau.fit(F * np.nan, Y)
    with pytest.raises(TypeError, match="samples is a prediction"):
        mcbn.tau.fit(mcbn.summarize(F, mcbn.Gaussian(1.0)), Y)
    with pytest.raises(ValueError, match="leading axis of draws"):
        mcbn.tau.fit(F[0], Y)
    with pytest.raises(ValueError, match="y has no rows"):
        mcbn.tau.fit(F[:, :0], Y[:0])

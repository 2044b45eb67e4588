"""In very small or very large units a result is the rescaled ordinary one, or it is refused."""

import jax
import numpy as np
import pytest
from scipy import stats

import mcbn_jax as mcbn
from mcbn_jax import metrics
from tests.calibration.oracles import F, Y
from tests.helpers import KEY, close, normal, problem, same

FITS = {
    "tau.fit": lambda f, y: mcbn.tau.fit(f, y).tau,
    "tau.score": lambda f, y: mcbn.tau.score(f, y, [1.0]),
    "fit_scales": lambda f, y: mcbn.calibration.fit_scales((f, 1 + 0 * f), y).noise_scale,
    "constant_baseline": lambda f, y: baseline(mcbn.summarize(f, mcbn.Gaussian(1.0)), y).var,
}


def baseline(prediction, y):
    return metrics.constant_baseline(prediction, prediction, y)


def in_units(unit):
    net, params, draws, x = problem().args
    scaled = mcbn.from_functions(net.batch_stats, lambda *args: unit * net.apply(*args))
    return scaled, params, draws, x


@pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
def test_a_variance_that_float32_cannot_hold_is_refused(fit):
    traced = jax.jit(fit)
    for unit in (1e-19, 1e-30, 1e20):
        with pytest.raises(ValueError, match="holds variances only for sizes from 2e-19"):
            fit(F * unit, Y * unit)
        assert np.isnan(traced(F * unit, Y * unit)).all()


def test_tau_stays_finite_at_its_bound_in_small_units():
    y = F.mean(0) + 0.1 * F.std(0) * normal(300)
    with pytest.warns(UserWarning, match="infinite tau"):
        assert 1e36 < mcbn.tau.fit(F * 1e-15, y * 1e-15, fit_scale=False).tau < np.inf


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_scores_of_errors_whose_squares_are_out_of_range(unit):
    errors = normal(9).astype(float) * unit
    prediction = mcbn.summarize(np.zeros((1, 9)), mcbn.Gaussian(1.0))
    close(metrics.rmse(prediction, errors) / unit, np.sqrt(np.mean(errors**2)) / unit)
    best = stats.norm.logpdf(errors, 0, np.abs(errors)).mean()
    close(metrics.optimal_log_likelihood(prediction, errors), best)


def test_the_density_of_an_error_whose_square_overflows():
    prediction = mcbn.summarize([[0.0]], mcbn.Gaussian(1e-36))
    close(prediction.log_prob([1e20]), stats.norm.logpdf([1e20], 0, 1e18))


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_the_standard_error_of_a_variance(unit):
    """It squares the squares."""
    f = problem().oracle()
    errors = mcbn.standard_error(*in_units(unit), mcbn.Gaussian(unit**-2), memory_budget=2000)
    close(errors["epistemic_var"] / unit**2, stats.sem((f - f.mean(0)) ** 2))


@pytest.mark.parametrize("unit", [2.0**-80, 2.0**80])
def test_thinning_picks_the_same_draws(unit):
    same(mcbn.thin(*in_units(unit), num_samples=3), mcbn.thin(*problem().args, num_samples=3))


def test_the_prior_s_diagnostics():
    with pytest.raises(ValueError, match="deviations of activations have a size"):
        mcbn.prior.batch_law(1e-25 * normal(9, 2), batch_size=4)
    net, params, _, _, data = problem()
    faint = mcbn.prior.gradient_agreement(
        KEY, net, params, data, l2=1e-12, tau=1e25, batch_size=8, num_samples=4
    )
    assert len(faint) == 2 and np.isfinite(list(faint.values())).all()

"""Correlated noise: its covariance against NumPy, and its fits on errors whose law is known."""

import dataclasses
import functools

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from scipy import stats as distributions

import mcbn_jax as mcbn
from mcbn_jax import calibration, metrics, tau
from tests.helpers import KEY, close, normal, same
from tests.predictor import tiny
from tests.predictor.tiny import NET, PARAMS, X_TRAIN, X, truth

STEPS = 0.9 ** np.abs(np.subtract.outer(np.arange(4), np.arange(4)))


def noise(count, correlation=STEPS, seed=5):
    return normal(count, len(correlation), seed=seed) @ np.linalg.cholesky(correlation).T


def test_the_covariance_is_the_draws_plus_the_correlated_noise():
    means, variances = normal(7, 3, 4), np.exp(normal(7, 3, 4, seed=1))
    of_draws = 2 * np.stack([np.cov(row.T, bias=True) for row in means.swapaxes(0, 1)])
    constant = mcbn.Gaussian([1, 2, 3, 4], 2.0, correlation=STEPS)
    for samples, likelihood, var in [
        (means, constant, np.tile(1 / np.arange(1, 5), (3, 1))),
        ((means, variances), mcbn.Heteroscedastic(2.0, correlation=STEPS), variances.mean(0)),
    ]:
        found = mcbn.summarize(samples, likelihood, full_cov=True)
        close(found.cov, of_draws + STEPS * np.sqrt(var[:, None] * var[..., None]))
        plain = mcbn.summarize(samples, dataclasses.replace(likelihood, correlation=None))
        close(found.var, plain.var)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_fit_finds_the_noise_beside_draws_of_another_correlation(wrap):
    spread = np.exp(normal(4000, 1, seed=1) / 2) / 2
    samples = spread * normal(60, 4000, 4, seed=2)
    y = samples.mean(0) + spread * normal(4000, 4, seed=3) + noise(4000)
    where = normal(4000, 4, seed=4) < 1
    fit = wrap(lambda y: tau.fit(samples, y, where=where, correlated=True))
    fitted = fit(np.where(where, y, np.nan))
    close(fitted.correlation, STEPS, 0.04)
    plain = tau.fit(samples, y, where=where)
    close((fitted.tau, fitted.variance_scale), (plain.tau, plain.variance_scale), 1e-3)


@pytest.mark.filterwarnings("ignore:The fit reached")
def test_draws_that_hold_all_the_variance_give_up_a_correlation_that_the_errors_contradict():
    spread = np.exp(normal(4000, 1, seed=1))
    samples = spread * normal(16, 4000, 4, seed=2) / 3
    y = samples.mean(0) + spread * noise(4000)
    prediction = mcbn.summarize(samples, tau.fit(samples, y, correlated=True), full_cov=True)
    assert np.mean(prediction.epistemic_var / prediction.var) > 0.8
    close(
        np.mean(prediction.cov / (prediction.std[:, None] * prediction.std[..., None]), 0),
        STEPS,
        0.06,
    )
    assert np.linalg.eigvalsh(prediction.cov).min() > 0


@pytest.mark.filterwarnings("ignore:The fit reached")
def test_few_rows_shrink_it_and_leave_it_positive_definite():
    def fitted(y):
        return np.asarray(tau.fit(np.zeros((1, *y.shape)), y, correlated=True).correlation)

    independent = normal(15, 30)
    assert (
        np.abs(fitted(independent) - np.eye(30)).max()
        < np.abs(np.corrcoef(independent.T) - np.eye(30)).max() / 3
    )
    assert np.linalg.eigvalsh(fitted(np.tile(independent[:, :1], 30))).min() > 5e-4
    assert tau.fit(normal(3, 20), normal(20), correlated=True).correlation is None
    with pytest.raises(ValueError, match="steps in the last axis"):
        tau.fit(normal(3, 20, 4, 1), normal(20, 4, 1), correlated=True)


def test_a_pair_that_is_never_labelled_together_leaves_the_others_alone():
    truth = np.array([[1, 0, 0.5], [0, 1, 0.5], [0.5, 0.5, 1]])
    y, where = noise(4000, truth), np.arange(4000)[:, None] % 2 != [0, 1, 2]
    with pytest.warns(UserWarning, match="labelled together"):
        fitted = tau.fit(normal(8, 4000, 3) / 10, y, where=where, fit_scale=False, correlated=True)
    close(fitted.correlation, truth, 0.05)
    prediction = mcbn.RegressionPrediction(0 * y, 0.0, 1.0)
    with pytest.warns(UserWarning, match="covers whole rows less often"):
        mcbn.conformal.fit(prediction, y, level=0.9, where=where, joint=True)


PAIR = np.array([[1, 0.8], [0.8, 1]])
X_VAL = normal(1500, 3, seed=8)


def targets(x, seed):
    return tiny.wavy(x) + 0.7 * noise(len(x), PAIR, seed)


@functools.cache
def draws():
    return mcbn.sample_stats(KEY, NET, PARAMS, X_TRAIN, batch_size=16, num_samples=16)


def by_likelihood(likelihood, stats=None):
    return lambda x: mcbn.predict(NET, PARAMS, stats or draws(), x, likelihood, full_cov=True)


def fits(name, tmp_path):
    model, training, val = (
        (NET, PARAMS, draws()),
        (X_TRAIN, targets(X_TRAIN, 1)),
        (X_VAL, targets(X_VAL, 2)),
    )
    if name == "condition":
        mcbn.save(
            tmp_path / "file",
            draws(),
            calibration.condition(*model, *training, *val, correlated=True),
        )
        return by_likelihood(mcbn.load(tmp_path / "file")[1])
    if name == "cross_fit":
        return by_likelihood(
            calibration.cross_fit(*model, *val, mcbn.Gaussian, correlated=True).likelihood
        )
    if name == "fit_scales":

        def samples(x):
            means = mcbn.sample_outputs(*model, x)
            return means, np.ones(means.shape)

        fitted = calibration.fit_scales(samples(X_VAL), val[1], correlated=True)
        return lambda x: mcbn.summarize(samples(x), fitted, full_cov=True)
    if name == "choose_batch_size":
        keywords = {"batch_sizes": [16], "num_samples": 16, "correlated": True}
        choice = calibration.choose_batch_size(
            KEY, NET, PARAMS, X_TRAIN, *val, mcbn.Gaussian(1.0), **keywords
        )
        return by_likelihood(choice.likelihood, choice.stats)
    if name == "neighbors":
        memory = mcbn.neighbors.fit(
            *model, *training, *val, mcbn.Gaussian, correlated=True, progress=False
        )
        assert memory.is_corrected.all()
        return lambda x: mcbn.neighbors.predict(*model, x, memory, full_cov=True)
    units = {"target_scale": tiny.SCALE, "y_train": training[1] * tiny.SCALE}
    method = "conditioned draws with neighbors"
    predictor = tiny.fit(
        X_TRAIN, X_VAL, val[1] * tiny.SCALE, correlated=True, method=method, **units
    )
    if name == "recalibrate":
        predictor = predictor.recalibrate(KEY, X_VAL, val[1] * tiny.SCALE)
    predictor.save(tmp_path / "file")
    loaded = mcbn.Predictor.load(tmp_path / "file", NET, PARAMS)
    return lambda x: loaded.predict(x, full_cov=True).rescale(1 / tiny.SCALE)


@pytest.mark.filterwarnings("ignore:The fit reached")
@pytest.mark.parametrize(
    "name",
    [
        "condition",
        "cross_fit",
        "fit_scales",
        "choose_batch_size",
        "neighbors",
        "fit",
        "recalibrate",
    ],
)
def test_every_regression_fit_gives_sums_and_differences_their_variance(name, tmp_path):
    x = normal(3000, 3, seed=9)
    prediction = fits(name, tmp_path)(x)
    errors, cov = targets(x, 3) - np.asarray(prediction.mean), np.asarray(prediction.cov)
    close(np.diagonal(cov, axis1=1, axis2=2), prediction.var)
    for weights in ([1, 1], [1, -1]):
        close(np.mean((errors @ weights) ** 2) / np.mean(cov @ weights @ weights), 1, 0.07)


def test_the_joint_nll_is_scipys_with_missing_outputs_left_out():
    prediction = mcbn.summarize(
        normal(7, 5, 4), mcbn.Gaussian(2.0, correlation=STEPS), full_cov=True
    )
    y, where = noise(5), normal(5, 4, seed=1) < 0.5
    where[0], where[1] = False, True
    rows = list(zip(*jax.device_get((prediction.mean, prediction.cov)), y, where, strict=True))
    expected = [
        distributions.multivariate_normal(mean[kept], cov[kept][:, kept]).logpdf(target[kept])
        for mean, cov, target, kept in rows
        if kept.any()
    ]
    nll = functools.partial(metrics.nll, y=np.where(where, y, np.nan), where=where, joint=True)
    close(nll(prediction), -np.mean(expected), 1e-4)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(jax.grad(nll)(prediction)))
    with pytest.raises(ValueError, match="full_cov=True"):
        nll(dataclasses.replace(prediction, cov=None))


def test_a_checkpoint_from_before_the_field_still_opens(tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        old = {"tau": np.array([4.0], np.float32), "variance_scale": np.array([2.0], np.float32)}
        checkpointer.save(tmp_path / "step", old)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", mcbn.Gaussian([1.0], [1.0]))
    same(restored, mcbn.Gaussian([4.0], [2.0]))


def test_bad_input_is_refused():
    for matrix in ([[1, 2], [2, 1]], [[2, 0], [0, 2]], [[1, 0.5], [0, 1]], [1, 1]):
        with pytest.raises(ValueError, match="correlation must be a symmetric"):
            mcbn.Gaussian(1.0, correlation=matrix)
    with pytest.raises(ValueError, match="from 0 to 1"):
        mcbn.Gaussian(1.0, correlation=STEPS, correlated_share=2)
    with pytest.raises(ValueError, match="for 4 outputs, but the model has 2"):
        by_likelihood(mcbn.Gaussian(1.0, correlation=STEPS))(X)
    with pytest.raises(ValueError, match="correlated is for regression"):
        tiny.fit(y_val=truth(tiny.X_VAL).argmax(-1), likelihood=mcbn.Categorical, correlated=True)

"""Sampled functions against the covariance of the draws, and of a Gaussian process in NumPy."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcbn_jax as mcbn
from tests.helpers import KEY, close, normal, same
from tests.predictor import tiny
from tests.predictor.tiny import NET, PARAMS, X_TRAIN, X_VAL, outputs

X, MANY = normal(4, 3, seed=6) / 2, 40_000


@functools.cache
def draws():
    return mcbn.sample_stats(KEY, NET, PARAMS, X_TRAIN, batch_size=16, num_samples=12)


def sampled(likelihood, x=X, count=MANY, model=(NET, PARAMS), **keywords):
    return mcbn.sample_functions(KEY, *model, draws(), x, likelihood, num_samples=count, **keywords)


def stretched(x):
    """Targets that some sum of the draws explains."""
    return tiny.truth(1.2 * x + 0.3) + 0.1 * normal(len(x), 2, seed=len(x))


@functools.cache
def conditioned(is_linearized=False):
    model = mcbn.linearize(NET, PARAMS, draws()) if is_linearized else (NET, PARAMS)
    rows = X_TRAIN, stretched(X_TRAIN), X_VAL, stretched(X_VAL)
    return mcbn.calibration.condition(*model, draws(), *rows)


def test_they_have_the_draws_covariance_across_rows_and_outputs():
    flat = outputs(draws(), X).reshape(12, -1)
    found = np.asarray(sampled(mcbn.Gaussian(1.0, 3.0))).reshape(MANY, -1)
    close(found.mean(0), flat.mean(0), 0.01)
    close(np.cov(found.T), 3 * np.cov(flat.T, bias=True), 0.01)


def test_conditioned_ones_have_the_correlation_of_the_posterior():
    fit, found = conditioned(), np.asarray(sampled(conditioned()))
    assert fit.is_conditioned.all()
    for d in range(2):
        training, queries = (
            (each - each.mean(0)).T / np.sqrt(12) / float(fit.unit[d])
            for each in (outputs(draws(), x)[..., d] for x in (X_TRAIN, X))
        )
        ridge = float(fit.precisions[d].min()) - np.linalg.eigvalsh(training.T @ training).min()
        cov = queries @ np.linalg.solve(training.T @ training + ridge * np.eye(12), queries.T)
        std = np.sqrt(np.diag(cov))
        close(np.corrcoef(found[..., d].T), cov / np.outer(std, std), 0.02)


@pytest.mark.parametrize("kind", ["heteroscedastic", "conditioned", "linearized", "both"])
def test_their_mean_and_variance_are_those_of_predict_also_far_from_the_data(kind):
    pair = tiny.network(lambda *args: (tiny.apply(*args), jnp.exp(tiny.apply(*args) / 9)))
    model, likelihood = {
        "heteroscedastic": lambda: ((pair, PARAMS), mcbn.Heteroscedastic([2.0, 0.5])),
        "conditioned": lambda: ((NET, PARAMS), conditioned()),
        "linearized": lambda: (mcbn.linearize(NET, PARAMS, draws()), mcbn.Gaussian(1.0)),
        "both": lambda: ((NET, PARAMS), conditioned(is_linearized=True)),
    }[kind]()
    x = np.concatenate([X, 30 * X])
    found = np.asarray(sampled(likelihood, x, model=model), np.float64)
    prediction = jax.device_get(mcbn.predict(*model, draws(), x, likelihood))
    close(found.var(0) / prediction.epistemic_var, np.ones((8, 2)), 0.015)
    assert (np.abs(found.mean(0) - prediction.mean) < 0.02 * found.std(0)).all()


def test_one_key_gives_the_same_functions_on_any_rows_and_their_gradient():
    x = normal(40, 3, seed=7)
    whole = sampled(conditioned(), x, 3)
    close(sampled(conditioned(), x[[9, 2]], 3), whole[:, [9, 2]], 1e-4)
    close(sampled(conditioned(), x, 5, memory_budget=2**12)[:3], whole, 1e-4)

    def value(row):
        return sampled(conditioned(), row[None], 3)[1, 0, 0]

    steps = 0.01 * np.eye(3, dtype=np.float32)
    differences = [(value(X[0] + step) - value(X[0] - step)) / 0.02 for step in steps]
    close(jax.jit(jax.grad(value))(X[0]), np.array(differences), 2e-3)


def test_one_draw_gives_the_mean_and_a_finite_gradient():
    def values(x):
        return mcbn.sample_functions(
            KEY, NET, PARAMS, tiny.STANDARD, x, mcbn.Gaussian(1.0), num_samples=2
        )

    close(values(X), np.stack([tiny.truth(X)] * 2))
    close(jax.grad(lambda x: values(x)[0, :, 0].sum())(X), np.tile(PARAMS["w"][:, 0], (4, 1)), 1e-4)
    same(values(X[:0]).shape, (2, 0, 2))


def test_bad_input_is_refused():
    with pytest.raises(TypeError, match=r"for a regression.*sample_outputs"):
        sampled(mcbn.Categorical())
    with pytest.raises(ValueError, match="Lower num_samples"):
        sampled(mcbn.Gaussian(1.0), count=10**9)
    other = dataclasses.replace(conditioned(), draw_checksums=conditioned().draw_checksums + 1)
    with pytest.raises(ValueError, match="not the draws"):
        sampled(other)


def test_a_predictors_functions_are_in_the_targets_units():
    predictor = tiny.fitted()
    values, expected = (
        predictor.sample_functions(KEY, X_VAL[:5], num_samples=8000),
        predictor.predict(X_VAL[:5]),
    )
    standard = (values - expected.mean[None]) / np.sqrt(expected.epistemic_var)[None]
    close((standard.mean(0), standard.var(0)), (np.zeros((5, 2)), np.ones((5, 2))), 0.06)
    with pytest.raises(ValueError, match="the standard pass and neighbors give none"):
        tiny.fit(max_passes=1).sample_functions(KEY, X_VAL, num_samples=2)

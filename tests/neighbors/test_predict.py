import dataclasses

import jax
import numpy as np
import pytest
from scipy import special

import mcbn_jax as mcbn
from tests.helpers import close, same
from tests.neighbors import pooled
from tests.neighbors.pooled import DRAWS, NET, STANDARD, TARGETS, TRAIN, X, fitted, predict
from tests.predictor.tiny import PARAMS

HALF_PRECISION = 0.02  # The kept rows are in float16, and the weights are steep.


def plain(memory, x=X, stats=STANDARD):
    return jax.device_get(mcbn.predict(NET, PARAMS, stats, x, memory.likelihood))


@pytest.mark.parametrize("stats", [STANDARD, DRAWS], ids=["standard pass", "draws"])
def test_a_regression_is_that_of_numpy(stats):
    memory = fitted(mcbn.Gaussian, stats is DRAWS)
    weights, distance, inside = pooled.neighborhood(memory, X, stats, by_direction=False)
    base, found = plain(memory, X, stats), jax.device_get(predict(memory, X, stats))
    residuals = (pooled.values(TRAIN) - plain(memory, TRAIN, stats).mean)[:, 0]
    share, *shares = np.asarray(memory._coefficients[0])
    terms = (
        weights @ residuals**2,
        distance[:, 0],
        base.epistemic_var[:, 0],
        base.aleatoric_var[:, 0],
    )
    mean, var = (
        base.mean[:, 0] + share * weights @ residuals,
        shares[:4] @ np.array(terms) + shares[4],
    )
    assert inside.sum() > 30
    close(
        (found.mean[inside, 0], found.var[inside, 0]), (mean[inside], var[inside]), HALF_PRECISION
    )
    close(found.epistemic_var, base.epistemic_var)


def test_an_output_without_a_gain_is_left_as_it_was():
    memory = fitted()
    assert memory.is_corrected.tolist() == [True, False] and "1 of 2 output" in repr(memory)
    close(
        *(jax.tree.map(lambda a: a[:, 1], each) for each in (predict(memory), plain(memory))), 1e-6
    )


@pytest.mark.parametrize(("kind", "stats"), [(mcbn.Categorical, DRAWS), (mcbn.Bernoulli, STANDARD)])
def test_a_classifier_is_that_of_numpy(kind, stats):
    def by_class(probs):
        return probs[:, None] if kind is mcbn.Categorical else np.stack([1 - probs, probs], -1)

    memory = fitted(kind, stats is DRAWS)
    weights, _, inside = pooled.neighborhood(memory, X, stats, by_direction=True)
    average = jax.tree.map(lambda leaf: leaf.mean(0, keepdims=True), stats)
    labels = np.eye(2)[TARGETS[kind](TRAIN).astype(int)].reshape(len(TRAIN), -1, 2)
    answers = by_class(np.asarray(plain(memory, TRAIN, average).probs))
    base, found = plain(memory, X, stats), predict(memory, X, stats)
    terms = [np.tensordot(weights, each, 1) + 0.02 for each in (labels, answers)]
    logs = np.log([by_class(np.asarray(base.probs)), *terms])
    expected = special.softmax(np.tensordot(np.asarray(memory._coefficients), logs, 1), -1)
    close(by_class(np.asarray(found.probs))[inside], expected[inside], HALF_PRECISION)
    close(found.mutual_information, np.minimum(base.mutual_information, found.entropy))
    y = TARGETS[kind](X)
    assert mcbn.metrics.nll(found, y) < 0.9 * mcbn.metrics.nll(base, y)


@pytest.mark.parametrize("kind", [mcbn.Gaussian, mcbn.Categorical])
def test_the_nearest_rows_are_those_of_numpy(kind):
    x = np.concatenate([X, TRAIN[77:78], X[:1] * np.nan])
    found = mcbn.neighbors.nearest(NET, PARAMS, STANDARD, x, fitted(kind), k=3)
    expected = np.sqrt(np.abs(pooled.distances(x[:-1], STANDARD, kind is mcbn.Categorical)))
    close(found.distances[:-1], np.sort(expected)[:, :3], 0.01)
    close(
        np.take_along_axis(expected, np.asarray(found.indices[:-1]), 1),
        np.sort(expected)[:, :3],
        0.01,
    )
    assert found.indices[-2, 0] == 77 and found.indices[-1].tolist() == [-1] * 3


@pytest.mark.parametrize("far", [8, 1e4, 1e25])
def test_far_from_the_data_nothing_narrows(far):
    found, base = predict(fitted(), X + far), plain(fitted(), X + far)
    close(found.mean, base.mean)
    assert np.all(found.var >= base.var * (1 - 1e-5))
    labels = fitted(mcbn.Categorical)
    close(predict(labels, X + far).probs, plain(labels, X + far).probs)


def test_it_is_the_same_under_jit_on_a_mesh_in_tiles_and_for_any_number_of_rows(compiles):
    memory = fitted(mcbn.Gaussian, True)
    expected = predict(memory, X, DRAWS)
    close(jax.jit(predict)(memory, X, DRAWS), expected)
    mesh = jax.make_mesh((4,), ("devices",), devices=jax.devices("cpu"))
    close(predict(memory, X, DRAWS, mesh=mesh), expected)
    close(predict(memory, X, DRAWS, tile=(4, 7)), expected)
    close(predict(memory, X[:1], DRAWS).mean, expected.mean[:1])
    assert predict(memory, X[:0], DRAWS).mean.shape == (0, 2)
    close(np.diagonal(predict(memory, X, DRAWS, full_cov=True).cov, 0, 1, 2), expected.var)
    compiles.clear()
    assert predict(memory, X[:35], DRAWS).mean.shape == (35, 2) and not compiles


def test_nearest_and_row_stats_serve_other_sizes_from_the_same_programs(compiles):
    def answers(x):
        model = NET, PARAMS, DRAWS, x
        return mcbn.neighbors.nearest(*model, fitted(mcbn.Gaussian, True)), mcbn.row_stats(*model)

    expected = jax.tree.map(lambda leaf: np.asarray(leaf)[:35], answers(X))
    compiles.clear()
    close(answers(X[:35]), expected)
    assert not compiles


def test_a_row_that_is_not_finite_spoils_no_other():
    x = X.copy()
    x[3] = np.nan
    found = predict(fitted(), x)
    same(np.isnan(found.mean).any(1), np.arange(40) == 3)
    close(np.delete(found.mean, 3, 0), np.delete(predict(fitted()).mean, 3, 0))


@pytest.mark.optimized
def test_under_jit_other_weights_give_probabilities_of_nan():
    def probs(params):
        return mcbn.neighbors.predict(NET, params, STANDARD, X[:3], memory).probs

    memory = fitted(mcbn.Categorical)
    assert np.isnan(jax.jit(probs)({"w": 2 * PARAMS["w"]})).all()


def test_other_draws_and_weights_are_refused_or_give_nan():
    memory, other = fitted(), {"w": 2 * PARAMS["w"]}
    with pytest.raises(ValueError, match="other draws"):
        predict(memory, X, DRAWS)
    with pytest.raises(ValueError, match="other weights"):
        mcbn.neighbors.predict(NET, other, STANDARD, X, memory)
    assert np.isnan(jax.jit(mcbn.neighbors.predict)(NET, other, STANDARD, X, memory).mean).all()
    with pytest.raises(TypeError, match=r"must come from `neighbors\.fit`"):
        predict(memory.likelihood)
    with pytest.raises(ValueError, match="cannot describe single rows"):
        mcbn.row_stats(dataclasses.replace(NET, row_stats=None), PARAMS, STANDARD, X)

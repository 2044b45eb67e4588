import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import mcbn_jax as mcbn
from mcbn_jax.neighbors._space import Sketch
from tests.helpers import close, draw, normal, problem, same
from tests.neighbors.pooled import DRAWS, NET, STANDARD, TRAIN, VAL, X, fit, fitted, predict, values
from tests.predictor import tiny
from tests.predictor.tiny import PARAMS

Y = values(TRAIN)
PAIRS = list(zip(np.split(TRAIN, 11), np.split(Y, 11), strict=True))


@pytest.mark.parametrize("loader", [list, iter, reversed, itertools.cycle])
def test_a_loader_in_any_order_gives_what_arrays_give(loader):
    memory = fit(x_train=loader(PAIRS), y_train=None)
    assert len(memory.indices) == len(TRAIN)
    close(predict(memory), predict(fitted()), 1e-2)


def test_it_keeps_a_fair_sample_of_max_rows_in_max_directions(capsys):
    order = np.argsort(Y[:, 0])
    memory = fit(
        x_train=TRAIN[order], y_train=Y[order], max_rows=300, max_directions=2, progress=True
    )
    assert "300 training rows in 2 directions" in repr(memory)
    assert len(set(memory.indices.tolist())) == 300 and 480 < memory.indices.mean() < 620
    found = mcbn.neighbors.nearest(NET, PARAMS, STANDARD, TRAIN[order][memory.indices], memory)
    assert (np.asarray(found.indices) == np.asarray(memory.indices)[:, None]).any(1).all()
    assert "1100/1100" in capsys.readouterr().err


def test_a_sketch_of_many_features_keeps_their_distances():
    table = normal(40, 3001) * np.geomspace(0.2, 5, 3001, dtype=np.float32)[None]
    sketches, standardized = np.asarray(Sketch.of(table, 512)(table)), table / table.std(0)
    ratios = np.linalg.norm(np.diff(sketches, axis=0), axis=1) / np.linalg.norm(
        np.diff(standardized, axis=0), axis=1
    )
    assert sketches.shape == (40, 512) and np.abs(ratios - 1).max() < 0.12


def test_copies_count_once_and_flatter_nothing():
    tripled = fit(x_train=np.tile(TRAIN, (3, 1, 1)), y_train=np.tile(Y, (3, 1)))
    same(predict(tripled), predict(fitted()))
    leaky, unseen = fit(x_val=TRAIN[:200], y_val=Y[:200], full_output=True)
    assert np.std(unseen.mean - Y[:200], 0).min() > 0.97 * np.std(
        (tiny.truth(TRAIN).mean(1) - Y)[:200, 1]
    )
    assert predict(leaky, TRAIN[:40]).std.min() > 0.15  # The noise has 0.2.


def test_masked_targets_teach_nothing():
    where = np.ones_like(Y, bool)
    where[::2, 0], where[1] = False, False
    memory = fit(y_train=np.where(where, Y, np.nan), where_train=where)
    assert 1 not in memory.indices and memory.is_corrected[0]
    assert mcbn.metrics.rmse(predict(memory), values(X)) < 0.3


def test_conditioned_draws_and_a_variance_head_are_corrected():
    conditioned = mcbn.calibration.condition(NET, PARAMS, DRAWS, TRAIN, Y, VAL, values(VAL))
    memory = fit(stats=DRAWS, likelihood=conditioned)
    base = mcbn.predict(NET, PARAMS, DRAWS, X, conditioned)
    assert mcbn.metrics.nll(predict(memory, X, DRAWS), values(X)) < mcbn.metrics.nll(
        base, values(X)
    )

    net = tiny.network(lambda *given: (NET.apply(*given), 1 + 0 * NET.apply(*given)))
    memory = fit(net=net, likelihood=mcbn.Heteroscedastic)
    close(mcbn.neighbors.predict(net, PARAMS, STANDARD, X, memory), predict(fitted()), 1e-3)


def test_the_full_output_is_of_unseen_rows():
    y = values(VAL)
    y[7, 0] += 2.5
    given = {"likelihood": mcbn.Gaussian(4.0), "full_output": True}
    first, second = (fit(y_val=each, **given)[1] for each in (values(VAL), y))
    is_moved = np.abs(first.mean - second.mean)[:, 0] > 1e-6
    assert not is_moved[2::5].any() and is_moved.sum() > 100


def test_among_many_outputs_chance_shows_no_gain():
    net = tiny.network(lambda *given: jnp.tile(NET.apply(*given), (1, 20)))
    noise = normal(len(TRAIN) + 40, 40)
    y_train, y_val = np.split(
        np.tile(tiny.truth(np.r_[TRAIN, VAL[:40]]).mean(1), 20) + noise, [-40]
    )
    rows = {"y_train": y_train, "x_val": VAL[:40], "y_val": y_val, "full_output": True}
    memory, unseen = fit(net=net, likelihood=mcbn.Gaussian(1.0), **rows)
    base = mcbn.predict(net, PARAMS, STANDARD, VAL[:40], memory.likelihood)
    assert memory.is_corrected.any() and mcbn.metrics.compare(unseen, base, y_val).overall.high > 0


def test_a_wrapper_of_an_adapter_s_network_is_answered_by_its_own_outputs():
    inner, params, stats, x, data = problem()
    net = dataclasses.replace(inner, apply=lambda *given: inner.apply(*given) + 100)
    model, y = (net, params, draw(stats, slice(1))), 100 + normal(60, 3)
    memory = mcbn.neighbors.fit(*model, data[:30], y[:30], data[30:], y[30:], mcbn.Gaussian)
    assert np.abs(mcbn.neighbors.predict(*model, x, memory).mean - 100).max() < 10


def test_a_memory_fitted_on_frames_takes_columns_by_name():
    frames = [pd.DataFrame(x[:, 0], columns=list("abc")) for x in (TRAIN, VAL, X)]
    y_train, y_val = (tiny.wavy(each.to_numpy()) for each in frames[:2])
    memory = fit(net=tiny.NET, x_train=frames[0], y_train=y_train, x_val=frames[1], y_val=y_val)
    model = tiny.NET, PARAMS, STANDARD
    expected = mcbn.neighbors.predict(*model, X[:, 0], memory)
    same(mcbn.neighbors.predict(*model, frames[2][list("cab")], memory), expected)


SPOILT = np.where(np.arange(len(TRAIN))[:, None, None] == 9, np.nan, TRAIN)
REFUSALS = {
    "cannot correct dense outputs": {"net": tiny.NET},
    "Row 9 of x_train": {"x_train": SPOILT},
    "y_train has shape": {"y_train": Y[1:]},
    "y_train must be finite": {"y_train": Y * np.nan},
    "cannot be lined up with y_train": {"x_train": iter(PAIRS)},
    "1 different row": {"x_train": TRAIN[[0] * 9], "y_train": Y[[0] * 9]},
    "max_rows must be at least 2": {"max_rows": 0},
    "Lower max_rows": {"x_train": iter(PAIRS), "y_train": None, "max_rows": 10**9},
    "must be mcbn.Gaussian": {"likelihood": "gaussian"},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(**REFUSALS[message])


def test_it_names_a_sentinel_or_other_units_and_is_refused_under_jit():
    y = Y.copy()
    y[5, 0] = -9999
    with pytest.warns(UserWarning, match="Row 5 of y_train"):
        fit(y_train=y)
    with pytest.warns(UserWarning, match="in the same units"):
        fit(y_train=Y + 10)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda y: fit(y_val=y))(values(VAL))

"""`shift.fit`: what it reads, what it learns, and what it refuses."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcbn_jax as mcbn
from mcbn_jax._engine.devices import as_options
from mcbn_jax.shift import _metric, _usual, detect, novelty
from mcbn_jax.shift._novelty import stats_of_each_row
from tests.adapters.subjects import FRAMEWORKS, X
from tests.adapters.test_contract import build, marked
from tests.helpers import MIB, close, draw, normal, same
from tests.shift import watched
from tests.shift.watched import NET, PARAMS, ROWS, SEQUENCES, SIZE, fit, monitor


def as_layer(features):
    mean, log_std = np.split(features.astype(np.float32), 2, axis=1)
    return {"a": mcbn.LayerStats(mean, np.exp(2 * log_std))}


def test_the_metric_finds_the_covariance_and_shrinks_it_only_for_want_of_data():
    mixing = np.triu(np.ones((6, 6))) / 4
    many = _metric.learn(*(as_layer(normal(3000, 6, seed=s) @ mixing) for s in (0, 1)))["a"]
    close(watched.covariance(many) * np.outer(many.scale, many.scale), mixing.T @ mixing, 0.03)
    few = _metric.learn(*(as_layer(normal(30, 60, seed=s)) for s in (0, 1)))["a"]
    assert few.basis.shape == (60, 29) and few.residual > 0.5
    close(few.basis.T @ few.basis, np.eye(29))


def test_the_parts_share_no_row():
    parts = _usual.assign_roles(np.random.default_rng(0), 600)
    assert list(map(len, parts)) == [200, 100, 300]
    same(np.sort(np.concatenate(parts)), np.arange(600))


def test_it_holds_no_input_row():
    (fillers,) = monitor()._rows.fillers
    assert fillers.shape == (15, 4) and not np.isin(fillers, ROWS).any()
    assert not monitor("sequences")._rows.fillers
    assert "15 made-up rows, and the entropy" in repr(monitor())


def test_a_memory_map_or_an_endless_loader_gives_the_monitor_of_the_array(tmp_path):
    np.save(tmp_path / "x.npy", ROWS)
    loader = itertools.cycle([ROWS[i : i + 70]] for i in range(0, len(ROWS), 70))
    for x in (np.load(tmp_path / "x.npy", mmap_mode="r"), loader):
        close(fit(x, likelihood=mcbn.Categorical()), monitor())


def test_a_regressions_likelihood_changes_nothing():
    same(fit(SEQUENCES, likelihood=mcbn.Gaussian(1.0)), monitor("sequences"))


def test_a_mesh_and_a_budget_change_no_result():
    mesh = jax.make_mesh((4,), ("devices",), devices=jax.devices("cpu"))
    spread, expected = fit(SEQUENCES, mesh=mesh, memory_budget=2**14), monitor("sequences")
    close(spread._batches.reference, expected._batches.reference, 0.01)
    close(spread._rows.reference, expected._rows.reference, 0.01)


def test_two_inputs_two_heads_a_dense_layer_and_a_model_that_needs_pairs():
    def batch_stats(params, batch):
        sequences, rows = batch
        rows = rows.reshape(-1, 2, 4).reshape(-1, 4)
        dense = mcbn.LayerStats(rows.mean(0), rows.var(0))
        return watched.batch_stats(params, sequences) | {"dense": dense}

    def apply(params, stats, x):
        return watched.apply(params, stats, x[0]), x[1] - stats["dense"].mean[None]

    net, x = mcbn.from_functions(batch_stats, apply), (SEQUENCES, ROWS)
    fitted = fit(x, net, likelihood=(mcbn.Categorical(), mcbn.Gaussian(1.0)))
    assert "their own statistics in 2 layers, and the entropy" in repr(fitted)
    found = detect(net, PARAMS, fitted, (SEQUENCES[:SIZE], ROWS[:SIZE] + 1))
    assert found.by_layer["dense"] > 3 > found.by_layer["stem"]


@pytest.mark.filterwarnings("error")
def test_rounding_in_dead_units_and_in_directions_without_variance_raises_no_alarm():
    params = PARAMS | {"first": PARAMS["first"] * np.float32([1, 1, 1, 1, 1, 0])}
    x = np.repeat(100 + normal(1200, 1), 4, axis=1)
    fitted, batch = fit(x, params=params), 100 + np.repeat(normal(SIZE, 1, seed=1), 4, axis=1)
    rounded = np.where(normal(SIZE, 4) > 0, np.nextafter(batch, np.inf), batch)
    expected = detect(NET, params, fitted, batch)
    assert expected.p_value > 0.05
    close(detect(NET, params, fitted, rounded), expected, 0.02)


def test_the_monitor_of_resnet_50_stays_under_256_mib():
    stages = [(64, 3), (128, 4), (256, 6), (512, 3)]
    widths = [64] + [w for n, blocks in stages for w in [n, n, 4 * n] * blocks + [4 * n]]
    assert 2 * sum(widths) == 53_120
    for copies, itemsize in ((1, 4), (1, 8), (10, 4)):
        features = dict(enumerate(2 * width for width in widths * copies))
        ranks = _metric.ranks(features, 2048, itemsize)
        one_metric = sum(count * (ranks[i] + 2) + ranks[i] + 3 for i, count in features.items())
        assert itemsize * (3 * one_metric + sum(features.values())) < 256 * MIB


def test_refusals():
    spoiled = np.where(np.arange(1200)[:, None] == 7, np.nan, ROWS)
    for keywords, message in [
        ({"x": ROWS[:159]}, "159 rows.*at least 160.*lower batch_size to 7"),
        ({"x": ROWS[:99], "batch_size": 2}, "at least 100"),
        ({"x": spoiled}, "Row 7 of x is not finite"),
        ({"x": iter([])}, "yields no batches"),
        ({"x": iter([ROWS, SEQUENCES])}, "Only their number of rows may differ"),
        ({"batch_size": 1}, "batch_size must be at least 2"),
        ({"num_samples": 5}, "num_samples must be at least 20"),
        ({"num_samples": 10**9}, "Lower num_samples"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(**keywords)
    with pytest.raises(TypeError, match=r"pass iter\(x\)"):
        fit([ROWS[:100], ROWS[100:]])
    with pytest.raises(TypeError, match="must be an instance"):
        fit(likelihood=mcbn.Categorical)
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(fit)(jnp.asarray(ROWS))


@pytest.mark.usefixtures("rank_promotion")
@pytest.mark.parametrize("name", marked(FRAMEWORKS))
def test_every_adapter_gives_each_row_the_statistics_of_its_own_batch(name):
    """That is all that a monitor asks of an adapter, beyond what drawing does."""
    net, params = build(name).wrap()
    stats = stats_of_each_row(net, as_options(None, None), 1, params, [X[1:]], X[:2])
    close(draw(stats, 0), jax.jit(net.batch_stats)(params, X))


@pytest.mark.torch
@pytest.mark.usefixtures("rank_promotion")
def test_a_pytorch_module_which_refuses_a_batch_of_one_dense_row():
    net, params = build("torch").wrap()
    fitted, x = fit(normal(160, 3), net, params), normal(SIZE, 3, seed=1)
    assert detect(net, params, fitted, x + 10).p_value < 0.05
    x[0] = 20
    assert novelty(net, params, fitted, x).argmin() == 0

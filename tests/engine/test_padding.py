"""Requests of any size share a few programs, and their padding shows nowhere."""

import dataclasses
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from scipy import special

import mcbn_jax as mcbn
from mcbn_jax._base import jax_internals
from mcbn_jax._data import chunks
from mcbn_jax._engine import padding
from mcbn_jax._engine.tiling import capacity_for, rows_below, size_classes
from tests.helpers import close, draw, normal, same
from tests.predictor.tiny import OFFSET, PARAMS, SCALE, X, apply, fitted, network, outputs

NOISE = mcbn.Gaussian(2.0)
STATS = {"norm": mcbn.LayerStats(normal(6, 3, seed=5), 1 + normal(6, 3, seed=6) ** 2)}
SAMPLES = outputs(STATS, X)
NET = network()


def new_network(apply=apply):
    """One that shares no program with any other."""
    return network(lambda *args: apply(*args))


def predict(x, likelihood=NOISE, net=NET, **keywords):
    return mcbn.predict(net, PARAMS, STATS, x, likelihood, **keywords)


def check(prediction, num_rows):
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(prediction))
    close(prediction.mean, SAMPLES[:, :num_rows].mean(0))
    close(prediction.epistemic_var, SAMPLES[:, :num_rows].var(0))


def test_a_hundred_sizes_take_ten_programs(compiles):
    net = new_network()
    predict(X[:0], net=net)
    compiles.clear()
    for num_rows in range(1, 101):
        check(predict(X[:num_rows], net=net), num_rows)
        check(predict(jax.device_put(X[:num_rows]), net=net), num_rows)
    assert len(compiles) == 10


def test_the_loop_stops_after_the_real_rows():
    seen = []

    def watched(params, stats, x):
        jax.debug.callback(seen.append, x)
        return apply(params, stats, x)

    check(predict(X[:17], net=network(watched), tile=(6, 4)), 17)
    jax.effects_barrier()
    same(np.concatenate(seen), X[[*range(16), *range(13, 17)]])


def test_every_size_has_one_class_and_fits_its_capacity():
    classes = list(size_classes(600))
    assert [size for sizes in classes for size in sizes] == list(range(601))
    assert {capacity_for(size) for size in range(9, 601)} == {32, 128, 256, 512, 1024}
    for sizes in classes[9:]:
        (capacity,) = set(map(capacity_for, sizes))
        assert rows_below(capacity) < sizes[0] <= sizes[-1] <= capacity


def test_the_other_results_share_programs_too(compiles):
    for num_rows in (9, 21):
        compiles.clear()
        arguments = NET, PARAMS, STATS, X[:num_rows]
        close(mcbn.sample_outputs(*arguments, tile=(4, 3)), SAMPLES[:, :num_rows])
        errors = mcbn.standard_error(*arguments, NOISE)
        close(errors["mean"], SAMPLES[:, :num_rows].std(0, ddof=1) / np.sqrt(6))
    assert not compiles


def test_pytrees_heads_and_covariances(compiles):
    def two_heads(params, stats, x):
        y = apply(params, stats, x["a"] + x["b"][:, None])
        return {"size": y, "class": 9 * y}

    net = mcbn.from_functions(lambda p, x: NET.batch_stats(p, x["a"]), two_heads)
    heads = {"size": NOISE, "class": mcbn.Categorical()}
    for num_rows in (17, 29):
        compiles.clear()
        x = {"a": X[:num_rows] - 1, "b": jax.device_put(np.ones(num_rows, np.int32))}
        result, f = predict(x, heads, net, full_cov=True, tile=(4, 5)), SAMPLES[:, :num_rows]
        cov = [np.cov(f[:, n].T, bias=True) + np.eye(2) / 2 for n in range(num_rows)]
        close(result["size"].cov, cov)
        close(np.exp(result["class"].log_probs), special.softmax(9 * f, -1).mean(0))
    assert not compiles


@pytest.mark.parametrize("tile", [None, (2, 3)])
def test_padding_is_no_evidence(tile):
    """Ten labels inside [0, 1] draw a warning, and twenty a refusal."""
    echo = network(lambda params, stats, x: x[:, :1])

    def outcome(num_rows):
        x = np.linspace(0.05, 0.95, num_rows)[:, None].repeat(3, 1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            predict(x, mcbn.Bernoulli(), echo, tile=tile)
        return len(caught)

    assert (outcome(9), outcome(10), outcome(19)) == (0, 1, 1)
    with pytest.raises(ValueError, match="look like probabilities"):
        outcome(20)


def test_padding_sways_no_check_of_units():
    """The typical row has a spread that the offset would blur, and the last row has not."""
    exact = {"likelihood": mcbn.Gaussian(np.inf), "stats": STATS}
    net = network(lambda params, stats, x: x[:, :2] * stats["norm"].mean[0])
    predictor = dataclasses.replace(fitted(), net=net, **exact)
    tiny, large = np.full((1, 3), 1e-6), np.ones((1, 3))
    with pytest.raises(ValueError, match="too coarse"):
        predictor.predict(np.concatenate([tiny] * 8 + [large]))
    mean = predictor.predict(np.concatenate([large] * 8 + [tiny])).mean
    close(mean[0], STATS["norm"].mean[:, 0].mean() * SCALE + OFFSET)


def test_limits_and_messages_count_the_real_rows(compiles):
    for _ in range(2):
        compiles.clear()
        check(predict(X[:11], full_cov=True, max_result_bytes=11 * 16), 11)
    assert not compiles
    with pytest.raises(ValueError, match="full_cov for 12 rows"):
        predict(X[:12], full_cov=True, max_result_bytes=11 * 16)
    with pytest.raises(ValueError, match="6 draws of 11 rows"):
        mcbn.sample_outputs(NET, PARAMS, STATS, X[:11], max_result_bytes=100)
    with pytest.raises(ValueError, match=r"x, of shape \(11, 5\)"):
        predict(normal(11, 5))


@pytest.mark.parametrize("most_bytes", [300, 500], ids=["inputs", "results"])
def test_a_large_request_runs_as_it_came(most_bytes, monkeypatch):
    monkeypatch.setattr(padding, "MOST_PADDED_BYTES", most_bytes)
    traced = []
    net = new_network(lambda params, stats, x: traced.append(len(x)) or apply(params, stats, x))
    check(predict(X[:11], net=net), 11)
    assert 11 in traced
    traced.clear()
    check(predict(X[:11], net=net), 11)
    assert not traced


def test_padding_is_no_nan_to_debug():
    net = new_network()
    with jax.debug_nans():
        check(predict(X[:11], net=net), 11)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("size", [3, 4], ids=["over rows", "over draws"])
def test_on_a_mesh(kind, size, compiles):
    mesh = jax.make_mesh((size,), ("devices",), (kind,), devices=jax.devices("cpu")[:size])
    net, stats, f = new_network(), draw(STATS, slice(4)), SAMPLES[:4]
    for num_rows in (9, 23):
        compiles.clear()
        x = jax.device_put(X[:num_rows], NamedSharding(mesh, PartitionSpec()))
        prediction = mcbn.predict(net, PARAMS, stats, x, NOISE, mesh=mesh, tile=(1, 2))
        samples = mcbn.sample_outputs(net, PARAMS, stats, x, mesh=mesh, tile=(1, 2))
        close(prediction.epistemic_var, f[:, :num_rows].var(0))
        close(samples, f[:, :num_rows])
        assert prediction.mean.sharding.is_equivalent_to(x.sharding, 2)
    assert not compiles


def test_inputs_that_are_split_over_devices_stay_so(monkeypatch):
    monkeypatch.setattr(padding, "resized", None)
    mesh, net = jax.sharding.Mesh(np.array(jax.devices("cpu")[:3]), "rows"), new_network()
    split = jax.device_put(X[:12], NamedSharding(mesh, PartitionSpec("rows")))
    check(predict(split, net=net, mesh=mesh), 12)


@pytest.mark.parametrize("has_internal", [True, False])
def test_results_stay_on_the_device_of_the_inputs(has_internal, monkeypatch):
    if not has_internal:
        monkeypatch.setattr(jax_internals, "_array_type", None)
    device = jax.devices("cpu")[2]
    prediction = predict(jax.device_put(X[:11], device))
    check(prediction, 11)
    assert prediction.mean.devices() == {device} and prediction.mean.committed
    assert not predict(X[:11]).mean.committed


def test_this_jax_has_the_quick_way_to_put_an_array(monkeypatch):
    like = jnp.zeros(3)
    monkeypatch.setattr(jax, "device_put", None)
    same(jax_internals.put_like(X[:2], like), X[:2])


@pytest.mark.parametrize("on_accelerator", [False, True])
def test_a_request_on_the_device_makes_no_implicit_transfer(on_accelerator, monkeypatch):
    if on_accelerator:  # There `np.asarray` would be an implicit transfer.
        monkeypatch.setattr(chunks, "is_in_host_memory", lambda array: False)
        monkeypatch.setattr(chunks, "np", types.SimpleNamespace(ndarray=np.ndarray, empty=np.empty))
    net = new_network()
    params, stats, x, noise = jax.device_put((PARAMS, STATS, X[:11], NOISE))
    with jax.transfer_guard("disallow"):
        prediction = mcbn.predict(net, params, stats, x, noise)
    check(prediction, 11)


def test_a_caller_s_mesh_outlasts_no_call():
    with jax.set_mesh(jax.make_mesh((4,), ("devices",), devices=jax.devices("cpu"))):
        check(predict(X[:13]), 13)
    assert not predict(X[:13]).mean.committed


def test_weak_types_and_keys_survive_padding():
    weak, keys = jnp.full((5, 2), 1.0), jax.random.split(jax.random.key(0), 5)
    more_weak, more_keys = chunks.resized((weak, keys), 8)
    assert more_weak.weak_type and more_weak.shape == (8, 2)
    assert (more_keys == keys[np.array([0, 1, 2, 3, 4, 4, 4, 4])]).all()

"""After a warm-up no request compiles."""

import dataclasses

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import mcbn_jax as mcbn
from mcbn_jax._data import chunks
from mcbn_jax._engine import padding
from tests.engine.test_padding import NET, NOISE, SAMPLES, STATS, new_network
from tests.helpers import close
from tests.predictor.tiny import PARAMS, X, classifier, fitted, network


def test_no_request_up_to_the_size_compiles(compiles, monkeypatch):
    monkeypatch.setattr(padding, "_WORTH_ITS_OWN_PROGRAM", X[:32].nbytes)
    net = new_network()
    mcbn.warm_up(net, PARAMS, STATS, X[:1], NOISE, max_rows=40, full_cov=True)
    compiles.clear()
    for num_rows in range(41):
        prediction = mcbn.predict(net, PARAMS, STATS, X[:num_rows], NOISE, full_cov=True)
        close(prediction.mean, SAMPLES[:, :num_rows].mean(0))
    assert not compiles


@pytest.mark.parametrize(
    ("make", "method", "on_accelerator"),
    [(fitted, "interval", True), (classifier, "label_sets", False)],
)
def test_a_predictor(make, method, on_accelerator, compiles, monkeypatch):
    if on_accelerator:
        monkeypatch.setattr(chunks, "is_in_host_memory", lambda array: False)
    predictor = dataclasses.replace(make(), net=new_network())
    expected = jax.device_get(jax.jit(getattr(predictor, method))(X[:11]))
    predictor.warm_up(jax.device_put(X[:2]), max_rows=11)
    compiles.clear()
    for num_rows in range(12):
        x = jax.device_put(X[:num_rows])
        predictor.predict(x)
        result = getattr(predictor, method)(x)
        close(result, jax.tree.map(lambda leaf, rows=num_rows: leaf[:rows], expected))
    assert not compiles


def test_an_accelerator_compiles_nothing_for_the_sizes_between_capacities(compiles, monkeypatch):
    monkeypatch.setattr(chunks, "is_in_host_memory", lambda array: False)
    net = new_network()
    params, stats, noise = jax.device_put((PARAMS, STATS, NOISE))
    compiles.clear()
    mcbn.warm_up(net, params, stats, jax.device_put(X[:1]), noise, max_rows=64)
    assert len(compiles) == len([*range(9), 32, 128])
    compiles.clear()
    for num_rows in range(65):
        x = jax.device_put(X[:num_rows])
        with jax.transfer_guard("disallow"):
            prediction = mcbn.predict(net, params, stats, x, noise)
        assert isinstance(prediction.mean, jax.Array)
        close(prediction.mean, SAMPLES[:, :num_rows].mean(0))
    assert not compiles


def test_inputs_that_numpy_cannot_hold_are_warmed_up_too(compiles):
    def weakly_typed(num_rows):
        return jax.numpy.full((num_rows, X.shape[1]), 0.5)

    net, x = new_network(), weakly_typed(10)
    mcbn.warm_up(net, PARAMS, STATS, weakly_typed(1), NOISE, max_rows=10)
    compiles.clear()
    assert len(mcbn.predict(net, PARAMS, STATS, x, NOISE).mean) == 10 and not compiles


@pytest.mark.filterwarnings("error")
def test_the_repeated_example_is_no_evidence():
    echo = network(lambda params, stats, x: x)
    mcbn.warm_up(echo, PARAMS, STATS, [[0.1, 0.5, 0.9]], mcbn.Bernoulli(), max_rows=4)


def test_refusals():
    def warm_up(x=X, **keywords):
        mcbn.warm_up(NET, PARAMS, STATS, x, NOISE, **keywords)

    limited = {"full_cov": True, "max_result_bytes": 11 * 16}
    with pytest.raises(ValueError, match=r"cannot be padded.*Pass max_rows=9"):
        warm_up(max_rows=11, **limited)
    warm_up(max_rows=9, **limited)
    with pytest.raises(ValueError, match="max_rows must be at least 1"):
        warm_up(max_rows=0)
    with pytest.raises(ValueError, match="x has no rows"):
        warm_up(X[:0], max_rows=1)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: warm_up(x, max_rows=1))(X)
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), "rows")
    with pytest.raises(ValueError, match="split over devices"):
        warm_up(jax.device_put(X, NamedSharding(mesh, PartitionSpec("rows"))), max_rows=1)

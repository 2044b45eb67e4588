"""Data on a device stays there.

On a CPU, JAX's transfer guard sees what goes to a device, but not what NumPy reads from one. The
fixture `reads` is the witness for that direction.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcbn_jax as mcbn
from mcbn_jax import calibration, conformal, metrics, tau
from mcbn_jax._base import programs
from tests.helpers import close, draw, normal, numpy_mlp, problem

ROWS = 64
FEW = 12  # The checks may read this many values at once.


@pytest.fixture
def reads(monkeypatch):
    """The size of each device array that reaches NumPy."""
    sizes = []
    monkeypatch.setattr(programs, "is_in_host_memory", lambda array: False)  # As on a GPU.

    def watched(function):
        def call(given, *args, **keywords):
            arrays = given if isinstance(given, list | tuple) else [given]
            sizes.extend(each.size for each in arrays if isinstance(each, jax.Array))
            return function(given, *args, **keywords)

        return call

    # NumPy reads an array on one CPU device as a buffer, and so without its `__array__`.
    for name in ("asarray", "array", "stack", "concatenate", "isnan", "isfinite"):
        monkeypatch.setattr(np, name, watched(getattr(np, name)))
    array_type = type(jax.device_put(0))
    monkeypatch.setattr(array_type, "__array__", watched(array_type.__array__))
    return sizes


def test_the_witnesses_see_a_transfer(reads):
    x = jax.device_put(normal(ROWS))
    for read in (np.asarray, np.isnan, jax.device_get, lambda x: np.stack([x])):
        reads.clear()
        read(x)
        assert max(reads) == ROWS
    with jax.transfer_guard_host_to_device("disallow"), pytest.raises(Exception, match="Disallow"):
        jnp.negative(np.asarray(x))


def test_a_classifiers_logits_labels_and_mask_stay(reads):
    logits = 3 * normal(4, ROWS, 3)
    y = (logits[0] + 3 * normal(ROWS, 3, seed=1)).argmax(1)
    logits, y, where = jax.device_put((logits, y, np.arange(ROWS) > 3))
    likelihood = calibration.fit_temperature(logits, y, where=where)
    prediction = mcbn.summarize(logits, likelihood)
    metrics.mixture_log_likelihood(logits, y, likelihood, where=where)
    metrics.nll(prediction, y, where=where)
    conformal.fit(prediction, y, level=0.9, where=where)
    assert 0 < max(reads) <= FEW


def test_a_regressions_outputs_targets_and_mask_stay(reads):
    samples, y, where = jax.device_put((normal(4, ROWS, 1), 3 * normal(ROWS), np.arange(ROWS) > 3))
    prediction = mcbn.summarize(samples, tau.fit(samples, y, where=where, fit_scale=False))
    metrics.coverage(prediction.interval(0.9), y, where=where)
    metrics.interval_width(prediction.interval(0.9), where=where)
    prediction.rescale(10.0, 100.0)
    assert 0 < max(reads) <= FEW


@pytest.mark.parametrize(
    ("y", "where", "match"),
    [
        ([0.0, np.nan], None, r"Found nan at index \(1,\)"),
        ([0.0, 1.0], [1.0, 0.5], "must be a boolean mask"),
        ([0.0, 1.0], [False, False], "leaves out every element"),
    ],
)
def test_what_is_on_a_device_is_still_refused(y, where, match):
    y, where = jnp.asarray(y), where and jnp.asarray(where)
    for likelihood in (mcbn.Gaussian(1.0), mcbn.Bernoulli()):
        with pytest.raises(ValueError, match=match):
            metrics.nll(mcbn.summarize(np.zeros((1, 2)), likelihood), y, where=where)


def test_targets_may_be_sharded_where_the_prediction_is_not():
    mesh = jax.make_mesh((2,), ("rows",), devices=jax.devices()[:2])
    y, where = normal(ROWS), np.arange(ROWS) > 3
    sharded_y, sharded_where = jax.device_put((y, where), jax.NamedSharding(mesh, jax.P("rows")))
    standard_normal = mcbn.summarize(np.zeros((1, ROWS)), mcbn.Gaussian(1.0))
    expected = (0.5 * (y**2 + np.log(2 * np.pi)))[where].mean()
    close(metrics.nll(standard_normal, sharded_y, where=sharded_where), expected)


def batches_on(place):
    data = problem().data
    return [jax.device_put(data[20 * i : 20 * (i + 1)], place) for i in range(3)]


def test_a_loaders_batches_stay(reads):
    net, params = problem()[:2]
    batches = batches_on(None)
    mcbn.collect_stats(net, params, batches)  # Tracing sends constants to the device.
    reads.clear()
    with jax.transfer_guard_host_to_device("disallow"):
        stats = mcbn.collect_stats(net, params, batches)
    assert max(reads) < batches[0].size
    close(draw(stats, 2), numpy_mlp(params, problem().data[40:])[1])


def test_the_next_batch_is_loaded_before_any_result_is_read(reads):
    net, params = problem()[:2]
    read_before = []

    def loader():
        for batch in batches_on(None):
            read_before.append(reads.count(len(batch)))  # A flag for each row.
            yield batch

    mcbn.collect_stats(net, params, loader())
    assert read_before[:2] == [0, 0] and read_before[2] > 0


@pytest.mark.parametrize("with_mesh", [False, True])
def test_batches_may_be_on_other_devices_than_the_weights(with_mesh):
    net, params, _, _, data = problem()
    mesh = jax.make_mesh((2,), ("devices",), devices=jax.devices()[:2])
    params = jax.device_put(params, jax.devices()[0])
    for place in (jax.devices()[-1], jax.NamedSharding(mesh, jax.P("devices"))):
        stats = mcbn.collect_stats(net, params, batches_on(place), mesh=mesh if with_mesh else None)
        close(draw(jax.device_get(stats), 2), numpy_mlp(params, data[40:])[1])


@pytest.mark.parametrize("targets", ["free", "on another mesh"])
def test_a_mask_may_be_tied_to_other_devices_than_the_prediction(targets):
    first, second = jax.devices()[:2]
    forward, backward = (
        jax.NamedSharding(jax.sharding.Mesh(np.array(devices), "rows"), jax.P("rows"))
        for devices in ((first, second), (second, first))
    )
    y, where = normal(ROWS), np.arange(ROWS) > 3
    prediction = mcbn.summarize(np.zeros((1, ROWS)), mcbn.Gaussian(1.0))
    prediction = jax.device_put(prediction, forward)
    places = (None, first) if targets == "free" else (forward, backward)
    placed_y, placed_where = map(jax.device_put, (y, where), places)
    close(metrics.rmse(prediction, placed_y, where=placed_where), np.sqrt(np.mean(y[where] ** 2)))
    close(metrics.interval_width(prediction.interval(0.9), where=placed_where), 2 * 1.644854)

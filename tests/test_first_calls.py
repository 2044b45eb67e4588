"""How many programs a first call compiles. Each case has a number of rows that no other has."""

import itertools

import jax
import numpy as np
import pytest

import mcbn_jax as mcbn
from mcbn_jax import calibration, conformal, metrics, tau
from tests.helpers import KEY, close, normal, problem, same

_ROWS = itertools.count(211)


def regression(num_rows):
    mean, var = normal(num_rows, 1), np.ones((num_rows, 1), np.float32)
    return jax.device_put(mcbn.RegressionPrediction(mean, var, var)), np.arange(float(num_rows))


def binary(num_rows):
    half = np.full(num_rows, np.log(0.5), np.float32)
    return jax.device_put(mcbn.ClassificationPrediction(half, -half, half)), np.arange(num_rows) % 2


CALLS = {
    "log_prob": (regression, lambda p, y: p.log_prob(y)),
    "rmse": (regression, metrics.rmse),
    "crps": (regression, lambda p, y: metrics.crps(p, y, where=y > 3)),
    "nll": (regression, metrics.nll),
    "calibration_error": (regression, metrics.calibration_error),
    "coverage": (regression, lambda p, y: metrics.coverage((p.mean, p.aleatoric_var), y)),
    "interval_width": (regression, lambda p, y: metrics.interval_width((p.mean, p.mean))),
    "normalized_crps": (regression, lambda p, y: metrics.normalized_crps(p, p, y)),
    "aurc": (regression, lambda p, y: metrics.aurc(p.mean, y)),
    "conformal.fit": (regression, lambda p, y: conformal.fit(p, y, level=0.9, where=y > 3)),
    "conformal.interval": (regression, lambda p, y: conformal.interval(p, 2.0)),
    "log_prob of labels": (binary, lambda p, y: p.log_prob(y)),
    "accuracy": (binary, metrics.accuracy),
    "brier": (binary, metrics.brier),
    "ece": (binary, metrics.ece),
    "auroc": (binary, lambda p, y: metrics.auroc(np.arange(len(y)), y)),
    "conformal.fit of labels": (binary, lambda p, y: conformal.fit(p, y, level=0.9)),
    "label_sets": (binary, lambda p, y: conformal.label_sets(p, 0.5)),
}


@pytest.mark.parametrize(("make", "call"), CALLS.values(), ids=CALLS)
def test_a_score_is_one_program(make, call, compiles):
    call(*make(next(_ROWS)))
    assert len(compiles) == 1


PROPERTIES = {
    name: (make, lambda p, name=name: getattr(p, name))
    for make, names in [
        (regression, ["var", "std"]),
        (binary, ["probs", "labels", "entropy", "mutual_information"]),
    ]
    for name in names
} | {"interval": (regression, lambda p: p.interval(0.9))}


@pytest.mark.parametrize(("make", "read"), PROPERTIES.values(), ids=PROPERTIES)
def test_a_property_compiles_nothing_if_small_and_else_one_program(make, read, compiles):
    read(make(next(_ROWS))[0])
    assert len(compiles) == (jax.default_backend() != "cpu")
    compiles.clear()
    read(make(2**18 + next(_ROWS))[0])
    assert len(compiles) == 1


@pytest.mark.filterwarnings("ignore:.*(negative values|do not sum to 1)")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("has_64_bits", [False, True])
@pytest.mark.parametrize(("make", "read"), PROPERTIES.values(), ids=PROPERTIES)
def test_a_small_property_is_what_jax_computes(make, read, has_64_bits):
    values = np.float32([-0.3, -2, 0, -np.inf, np.nan, 1.5])
    device = jax.devices()[-1]
    with jax.enable_x64(has_64_bits):
        parts = jax.device_put([values, np.abs(values), np.roll(values, 2)], device)
        prediction = type(make(1)[0])(*parts)
        found, expected = read(prediction), jax.jit(read)(prediction)
    close(found, expected, 1e-6)
    for array, like in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert (array.dtype, array.sharding, array.committed) == (like.dtype, like.sharding, True)


def test_another_level_compiles_nothing(compiles):
    prediction, y = regression(2**18 + next(_ROWS))
    for level in (0.9, 0.5):
        prediction.interval(level)
        conformal.interval(prediction, conformal.fit(prediction, y, level=level))
    assert len(compiles) == 3


def test_compare_compiles_nothing(compiles):
    for prediction, y in (regression(next(_ROWS)), binary(next(_ROWS))):
        metrics.compare(prediction, prediction, y)
    assert not compiles


def test_the_fits_are_a_few_programs(compiles):
    net, params, _, _, data = problem()
    mcbn.sample_stats(KEY, net, params, data, batch_size=8, num_samples=11)  # Tries XLA's options.
    num_rows = next(_ROWS)
    samples, y = jax.device_put(normal(4, num_rows, 3)), normal(num_rows, 3, seed=1)
    compiles.clear()
    tau.fit(samples, 3 * y + 3 * np.asarray(samples)[0], fit_scale=False)
    assert len(compiles) == 2
    compiles.clear()
    calibration.fit_temperature(samples, (np.asarray(samples)[0] + y).argmax(1))
    assert len(compiles) <= 4


@pytest.mark.optimized
def test_a_share_of_all_elements_is_exactly_one():
    """In float32, 41 times the inverse of 41 is not 1."""
    ones = np.ones(41)
    same(metrics.coverage((ones, ones), ones), 1.0)
    same(metrics.risk_coverage(np.arange(41.0), ones)[0][-1], 1.0)

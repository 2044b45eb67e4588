"""`detect`, against the same scores in NumPy and against its promised rates."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.linalg import sqrtm

import mcbn_jax as mcbn
from mcbn_jax.shift import detect, novelty
from tests.helpers import close, normal, same
from tests.shift import watched
from tests.shift.watched import DRIFT, NET, PARAMS, SAMPLES, SIZE, monitor, new

BATCH = new("rows", SIZE)
OTHER_PARAMS = PARAMS | {"second": -PARAMS["second"]}


@jax.jit
def detect_each(params, monitor, batches):
    return jax.vmap(lambda batch: detect(NET, params, monitor, batch))(batches)


def test_rows_are_scored_by_the_mahalanobis_distance_of_their_batchs_statistics():
    found = detect(NET, PARAMS, monitor(), BATCH)
    of_all, of_means = (watched.layer_scores(each, BATCH) for each in monitor()._batches[:2])
    scores = jax.tree.map(max, of_all, of_means)
    close(found.by_layer, scores, 2e-3)
    close(found.p_value, watched.rank(monitor()._batches.reference, watched.soft_maximum(scores)))
    assert found.layers == monitor().layers == ("stem", "head")
    assert repr(found).startswith("Detection(p_value=0.") and "\n  stem  " in repr(found)


def test_sequences_are_scored_by_the_mean_direction_of_their_own_statistics():
    fitted, batch, scores = monitor("sequences"), new("sequences", SIZE), {}
    for path, pool in fitted._batches.pools.items():
        layer = fitted._rows.metric[path]
        z = np.stack([watched.deviation(layer, watched.features(row[None])[path]) for row in batch])
        z = z @ np.linalg.inv(sqrtm(watched.covariance(layer)))
        mean = (z / np.sqrt(1 + (z**2).sum(1, keepdims=True))).mean(0)
        scores[path] = watched.standardized(pool, z.size * ((mean - pool.center) ** 2).sum())
    found = detect(NET, PARAMS, fitted, batch)
    close(found.by_layer, scores, 2e-3)
    close(found.p_value, watched.rank(fitted._batches.reference, watched.soft_maximum(scores)))


@pytest.mark.parametrize("kind", ["rows", "sequences"])
def test_false_alarms_are_nominal_and_a_small_drift_of_a_redundant_sensor_shows(kind):
    batches = new(kind, 400, SIZE)
    usual = detect_each(PARAMS, monitor(kind), batches)
    for level in (0.1, 0.5):
        assert abs(np.mean(usual.p_value <= level) - level) < 0.1
    for scores in usual.by_layer.values():
        assert abs(scores.mean()) < 0.8 and 0.6 < scores.std() < 1.5
    drifted = detect_each(PARAMS, monitor(kind), batches + DRIFT)
    assert np.mean(drifted.p_value <= 0.05) > 0.95
    assert drifted.by_layer["stem"].mean() > 3 > drifted.by_layer["head"].mean()


@pytest.mark.parametrize("kind", ["rows", "sequences"])
def test_under_jit_what_would_be_refused_is_nan_and_an_overflow_is_an_alarm(kind):
    batches = new(kind, 400, SIZE)
    batches[0, 3], batches[1, 3] = np.nan, 1e30
    found = detect_each(PARAMS, monitor(kind), batches)
    assert np.isnan(found.p_value[0]) and np.isnan(found.by_layer["stem"][0])
    close(found.p_value[1], 1 / (1 + SAMPLES))
    assert np.isnan(detect_each(OTHER_PARAMS, monitor(kind), batches).p_value).all()


def test_refusals():
    spoiled = np.where(np.arange(SIZE)[:, None] == 3, np.inf, BATCH)
    wider = {"first": np.ones((4, 7), np.float32), "second": np.ones((7, 3), np.float32)}
    for params, batch, message in [
        (PARAMS, BATCH[:5], "batch has 5 rows.*Pass 8 rows at a time"),
        (PARAMS, BATCH[0], r"fitted on rows of shape \(4,\)"),
        (PARAMS, spoiled, "Row 3 of batch is not finite"),
        (OTHER_PARAMS, BATCH, "other weights"),
        (wider, BATCH, r"another architecture.*'stem' it holds \(6,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            detect(NET, params, monitor(), batch)
    with pytest.raises(TypeError, match="monitor must be a Monitor"):
        detect(NET, PARAMS, BATCH, monitor())


def test_a_monitor_that_was_fitted_on_a_frame_takes_columns_by_name():
    named = watched.fit(
        pd.DataFrame(watched.ROWS, columns=[*"abcd"]), likelihood=mcbn.Categorical()
    )
    assert named.columns == (("a", "b", "c", "d"),) and monitor().columns == ()
    frame = pd.DataFrame(BATCH, columns=[*"abcd"])[[*"cadb"]].assign(unused=0)
    for test in (detect, novelty):
        expected = test(NET, PARAMS, monitor(), BATCH)
        for batch in (frame, frame.to_dict("list"), frame.to_dict("records"), iter([frame]), BATCH):
            same(test(NET, PARAMS, named, batch), expected)
        with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
            test(NET, PARAMS, named, frame.drop(columns="b"))


def test_new_values_compile_nothing(compiles):
    detect(NET, PARAMS, monitor(), BATCH)
    another = jax.tree.map(np.array, monitor())
    compiles.clear()
    detect(NET, PARAMS, another, BATCH + 1)
    assert not compiles


def test_a_deep_networks_detection_prints_its_largest_scores():
    scores = {f"layer_{i}": np.array(i, np.float32) for i in range(50)}
    lines = repr(mcbn.shift.Detection(np.array(0.5), scores, tuple(scores))).splitlines()
    assert lines[-2:] == ["  layer_49  49", "  and 38 layers with lower scores"]


@pytest.mark.parametrize("place", [np.asarray, jax.device_put])
def test_an_eager_call_refuses_a_change_of_any_weight(place):
    weights = {"first": normal(4, 64, seed=1), "second": normal(64, 3, seed=2)}
    params = jax.tree.map(place, weights)
    fitted = watched.fit(params=params)
    pruned, nudged = weights["second"] * np.float32([1, 0, 0]), weights["second"].copy()
    nudged[7, 1] += 1e-3
    for test in (detect, novelty):
        same(test(NET, weights, fitted, BATCH), test(NET, params, fitted, BATCH))
        for second in (pruned, nudged):
            with pytest.raises(ValueError, match="other weights"):
                test(NET, params | {"second": place(second)}, fitted, BATCH)

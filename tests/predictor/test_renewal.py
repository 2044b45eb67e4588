"""Adapting and recalibrating a loaded predictor. Its network undoes an affine drift exactly."""

import functools
import warnings

import jax
import numpy as np
import pytest

import mcbn_jax as mcbn
from mcbn_jax import Predictor
from tests import stored
from tests.helpers import KEY, ROOT, close, normal, same
from tests.predictor import tiny
from tests.predictor.tiny import NET, PARAMS, X_TRAIN, X_VAL, X, fit, truth, wavy

NEW, LABELLED = normal(1000, 3, seed=11), normal(400, 3, seed=12)
METHODS = [
    "standard pass",
    "plain draws",
    "conditioned draws",
    "standard pass with neighbors",
    "linearized conditioned draws with neighbors",
]


def drifted(x):
    return x * np.float32([2, 1, 1]) + np.float32([3, 0, -2])


def center_of(predictor):
    return np.stack(predictor.stats["norm"]).mean(1)


def reloaded(predictor, folder):
    predictor.save(folder / "predictor.npz")
    return Predictor.load(folder / "predictor.npz", NET, PARAMS)


@functools.cache
def fitted(method):
    units = {"target_scale": tiny.SCALE, "target_offset": tiny.OFFSET}
    y_train, y_val = (wavy(x) * tiny.SCALE + tiny.OFFSET for x in (X_TRAIN, X_VAL))
    return fit(y_val=y_val, y_train=y_train, method=method, **units)


@pytest.mark.parametrize("method", METHODS)
def test_each_choice_undoes_a_drift_and_is_stale_until_it_gets_labels(method, tmp_path):
    before = reloaded(fitted(method), tmp_path)
    adapted = reloaded(before.adapt(drifted(NEW)), tmp_path)
    (mean, var), (new_mean, new_var) = (center_of(each) for each in (before, adapted))
    undone = (drifted(X) - new_mean) * np.sqrt(var / new_var) + mean
    assert np.abs(undone - X).mean() < 0.15  # Of a standard deviation, as the draws are few.
    close(adapted.predict(drifted(X)), before.predict(undone), 5e-3)
    assert adapted.is_stale and not before.is_stale
    assert "stale" in repr(adapted) and "Call `recalibrate" in repr(adapted.report)
    with pytest.warns(UserWarning, match="has adapted since it was calibrated"):
        adapted.interval(X)

    def noisier(x, seed):
        return (wavy(x) + normal(len(x), 2, seed=seed)) * tiny.SCALE + tiny.OFFSET

    renewed = reloaded(adapted.recalibrate(KEY, drifted(LABELLED), noisier(LABELLED, 1)), tmp_path)
    assert not renewed.is_stale and renewed.report.choice == method
    assert renewed.report.verdict == "helps" and f"adapted {method}" in repr(renewed.report)
    overall = renewed.report.comparison.overall
    losses = {"standard pass": overall.other, f"adapted {method}": overall.value}
    close(renewed.report.tuning_nll, losses)
    prediction, y = renewed.predict(drifted(NEW)), noisier(NEW, 2)
    close(np.mean((y - prediction.mean) ** 2 / prediction.var), 1, 0.15)
    with warnings.catch_warnings(action="error"):
        for level in (None, 0.7):
            found = mcbn.metrics.coverage(renewed.interval(drifted(NEW), level=level), y)
            close(found, level or 0.9, 0.04)


def test_it_follows_one_shift_after_another_and_back():
    start = fitted("plain draws")
    back = start.adapt(drifted(NEW)).adapt(5 - NEW).adapt(NEW)
    close(center_of(back), np.stack([NEW.mean(0), NEW.var(0)]), 0.15)


def test_recalibrating_on_the_same_rows_gives_the_same_predictor():
    first = tiny.fitted()
    again = first.recalibrate(KEY, X_VAL, tiny.Y_VAL * tiny.SCALE + tiny.OFFSET)
    close((again.likelihood, again.threshold), (first.likelihood, first.threshold))
    close(again.report.comparison.scores, first.report.comparison.scores)
    assert "recalibrated" in repr(again.report) and "adapted" not in repr(again.report)


def test_a_classifier_declines_one_class_aloud_unless_it_is_overruled(tmp_path):
    predictor = reloaded(tiny.classifier(), tmp_path)
    labels = truth(NEW).argmax(-1)
    assert (predictor.adapt(drifted(NEW)).predict(drifted(NEW)).labels == labels).mean() > 0.95
    with pytest.warns(UserWarning, match="new mix of classes.*same_classes=True"):
        assert predictor.adapt(NEW[labels == 1]) is predictor
    assert predictor.adapt(NEW[labels == 1], same_classes=True).is_stale
    with warnings.catch_warnings(action="error"):
        assert predictor.adapt(NEW) is predictor


@pytest.mark.parametrize("count", [40, 400])
def test_its_monitor_takes_the_new_rows_for_usual(count):
    monitor = mcbn.shift.fit(KEY, NET, PARAMS, X_VAL, batch_size=16, num_samples=100)
    watched = tiny.fitted().with_monitor(monitor)
    old = watched.observe(mcbn.shift.watch(monitor), drifted(NEW[:70]))
    adapted = watched.adapt(drifted(LABELLED[:count]))
    watch = adapted.observe(mcbn.shift.watch(adapted.monitor), drifted(NEW))
    assert old.alarm and not watch.alarm and adapted.observe(watch, NEW[:200] + 9).alarm
    assert (adapted.novelty(drifted(NEW)) <= 0.05).mean() < 0.15
    with pytest.raises(ValueError, match="watch is of another monitor"):
        adapted.observe(old, X)
    with pytest.warns(UserWarning, match="the adapted predictor has none"):
        assert watched.adapt(drifted(NEW[:16])).monitor is None


def test_a_row_that_adapting_leaves_out_does_not_blunt_the_new_monitor():
    monitor = mcbn.shift.fit(KEY, NET, PARAMS, X_VAL, batch_size=16, num_samples=100)
    watched, x = tiny.fitted().with_monitor(monitor), drifted(LABELLED[:400])
    with pytest.warns(UserWarning, match="leaves them out") as caught:
        adapted = watched.adapt(np.insert(x, 7, -9999, axis=0))
    assert len(caught) == 1
    same(adapted.monitor, watched.adapt(x).monitor)


def test_a_file_of_version_2_gains_levels_by_recalibrating_and_cannot_adapt():
    path = ROOT / "tests/data/stored_5ec6b78/conditioned_predictor.npz"
    old, x = Predictor.load(path, stored.NET, stored.PARAMS), stored.frame(stored.VAL)
    with pytest.raises(ValueError, match=r"version 2\. Call `fit` again"):
        old.adapt(x)
    with pytest.raises(ValueError, match="Call `recalibrate`"):
        old.interval(x, level=0.5)
    y = stored.truth(stored.VAL) * [10, 0.5] + [100, -3]
    frame = stored.pd.DataFrame(y[:, ::-1], columns=["rent", "price"])
    renewed = old.recalibrate(KEY, x[["c", "b", "a"]], frame)
    close(mcbn.metrics.coverage(renewed.interval(x, level=0.5), y), 0.5, 0.04)


def test_neither_can_be_traced():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(tiny.fitted().adapt)(X)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(tiny.fitted().recalibrate)(KEY, X_VAL, tiny.Y_VAL)
    same(tiny.fitted().adapt(X[:1]).stats, tiny.fitted().stats)


def test_recalibrate_names_its_own_arguments():
    spoiled = np.where(np.arange(len(X_VAL))[:, None] == 3, np.nan, X_VAL)
    for x, y, words in [
        (X_VAL[:5], tiny.Y_VAL[:5], "^x has 5 rows"),
        (spoiled, tiny.Y_VAL, "^Row 3 of x is"),
        (X_VAL, spoiled[:, :2], "^y must be finite"),
    ]:
        with pytest.raises(ValueError, match=words):
            tiny.fitted().recalibrate(KEY, x, y)

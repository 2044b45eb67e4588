"""Thresholds for each class and for other levels, and what the report says of them."""

import dataclasses

import jax
import numpy as np
import pytest

import mcbn_jax as mcbn
from tests.helpers import KEY, close, normal, same
from tests.predictor import tiny
from tests.predictor.tiny import PARAMS, X, fit, truth


def rare(x, seed):
    """Labels of which one in fifteen is 1, and never likely."""
    chance = 0.3 / (1 + np.exp(2 - truth(x)))
    return (np.random.default_rng(seed).random(chance.shape) < chance).astype(int)


CASES = {
    "labels": (mcbn.Categorical, (3,), lambda y: y[..., 1], (2,)),
    "pixels": (mcbn.Categorical, (4, 3), lambda y: y[..., 1], (2,)),
    "binary outputs": (mcbn.Bernoulli, (3,), lambda y: y, (2, 2)),
}


@pytest.mark.parametrize("case", CASES)
def test_the_report_shows_a_class_that_is_left_out_and_per_class_covers_it(case, tmp_path):
    likelihood, row, select, shape = CASES[case]
    bias = np.float32([3, 0] if likelihood is mcbn.Categorical else [-3, -3])
    net = tiny.network(
        lambda *args: tiny.apply(*args) / 2 + jax.numpy.expand_dims(bias, range(len(row)))
    )
    x_val, x = normal(3000, *row, seed=1), normal(6000, *row, seed=2)
    y_val, y = select(rare(x_val, 0)), select(rare(x, 1))
    for per_class in (False, True):
        predictor = fit(x, x_val, y_val, likelihood, net, max_passes=1, per_class=per_class)
        predictor.save(tmp_path / "file")
        predictor = mcbn.Predictor.load(tmp_path / "file", net, PARAMS)
        report, sets = predictor.report, np.asarray(predictor.label_sets(x))
        by_class = np.stack(
            [sets[..., c].mean(where=y == c, axis=(0, 1)[: len(row)]) for c in (0, 1)], -1
        )
        assert report.class_coverage.shape == shape
        close(report.class_coverage, by_class, 0.07)
        close(report.empty_share, (~sets.any(-1)).mean(), 0.02)
        assert by_class.min() > 0.84 if per_class else by_class.min() < 0.1
        text = " ".join(repr(report).split())
        assert f"with {report.class_coverage.min():.1%} of its" in text and "sets are empty" in text
        assert ("per_class=True" in text) != per_class
    lower = np.asarray(predictor.label_sets(x, level=0.6))
    close(lower[..., 1].mean(where=y == 1), 0.6, 0.07)


def test_joint_bands_hold_whole_rows_at_any_level_and_after_recalibrating(tmp_path):
    x_val, x = normal(1000, 5, 3, seed=1), normal(4000, 5, 3, seed=2)
    y_val, y = (truth(each) + normal(len(each), 5, 2, seed=len(each)) for each in (x_val, x))
    fit(x, x_val, y_val, joint=True, max_passes=1).save(tmp_path / "file")
    predictor = mcbn.Predictor.load(tmp_path / "file", tiny.NET, PARAMS)
    for each in (predictor, predictor.recalibrate(KEY, x_val, y_val)):
        assert "all their known targets" in " ".join(repr(each.report).split())
        close(each.report.coverage, 0.9, 0.01)
        for level in (0.9, 0.5):
            low, high = each.interval(x, level=level)
            close(((low <= y) & (y <= high)).all((1, 2)).mean(), level, 0.035)


def test_a_class_without_labels_is_in_every_set():
    with pytest.warns(UserWarning, match="threshold is infinite"):
        y = np.zeros(400, int)
        predictor = fit(y_val=y, likelihood=mcbn.Categorical, per_class=True, max_passes=1)
    assert predictor.label_sets(X)[:, 1].all() and np.isnan(predictor.report.class_coverage[1])
    with pytest.raises(ValueError, match="per_class is for classifiers"):
        fit(per_class=True)


@pytest.mark.parametrize("level", [0.5, 0.683, 0.99])
def test_another_level_gives_what_a_fit_for_it_would(level, compiles):
    for fitted, keywords, method in [
        (fit(max_passes=1), {}, "interval"),
        (tiny.classifier(), {"y_val": tiny.LABELS, "likelihood": mcbn.Categorical}, "label_sets"),
    ]:
        expected = getattr(fit(level=level, max_passes=1, **keywords), method)(X)
        compiles.clear()
        same(getattr(fitted, method)(X, level=level - 0.0004), expected)
        assert not compiles
        traced = jax.jit(lambda each, method=method: getattr(each, method)(X, level=level))
        close(traced(fitted), expected)


def test_a_replaced_threshold_serves_no_other_level_and_stays_per_class():
    predictor = tiny.classifier()
    by_class = mcbn.conformal.fit(
        predictor.predict(tiny.X_VAL), tiny.LABELS, level=0.9, per_class=True
    )
    for threshold in (predictor.threshold / 2, by_class):
        replaced = dataclasses.replace(predictor, threshold=threshold)
        with pytest.raises(ValueError, match="threshold was replaced"):
            replaced.label_sets(X, level=0.5)
    assert replaced.recalibrate(KEY, tiny.X_VAL, tiny.LABELS).threshold.shape == (2,)


def test_gaps_in_joint_rows_and_an_image_axis_taken_for_outputs_are_warned_of():
    with pytest.warns(UserWarning, match="covers whole rows less often"):
        fit(joint=True, max_passes=1, where=normal(400, 2) < 1)
    masks = np.tile(np.arange(4) == 1, (20, 4, 1))
    prediction = mcbn.summarize(normal(1, 20, 4, 4), mcbn.Bernoulli())
    with pytest.warns(UserWarning, match="counts as 4 binary outputs"):
        mcbn.conformal.fit(prediction, masks, level=0.9, per_class=True)


def test_a_level_past_the_rows_warns_and_one_past_the_ladder_is_refused():
    with pytest.warns(UserWarning, match="too few for level=0.999"):
        assert np.isinf(tiny.fitted().interval(X, level=0.999)).all()
    with pytest.raises(ValueError, match=r"0\.999 at most"):
        tiny.fitted().interval(X, level=0.9995)
    with pytest.raises(ValueError, match="For 90% pass"):
        tiny.fitted().interval(X, level=90)

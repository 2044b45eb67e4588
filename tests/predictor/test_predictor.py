"""The bundle and its report."""

import dataclasses

import jax
import numpy as np
import pytest

from tests.helpers import close
from tests.predictor.tiny import EVENLY_NOISY, X_TRAIN, X_VAL, Y_VAL, X, classifier, fit, fitted


def test_it_passes_through_jit_and_another_fit_compiles_nothing(compiles):
    first = fitted()
    second = fit(2 * X_TRAIN, X_VAL[:399], Y_VAL[:399], level=0.8)
    interval = jax.jit(lambda predictor, x: predictor.interval(x))
    close(interval(first, X), first.interval(X))
    close(jax.jit(first.interval)(X), first.interval(X))
    expected = second.interval(X)
    compiles.clear()
    close(interval(second, X), expected)
    assert not compiles
    assert str(jax.jit(lambda predictor: predictor)(second).report) == str(second.report)


def test_it_is_frozen_and_prints_readably():
    with pytest.raises(dataclasses.FrozenInstanceError):
        fitted().threshold = 0
    assert "  units       outputs * [10, 0.5] + [100, -3]" in repr(fitted()).splitlines()
    jax.eval_shape(lambda predictor: len(repr(predictor) + repr(predictor.report)), fitted())


def test_the_wrong_method_names_the_right_one():
    with pytest.raises(TypeError, match=r"call interval\(x\)"):
        fitted().label_sets(X)
    with pytest.raises(TypeError, match=r"call label_sets\(x\)"):
        classifier().interval(X)


@pytest.mark.parametrize("show", [str, lambda report: report._repr_html_()])
def test_the_report_in_text_and_in_a_notebook(show):
    report = fitted().report
    numbers = [f"{nll:.4f}" for nll in report.tuning_nll.values()]
    numbers += [f"{rmse:.4g}" for rmse in report.comparison["rmse"].other]
    for words in [report.choice, "16 passes", "helps.", "90% conformal intervals", *numbers]:
        assert words in show(report)
    for words in ["no gain.", "rejected candidate", "accuracy", "label sets"]:
        assert words in show(classifier().report)


def test_the_verdict_names_an_output_that_differs():
    report = fit(y_val=np.stack([Y_VAL[:, 0], EVENLY_NOISY[:, 1]], 1)).report
    assert report.verdict == "helps" and report.comparison["nll"].high[1] > 0
    assert "for output 1." in report._repr_html_()

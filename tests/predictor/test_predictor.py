"""The bundle and its report."""

import dataclasses

import jax
import numpy as np
import pytest

import mcbn_jax as mcbn
from mcbn_jax.predictor._units import as_units
from tests.helpers import close, normal
from tests.predictor.tiny import (
    EVENLY_NOISY,
    NET,
    OFFSET,
    PARAMS,
    SCALE,
    X_TRAIN,
    X_VAL,
    Y_VAL,
    X,
    apply,
    classifier,
    fit,
    fitted,
    network,
)


def test_it_passes_through_jit_and_another_fit_compiles_nothing(compiles):
    first = fitted()
    second = fit(2 * X_TRAIN, X_VAL[:399], Y_VAL[:399], level=0.8, method="plain draws")
    interval = jax.jit(lambda predictor, x: predictor.interval(x))
    close(interval(first, X), first.interval(X))
    close(jax.jit(first.interval)(X), first.interval(X))
    expected = second.interval(X)
    compiles.clear()
    close(interval(second, X), expected)
    assert not compiles
    assert str(jax.jit(lambda predictor: predictor)(second).report) == str(second.report)


def test_it_is_the_public_functions_in_turn():
    predictor = fitted()
    unscaled = mcbn.predict(NET, PARAMS, predictor.stats, X, predictor.likelihood)
    prediction = unscaled.rescale(SCALE, OFFSET)
    close(predictor.predict(X), prediction, 1e-6)
    close(predictor.interval(X), mcbn.conformal.interval(prediction, predictor.threshold), 1e-6)


@pytest.mark.optimized
@pytest.mark.parametrize("units", [(SCALE, OFFSET), (1.0, 0.0)])
def test_targets_that_tie_with_the_threshold_are_covered(units):
    """`fit` sets the threshold in programs of its own, which may round differently."""
    predictor = dataclasses.replace(fitted(), units=as_units(*units, 2).for_jax())
    for row, error in zip(X, 3 * normal(len(X), 2, seed=7), strict=True):
        unscaled = mcbn.predict(NET, PARAMS, predictor.stats, row[None], predictor.likelihood)
        prediction = unscaled.rescale(*units)
        y = np.asarray(prediction.mean) + error
        threshold = mcbn.conformal.fit(prediction, y, level=0.5)
        low, high = dataclasses.replace(predictor, threshold=threshold).interval(row[None])
        assert ((low <= y) & (y <= high)).all()


@pytest.mark.parametrize(("make", "method"), [(fitted, "interval"), (classifier, "label_sets")])
def test_its_methods_share_one_program(make, method, compiles):
    predictor = dataclasses.replace(make(), net=network(lambda *args: apply(*args)))
    compiles.clear()
    predictor.predict(X[:11])
    getattr(predictor, method)(X[:20])
    assert len(compiles) == 1


def test_an_interval_can_be_differentiated_and_mapped():
    def high(x):
        return fitted().interval(x)[1].sum()

    step = np.float32([[0.01, 0, 0]])
    slope = (high(X[:1] + step) - high(X[:1] - step)) / 0.02
    np.testing.assert_allclose(jax.grad(high)(X[:1])[0, 0], slope, rtol=0.01)
    close(jax.vmap(high)(X[:2, None]), fitted().interval(X[:2])[1].sum(1))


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

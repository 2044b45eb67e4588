"""A 64-bit value is converted, or refused. It never wraps around or turns infinite in silence."""

import warnings

import jax
import numpy as np
import pandas as pd
import pytest

import mcbn_jax as mcbn
from mcbn_jax import metrics
from mcbn_jax.sampling._subsets import subsets
from tests.helpers import KEY, close, normal, problem, same
from tests.sampling.rows import drawn

NOISE = mcbn.Gaussian(1.0)
LARGE = np.array([5 * 10**9, 6 * 10**9])
FORMS = {
    "int64": np.asarray,
    "uint64": lambda a: a.astype(np.uint64),
    "list": np.ndarray.tolist,
    "pandas": pd.DataFrame,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_large_integer_targets_and_samples_count_as_floats(form):
    prediction = mcbn.summarize(form(LARGE[None]), NOISE)
    close(prediction.mean, [5e9, 6e9])
    same(metrics.rmse(prediction, form(LARGE)), 0.0)
    masked = jax.jit(lambda where: metrics.rmse(prediction, form(LARGE), where=where))
    same(masked(np.ones(2, bool)), 0.0)
    same(metrics.coverage((form(LARGE // 2), form(LARGE * 2)), form(LARGE)), 1.0)


def taking_inputs(name, x):
    net, params, stats = problem().args[:3]
    draws = {"batch_size": 8, "num_samples": 2}
    calls = {
        "predict": lambda: mcbn.predict(net, params, stats, x, NOISE),
        "sample_outputs": lambda: mcbn.sample_outputs(net, params, stats, x),
        "predict_batches": lambda: list(mcbn.predict_batches(net, params, stats, [x], NOISE)),
        "thin": lambda: mcbn.thin(net, params, stats, x, num_samples=2),
        "sample_stats": lambda: mcbn.sample_stats(KEY, net, params, x, **draws),
        "traced": lambda: jax.jit(lambda key: mcbn.sample_stats(key, net, params, x, **draws))(KEY),
        "collect_stats": lambda: mcbn.collect_stats(net, params, [x]),
        "training": lambda: mcbn.training.fit(
            KEY, mcbn.models.MLP(), x, np.zeros(8), batch_size=8, num_epochs=1
        ),
    }
    return calls[name]()


@pytest.mark.parametrize(
    "name",
    [
        *("predict", "sample_outputs", "predict_batches", "thin"),
        *("sample_stats", "traced", "collect_stats", "training"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(name):
    for form in FORMS.values():
        with pytest.raises(ValueError, match="5,000,000,000, which would wrap"):
            taking_inputs(name, form(np.full((8, 4), 5 * 10**9)))
    with pytest.raises(ValueError, match=r"1e\+40, which would be infinite"):
        taking_inputs(name, np.full((8, 4), -1e40))


def test_the_ends_of_int32_fit():
    x = np.array([[-(2**31), 2**31 - 1, 0, 1]])
    close(taking_inputs("predict", x), taking_inputs("predict", x.astype(np.float32)))


def test_only_the_rows_drawn_must_fit():
    rows = np.asarray(subsets(KEY, 100, 4, 2))
    data = np.full((100, 1), 2**40)
    data[rows, 0] = rows
    same(drawn(data, 4, 2), rows)


def test_a_large_label_does_not_wrap_into_range_under_a_traced_mask():
    prediction = mcbn.summarize(normal(2, 2, 3), mcbn.Categorical())
    nll = jax.jit(lambda where: metrics.nll(prediction, [0, 2**32 + 1], where=where))
    assert np.isnan(nll(np.array([True, True])))
    close(nll(np.array([True, False])), -prediction.log_probs[0, 0])


def test_targets_beyond_float32_are_refused_unless_masked():
    prediction = mcbn.summarize([[1.0, 2.0]], NOISE)
    with pytest.raises(ValueError, match=r"y holds a value of size 1e\+300"):
        metrics.rmse(prediction, [4.0, 1e300])
    same(metrics.rmse(prediction, [4.0, 1e300], where=[True, False]), 3.0)


@pytest.mark.parametrize("tau", [1e50, 1e-50, 1e-40])
def test_settings_beyond_float32_are_refused(tau):
    with pytest.raises(ValueError, match="but float32 holds sizes from"):
        mcbn.Gaussian(tau)


@pytest.mark.parametrize("values", [1e9 + np.arange(4.0), 1e-50 * np.arange(4.0)])
def test_differences_that_float32_loses_raise_a_warning_at_the_user_s_line(values):
    with pytest.warns(UserWarning, match="samples differ by too little") as caught:
        mcbn.summarize(values[:, None], NOISE)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("values", [[0.3, 0.1 + 0.2], [16_000_000, 16_000_002], [0.1, 1e-60]])
def test_harmless_rounding_raises_no_warning(values):
    with warnings.catch_warnings(action="error"):
        close(mcbn.summarize([values], NOISE).mean, values)


def test_the_width_of_an_interval_far_from_zero():
    same(metrics.interval_width(([1e9], [1e9 + 1])), 1.0)


def test_64_bit_mode_keeps_every_digit():
    with jax.enable_x64():
        same(metrics.rmse(mcbn.summarize([LARGE], mcbn.Gaussian(1e50)), LARGE + 1), 1.0)


def test_a_file_that_needs_64_bits_says_so(tmp_path):
    huge = {"a": mcbn.LayerStats(np.zeros((2, 1)), np.full((2, 1), 1e60))}
    with jax.enable_x64():
        mcbn.save(tmp_path / "stats", huge)
        mcbn.save(tmp_path / "tau", huge, mcbn.Gaussian(1e-60))
    with pytest.warns(UserWarning, match="stats holds a value of size"):
        same(mcbn.load(tmp_path / "stats")[0], huge)
    with pytest.raises(ValueError, match="needs more precision: tau is 1e-60"):
        mcbn.load(tmp_path / "tau")


def test_an_image_of_small_integers_is_stretched_without_wrapping():
    image = np.array([[[-100, 0], [50, 100]]], np.int8)
    prediction = mcbn.summarize(normal(2, 1, 2, 2, 3), mcbn.Categorical())
    shown = mcbn.plot.segmentation(image, prediction)[0].images[0].get_array()
    close(np.asarray(shown), [[0, 0.5], [0.75, 1]])

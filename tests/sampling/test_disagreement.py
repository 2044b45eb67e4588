import functools

import jax
import numpy as np
import pytest
from scipy import stats as scipy_stats

import mcbn_jax as mcbn
from mcbn_jax.sampling._disagreement import Batches, _f_quantile, disagreement
from tests.helpers import KEY, draw, normal, same_on_a_cpu

pytestmark = pytest.mark.filterwarnings("error:The draws disagree")
X = normal(1024, 3)
Y = X[:, :1] + np.sin(X[:, 1:2]) + normal(1024, 1, seed=1) / 2
MODEL = mcbn.models.MLP(hidden=(16, 16))
NET = mcbn.from_linen(MODEL)


@functools.cache
def trained():
    return mcbn.training.fit(KEY, MODEL, X, Y, batch_size=32, num_epochs=10, progress=False)[0]


def sample(data, params=None, net=NET, batch_size=32, num_samples=16):
    params = trained() if params is None else params
    return mcbn.sample_stats(KEY, net, params, data, batch_size=batch_size, num_samples=num_samples)


@pytest.mark.parametrize("batch_size", [2, 32, 1024])
def test_a_trained_model_is_silent_at_any_number_of_draws(batch_size):
    stats = jax.device_get(sample(X, batch_size=batch_size, num_samples=300))
    running = mcbn.running_stats(NET, trained(), X)
    for count in (1, 2, 3, 4, 8, 30):
        for first in range(0, 300, 30):
            some = draw(stats, slice(first, first + count))
            assert disagreement(some, running, Batches(batch_size, len(X))) is None


def test_a_shuffled_loader_and_a_small_part_of_the_data_are_silent():
    assert mcbn.collect_stats(NET, trained(), X.reshape(32, 32, 3))
    assert sample(X[:64], num_samples=300)


def test_an_untrained_model_and_one_without_running_statistics_are_silent():
    assert sample(100 * X + 50, params=MODEL.init(KEY, X))
    assert sample(100 * X + 50, net=mcbn.from_functions(NET.batch_stats, NET.apply))


@pytest.mark.parametrize(
    ("data", "sign"), [(X + 2, "means of layer 'norm_0'"), (X / 10, "variances of layer 'norm_0'")]
)
def test_other_preprocessing_is_named_and_the_draws_stay_as_they_are(data, sign):
    causes = "preprocessing, augmentation or data.*sorted loader.*recenter.*lag"
    with pytest.warns(UserWarning, match=f"{sign}.*{causes}") as caught:
        stats = sample(data)
    assert [warning.filename for warning in caught] == [__file__]
    same_on_a_cpu(stats, sample(data, net=mcbn.from_functions(NET.batch_stats, NET.apply)))
    assert jax.jit(sample)(data, trained())  # A traced call cannot look.


def test_a_sorted_loader_warns():
    by_target = X[np.argsort(Y[:, 0])]
    with pytest.warns(UserWarning, match="shuffled batches"):
        mcbn.collect_stats(NET, trained(), by_target.reshape(32, 32, 3))
    assert sample(by_target)  # Random batches of sorted data are fine.


def test_running_statistics_that_lag_warn():
    stale = trained() | {"params": jax.tree.map(lambda w: 3 * w, trained()["params"])}
    with pytest.warns(UserWarning, match="lag behind the weights"):
        sample(X, params=stale)


def over_pixels(means):
    """Draws that vary far less than their variance of 1 would allow, as a convolution's do."""
    running = mcbn.LayerStats(np.full((1, 64), 5.0), np.full((1, 64), 1.0))
    return {"a": mcbn.LayerStats(5 + means / 100, np.ones_like(means))}, {"a": running}


def test_a_small_bias_shows_against_the_draws_own_spread():
    assert disagreement(*over_pixels(normal(8, 64)), Batches(32, 10**6)) is None
    assert "own spread" in disagreement(*over_pixels(normal(8, 64) + 2), Batches(32, 10**6))


def test_runs_of_one_class_show_in_their_order():
    by_class = normal(10, 64, seed=1).repeat(4, axis=0) + normal(40, 64)
    assert "resembles the one before" in disagreement(*over_pixels(by_class), Batches(32, None))
    shuffled = np.random.default_rng(0).permutation(by_class)
    assert disagreement(*over_pixels(shuffled), Batches(32, None)) is None


@pytest.mark.parametrize("degrees", [(1, 100), (5, 35), (20, 400), (3, 10**9)])
def test_the_quantile_of_f_errs_on_the_silent_side(degrees):
    exact = scipy_stats.f.isf(scipy_stats.norm.sf(3.7), *degrees)
    assert exact <= _f_quantile(*degrees) <= 1.15 * exact

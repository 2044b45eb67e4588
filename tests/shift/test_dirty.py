"""On a spoiled table, a result stays near the clean one, or the user is told."""

import functools
import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcbn_jax as mcbn
from mcbn_jax.shift import adapt, detect, novelty
from tests.helpers import KEY, close, normal, same
from tests.shift import watched
from tests.shift.watched import NET, SIZE

WIDTH, NUM_ROWS = 12, 1200
PARAMS = {"first": normal(WIDTH, 48, seed=1) / 3, "second": normal(48, 48, seed=2) / 7}
DRIFT = np.float32(1)


def table(num_rows=NUM_ROWS, seed=0):
    return normal(num_rows, WIDTH, seed=seed)


def with_cells(rng, x, values):
    x = x.copy()
    x[rng.choice(len(x), len(values), replace=False), rng.integers(WIDTH, size=len(values))] = (
        values
    )
    return x


def outliers(rng, x):
    count = rng.integers(1, 30)
    return with_cells(rng, x, rng.choice([-1, 1], count) * 10 ** rng.uniform(1, 4, count))


def sentinels(rng, x):
    return with_cells(rng, x, np.full(rng.choice([1, 5, 60]), rng.choice([-99, -999, 65535])))


def repeats(rng, x):
    return x[rng.integers(rng.choice([40, 240, 400]), size=len(x))]


def ties(rng, x):
    step = rng.choice(np.float32([0.1, 0.25]))
    return (x / step).round() * step


SPOILERS = [outliers, sentinels, repeats, ties]
MIXES = [mix for size in (1, 4) for mix in itertools.combinations(SPOILERS, size)]
EACH_MIX = pytest.mark.parametrize("mix", MIXES, ids=lambda mix: "-".join(f.__name__ for f in mix))


def spoiled(mix, x):
    rng = np.random.default_rng([0, MIXES.index(mix)])
    return functools.reduce(lambda x, spoil: spoil(rng, x), mix, x)


def told(function, *args):
    """The result, and the text of any warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        return function(*args), " ".join(str(each.message) for each in caught)


def fit(x):
    return watched.fit(x, params=PARAMS)


@jax.jit
def alarms(monitor, x):
    """The shares of rows and of batches, at level 0.1."""
    of_batch = functools.partial(detect, NET, PARAMS, monitor)
    of_batches = jax.vmap(of_batch)(x.reshape(-1, SIZE, WIDTH)).p_value
    return (novelty(NET, PARAMS, monitor, x) <= 0.1).mean(), (of_batches <= 0.1).mean()


def assert_level(monitor, x):
    of_rows, of_batches = alarms(monitor, x)
    assert 0.03 < of_rows < 0.2 and 0.01 < of_batches < 0.25


@functools.cache
def draws():
    return mcbn.sample_stats(KEY, NET, PARAMS, table(5000, 3), batch_size=32, num_samples=64)


def adapted(x):
    return adapt(NET, PARAMS, draws(), x, batch_size=32)


def error(stats, drift):
    """How far the outputs on drifted rows lie from the usual ones, which vary by about 1."""

    def outputs(stats, x):
        center = jax.tree.map(lambda leaf: np.asarray(leaf).mean(0), stats)
        return watched.forward(np, PARAMS, x, center)[0]

    x = table(200, 4)
    return np.sqrt(((outputs(stats, x + drift) - outputs(draws(), x)) ** 2).mean())


NEW = table(2400, 5)


@EACH_MIX
def test_a_monitor_keeps_its_level_and_its_power_or_tells(mix):
    monitor, message = told(fit, spoiled(mix, table()))
    if "different rows" not in message:
        of_rows, of_batches = alarms(monitor, NEW)
        assert of_rows < 0.2 and of_batches < 0.25
    if not message:
        assert_level(monitor, NEW)
        assert alarms(monitor, NEW + DRIFT)[1] > 0.9


@EACH_MIX
@pytest.mark.parametrize("drift", [0, 3 * DRIFT])
def test_adapt_does_no_harm_and_still_undoes_a_drift(mix, drift):
    x = spoiled(mix, table(seed=6) + drift)
    assert error(told(adapted, x)[0], drift) < max(0.15, error(draws(), drift) / 4)


@pytest.mark.parametrize(("num_rows", "value"), [(2048, -999), (2048, 9.97e36), (8, -999)])
def test_adapt_names_a_sentinel_and_leaves_it_out(num_rows, value):
    x = table(num_rows, 6)
    x[5, 2] = value
    with pytest.warns(UserWarning, match="extreme values in row 5. .*leaves them out"):
        assert error(adapted(x), 0) < 0.05


def test_adapt_takes_one_row_that_keeps_coming_for_no_shift():
    for start in (0, 600):
        x = table(seed=6)
        x[start:] = x[-1]
        assert error(adapted(x), 0) < 0.05


def test_a_heavy_tail_that_the_draws_have_too_moves_nothing():
    x = np.exp(1.5 * table(2048))
    stats = mcbn.sample_stats(KEY, NET, PARAMS, x, batch_size=32, num_samples=256)
    moved, message = told(functools.partial(adapt, batch_size=32), NET, PARAMS, stats, x)
    same(moved, stats)
    assert not message


@pytest.mark.filterwarnings("error")
def test_a_value_that_the_model_masks_is_not_extreme():
    def batch_stats(params, x):
        return watched.batch_stats(params, jnp.where(x == -999, 0, x))

    x = with_cells(np.random.default_rng(0), table(), np.full(30, -999))
    adapt(mcbn.from_functions(batch_stats, watched.apply), PARAMS, draws(), x, batch_size=32)


@pytest.mark.filterwarnings("error")
def test_rows_that_each_occur_five_times_keep_the_level():
    assert_level(fit(np.repeat(table(240), 5, axis=0)), NEW)


@pytest.mark.parametrize("value", [-999, 12])
def test_extreme_rows_that_would_blind_a_monitor_are_told(value):
    x = table()
    x[7::50, 3] = value
    with pytest.warns(UserWarning, match="row 7 and 23 more.*may miss a shift"):
        fit(x)


def test_too_few_different_rows_are_told():
    with pytest.warns(UserWarning, match="repeats 60 different rows.*needs 160"):
        fit(np.repeat(table(60), 20, axis=0))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("num_columns", [6, 9])
def test_discrete_rows_that_repeat_by_nature_keep_the_level(num_columns):
    def binary(x):
        return np.float32((x > 0) & (np.arange(WIDTH) < num_columns))

    assert_level(fit(binary(table())), binary(NEW))


@pytest.mark.filterwarnings("error")
def test_three_epochs_with_many_rows_of_zeros_give_the_monitor_of_the_array():
    def with_zeros(x):
        return x * (normal(len(x), 1, seed=7) > -0.84)  # A fifth.

    x = with_zeros(table())
    monitor = fit(x)
    close(fit(iter(3 * np.split(x, 24))), monitor)
    assert_level(monitor, with_zeros(NEW))

"""`watch` against its formula in NumPy, over the p-values of `detect`."""

import pickle

import jax
import numpy as np
import pytest

import mcbn_jax as mcbn
from mcbn_jax._engine.devices import as_options
from mcbn_jax.shift import Monitor, Watch, detect, observe, watch
from mcbn_jax.shift._fit import refit
from mcbn_jax.shift._watch import raised
from tests import stored
from tests.helpers import KEY, ROOT, close, same
from tests.shift.watched import DRIFT, NET, PARAMS, SAMPLES, SIZE, fit, monitor, new, sensors


def shown(state, requests):
    for x in requests:
        state = observe(NET, PARAMS, state, x)
    return state


def evidence_of(p_values):
    sums, powers, step = np.zeros(2), np.array([0.05, 0.3]), 1 / (SAMPLES + 1)
    for p in p_values:
        sums = (sums + 1) * (p**powers - max(round(p - step, 6), 0) ** powers) / step
    return sums.mean()


@pytest.mark.parametrize("kind", ["rows", "sequences"])
def test_requests_of_any_size_give_the_formula_of_whole_batches(kind, compiles):
    x = new(kind, 5 * SIZE + 3)
    x[3 * SIZE :] += DRIFT / 4
    p_values = [float(detect(NET, PARAMS, monitor(kind), b).p_value) for b in np.split(x[:-3], 5)]
    whole = shown(watch(monitor(kind)), [x])
    compiles.clear()
    in_parts = shown(watch(monitor(kind)), np.split(x, [1, 1, 4, 21, 24, 40]))
    assert not compiles
    same(in_parts, whole)
    close(whole.evidence, evidence_of(p_values), 1e-3)
    assert whole.num_batches == 5 and whole.p_value == p_values[-1]


@pytest.mark.parametrize(("num_disjoint", "num_lowest"), [(0, 200), (10, 40), (999, 1)])
def test_every_bet_is_fair_on_a_usual_batch_and_the_lowest_are_alike(num_disjoint, num_lowest):
    ranks = np.arange(1, 402, dtype=np.float32) / 401
    bets = jax.vmap(lambda p: raised(np.zeros(2, np.float32), p, 400, num_disjoint))(ranks)
    close(bets.mean(0), [1, 1], 1e-3)
    assert (bets[:, 0] == bets[0, 0]).sum() == num_lowest


def test_large_batches_from_many_rows_keep_their_largest_bet():
    large = fit(sensors(60_000), batch_size=1000)
    state = shown(watch(large), [sensors(1000, seed=5) + 10 * DRIFT])
    lowest, powers = 3 / 101, np.array([0.05, 0.3])  # The reference rows fill nearly 30 batches.
    close(state.evidence, np.mean(lowest**powers / lowest))


def test_monitors_from_a_few_sequences_err_towards_silence():
    def mean_p_value(seed):
        x = sensors(40, 12, seed=seed)
        few = refit(NET, PARAMS, monitor("sequences"), x, as_options(None, None))
        return jax.vmap(lambda b: detect(NET, PARAMS, few, b).p_value)(new("sequences", 300, SIZE))

    assert np.mean([mean_p_value(seed) for seed in range(10, 30)]) > 0.5


def test_false_alarms_take_the_run_length_on_average_over_monitors():
    @jax.jit
    def run_length(state, requests):
        def step(state, x):
            state = observe(NET, PARAMS, state, x)
            return state, state.alarm

        return (~jax.lax.scan(step, state, requests)[1]).sum() + 1

    lengths = []
    for seed in range(6):
        start = watch(fit(sensors(1200, seed=200 + seed)), run_length=20)
        lengths += [run_length(start, x) for x in sensors(20, 200, SIZE, seed=seed + 400)]
    assert 20 < np.mean(lengths) < 150


def test_an_alarm_comes_soon_and_stays():
    state = shown(watch(monitor()), [new("rows", 10 * SIZE)])
    assert not state.alarm
    state = shown(state, [new("rows", 3 * SIZE) + 5 * DRIFT, sensors(40 * SIZE, seed=8)])
    assert state.alarm and state.evidence < 1000 and "alarm=True" in repr(state)


def test_it_goes_on_after_a_restart(tmp_path):
    x = new("rows", 30)
    state = shown(watch(monitor(), run_length=50), [x[:13]])
    monitor().save(tmp_path / "monitor.npz")
    state.save(tmp_path / "watch.npz")
    loaded = Watch.load(tmp_path / "watch.npz", Monitor.load(tmp_path / "monitor.npz"))
    for restored in (loaded, pickle.loads(pickle.dumps(state))):
        same(shown(restored, [x[13:]]), shown(state, [x[13:]]))
    with np.load(tmp_path / "watch.npz") as file:
        (rows,) = (array for array in file.values() if array.shape == (SIZE, 4))
    same(rows, np.pad(x[SIZE:13], [(0, 3), (0, 0)]))
    with pytest.raises(ValueError, match="saved for another monitor"):
        Watch.load(tmp_path / "watch.npz", monitor("sequences"))
    with pytest.raises(ValueError, match=r"Open it with `shift\.Watch\.load"):
        mcbn.load(tmp_path / "watch.npz")


def test_rows_keep_their_type_while_they_wait():
    table = sensors(50)
    net = mcbn.from_functions(
        lambda p, ids: NET.batch_stats(PARAMS, p[ids % 50]),
        lambda p, stats, ids: NET.apply(PARAMS, stats, p[ids % 50]),
    )
    ids = 2**30 + np.random.default_rng(0).integers(10**6, size=200)
    of_ids = mcbn.shift.fit(KEY, net, table, ids, batch_size=4, num_samples=20)
    state = observe(net, table, observe(net, table, watch(of_ids), ids[:3]), ids[3:5])
    assert state.p_value == detect(net, table, of_ids, ids[:4]).p_value


def test_a_monitor_of_version_2_can_be_watched():
    old = Monitor.load(ROOT / "tests/data/stored_5ec6b78/pooled_monitor.npz")
    model, x = (stored.NET, stored.PARAMS), stored.normal(6, 5, 12, 3)
    state = observe(*model, observe(*model, watch(old), x[:1]), x[1:])
    assert state.p_value == detect(*model, old, x[:4]).p_value


def test_bad_rows_are_refused_and_under_jit_raise_the_alarm():
    x, start = new("rows", 2 * SIZE), watch(monitor())
    x[11, 2] = np.nan
    with pytest.raises(ValueError, match="Row 11 of x is not finite"):
        shown(start, [x])
    assert jax.jit(observe)(NET, PARAMS, start, x).alarm
    with pytest.raises(ValueError, match="other weights"):
        observe(NET, jax.tree.map(np.negative, PARAMS), start, x[:1])
    with pytest.raises(TypeError, match=r"shift\.watch\(monitor\)"):
        observe(NET, PARAMS, monitor(), x)
    with pytest.raises(ValueError, match="run_length must be at least 2"):
        watch(monitor(), 1)

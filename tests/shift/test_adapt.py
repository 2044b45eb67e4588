"""`adapt` on a linear network, for which undoing a drift has a closed form."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import mcbn_jax as mcbn
from mcbn_jax.shift import Adaptation, adapt
from mcbn_jax.shift._guard import Seen, squared_distance
from mcbn_jax.shift._moves import Sizes
from tests.helpers import KEY, close, normal, randomized, same
from tests.predictor import tiny

M = 16
WEIGHTS = {"input": normal(3, 6, seed=1), "hidden": normal(6, 5, seed=2)}


def forward(params, x, stats_of):
    """The layers' names sort against the order of the pass."""
    used = {}
    for name in ("input", "hidden"):
        x = x @ params[name]
        used[name] = stats_of(name, x)
        x = (x - used[name].mean[None]) / (used[name].var[None] + 1e-5) ** 0.5
    return x, used


NET = mcbn.from_functions(
    lambda p, batch: forward(p, batch, lambda _, h: mcbn.LayerStats(h.mean(0), h.var(0)))[1],
    lambda p, stats, x: forward(p, x, lambda name, _: stats[name])[0],
)


def sensors(count, seed):
    """The first two read the same signal."""
    x = normal(count, 3, seed=seed)
    x[:, 1] = x[:, 0] + 0.02 * x[:, 1]
    return x


@functools.cache
def draws(count=64):
    return mcbn.sample_stats(KEY, NET, WEIGHTS, sensors(5000, 3), batch_size=M, num_samples=count)


def adapted(x, stats=None, **keywords):
    stats = stats or draws()
    return adapt(NET, WEIGHTS, stats, x, batch_size=M, full_output=True, **keywords)


def implied_drift(stats):
    """The offset of the inputs that explains how far the first layer's means moved."""
    step = stats["input"].mean.mean(0) - draws()["input"].mean.mean(0)
    return np.linalg.lstsq(WEIGHTS["input"].T, np.asarray(step))[0]


@pytest.mark.parametrize("count", [8, 64])
def test_an_offset_and_a_gain_are_undone(count):
    clean = sensors(1024, 4)
    drifted = 3 * clean + 5
    stats, done = adapted(drifted, draws(count))
    assert done.layers == ("input", "hidden") and done.shares["input"] > 0.95
    close(stats["input"].mean.mean(0), (drifted @ WEIGHTS["input"]).mean(0), 0.1)
    close(stats["input"].var.mean(0), (drifted @ WEIGHTS["input"]).var(0) * (1 - 1 / M), 0.1)
    assert jax.tree.map(np.shape, stats) == jax.tree.map(np.shape, draws(count))


def test_a_small_drift_of_a_redundant_sensor_is_undone_and_the_signal_is_left():
    stats, _ = adapted(sensors(M, 5) + np.array([0.1, 0, 0], np.float32))
    first, second, third = implied_drift(stats)
    assert abs(first - second - 0.1) < 0.015
    assert abs(first + second) < 0.1 and abs(third) < 0.1  # 16 rows miss their mean by 0.25.


@pytest.mark.parametrize("count", [2, M])
def test_usual_rows_seldom_move_anything_and_never_far(count):
    results = [adapted(sensors(count, seed)) for seed in range(10, 50)]
    shares = np.array([[done.shares[path] for path in done.layers] for _, done in results])
    assert (shares > 0).mean() < 0.2 and shares.mean() < 0.05
    same(next(stats for stats, done in results if not done.num_moved), draws())


def test_more_rows_move_further_and_their_order_does_not_count():
    drifted = sensors(1024, 6) + np.array([0, 0, 0.8], np.float32)
    few, many = (implied_drift(adapted(drifted[:count])[0])[2] for count in (M, 1024))
    assert few < many and abs(many - 0.8) < 0.15
    in_order = drifted[np.argsort(drifted[:, 0])]
    close(adapted(in_order)[0]["input"].var.mean(0), draws()["input"].var.mean(0), 0.1)


def test_a_small_batch_moves_only_the_first_dense_layer():
    _, done = adapted(sensors(2, 7) + 20)
    assert done.shares["input"] > 0.9 and done.shares["hidden"] == 0
    assert "1 of 2 layers moved" in repr(done)
    assert isinstance(jax.jit(lambda done: done)(done), Adaptation)


def stacked(stats):
    """The first five units of both layers, as two calls of one."""
    parts = zip(stats["input"], stats["hidden"], strict=True)
    return {"both": mcbn.LayerStats(*(jnp.stack([a[..., :5], b], -2) for a, b in parts))}


def test_the_calls_of_one_layer_move_as_layers_of_their_own():
    def apply(params, stats, x):
        calls = [mcbn.LayerStats(*(part[i] for part in stats["both"])) for i in range(2)]
        return NET.apply(params, dict(zip(["input", "hidden"], calls, strict=True)), x)

    weights = {"input": WEIGHTS["input"][:, :5], "hidden": WEIGHTS["hidden"][:5]}
    net = mcbn.from_functions(lambda p, batch: stacked(NET.batch_stats(p, batch)), apply)
    apart = mcbn.sample_stats(KEY, NET, weights, sensors(5000, 3), batch_size=M, num_samples=64)
    for count in (2, 64):
        x = 2 * sensors(count, 7) + 20
        expected = adapt(NET, weights, apart, x, batch_size=M)
        close(adapt(net, weights, stacked(apart), x, batch_size=M), stacked(expected), 1e-3)


def test_a_small_batch_moves_no_dense_layer_behind_a_convolution():
    layers = [nn.Conv(4, (3,)), nn.BatchNorm(False), nn.relu, lambda x: x.mean(1)]
    model = nn.Sequential([*layers, nn.Dense(4), nn.BatchNorm(False)])
    x = normal(600, 9, 2)
    net, params = mcbn.from_linen(model), randomized(model, x)
    stats = mcbn.sample_stats(KEY, net, params, x, batch_size=M, num_samples=32)
    for count, moves in ((4, False), (M, True)):
        ramp = np.linspace(0, 9, count, dtype=np.float32)[:, None, None]
        _, done = adapt(net, params, stats, x[:count] + ramp, batch_size=M, full_output=True)
        convolution, dense = (done.shares[path] for path in done.layers)
        assert convolution > 0.9 and (dense > 0) == moves


@pytest.mark.parametrize("count", [0, 1])
def test_too_few_rows_move_nothing(count):
    same(adapted(sensors(count, 8) + 20, likelihood=mcbn.Categorical())[0], draws())


def labels_of(stats, x):
    one_draw = jax.tree.map(lambda leaf: np.asarray(leaf).mean(0), stats)
    return NET.apply(WEIGHTS, one_draw, x).argmax(-1)


def test_a_classifier_follows_a_corruption_but_not_a_batch_of_one_class():
    clean = sensors(2000, 9)
    labels = labels_of(draws(), clean)
    faded = 0.1 * clean[:128]
    stats, _ = adapted(faded, likelihood=mcbn.Categorical())
    assert (labels_of(stats, faded) == labels[:128]).mean() > 0.85

    one_class = clean[labels == np.bincount(labels).argmax()][:128]
    unguarded, _ = adapted(one_class)
    assert (labels_of(unguarded, one_class) == labels_of(draws(), one_class)).mean() < 0.8
    with pytest.warns(UserWarning, match="nothing was adapted.*x_usual=.*same_classes=True"):
        same(adapted(one_class, likelihood=mcbn.Categorical())[0], draws())
    same(adapted(one_class, likelihood=mcbn.Categorical(), same_classes=True)[0], unguarded)


@pytest.mark.filterwarnings("ignore:x differs clearly")
def test_the_classifiers_among_several_heads_guard_too():
    net = mcbn.from_functions(NET.batch_stats, lambda *args: [NET.apply(*args)] * 2)
    heads = [mcbn.Gaussian(1.0), mcbn.Categorical()]
    clean = sensors(2000, 9)
    labels = labels_of(draws(), clean)
    for x in (0.1 * clean[:128], clean[labels == np.bincount(labels).argmax()][:128]):
        expected, _ = adapted(x, likelihood=mcbn.Categorical())
        close(adapt(net, WEIGHTS, draws(), x, batch_size=M, likelihood=heads), expected)


def test_each_binary_label_is_judged_by_itself():
    logits = normal(1, 50, 3) + np.array([-2, 0, 2], np.float32)
    probs = special.expit(logits[0])
    entropy = special.entr(probs) + special.entr(1 - probs)
    overall = special.entr(probs.mean(0)) + special.entr(1 - probs.mean(0))
    found = Seen.of([jax.device_get(mcbn.summarize(logits, mcbn.Bernoulli()))], None)
    close(found.information, overall.sum() - entropy.sum(1).mean())
    same(found.shares[:, 1::2], probs > 0.5)


def moments(batches):
    return mcbn.LayerStats(batches.mean(1), batches.var(1))


def test_two_classes_of_ten_lie_within_the_bound_of_a_mix_and_an_offset_does_not():
    rng = np.random.default_rng(0)

    def rows(labels):
        return np.eye(10)[labels] + 0.1 * rng.standard_normal((*labels.shape, 10))

    usual, sizes = moments(rows(rng.integers(10, size=(64, M)))), Sizes(M, 8 * M)
    mixed = rows(rng.integers(10, size=(8, M)))
    two_classes = rows(rng.integers(2, size=(8, M)))
    mix, two, offset = (
        squared_distance([usual], [moments(x)], sizes) for x in (mixed, two_classes, mixed + 0.5)
    )
    assert mix < 1 < two < 9 < offset


@pytest.mark.parametrize("count", [16, 64])
def test_a_large_drift_is_followed_though_it_made_the_classifier_surer(count):
    clean = sensors(128, 9)
    drifted = clean + np.array([6, -6, 0], np.float32)
    before = mcbn.predict(NET, WEIGHTS, draws(), drifted, mcbn.Categorical())
    stats, _ = adapted(drifted, draws(count), likelihood=mcbn.Categorical())
    after = mcbn.predict(NET, WEIGHTS, stats, drifted, mcbn.Categorical())
    assert after.probs.max(-1).mean() < before.probs.max(-1).mean()
    assert (labels_of(stats, drifted) == labels_of(draws(), clean)).mean() > 0.85


def clusters(labels, seed=0):
    """Three classes that lie far apart, of which a model of the inputs' own axes gets most."""
    return (3 * np.eye(3)[labels] + normal(len(labels), 3, seed=seed)).astype(np.float32)


@pytest.mark.parametrize("offset", [0, 1.5])
@pytest.mark.parametrize("classes", [[0, 1, 2], [1], [0, 2]], ids=["all", "one", "two"])
@pytest.mark.filterwarnings("ignore:x differs clearly")
def test_usual_rows_tell_a_mix_of_classes_from_a_drift_of_the_same_size(classes, offset):
    params, usual = {"w": np.eye(3, dtype=np.float32)}, clusters(np.arange(600) % 3)
    stats = mcbn.sample_stats(KEY, tiny.NET, params, usual, batch_size=M, num_samples=8)
    x = clusters(np.resize(classes, 96), seed=1) + np.float32(offset)
    guard = {"likelihood": mcbn.Categorical(), "x_usual": usual, "full_output": True}
    _, done = adapt(tiny.NET, params, stats, x, batch_size=M, **guard)
    if not offset:
        assert not done.num_moved
    elif len(classes) == 3:
        assert done.shares["norm"] > 0.8


def test_a_move_that_blurs_the_predictions_is_declined():
    """The model clips what it normalizes, so larger variances shrink all its logits."""
    params, usual = {"w": np.eye(3, dtype=np.float32)}, clusters(np.arange(600) % 3)
    net = tiny.network(apply=lambda p, s, x: tiny.apply(p, s, x.clip(-3, 5)))
    stats = mcbn.sample_stats(KEY, net, params, usual, batch_size=M, num_samples=8)
    guard = {"likelihood": mcbn.Categorical(), "x_usual": usual}
    with pytest.warns(UserWarning, match="less informative"):
        same(adapt(net, params, stats, 20 * usual, batch_size=M, **guard), stats)


def test_bad_input_is_refused():
    x = sensors(M, 10)
    with pytest.raises(ValueError, match="at least 8"):
        adapted(x, jax.tree.map(lambda leaf: leaf[:1], draws()))
    with pytest.raises(ValueError, match="Row 3 of x is not finite"):
        adapted(np.where(np.arange(M)[:, None] == 3, np.nan, x))
    with pytest.raises(TypeError, match="outside jit"):
        jax.eval_shape(adapted, x)
    with pytest.raises(ValueError, match="another architecture"):
        adapted(x, {"input": draws()["input"]})

"""What every adapter must do."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcbn_jax as mcbn
from mcbn_jax._checks.errors import ArgumentsError
from tests.adapters.half_precision import HALF_PRECISION
from tests.adapters.subjects import FRAMEWORKS, X
from tests.helpers import KEY, close, draw, normal, rows_add_up, same

pytestmark = pytest.mark.usefixtures("rank_promotion")
DATA = normal(30, 3, seed=2)


def _batch_stats(params, batch):
    h = batch @ params
    return {"a": mcbn.LayerStats(h.mean(0), h.var(0))}


def _apply(params, stats, x):
    return (x @ params - stats["a"].mean) / jnp.sqrt(stats["a"].var)


def _running_stats(params):
    return {"a": (params[0], params[1] ** 2)}


@functools.cache
def build(name):
    if name != "functions":
        return FRAMEWORKS[name]()
    weights = jnp.asarray(normal(3, 2))
    return type(build("linen"))(
        lambda: (mcbn.from_functions(_batch_stats, _apply, running_stats=_running_stats), weights),
        lambda batch: jax.nn.standardize(batch @ weights, axis=0, epsilon=0),
        lambda: weights,
        lambda x: (x @ weights - weights[0]) / jnp.abs(weights[1]),
    )


@functools.cache
def wrapped(subject):
    """For the tests that need no new network, which would be traced to compare it with the last."""
    return subject.wrap()


def marked(names):
    return [pytest.param(name, marks=[pytest.mark.torch] * (name == "torch")) for name in names]


@pytest.fixture(params=marked([*FRAMEWORKS, "functions"]))
def subject(request):
    return build(request.param)


@pytest.fixture(params=marked(FRAMEWORKS))
def framework(request):
    return build(request.param)


def sampled(net, params, key=KEY):
    return mcbn.sample_stats(key, net, params, DATA, batch_size=8, num_samples=5)


def test_round_trip_is_training_mode_and_changes_nothing(subject):
    before = jax.tree.map(np.array, subject.state())
    net, params = subject.wrap()
    close(net.apply(params, net.batch_stats(params, X), X), subject.training(X))
    same(subject.state(), before)


def test_a_batch_of_all_rows_has_no_spread(subject):
    """Drawn without replacement, every batch is the same one, so every pass is training mode."""
    net, params = wrapped(subject)
    stats = mcbn.sample_stats(KEY, net, params, X, batch_size=8, num_samples=5)
    prediction = mcbn.predict(net, params, stats, X, mcbn.Gaussian(1.0))
    close(prediction.mean, subject.training(X))
    assert prediction.epistemic_var.max() < 1e-12


def test_the_running_statistics_give_the_inference_call(subject):
    net, params = wrapped(subject)
    standard = mcbn.running_stats(net, params, X[:1])
    assert jax.tree.map(jnp.shape, standard) == jax.tree.map(
        jnp.shape, draw(sampled(net, params), slice(1))
    )
    close(mcbn.sample_outputs(net, params, standard, X)[0], subject.inference(X))


def test_the_rows_own_statistics_add_up_to_those_of_their_batch(framework):
    net, params = wrapped(framework)
    rows_add_up(net, params, X)


def test_a_linearized_network_has_the_slope_of_the_model(subject):
    net, params = wrapped(subject)
    stats = sampled(net, params)
    near = jax.tree.map(lambda leaf: leaf.mean(0) + (leaf - leaf.mean(0)) / 100, stats)
    assert mcbn.linearization_error(net, params, near, X).std < 0.02


def test_the_running_statistics_outlast_donated_weights(subject):
    net, params = wrapped(subject)
    donated = jax.tree.map(jnp.copy, params)
    standard = mcbn.running_stats(net, donated, X)
    for leaf in jax.tree.leaves(donated):
        leaf.delete()
    same(standard, mcbn.running_stats(net, params, X))


def test_the_tiled_kernel_is_a_loop_over_apply(subject):
    net, params = wrapped(subject)
    stats, apply = sampled(net, params), jax.jit(net.apply)
    expected = np.stack([apply(params, draw(stats, t), X) for t in range(5)])
    assert expected.std(0).min() > 1e-3
    close(mcbn.sample_outputs(net, params, stats, X, tile=(2, 3)), expected)


def test_a_row_ignores_its_neighbours(subject):
    """A query that entered the statistics would let one outlier or NaN spoil all other rows."""
    net, params = wrapped(subject)
    stats = sampled(net, params)
    alone = mcbn.predict(net, params, stats, X[:1], mcbn.Gaussian(1.0))
    for value in (1e6, np.nan):
        x = np.concatenate([X[:1], np.full((7, 3), value, np.float32)])
        close(draw(mcbn.predict(net, params, stats, x, mcbn.Gaussian(1.0)), slice(1)), alone)


def test_a_rebuilt_network_with_new_values_compiles_nothing(subject, compiles):
    def run(net, params, seed):
        stats = sampled(net, params, jax.random.key(seed))
        return mcbn.predict(net, params, stats, X + seed, mcbn.Gaussian(seed))

    first, second = subject.wrap(), subject.wrap()
    assert first[0] == second[0] and hash(first[0]) == hash(second[0])
    assert not jax.tree.leaves(first[0])
    run(*first, 1)
    compiles.clear()
    run(*second, 2)
    assert not compiles


def test_gradients_flow_through_the_statistics(subject):
    net, params = wrapped(subject)
    direction = normal(8, 3, seed=3)
    replayed = jax.jit(lambda b: jnp.sin(net.apply(params, net.batch_stats(params, b), b)).sum())
    step = 3e-3 * direction
    ends = [np.sin(np.asarray(subject.training(X + s), float)).sum() for s in (step, -step)]
    close((jax.grad(replayed)(X) * direction).sum(), (ends[0] - ends[1]) / 6e-3, 1e-2)


def test_statistics_of_another_architecture_are_refused(subject):
    net, params = wrapped(subject)
    stats = sampled(net, params)
    narrower = jax.tree.map(lambda leaf: leaf[:, :1], stats)
    for wrong in (narrower, {"b": stats["a"]}, stats | {"c": stats["a"]}):
        with pytest.raises(ValueError, match="stats come from another architecture"):
            mcbn.sample_outputs(net, params, wrong, X)


def test_check_reads_a_loader_of_pairs_and_names_the_layers(framework):
    loader = ((rows, rows[:, 0]) for rows in np.split(X, 2))
    report = mcbn.check(*wrapped(framework), loader)
    assert (report.stochastic, report.frozen) == (("a", "b", "b#1"), ("frozen",))
    assert report.round_trip_error < 1e-5
    assert "b#1" in repr(report)


def test_statistics_have_the_features_shape(framework):
    for leaf in jax.tree.leaves(sampled(*wrapped(framework))):
        assert (leaf.shape, leaf.dtype) == ((5, 4), np.float32)


def test_layers_narrows_the_stochastic_layers(framework):
    for layers in (["b"], lambda path: path != "a"):
        net, params = framework.wrap(layers=layers)
        assert set(jax.eval_shape(net.batch_stats, params, X)) == {"b", "b#1"}
    for layers in (["b", "typo"], ["frozen"], [], lambda path: False):
        with pytest.raises(ValueError, match=r"layers=.* matches no layer"):
            sampled(*framework.wrap(layers=layers))


def test_a_query_needs_its_row_axis(subject):
    net, params = wrapped(subject)
    with pytest.raises(ValueError, match=r"row axis.*x\[None\]"):
        mcbn.sample_outputs(net, params, sampled(net, params), X[0])


def test_targets_among_the_inputs_are_refused_as_arguments(framework):
    net, params = wrapped(framework)
    with pytest.raises(ArgumentsError, match="holds inputs only, no targets"):
        jax.eval_shape(net.batch_stats, params, (X, X[:, 0]))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", marked(HALF_PRECISION))
def test_half_precision_is_training_mode_too(name, dtype):
    subject = HALF_PRECISION[name](dtype)
    net, params = subject.wrap()
    x = jnp.asarray(5 * X + 3, dtype)
    stats = mcbn.sample_stats(KEY, net, params, x, batch_size=8, num_samples=2)
    assert {leaf.dtype for leaf in jax.tree.leaves(stats)} == {np.dtype("float32")}
    expected = subject.training(x)
    outputs = mcbn.sample_outputs(net, params, stats, x)
    assert outputs.dtype == expected.dtype == dtype
    close(outputs[0], expected, 4 * float(jnp.finfo(dtype).eps))
    assert mcbn.check(net, params, x).round_trip_error < 4 * jnp.finfo(dtype).eps
    assert mcbn.predict(net, params, stats, x, mcbn.Gaussian(1.0)).mean.dtype == np.float32


@pytest.mark.parametrize(
    "names",
    [
        pytest.param([name for name in FRAMEWORKS if name != "torch"], id="jax"),
        pytest.param(["torch"], id="torch", marks=pytest.mark.torch),
    ],
)
def test_a_dropped_network_is_freed(names):
    """All at once and last, since whatever follows `clear_caches` is compiled again."""

    def used(name):
        net, params = build(name).wrap(layers=lambda path: True)
        mcbn.sample_outputs(net, params, sampled(net, params), X)
        return weakref.ref(net.apply.planner)

    references = {name: used(name) for name in names}
    jax.clear_caches()
    gc.collect()
    assert [name for name, alive in references.items() if alive() is not None] == []

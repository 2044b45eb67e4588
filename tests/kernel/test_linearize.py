import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcbn_jax as mcbn
from mcbn_jax._base import jax_internals
from mcbn_jax.likelihoods._classification import CHANNELS_FIRST
from tests.helpers import (
    MIB,
    abstract,
    close,
    draw,
    normal,
    numpy_mlp,
    problem,
    randomized,
    same,
    temporary_bytes,
)

NOISE = mcbn.Gaussian(4.0)


def by_finite_differences(params, stats, x, h=1e-6):
    """In float64, along the line from the average to each draw in means and log variances."""
    stats = jax.tree.map(lambda leaf: np.asarray(leaf, float), stats)

    def at(t, share):
        moved = {}
        for path, (means, variances) in stats.items():
            mean, var = means.mean(0), variances.mean(0) + 1e-5
            stretch = ((variances[t] + 1e-5) / var) ** share
            moved[path] = mean + share * (means[t] - mean), var * stretch - 1e-5
        return numpy_mlp(params, x, moved)[0]

    return np.stack([at(t, 0) + (at(t, h) - at(t, -h)) / (2 * h) for t in range(11)])


def shrunk(stats, share):
    def toward_the_mean(leaf):
        mean = leaf.mean(0, keepdims=True)
        return mean + share * (leaf - mean)

    return jax.tree.map(toward_the_mean, stats)


def ending_in(head):
    """The small problem, with `head` applied to its outputs."""
    net, params, stats, x, _ = problem()
    changed = mcbn.from_functions(net.batch_stats, lambda *args: head(net.apply(*args)))
    return changed, params, stats, x


def linear_samples(net, params, stats, x, **options):
    return mcbn.sample_outputs(*mcbn.linearize(net, params, stats), stats, x, **options)


@pytest.mark.parametrize("num_outputs", [1, 3])
def test_it_agrees_with_finite_differences(num_outputs):
    net, params, stats, x, _ = problem(num_outputs)
    close(linear_samples(net, params, stats, x), by_finite_differences(params, stats, x))


def test_a_convolutional_network_nears_its_full_draws_as_their_spread_shrinks():
    model, data = mcbn.models.ResNet(num_classes=2), normal(16, 8, 8, 3)
    net, params = mcbn.from_linen(model), randomized(model, data)
    stats = jax.vmap(net.batch_stats, (None, 0))(params, data.reshape(4, 4, 8, 8, 3))
    wide, narrow = (
        mcbn.linearization_error(net, params, shrunk(stats, share), data[:3]) for share in (1, 0.01)
    )
    assert narrow.std < min(0.01, wide.std / 5)
    assert narrow.mean < min(0.01, wide.mean / 5)


def test_the_error_is_that_of_numpy_whether_or_not_the_network_is_linearized_yet():
    net, params, stats, x, _ = problem()
    full, linear = problem().oracle(), by_finite_differences(params, stats, x)
    errors = linear.std(0) - full.std(0), linear.mean(0) - full.mean(0)
    expected = tuple(np.sqrt(np.mean((error / full.std(0)) ** 2)) for error in errors)
    close(mcbn.linearization_error(net, params, stats, x), expected)
    close(mcbn.linearization_error(*mcbn.linearize(net, params, stats), stats, x), expected)


@pytest.mark.parametrize(
    "head",
    [
        jax.nn.softmax,
        lambda outputs: jax.nn.softmax(9 * outputs)[:, 1:],
        lambda outputs: jax.nn.sigmoid(outputs[:, 1] - outputs[:, 0]),
        lambda outputs: (outputs[:, 0], jax.nn.softplus(outputs[:, 1]), outputs[:, 2] > 0),
        lambda outputs: jnp.exp(outputs / 9).squeeze(),
    ],
)
def test_what_follows_the_last_product_stays_exact(head):
    linear = by_finite_differences(*problem().args[1:])
    close(linear_samples(*ending_in(head)), jax.vmap(head)(linear))


def test_conditioning_refuses_a_network_that_is_linear_about_other_draws():
    net, params, stats, _, data = problem(1)
    linear = mcbn.linearize(net, params, jax.tree.map(lambda leaf: leaf[:5], stats))
    with pytest.raises(ValueError, match="linearized about other draws"):
        mcbn.calibration.condition(*linear, stats, data[:40], data[:40, 0], data[40:], data[40:, 0])


@pytest.mark.parametrize(
    ("head", "remedy"),
    [
        (jax.nn.softmax, "from_logits=False"),
        (lambda outputs: jax_internals.mark(outputs[:, :, None], CHANNELS_FIRST), "channels"),
    ],
)
def test_the_likelihood_still_sees_what_the_model_ends_in(head, remedy):
    net, params, stats, x = ending_in(head)
    with pytest.raises(ValueError, match=remedy):
        mcbn.predict(*mcbn.linearize(net, params, stats), stats, x, mcbn.Categorical())


def in_a_loop(outputs):
    return jax.lax.map(lambda row: jax.lax.stop_gradient(row) @ jnp.eye(3), outputs)


@pytest.mark.parametrize("head", [lambda y: jax.lax.stop_gradient(y) @ jnp.eye(3), in_a_loop])
def test_a_stopped_gradient_does_not_stop_a_draw(head):
    close(linear_samples(*ending_in(head)), by_finite_differences(*problem().args[1:]))


def test_a_network_that_is_all_head_stays_exact():
    model, data = nn.BatchNorm(use_running_average=True), normal(24, 3)
    net, params = mcbn.from_linen(model), randomized(model, data)
    stats = jax.vmap(net.batch_stats, (None, 0))(params, data.reshape(4, 6, 3))
    close(mcbn.linearization_error(net, params, stats, data), (0, 0))


@pytest.mark.parametrize("num_rows", [1, 7])
def test_a_mesh_changes_nothing_whether_it_spreads_draws_or_rows(num_rows):
    net, params, stats, x, _ = problem()
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "devices")
    found = linear_samples(net, params, stats, x[:num_rows], mesh=mesh)
    close(found, by_finite_differences(params, stats, x[:num_rows]))


def test_it_has_the_gradient_of_its_own_prediction():
    net, params, stats, x, _ = problem()

    def spread(x):
        linear = mcbn.linearize(net, params, stats)
        return mcbn.predict(*linear, stats, x, NOISE).epistemic_var.sum()

    direction = normal(*x.shape, seed=5).astype(float)
    ahead, behind = (by_finite_differences(params, stats, x + h * direction) for h in (1e-4, -1e-4))
    expected = (ahead.var(0).sum() - behind.var(0).sum()) / 2e-4
    close((jax.jit(jax.grad(spread))(x) * direction).sum(), expected, tol=1e-3)


def test_it_is_exported_for_any_number_of_rows():
    net, params, stats, x, _ = problem()
    linear = mcbn.linearize(net, params, stats)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), x.dtype)
    std = jax.jit(lambda x: mcbn.predict(*linear, stats, x, NOISE).epistemic_var)
    close(jax.export.export(std)(rows).call(x), by_finite_differences(params, stats, x).var(0))


def test_all_but_its_passes_is_the_original_network():
    net, params, stats, x, data = problem()
    linear = mcbn.linearize(net, params, stats)
    same(linear[0].batch_stats(linear[1], data), net.batch_stats(params, data))
    same(mcbn.running_stats(*linear, x), mcbn.running_stats(net, params, x))
    close(mcbn.row_stats(*linear, stats, x), mcbn.row_stats(net, params, stats, x))


def test_linearizing_again_only_moves_the_center_and_compiles_nothing(compiles):
    net, params, stats, x, _ = problem()
    expected = linear_samples(net, params, stats, x)
    elsewhere = mcbn.linearize(net, params, draw(stats, slice(2)))
    compiles.clear()
    same(linear_samples(*elsewhere, stats, x), expected)
    assert not compiles


def test_a_conditioned_likelihood_is_never_used_with_the_other_network():
    net, params, stats, x, data = problem(1)
    linear = mcbn.linearize(net, params, stats)
    rows = data[:40], data[:40, 0], data[40:], data[40:, 0]
    of_linear = mcbn.calibration.condition(*linear, stats, *rows, progress=False)
    expected = mcbn.predict(*linear, stats, x, of_linear)
    same(mcbn.predict(net, params, stats, x, of_linear), expected)
    with pytest.warns(UserWarning, match="only the samples of a linearized"):
        close(mcbn.summarize(mcbn.sample_outputs(*linear, stats, x), of_linear), expected)
    with pytest.raises(ValueError, match="net is not linearized"):
        mcbn.neighbors.fit(net, params, stats, *rows, of_linear, progress=False)
    with pytest.raises(ValueError, match="net is linearized"):
        mcbn.predict(*linear, stats, x, dataclasses.replace(of_linear, is_linearized=False))

    two = mcbn.from_functions(net.batch_stats, lambda *args: (net.apply(*args),) * 2)
    heads = of_linear, NOISE
    close(mcbn.predict(*mcbn.linearize(two, params, stats), stats, x, heads)[0], expected)
    with pytest.raises(ValueError, match="net is not linearized"):
        mcbn.predict(two, params, stats, x, heads)


@pytest.mark.optimized
@pytest.mark.parametrize("num_classes", [1, 10])
def test_its_memory_keeps_to_the_budget(num_classes):
    net, *arrays = abstract(mcbn.models.ResNet(num_classes=num_classes), (32, 32, 3), 128, 512)

    def predict(params, stats, x):
        linear = mcbn.linearize(net, params, stats)
        return mcbn.predict(*linear, stats, x, NOISE, memory_budget=16 * MIB)

    assert temporary_bytes(predict, *arrays) < 16 * MIB


def test_bad_arguments_are_refused_with_a_remedy():
    net, params, stats, x, _ = problem()
    linear_net, linear_params = mcbn.linearize(net, params, stats)
    with pytest.raises(ValueError, match="Use both results"):
        mcbn.predict(linear_net, params, stats, x, NOISE)
    with pytest.raises(ValueError, match="norm_1"):
        mcbn.predict(linear_net, linear_params, {"norm_0": stats["norm_0"]}, x, NOISE)
    with pytest.raises(ValueError, match=r"66 outputs.*thin"):
        linear_samples(*ending_in(lambda outputs: jnp.tile(outputs, 22)))
    with pytest.raises(ValueError, match="two draws"):
        mcbn.linearization_error(net, params, draw(stats, slice(1)), x)
    with pytest.raises(TypeError, match="from_linen"):
        mcbn.linearize(mcbn.models.MLP(), params, stats)

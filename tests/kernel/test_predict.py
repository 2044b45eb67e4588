import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec
from scipy import special

import mcbn_jax as mcbn
from tests.helpers import KEY, close, draw, normal, problem, randomized

NOISE = mcbn.Gaussian([1.0, 2.0, 4.0], [0.5, 1.0, 3.0])


@pytest.mark.parametrize("tile", [None, (3, 2), (1, 1)])
@pytest.mark.optimized
def test_regression_against_numpy(tile):
    f = problem().oracle()
    close(mcbn.sample_outputs(*problem().args, tile=tile), f)
    prediction = mcbn.predict(*problem().args, NOISE, full_cov=True, tile=tile)
    root = np.sqrt(NOISE.variance_scale)
    cov = [
        np.cov(root * f[:, n], rowvar=False, bias=True) + np.diag(1 / NOISE.tau) for n in range(7)
    ]
    close(prediction.mean, f.mean(0))
    close(prediction.epistemic_var, NOISE.variance_scale * f.var(0))
    close(prediction.cov, cov)
    close(prediction.var, np.diagonal(cov, axis1=1, axis2=2))


@given(st.permutations(range(7)), st.floats(width=32))
def test_rows_are_independent(order, intruder):
    net, params, stats, x, _ = problem()
    predict = functools.partial(mcbn.predict, net, params, stats, likelihood=NOISE, tile=(4, 3))
    shuffled = x[order]
    shuffled[-1] = intruder
    close(draw(predict(shuffled), slice(6)), draw(predict(x), np.array(order[:6])))


@given(st.floats(-1e6, 1e6), st.sampled_from([0, 1e-6, 1, 1e3]))
@pytest.mark.optimized
def test_variances_are_never_negative_and_keep_their_digits(offset, spread):
    values = (offset + spread * normal(11, 1)).astype(np.float32)
    stats = {"a": mcbn.LayerStats(values, values)}
    prediction = mcbn.predict(
        ECHO, None, stats, np.zeros((1, 1)), mcbn.Gaussian(np.inf), tile=(3, 1)
    )
    assert prediction.var.min() >= 0
    np.testing.assert_allclose(
        prediction.var[0], values.astype(float).var(0), rtol=1e-4, atol=1e-30
    )


ECHO = mcbn.from_functions(
    lambda _, b: {"a": (b.mean(0), b.var(0))}, lambda _, stats, x: x + stats["a"].mean[None]
)


def test_dense_outputs():
    model, images = mcbn.models.EncoderDecoder(3, (4, 6)), normal(6, 5, 7, 2)
    net, params = mcbn.from_linen(model), randomized(model, images)
    stats = mcbn.sample_stats(KEY, net, params, images, batch_size=3, num_samples=5)
    logits = np.stack([jax.jit(net.apply)(params, draw(stats, t), images) for t in range(5)])
    prediction = mcbn.predict(net, params, stats, images, mcbn.Categorical(), memory_budget=20_000)
    close(prediction.probs, special.softmax(logits, -1).mean(0))
    assert prediction.mutual_information.shape == prediction.labels.shape == (6, 5, 7)
    assert mcbn.predict(net, params, stats, images, NOISE, full_cov=True).cov.shape == (
        6,
        5,
        7,
        3,
        3,
    )


class Squeezing(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        return nn.Dense(1)(nn.BatchNorm(not train)(x["a"] + x["b"])).squeeze()


@pytest.mark.parametrize("rows", [0, 1, 5])
def test_a_dict_of_inputs_and_outputs_without_an_output_axis(rows):
    data = {"a": normal(9, 2), "b": normal(9, 2, seed=1)}
    net, params = mcbn.from_linen(Squeezing()), Squeezing().init(KEY, data)
    stats = mcbn.sample_stats(KEY, net, params, data, batch_size=4, num_samples=3)
    x = draw(data, slice(rows))
    prediction = mcbn.predict(net, params, stats, x, mcbn.Gaussian(2.0), full_cov=True, tile=(2, 2))
    assert prediction.mean.shape == prediction.interval(0.9)[0].shape == (rows,)
    close(prediction.cov, prediction.var.reshape(rows, 1, 1))
    assert mcbn.sample_outputs(net, params, stats, x).shape == (3, rows)


def test_zero_rows_of_classes():
    prediction = mcbn.predict(*problem().args[:3], np.zeros((0, 4)), mcbn.Categorical())
    assert (prediction.probs.shape, prediction.entropy.shape) == ((0, 3), (0,))


@pytest.mark.parametrize("likelihood", [NOISE, mcbn.Categorical(2.0)])
def test_gradients_are_those_of_a_plain_vmap(likelihood):
    net, *operands = problem().args

    def tiled(params, stats, x, likelihood):
        return mcbn.predict(net, params, stats, x, likelihood, tile=(4, 3))

    def plain(params, stats, x, likelihood):
        return mcbn.summarize(jax.vmap(net.apply, (None, 0, None))(params, stats, x), likelihood)

    def gradient(predict):
        def loss(operands):
            return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(predict(*operands)))

        return jax.jit(jax.grad(loss))((*operands, likelihood))

    close(gradient(tiled), gradient(plain), 1e-3)


def test_inside_a_caller_s_jit_vmap_and_shard_map():
    net, params, stats, x, _ = problem()
    predict = functools.partial(mcbn.predict, net, params, stats, tile=(4, 1))
    expected = predict(x, NOISE)
    close(jax.jit(mcbn.predict)(net, params, stats, x, NOISE), expected)
    close(jax.vmap(lambda row: draw(predict(row[None], NOISE), 0))(x), expected)
    noises = jax.vmap(lambda tau: predict(x, mcbn.Gaussian(tau)).aleatoric_var[0, 0])(
        jnp.array([2.0, -1])
    )
    close(noises, [0.5, np.nan])
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), "rows")
    spec = PartitionSpec("rows")
    sharded = jax.shard_map(
        lambda x: predict(x, NOISE).var, mesh=mesh, in_specs=spec, out_specs=spec
    )
    close(jax.jit(sharded)(x[:6]), expected.var[:6])

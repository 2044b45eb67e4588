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
from mcbn_jax._engine.tiling import Cost, choose_tile
from tests.helpers import KEY, close, draw, normal, problem, randomized

MIB = 2**20
NOISE = mcbn.Gaussian([1.0, 2.0, 4.0], [0.5, 1.0, 3.0])


@pytest.mark.parametrize("tile", [None, (3, 2), (1, 1)])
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


@given(st.integers(1, 12), st.integers(1, 8), st.integers(0, 3))
def test_tiling_changes_no_result(draws, rows, kind):
    likelihood = [NOISE, mcbn.Heteroscedastic(2.0, 0.5), mcbn.Categorical(2.0), mcbn.Bernoulli()][
        kind
    ]
    args = problem(heteroscedastic=kind == 1).args
    expected = mcbn.summarize(mcbn.sample_outputs(*args), likelihood)
    close(mcbn.predict(*args, likelihood, tile=(draws, rows)), expected)


@given(st.permutations(range(7)), st.floats(width=32))
def test_rows_are_independent(order, intruder):
    net, params, stats, x, _ = problem()
    predict = functools.partial(mcbn.predict, net, params, stats, likelihood=NOISE, tile=(4, 3))
    shuffled = x[order]
    shuffled[-1] = intruder
    close(draw(predict(shuffled), slice(6)), draw(predict(x), np.array(order[:6])))


@given(st.floats(-1e6, 1e6), st.sampled_from([0, 1e-6, 1, 1e3]))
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


def test_an_image_without_its_row_axis_is_not_taken_for_rows():
    model, images = nn.Sequential([nn.Conv(2, (3, 3)), nn.BatchNorm(False)]), normal(4, 5, 7, 2)
    net, params = mcbn.from_linen(model), model.init(KEY, images)
    with pytest.raises(ValueError, match=r"convolve along the first axis.*x\[None\]"):
        mcbn.sample_outputs(net, params, mcbn.collect_stats(net, params, [images]), images[0])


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


def test_a_model_with_side_effects_runs_whole():
    seen = []

    def apply(_, stats, x):
        jax.debug.callback(seen.append, stats["a"].mean)
        return x + stats["a"].mean[None]

    stats = {"a": mcbn.LayerStats(normal(3, 1), normal(3, 1))}
    outputs = mcbn.sample_outputs(
        mcbn.from_functions(lambda _, b: {"a": (b.mean(0), b.var(0))}, apply), None, stats, [[0.0]]
    )
    close(outputs[:, 0], normal(3, 1))
    jax.effects_barrier()
    assert len(seen) == 3


def abstract(model, row, num_draws, num_rows, **options):
    x = jax.ShapeDtypeStruct((num_rows, *row), jnp.float32)
    net, params = mcbn.from_linen(model, **options), jax.eval_shape(model.init, KEY, x)
    one = jax.eval_shape(net.batch_stats, params, x)
    return net, params, jax.tree.map(lambda s: s.update(shape=(num_draws, *s.shape)), one), x


def temporary_bytes(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="other platforms have a larger budget")
@pytest.mark.parametrize(("draws", "rows", "budget"), [(5000, 81920, None), (500, 8192, MIB)])
def test_temporary_memory_keeps_to_the_budget(draws, rows, budget):
    predict = functools.partial(mcbn.predict, memory_budget=budget)
    args = abstract(mcbn.models.MLP(), (13,), draws, rows)
    assert temporary_bytes(predict, *args, mcbn.Gaussian(1.0)) <= (budget or 64 * MIB)


@given(st.integers(1, 10**5), st.integers(1, 10**7), st.integers(1, 10**7), st.data())
def test_a_tile_fits_its_budget(num_draws, num_rows, per_pair, data):
    platform = data.draw(st.sampled_from(["cpu", "gpu", "tpu"]))
    draws, rows = choose_tile(num_draws, num_rows, Cost(per_pair, 50), platform, 8 * MIB)
    assert 1 <= draws <= num_draws and 1 <= rows <= num_rows
    assert draws * rows == 1 or rows * (draws * per_pair + 50) <= 8 * MIB


def test_layers_ahead_of_the_first_stochastic_one_stay_out_of_the_loop():
    args = abstract(mcbn.models.ResNet(width=4), (8, 8, 3), 6, 2, layers=["block_2"])
    program = jax.make_jaxpr(functools.partial(mcbn.predict, tile=(2, 2)))(
        *args, mcbn.Categorical()
    )
    (loop,) = (eqn for eqn in program.eqns[-1].params["jaxpr"].eqns if eqn.primitive.name == "scan")
    assert str(program).count("conv_general_dilated") == 9
    assert str(loop).count("conv_general_dilated") == 1
    assert "rsqrt" not in str(loop)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_kernel_lowers_for_accelerators(platform, monkeypatch):
    monkeypatch.setattr("mcbn_jax._engine.devices.platform_of", lambda mesh: platform)
    net, params, _, x = abstract(mcbn.models.MLP(3, (9, 7)), (13,), 1, 100_000)

    def everything(key, params, x):
        return mcbn.sample_and_predict(
            key, net, params, x, x, NOISE, batch_size=32, num_samples=500, full_cov=True
        ).cov

    with jax.default_matmul_precision("default"):
        exported = jax.export.export(jax.jit(everything), platforms=[platform])(KEY, params, x)
    text = exported.mlir_module()
    assert exported.platforms == (platform,)
    assert "stablehlo.while" in text and "HIGHEST" in text and "callback" not in text


def test_a_result_that_cannot_fit_is_refused_at_once():
    net, params, stats, _, _ = problem()
    x = np.broadcast_to(np.zeros(4, np.float32), (10**8, 4))
    with pytest.raises(ValueError, match=r"12\.3 GiB.*predict_batches"):
        mcbn.sample_outputs(net, params, stats, x)
    with pytest.raises(ValueError, match=r"full_cov.*3\.35 GiB.*predict_batches"):
        mcbn.predict(net, params, stats, x, NOISE, full_cov=True)
    with pytest.raises(ValueError, match="max_result_bytes is 923"):
        mcbn.sample_outputs(*problem().args, max_result_bytes=923)
    with pytest.raises(ValueError, match="full_cov for 9 rows"):
        mcbn.summarize(np.zeros((2, 9, 50_000)), mcbn.Gaussian(1.0), full_cov=True)
    assert mcbn.sample_outputs(*problem().args, max_result_bytes=924).nbytes == 924


def test_64_bit_mode():
    net, params, _, x, data = problem()
    with jax.enable_x64():
        stats = mcbn.sample_stats(
            KEY, net, params, data.astype(float), batch_size=8, num_samples=11
        )
        x = x.astype(float)
        samples = mcbn.sample_outputs(net, params, stats, x, tile=(4, 3))
        close(samples, problem()._replace(stats=stats).oracle(), 1e-12)
        noise = mcbn.tau.fit(samples, 9 * normal(7, 3), fit_scale=False)
        assert mcbn.predict(net, params, stats, x, noise, tile=(4, 3)).std.dtype == np.float64
        assert len(mcbn.thin(net, params, stats, x, num_samples=2)["norm_0"].var) == 2

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mcbn_jax as mcbn
from tests.adapters.subjects import NNX
from tests.adapters.subjects import X as X3
from tests.helpers import KEY, close, normal

X = normal(6, 4)


def norm(features=4, **options):
    return nnx.BatchNorm(features, rngs=nnx.Rngs(0), **options)


def exact(model, x=X, **flags):
    net, params = mcbn.from_nnx(model)
    stats = jax.jit(net.batch_stats)(params, x)
    close(jax.jit(net.apply)(params, stats, x), model(x, **flags))
    return stats


@pytest.mark.parametrize(
    ("options", "batch"),
    [({}, [0, 2]), ({"axis_name": "batch"}, [0, 2]), ({"dtype": jnp.bfloat16}, [256, 258])],
)
def test_biased_variance_an_unbound_axis_and_bfloat16(options, batch):
    """Each normalizes the upper of two rows to 1. In bfloat16 the mean, 257, would be 256."""
    net, params = mcbn.from_nnx(norm(1, epsilon=0, **options))
    batch = np.array(batch, np.float32)[:, None]
    assert net.apply(params, net.batch_stats(params, batch), batch[1:]).item() == 1


def test_masked_rows_stay_out_of_the_statistics():
    class Masked(nnx.Module):
        def __init__(self, always):
            self.bn, self.always = norm(1), always

        def __call__(self, x, mask, train=False):
            return self.bn(x, mask=mask if train or self.always else None)

    batch = (np.array([[1.0], [3.0], [1000.0]]), np.array([[True], [True], [False]]))
    net, params = mcbn.from_nnx(Masked(True))
    close(net.batch_stats(params, batch)["bn"], (np.array([2]), np.array([1])))
    with pytest.raises(ValueError, match="'bn' gets a mask in only one"):
        mcbn.check(*mcbn.from_nnx(Masked(False)), batch)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.bn = nnx.Linear(4, 4, rngs=rngs), norm()

    def __call__(self, x):
        return jnp.tanh(self.bn(self.linear(x)))


class Wrapped(nnx.Module):
    def __init__(self, block, call):
        self.block, self.call = block, call

    def __call__(self, x):
        return self.call(self.block, x)


def stacked_blocks():
    return nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(KEY, 3))


def test_scan_over_stacked_layers():
    """One call in the source stands for three layers, each with statistics of its own."""
    scan = nnx.scan(lambda block, x: block(x), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
    assert exact(Wrapped(stacked_blocks(), scan))["block/bn"].mean.shape == (3, 4)


def test_vmap_over_stacked_layers():
    members = nnx.vmap(lambda block, x: block(x), in_axes=(0, None), out_axes=1)
    assert exact(Wrapped(stacked_blocks(), members))["block/bn"].mean.shape == (3, 4)


def test_one_layer_through_a_recurrent_scan():
    def recur(block, x):
        step = nnx.scan(
            lambda c: (c[0], c[0](c[1])), in_axes=(nnx.Carry,), out_axes=nnx.Carry, length=3
        )
        return step((block, x))[1]

    assert len(exact(Wrapped(Block(nnx.Rngs(0)), recur))) == 3


@pytest.mark.parametrize("transform", [nnx.remat, nnx.jit])
def test_remat_and_the_cache_of_nnx_jit(transform):
    model = Wrapped(Block(nnx.Rngs(0)), transform(lambda block, x: block(x)))
    plain = Block(nnx.Rngs(0))
    for _ in range(2):
        exact(model)
        plain(X)
        close(model.block.bn.mean[...], plain.bn.mean[...])


def test_eval_mode_makes_every_layer_stochastic():
    model = NNX(0.5)
    model.eval()
    assert mcbn.check(*mcbn.from_nnx(model), X3).stochastic == ("a", "b", "b#1", "frozen")
    assert model.a.use_running_average


def test_flags_in_the_call_override_attributes():
    class Model(nnx.Module):
        def __init__(self):
            self.live, self.frozen, self.drop = norm(), norm(), nnx.Dropout(0.5)

        def __call__(self, x, train=False, rngs=None):
            x = self.drop(x, deterministic=not train, rngs=rngs)
            return self.live(self.frozen(x, True), use_running_average=not train)

    net, params = mcbn.from_nnx(Model())
    (path, layer), *others = net.batch_stats(params, X).items()
    assert path == "live" and not others
    close(layer.var, X.var(0))


def test_a_flag_held_by_an_inner_module():
    class Inner(nnx.Module):
        def __init__(self):
            self.bn, self.training = norm(), False

        def __call__(self, x):
            return self.bn(x, use_running_average=not self.training)

    assert mcbn.check(*mcbn.from_nnx(nnx.Sequential(Inner())), X).stochastic == ("layers/0/bn",)


def test_a_subclass_is_caught_at_its_super_call():
    class Doubling(nnx.BatchNorm):
        def __call__(self, x):
            return 1 + super().__call__(2 * x)

    close(exact(Doubling(4, rngs=nnx.Rngs(0)))[""].var, 4 * X.var(0))


def test_params_are_a_snapshot():
    model = norm()
    _, params = mcbn.from_nnx(model)
    model(X + 5)
    assert not params["mean"][...].any()


def test_inside_nnx_jit_it_compiles_once(compiles):
    @nnx.jit
    def evaluate(model, key):
        return mcbn.sample_and_predict(
            key, *mcbn.from_nnx(model), X, X, mcbn.Gaussian(1.0), batch_size=6, num_samples=2
        ).mean

    model = Block(nnx.Rngs(0))
    close(evaluate(model, KEY), model(X))
    model.linear.kernel[...] = model.linear.kernel[...] + 1
    compiles.clear()
    mean = evaluate(model, KEY)
    assert not compiles
    close(mean, model(X))


def test_refusals():
    with pytest.raises(ValueError, match="no batch normalization"):
        mcbn.from_nnx(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    model = Block(nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"params is not the whole state.*batch_stats"):
        mcbn.check(mcbn.from_nnx(model)[0], nnx.state(model, nnx.Param), X)

    def drops_its_state(block, x):
        return nnx.clone(block)(x)

    with pytest.raises(ValueError, match=r"'block/bn'.*drops its state"):
        mcbn.check(*mcbn.from_nnx(Wrapped(model, drops_its_state)), X)

    noisy = nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0)), norm())
    always_on = Wrapped(noisy, lambda m, x: m.layers[1](m.layers[0](x, deterministic=False)))
    with pytest.raises(ValueError, match="draws random numbers"):
        mcbn.check(*mcbn.from_nnx(always_on), X)

    model.mean, model.var = nnx.BatchStat(jnp.zeros(4)), nnx.BatchStat(jnp.ones(4))
    with pytest.raises(ValueError, match=r"is not an nnx\.BatchNorm"):
        mcbn.from_nnx(model)


@pytest.mark.parametrize("form", ["variables", "pure", "values"])
def test_a_state_whose_indices_have_become_strings(form):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*(nnx.Linear(4, 4, rngs=rngs) for _ in range(11)), norm())
    net, params = mcbn.from_nnx(model)
    leaf = {
        "variables": lambda v: v,
        "pure": lambda v: v[...],
        "values": lambda v: {"value": v[...]},
    }
    flat = {tuple(map(str, keys)): leaf[form](v) for keys, v in nnx.to_flat_state(params)}
    restored = nnx.traversals.unflatten_mapping(flat)
    stats = mcbn.collect_stats(net, restored, [X])
    close(mcbn.sample_outputs(net, restored, stats, X)[0], model(X), 1e-3)
    restored["layers"]["12"] = restored["layers"].pop("3")
    with pytest.raises(ValueError, match="it lacks layers/3/bias"):
        mcbn.collect_stats(net, restored, [X])


def test_eval_mode_beside_a_flag_in_the_call():
    class Model(nnx.Module):
        def __init__(self):
            self.by_mode, self.by_flag = norm(), norm()

        def __call__(self, x, train=False):
            return self.by_flag(jnp.tanh(self.by_mode(x)), not train)

    model = Model()
    expected = model(X, train=True)
    model.eval()
    report = mcbn.check(*mcbn.from_nnx(model), X, expected=expected)
    assert report.stochastic == ("by_flag", "by_mode")


def test_a_changed_config_is_seen():
    config = types.SimpleNamespace(activation=nnx.relu)
    model = Wrapped(norm(), lambda layer, x: config.activation(layer(x)))
    for config.activation in (nnx.relu, jnp.tanh):
        exact(model)


def test_dropout_without_a_mode_raises_flax_s_own_error():
    model = nnx.Sequential(nnx.Dropout(0.5, deterministic=None, rngs=nnx.Rngs(0)), norm())
    with pytest.raises(ValueError, match=r"^No `deterministic` argument"):
        mcbn.collect_stats(*mcbn.from_nnx(model), [X])


def test_params_outlast_a_training_step_that_donates_the_model():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(3, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
    model, x = nnx.Sequential(*layers), jnp.eye(3)
    net, params = mcbn.from_nnx(model)
    before = jax.device_get(net.batch_stats(params, x))
    nnx.jit(lambda model: model(x), donate_argnums=0)(model)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(params))
    close(net.batch_stats(params, x), before)

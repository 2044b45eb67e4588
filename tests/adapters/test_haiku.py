import haiku as hk
import jax
import jax.numpy as jnp
import pytest

import mcbn_jax as mcbn
from tests.helpers import KEY, close, normal

pytestmark = pytest.mark.usefixtures("rank_promotion")
X = normal(6, 4)


def exact(forward, x=X, wrap=lambda t: t):
    transformed = hk.transform_with_state(forward)
    params = jax.jit(lambda: transformed.init(KEY, x, True))()
    net = mcbn.from_haiku(wrap(transformed))
    stats = jax.jit(net.batch_stats)(params, x)
    expected = jax.jit(lambda params: transformed.apply(*params, KEY, x, True)[0])(params)
    close(jax.jit(net.apply)(params, stats, x), expected, 1e-3)
    return stats


def test_haiku_s_own_resnet():
    def forward(x, is_training):
        model = hk.nets.ResNet18(3, resnet_v2=True)
        return model(x, is_training)

    stats = exact(forward, normal(4, 32, 32, 3))
    assert len(stats) == 17
    assert stats["res_net18/block_group_0/block_0/batchnorm_0"].mean.shape == (64,)


def test_one_feature_channels_first_and_no_rng():
    def forward(x, is_training):
        return hk.BatchNorm(True, False, 0.9, data_format="NCHW", name="bn")(x, is_training)

    assert exact(forward, normal(5, 1, 3, 2), hk.without_apply_rng)["bn"].var.shape == (1,)


def test_a_shared_layer_under_scan_and_remat():
    def forward(x, is_training):
        bn = hk.BatchNorm(True, True, 0.9)
        step = hk.remat(lambda h: jnp.exp(bn(h, is_training) / 2))
        return hk.scan(lambda h, _: (step(h), None), step(x), None, length=2)[0]

    assert len(exact(forward)) == 3


def test_an_unbound_replica_axis_is_dropped():
    def forward(x, is_training, axis="devices"):
        return hk.BatchNorm(False, False, 0.9, cross_replica_axis=axis, name="bn")(x, is_training)

    transformed = hk.transform_with_state(forward)
    stats = mcbn.from_haiku(transformed).batch_stats(transformed.init(KEY, X, True, None), X)
    close(stats["bn"].var, X.var(0))


def test_refusals():
    def forward(x, is_training):
        return hk.BatchNorm(True, True, 0.9)(hk.dropout(hk.next_rng_key(), 0.5, x), is_training)

    with pytest.raises(TypeError, match="transform_with_state"):
        mcbn.from_haiku(hk.transform(forward))
    transformed = hk.transform_with_state(forward)
    params = transformed.init(KEY, X, True)
    with pytest.raises(ValueError, match=r"params has no state.*\(params, state\)"):
        mcbn.check(mcbn.from_haiku(transformed), params[0], X)
    with pytest.raises(ValueError, match="draws random numbers"):
        mcbn.check(mcbn.from_haiku(transformed), params, X)
    plain = hk.transform_with_state(lambda x: hk.Linear(2)(x))
    with pytest.raises(ValueError, match="no batch normalization"):
        mcbn.check(mcbn.from_haiku(plain), plain.init(KEY, X), X)


def test_a_changed_closure_is_seen():
    config = {"scale": 1.0}

    def forward(x, is_training):
        return config["scale"] * hk.BatchNorm(True, True, 0.9)(x, is_training)

    for config["scale"] in (1.0, 2.0):
        exact(forward)


def test_stacked_layers_under_a_transparent_lift():
    def block(h, is_training):
        return jnp.tanh(hk.BatchNorm(True, True, 0.9, name="bn")(hk.Linear(4)(h), is_training))

    def forward(x, is_training):
        inner = hk.without_apply_rng(hk.transform_with_state(block))
        init, updater = hk.transparent_lift_with_state(jax.vmap(lambda k: inner.init(k, x, True)))
        stacked = init(jax.random.split(KEY, 3))
        x, state = jax.lax.scan(lambda h, layer: inner.apply(*layer, h, is_training), x, stacked)
        updater.update(state)
        return x

    assert exact(forward)["bn"].mean.shape == (3, 4)

"""A normalization layer that no hook sees is listed as frozen, or refused."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax.numpy as jnp
import keras
import pytest
from flax import nnx

import mcbn_jax as mcbn
from tests.helpers import KEY, normal

pytestmark = pytest.mark.usefixtures("rank_promotion")
X = normal(6, 4)


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        return nn.BatchNorm(not train, name="bn")(x)


def linen_in_nnx(live, **options):
    class Model(nnx.Module):
        def __init__(self):
            self.other = nnx.bridge.ToNNX(LinenBlock(), rngs=nnx.Rngs(0)).lazy_init(X)
            self.main = nnx.BatchNorm(4, rngs=nnx.Rngs(0))

        def __call__(self, x, train=False):
            h = self.other(x, train and live, mutable=["batch_stats"])
            return self.main(jnp.tanh(h), not train)

    return mcbn.from_nnx(Model(), **options)


class NNXBlock(nnx.Module):
    def __init__(self, rngs):
        self.bn = nnx.BatchNorm(4, rngs=rngs)

    def __call__(self, x, train):
        return self.bn(x, not train)


def nnx_in_linen(live, **options):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            h = nnx.bridge.ToLinen(NNXBlock, name="other")(x, train and live)
            return nn.BatchNorm(not train, name="main")(jnp.tanh(h))

    return mcbn.from_linen(Model(), **options), Model().init(KEY, X)


def normalized(x, running, train):
    """The outputs and the new running statistics of a hand-written layer."""
    batch = x.mean(0), x.var(0)
    mean, var = batch if train else running
    updated = [0.9 * old + 0.1 * new for old, new in zip(running, batch, strict=True)]
    return jnp.tanh((x - mean) / jnp.sqrt(var + 1e-5)), updated if train else running


def in_haiku(live, **options):
    class Own(hk.Module):
        def __call__(self, x, train):
            running = [hk.get_state(name, (4,), init=jnp.ones) for name in ("mean", "var")]
            y, (mean, var) = normalized(x, running, train)
            hk.set_state("mean", mean)
            hk.set_state("var", var)
            return y

    def forward(x, is_training):
        h = Own(name="other")(x, is_training and live)
        return hk.BatchNorm(True, True, 0.9, name="main")(h, is_training)

    transformed = hk.transform_with_state(forward)
    return mcbn.from_haiku(transformed, **options), transformed.init(KEY, X, True)


def in_equinox(live, **options):
    class Own(eqx.Module):
        mean: eqx.nn.StateIndex
        var: eqx.nn.StateIndex
        inference: bool

        def __call__(self, x, state):
            running = state.get(self.mean), state.get(self.var)
            y, (mean, var) = normalized(jnp.stack([x, -x]), running, not self.inference)
            return y[0], state.set(self.mean, mean).set(self.var, var)

    class Model(eqx.Module):
        other: Own
        main: eqx.nn.BatchNorm

        def __init__(self):
            self.other = Own(*(eqx.nn.StateIndex(jnp.ones(4)) for _ in range(2)), not live)
            self.main = eqx.nn.BatchNorm(4, "batch", mode="batch")

        def __call__(self, x, state):
            return self.main(*self.other(x, state))

    return mcbn.from_equinox(*eqx.nn.make_with_state(Model)(), **options)


def in_keras(live, **options):
    class Own(keras.Layer):
        def build(self, _):
            self.running = [
                self.add_weight((4,), "ones", trainable=False, name=name)
                for name in ("mean", "var")
            ]

        def call(self, x, training=False):
            y, updated = normalized(x, [v.value for v in self.running], training and live)
            for variable, value in zip(self.running, updated, strict=True):
                variable.assign(value)
            return y

    main = keras.layers.BatchNormalization(name="main")
    return mcbn.from_keras(
        keras.Sequential([keras.Input((4,)), Own(name="other"), main]), **options
    )


@pytest.fixture(params=[linen_in_nnx, nnx_in_linen, in_haiku, in_equinox, in_keras])
def build(request):
    return request.param


def test_a_live_one_is_refused_without_check_and_can_be_left_out(build):
    with pytest.raises(ValueError, match=r"'other.*' trains on batch statistics.*layers="):
        mcbn.collect_stats(*build(live=True), [X])
    report = mcbn.check(*build(live=True, layers=["main"]), X)
    assert report.stochastic == ("main",) and report.frozen[0].startswith("other")
    assert "cannot be made to freeze other" in report.not_compared[0]


def test_a_frozen_one_is_listed(build):
    report = mcbn.check(*build(live=False), X)
    (frozen,) = report.frozen
    assert frozen.startswith("other") and report.round_trip_error < 1e-5


def test_one_that_inference_leaves_in_batch_mode_cannot_be_left_out():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            return nn.BatchNorm(not train, name="main")(nnx.bridge.ToLinen(NNXBlock)(x, True))

    with pytest.raises(ValueError, match="uses batch statistics in the inference call too"):
        mcbn.collect_stats(mcbn.from_linen(Model(), layers=["main"]), Model().init(KEY, X), [X])

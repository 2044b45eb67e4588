"""A network that is built again is today's model, whatever mutable state that is made of."""

import functools
import gc
import pickle
import types
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcbn_jax as mcbn
from tests.helpers import KEY, close, normal, problem

X = normal(6, 4)
NORMALIZED = (X - X.mean(0)) / np.sqrt(X.var(0) + 1e-5)
SETTINGS = {}


def outputs(net, params):
    return mcbn.sample_outputs(net, params, mcbn.collect_stats(net, params, [X]), X)[0]


class Model(nn.Module):
    config: object

    @nn.compact
    def __call__(self, x, train=False):
        return self.config.activation(nn.BatchNorm(not train)(x))


def in_linen(config):
    return mcbn.from_linen(Model(config)), Model(config).init(KEY, X)


def batch_stats(_, batch):
    return {"a": (batch.mean(0), batch.var(0))}


def apply(_, stats, x):
    mean, var = (part[None] for part in stats["a"])
    return SETTINGS["config"].activation((x - mean) / jnp.sqrt(var + 1e-5))


def in_functions(config):
    SETTINGS["config"] = config
    return mcbn.from_functions(batch_stats, apply), None


class Config:
    def __init__(self, activation):
        self.activation = activation


def test_equal_namespaces_give_equal_networks():
    first, second, other = (
        in_linen(types.SimpleNamespace(activation=f))[0] for f in (nn.relu, nn.relu, jnp.tanh)
    )
    assert first == second != other


@pytest.mark.parametrize("build", [in_linen, in_functions])
def test_a_changed_config_is_a_new_network_and_an_unchanged_one_is_not(build, compiles):
    config = Config(nn.relu)
    before = build(config)
    close(outputs(*before), np.maximum(NORMALIZED, 0))
    config.activation = jnp.tanh
    after = build(config)
    close(outputs(*after), np.tanh(NORMALIZED))
    assert before[0] != after[0]
    with jax.default_matmul_precision("float32"):
        again = build(config)
    compiles.clear()
    outputs(*again)
    assert again[0] == after[0] and not compiles


def test_an_array_that_is_changed_in_place():
    scale = np.ones((1, 4), np.float32)
    config = types.SimpleNamespace(activation=functools.partial(jnp.multiply, scale))
    close(outputs(*in_linen(config)), NORMALIZED)
    scale[0, 3] = 2
    close(outputs(*in_linen(config)), NORMALIZED * scale)


def test_a_dropped_model_is_freed():
    config = Config(jnp.tanh)
    outputs(*in_linen(config))
    alive = weakref.ref(config)
    del config
    jax.clear_caches()
    gc.collect()
    assert alive() is None


def test_a_network_survives_pickling():
    net, *operands = problem().args
    close(mcbn.sample_outputs(pickle.loads(pickle.dumps(net)), *operands), problem().oracle())


def test_a_function_keeps_its_attributes():
    net = mcbn.from_functions(jax.jit(batch_stats), apply)
    assert net.batch_stats.eval_shape(None, X)["a"][0].shape == (4,)

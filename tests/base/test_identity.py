"""A network that is built again is today's model, whatever mutable state that is made of."""

import dataclasses
import functools
import gc
import pickle
import types
import weakref

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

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


@dataclasses.dataclass
class Gain:
    gain: float = 1.0

    def __call__(self, params, stats, x):
        return self.activation((x - stats["a"].mean[None]) / jnp.sqrt(stats["a"].var[None] + 1e-5))

    def activation(self, h):
        return self.gain * h


@dataclasses.dataclass
class DerivedGain:
    """What it computes with is no field."""

    activation = Gain.activation

    def __post_init__(self):
        self.gain = 1.0


@dataclasses.dataclass
class Wrapper:
    function: object

    def __call__(self, *args):
        return self.function(*args)


class InNNX(nnx.Module):
    def __init__(self, config):
        self.config, self.norm = config, nnx.BatchNorm(4, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.config.activation(self.norm(x))


class InEquinox(eqx.Module):
    config: Gain
    norm: eqx.nn.BatchNorm

    def __init__(self, config):
        self.config, self.norm = config, eqx.nn.BatchNorm(4, "batch", mode="batch")

    def __call__(self, x, state):
        h, state = self.norm(x, state)
        return self.config.activation(h), state


@hk.transform_with_state
def haiku_model(x, is_training, config):
    return config.activation(hk.BatchNorm(False, False, 0.9)(x, is_training))


def in_haiku(config):
    kwargs = {"config": config}
    net = mcbn.from_haiku(haiku_model, train_kwargs=kwargs, eval_kwargs=kwargs)
    return net, haiku_model.init(KEY, X, True, config)


def wrapped(config):
    net, params = in_linen(config)
    return mcbn.from_functions(Wrapper(net.batch_stats), Wrapper(net.apply)), params


BUILDS = {
    "linen": in_linen,
    "nnx": lambda config: mcbn.from_nnx(InNNX(config)),
    "haiku": in_haiku,
    "equinox": lambda config: mcbn.from_equinox(*eqx.nn.make_with_state(InEquinox)(config)),
    "functions": lambda config: (mcbn.from_functions(batch_stats, config), None),
    "wrapped": wrapped,
}


@pytest.mark.usefixtures("rank_promotion")
@pytest.mark.parametrize("changed", [0, 1])
@pytest.mark.parametrize(
    ("name", "make"), [*((name, Gain) for name in BUILDS), ("linen", DerivedGain)]
)
def test_a_change_to_one_of_two_equal_models_never_reaches_the_other(name, make, changed):
    configs = make(), make()
    models = [BUILDS[name](config) for config in configs]
    stats = mcbn.collect_stats(*models[0], [X])
    assert models[0][0] == models[1][0]

    jitted = jax.jit(mcbn.sample_outputs)  # It gets the network as a pytree.

    def check(model, num_rows, gain):
        close(jitted(*model, stats, X[:num_rows])[0], gain * NORMALIZED[:num_rows])

    one_size, another = (1, 2) if changed else (3, 4)  # No equal network has met these.
    configs[changed].gain = 100.0
    check(models[1 - changed], one_size, gain=1)
    check(models[changed], another, gain=100)
    check(models[1 - changed], another, gain=1)
    check(BUILDS[name](configs[changed]), one_size, gain=100)


def test_a_change_before_the_first_trace_stays_with_its_own_network():
    configs = Gain(2.0), Gain(2.0)
    first, second = map(in_linen, configs)
    configs[0].gain = 3.0
    close(outputs(*first), 3 * NORMALIZED)
    close(outputs(*second), 2 * NORMALIZED)
    close(outputs(*in_linen(Gain(2.0))), 2 * NORMALIZED)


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

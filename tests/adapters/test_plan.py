"""Without `check`, a model whose two calls use a layer differently is refused."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import mcbn_jax as mcbn
from tests.adapters.linen_models import X, exact, module, refused
from tests.helpers import KEY, close, draw, randomized


def in_chunks(layer, x, size):
    return jnp.concatenate([layer(x[i : i + size]) for i in range(0, len(x), size)])


def repeated(layer, x, times):
    def step(layer, h, _):
        return layer(h), None

    if layer.is_initializing():
        return layer(x)
    scan = nn.scan(step, variable_broadcast="params", variable_carry="batch_stats", length=times)
    return scan(layer, x, None)[0]


@pytest.mark.parametrize(
    ("in_training", "calls"),
    [
        (lambda bn, x: in_chunks(bn, x, len(x) // 2), r"2 times on shape \(2, 4\)"),
        (lambda bn, x: in_chunks(bn, x, 2), r"2 times on shape \(2, 4\)"),
        (lambda bn, x: bn(jnp.tile(x, (2, 1)))[: len(x)], r"once on shape \(8, 4\)"),
        (lambda bn, x: repeated(bn, x, 3), r"3 times on shape \(4, 4\)"),
    ],
    ids=["ghost halves", "ghost batches of a fixed size", "another shape", "a scan"],
)
def test_other_calls_in_training_are_refused(in_training, calls):
    def forward(x, train):
        bn = nn.BatchNorm(not train, name="bn")
        return in_training(bn, x) if train else bn(x)

    refused(module(forward), rf"'bn' is called {calls} in training, but once on shape \(4, 4\)")


def test_ghost_batches_are_drawn_by_the_remedy():
    ghost = module(lambda x, train: in_chunks(nn.BatchNorm(not train), x, 3 if train else 99))
    plain = module(lambda x, train: nn.BatchNorm(not train)(x))
    net, params = mcbn.from_linen(plain), randomized(plain, X)
    stats = mcbn.collect_stats(net, params, [X[:3], X[3:]])
    trained_on = ghost.apply(params, X, True, mutable="batch_stats")[0]
    close(mcbn.sample_outputs(net, params, stats, X)[1, 3:], trained_on[3:])


def test_a_layer_that_only_inference_calls_is_refused_unless_left_out():
    def forward(x, train):
        x = nn.BatchNorm(not train, name="main")(x)
        return x if train else nn.BatchNorm(True, name="late")(x)

    model = module(forward)
    refused(model, "'late' is called not at all in training")
    assert mcbn.from_linen(model, layers=["main"]).batch_stats(randomized(model, X), X)


def test_calls_that_follow_the_number_of_rows_are_refused():
    model = module(lambda x, train: in_chunks(nn.BatchNorm(not train), x, 3))
    net, params = mcbn.from_linen(model), randomized(model, X)
    stats = mcbn.collect_stats(net, params, [X])
    close(net.apply(params, draw(stats, 0), X), model.apply(params, X, True, mutable=True)[0])
    with pytest.raises(ValueError, match="depends on the number of rows"):
        mcbn.sample_outputs(net, params, stats, X)


def two_parts(x, frozen, train):
    x = jnp.tanh(nn.BatchNorm(frozen, name="backbone")(x))
    return nn.BatchNorm(not train, name="head")(x)


class FrozenByAField(nn.Module):
    use_running_average: bool = True

    @nn.compact
    def __call__(self, x, train=False):
        return two_parts(x, self.use_running_average, train)


class FrozenByTraining(nn.Module):
    training: bool = False

    @nn.compact
    def __call__(self, x, train=False):
        return two_parts(x, not self.training, train)


@pytest.mark.parametrize("model", [FrozenByAField(), FrozenByTraining()])
def test_a_second_flag_freezes_the_backbone(model):
    assert list(exact(model)) == ["head"]
    assert mcbn.check(mcbn.from_linen(model), randomized(model, X), X).frozen == ("backbone",)


def test_every_flag_among_the_arguments_is_set_unless_a_keyword_says_otherwise():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, use_running_average=True, deterministic=True):
            return two_parts(x, use_running_average, not deterministic)

    params = Model().init(KEY, X)
    assert mcbn.check(mcbn.from_linen(Model()), params, X).stochastic == ("backbone", "head")
    net = mcbn.from_linen(Model(), train_kwargs={"use_running_average": True})
    assert mcbn.check(net, params, X).frozen == ("backbone",)


def test_a_frozen_layer_may_also_serve_a_training_loss():
    def forward(x, train):
        teacher = nn.BatchNorm(True, name="teacher")
        if train:
            teacher.sow("losses", "consistency", teacher(2 * x).sum())
        return nn.BatchNorm(not train, name="head")(jnp.tanh(teacher(x)))

    assert list(exact(module(forward))) == ["head"]


def test_a_debug_callback_is_no_branch():
    def forward(x, train):
        h = nn.BatchNorm(not train, name="bn")(x)
        jax.debug.callback(lambda _: None, h)
        return h

    assert list(exact(module(forward))) == ["bn"]

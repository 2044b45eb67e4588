"""Parts for Haiku, whose layer takes no mask. Each runs inside the transformed function."""

import functools

import haiku as hk
import jax
import jax.numpy as jnp

import mcbn_jax as mcbn
from tests.adapters.composed import parts
from tests.adapters.composed.parts import ARITHMETIC, STRUCTURE, SUPPORTED, WIDTH, Built, Call
from tests.helpers import KEY

PARTS = parts.Parts()


def build(chosen, rate, seed):
    def forward(x, is_training):
        call = Call(is_training, rate)
        for part in chosen:
            h = hk.Linear(WIDTH)(x)
            x = x + jnp.tanh(part.forward(h, call))
        return x

    model = hk.transform_with_state(forward)
    shapes = jax.eval_shape(lambda: model.init(KEY, jnp.ones((8, WIDTH)), True))
    params = parts.randomize(shapes, seed)

    def run(batch, train):
        def apply(params, batch):
            return model.apply(*params, KEY, batch, train)[0]

        return jax.jit(apply)(params, batch)

    return Built(lambda: (mcbn.from_haiku(model), params), run)


def new_norm(**options):
    return hk.BatchNorm(True, True, 0.9, **options)


def bound_norm(train, **options):
    """A new layer as a function of its input. A frozen one too makes its state by training."""
    return functools.partial(new_norm(**options), is_training=train or hk.running_init())


class Backbone(hk.Module):
    def __init__(self, use_running_average):
        super().__init__()
        self.use_running_average = use_running_average
        self.body = new_norm()
        self.head = new_norm()

    def __call__(self, h, is_training):
        h = self.body(h, hk.running_init() or not self.use_running_average)
        return self.head(jnp.tanh(h), is_training)


class Outer(hk.Module):
    def __call__(self, h, call):
        h = dropout(h, call)
        return hk.Sequential([hk.Linear(WIDTH), bound_norm(call.train), bound_norm(False)])(h)


class Subclass(hk.BatchNorm):
    def __call__(self, h, is_training):
        return 2 * super().__call__(jnp.sin(h), is_training)


class HandWritten(hk.Module):
    def __call__(self, h, is_training):
        mean = hk.get_state("mean", [WIDTH], init=jnp.zeros)
        var = hk.get_state("var", [WIDTH], init=jnp.ones)
        if not is_training:
            return parts.standardize(h, mean, var)
        hk.set_state("mean", 0.9 * mean + 0.1 * h.mean(0))
        hk.set_state("var", 0.9 * var + 0.1 * h.var(0))
        return parts.standardize(h, h.mean(0), h.var(0))


def carry(h, train, length):
    norm = bound_norm(train)

    def step(h, _):
        return h + jnp.tanh(norm(h)), None

    return hk.scan(step, h, None, length=length)[0]


def lifted_pair(h, train):
    """Two stacked layers, which Haiku makes only by lifting: `apply`, its arguments, an updater."""
    inner = hk.transform_with_state(lambda h, train: new_norm()(h, train))
    init = jax.vmap(lambda h: inner.init(None, h, True))
    lifted, updater = hk.lift_with_state(init, allow_reuse=True)
    stacked = lifted(jnp.stack([h, h]))
    return lambda layer, h: inner.apply(*layer, None, h, train), stacked, updater


@PARTS.add(SUPPORTED)
def plain(h, call):
    return new_norm()(h, call.train)


@PARTS.add(SUPPORTED)
def shared(h, call):
    norm = bound_norm(call.train)
    return norm(h) + norm(h * h)


@PARTS.add(SUPPORTED, live=False)
def frozen_by_argument(h, call):
    return bound_norm(False)(h)


@PARTS.add(SUPPORTED, norms=2)
def frozen_by_inner_field(h, call):
    return Backbone(use_running_average=True)(h, call.train)


@PARTS.add(SUPPORTED)
def scan_carried(h, call):
    return carry(h, call.train, 2)


@PARTS.add(SUPPORTED)
def vmapped(h, call):
    """`hk.vmap` does not map the state, so the views must share their statistics."""
    norm = bound_norm(call.train, cross_replica_axis="views")
    views = jnp.stack([h, h * h])
    return hk.vmap(lambda view: norm(view), axis_name="views", split_rng=False)(views).mean(0)


@PARTS.add(SUPPORTED)
def remat(h, call):
    return hk.remat(lambda h: plain(h, call))(h)


@PARTS.add(SUPPORTED)
def subclass(h, call):
    return Subclass(True, True, 0.9)(h, call.train)


@PARTS.add(SUPPORTED, norms=2)
def nested(h, call):
    return Outer()(h, call)


@PARTS.add(SUPPORTED, norms=0)
def dropout(h, call):
    if not call.train:
        return h
    return hk.dropout(hk.next_rng_key(), call.rate, h)


@PARTS.add(SUPPORTED, norms=0)
def drop_path(h, call):
    if not call.train:
        return h
    return hk.dropout(hk.next_rng_key(), call.rate, h, broadcast_dims=(1,))


@PARTS.add(SUPPORTED, norms=0)
def drop_path_by_hand(h, call):
    if not call.train:
        return h
    return parts.drop_rows(hk.next_rng_key(), call.rate, h)


@PARTS.add(STRUCTURE)
def scan_lifted(h, call):
    apply, stacked, updater = lifted_pair(h, call.train)
    h, state = jax.lax.scan(lambda h, layer: apply(layer, jnp.tanh(h)), h, stacked)
    updater.update(state)
    return h


@PARTS.add(STRUCTURE, live=False)
def hand_written(h, call):
    return HandWritten()(h, call.train)


@PARTS.add(STRUCTURE)
def local_stats_in_inference(h, call):
    return new_norm()(h, call.train, test_local_stats=True)


@PARTS.add(STRUCTURE)
def ghost_halves(h, call):
    return parts.by_halves(bound_norm(call.train), h, call.train)


@PARTS.add(STRUCTURE)
def ghost_chunks(h, call):
    return parts.by_chunks(bound_norm(call.train), h, call.train)


@PARTS.add(STRUCTURE)
def ghost_reshape(h, call):
    return parts.by_reshape(bound_norm(call.train), h, call.train)


@PARTS.add(STRUCTURE)
def ghost_vmap(h, call):
    apply, stacked, updater = lifted_pair(h, call.train)

    def members(groups):
        groups, state = jax.vmap(apply)(stacked, groups)
        updater.update(state)
        return groups

    return parts.by_members(members, h, call.train)


@PARTS.add(STRUCTURE)
def other_shape(h, call):
    return parts.with_extra_rows(bound_norm(call.train), h, call.train)


@PARTS.add(STRUCTURE)
def live_and_frozen(h, call):
    norm = new_norm()
    return norm(h, call.train) + norm(h * h, False)


@PARTS.add(STRUCTURE)
def auxiliary_head(h, call):
    head = bound_norm(call.train)  # Made in both calls, so that later layers keep their names.
    if call.train:
        head(h)
    return h


@PARTS.add(STRUCTURE)
def second_call_in_training(h, call):
    norm = bound_norm(call.train)
    h = norm(h)
    return norm(h * h) if call.train else h


@PARTS.add(STRUCTURE)
def second_call_in_inference(h, call):
    norm = bound_norm(call.train)
    h = norm(h)
    return h if call.train else norm(h * h)


@PARTS.add(STRUCTURE)
def longer_scan_in_training(h, call):
    return carry(h, call.train, 3 if call.train else 2)


@PARTS.add(ARITHMETIC, norms=0)
def scale_in_training(h, call):
    return 2 * h if call.train else h


@PARTS.add(ARITHMETIC, norms=0)
def activation_in_training(h, call):
    return jnp.cos(h) if call.train else h

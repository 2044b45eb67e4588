"""Parts for Equinox. Models are built in training mode, and also take a `train` argument.

A model sees one row and its layer takes no mask, so it cannot express ghost batches or masks.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

import mcbn_jax as mcbn
from tests.adapters.composed import parts
from tests.adapters.composed.parts import ARITHMETIC, STRUCTURE, SUPPORTED, WIDTH, Built, Call
from tests.helpers import KEY

PARTS = parts.Parts()


class Stage(eqx.Module):
    forward: Callable = eqx.field(static=True)
    linear: eqx.nn.Linear
    layer: Any

    def __init__(self, part, rate):
        self.forward = part.forward
        self.linear = eqx.nn.Linear(WIDTH, WIDTH, key=KEY)
        self.layer = part.make(rate) if part.make else None

    def __call__(self, x, state, call):
        h, state = self.forward(self.layer, self.linear(x), state, call)
        return x + jnp.tanh(h), state


class Model(eqx.Module):
    stages: list[Stage]
    rate: float

    def __init__(self, chosen, rate):
        self.stages = [Stage(part, rate) for part in chosen]
        self.rate = rate

    def __call__(self, x, state, *, key, train=False):
        field = getattr(self, "inference", None)
        for i, stage in enumerate(self.stages):
            call = Call(train, self.rate, field=field, key=jax.random.fold_in(key, i))
            x, state = stage(x, state, call)
        return x, state


class ModelWithField(Model):
    inference: bool

    def __init__(self, chosen, rate):
        super().__init__(chosen, rate)
        self.inference = True


def build(chosen, rate, seed):
    has_field = any(part.forward is frozen_by_model_field for part in chosen)
    cls = ModelWithField if has_field else Model
    arrays, rest = eqx.partition(eqx.nn.make_with_state(cls)(chosen, rate), eqx.is_array)
    model, state = eqx.combine(parts.randomize(arrays, seed), rest)

    def run(batch, train):
        def apply(model, state, batch):
            def one_row(row):
                return model(row, state, key=KEY, train=train)[0]

            return jax.vmap(one_row, axis_name="batch")(batch)

        in_mode = model if train else eqx.nn.inference_mode(model)
        return eqx.filter_jit(apply)(in_mode, state, batch)

    return Built(lambda: mcbn.from_equinox(model, state), run)


class Backbone(eqx.Module):
    inference: bool
    body: eqx.nn.BatchNorm
    head: eqx.nn.BatchNorm

    def __call__(self, h, state, train):
        h, state = self.body(h, state, inference=self.inference)
        return self.head(jnp.tanh(h), state, inference=not train)


class Subclass(eqx.nn.BatchNorm):
    def __init__(self, rate):
        super().__init__(WIDTH, "batch", momentum=0.5, mode="batch")


class Overriding(Subclass):
    def __call__(self, h, state):
        h, state = super().__call__(jnp.sin(h), state)
        return 2 * h, state


class HandWritten(eqx.Module):
    index: eqx.nn.StateIndex
    inference: bool

    def __init__(self, rate):
        self.index = eqx.nn.StateIndex((jnp.zeros(WIDTH), jnp.ones(WIDTH)))
        self.inference = False

    def __call__(self, h, state):
        running_mean, running_var = state.get(self.index)
        if self.inference:
            return parts.standardize(h, running_mean, running_var), state
        mean = jax.lax.pmean(h, "batch")
        var = jax.lax.pmean((h - mean) ** 2, "batch")
        running = (0.9 * running_mean + 0.1 * mean, 0.9 * running_var + 0.1 * var)
        return parts.standardize(h, mean, var), state.set(self.index, running)


class Doubling(eqx.Module):
    inference: bool = False

    def __call__(self, h):
        return h if self.inference else 2 * h


def norm(rate=None, inference=False, mode="batch"):
    return eqx.nn.BatchNorm(WIDTH, "batch", inference=inference, mode=mode)


def two_norms(rate):
    return eqx.filter_vmap(norm, axis_size=2)()


def sub_model(rate):
    inner = eqx.nn.Sequential([norm(), eqx.nn.Lambda(jnp.tanh), norm(inference=True)])
    return eqx.nn.Sequential([eqx.nn.Dropout(rate), inner])


def apply_norm(norm, h, state):
    y, state = norm(h, state)
    return h + jnp.tanh(y), state


JITTED = eqx.filter_jit(apply_norm)  # One cache for all models, as a user's function would have.


def carry(norm, h, state, length):
    def step(carried, _):
        return apply_norm(norm, *carried), None

    return jax.lax.scan(step, (h, state), length=length)[0]


@PARTS.add(SUPPORTED, norm)
def plain(norm, h, state, call):
    return norm(h, state)


@PARTS.add(SUPPORTED, norm)
def live_by_argument(norm, h, state, call):
    return norm(h, state, inference=not call.train)


@PARTS.add(SUPPORTED, norm)
def shared(norm, h, state, call):
    once, state = norm(h, state)
    twice, state = norm(h * h, state)
    return once + twice, state


@PARTS.add(SUPPORTED, lambda rate: norm(inference=True), live=False)
def frozen_by_attribute(norm, h, state, call):
    return norm(h, state)


@PARTS.add(SUPPORTED, norm, live=False)
def frozen_by_argument(norm, h, state, call):
    return norm(h, state, inference=True)


@PARTS.add(SUPPORTED, norm, live=False)
def frozen_by_model_field(norm, h, state, call):
    return norm(h, state, inference=call.field)


@PARTS.add(SUPPORTED, lambda rate: Backbone(True, norm(), norm()), norms=2)
def frozen_by_inner_field(backbone, h, state, call):
    return backbone(h, state, call.train)


@PARTS.add(SUPPORTED, lambda rate: [eqx.nn.Lambda(jnp.sin), norm()])
def chosen_by_isinstance(layers, h, state, call):
    for layer in layers:
        if isinstance(layer, eqx.nn.BatchNorm):
            h, state = layer(h, state)
        else:
            h = layer(h)
    return h, state


@PARTS.add(SUPPORTED, two_norms)
def scan_stacked(norms, h, state, call):
    arrays, rest = eqx.partition(norms, eqx.is_array)

    def step(h, layer):
        own_arrays, own_state = layer
        return apply_norm(eqx.combine(own_arrays, rest), h, own_state)

    h, substate = jax.lax.scan(step, h, (arrays, state.substate(norms)))
    return h, state.update(substate)


@PARTS.add(SUPPORTED, norm)
def scan_carried(norm, h, state, call):
    return carry(norm, h, state, 2)


@PARTS.add(SUPPORTED, two_norms)
def vmapped(norms, h, state, call):
    views = jnp.stack([h, h * h])
    views, substate = eqx.filter_vmap(apply_norm)(norms, views, state.substate(norms))
    return views.mean(0), state.update(substate)


@PARTS.add(SUPPORTED, norm)
def remat(norm, h, state, call):
    return eqx.filter_checkpoint(apply_norm)(norm, h, state)


@PARTS.add(SUPPORTED, norm)
def jit(norm, h, state, call):
    return JITTED(norm, h, state)


@PARTS.add(SUPPORTED, Subclass)
def subclass(norm, h, state, call):
    return norm(h, state)


@PARTS.add(SUPPORTED, sub_model, norms=2)
def nested(model, h, state, call):
    return model(h, state, key=call.key)


@PARTS.add(SUPPORTED, eqx.nn.Dropout, norms=0)
def dropout(drop, h, state, call):
    return drop(h, key=call.key), state


@PARTS.add(SUPPORTED, eqx.nn.Dropout, norms=0)
def drop_path(drop, h, state, call):
    return h * drop(jnp.ones(()), key=call.key, inference=not call.train), state


@PARTS.add(SUPPORTED, norms=0)
def drop_path_by_hand(_, h, state, call):
    if not call.train:
        return h, state
    return parts.drop_rows(call.key, call.rate, h), state


@PARTS.add(STRUCTURE, Overriding)
def subclass_overriding_call(norm, h, state, call):
    return norm(h, state)


@PARTS.add(STRUCTURE, lambda rate: norm(mode="ema"), live=False)
def ema(norm, h, state, call):
    return norm(h, state)


@PARTS.add(STRUCTURE, HandWritten, live=False)
def hand_written(norm, h, state, call):
    return norm(h, state)


@PARTS.add(STRUCTURE, norm)
def other_shape(norm, h, state, call):
    if not call.train:
        return norm(h, state)
    views, state = norm(jnp.stack([h, h * h], axis=1), state)
    return views[:, 0], state


@PARTS.add(STRUCTURE, norm)
def live_and_frozen(norm, h, state, call):
    live, state = norm(h, state)
    frozen, state = norm(h * h, state, inference=True)
    return live + frozen, state


@PARTS.add(STRUCTURE, norm)
def auxiliary_head(head, h, state, call):
    if call.train:
        _, state = head(h, state)
    return h, state


@PARTS.add(STRUCTURE, norm)
def second_call_in_training(norm, h, state, call):
    h, state = norm(h, state)
    return norm(h * h, state) if call.train else (h, state)


@PARTS.add(STRUCTURE, norm)
def second_call_in_inference(norm, h, state, call):
    h, state = norm(h, state)
    return (h, state) if call.train else norm(h * h, state)


@PARTS.add(STRUCTURE, norm)
def longer_scan_in_training(norm, h, state, call):
    return carry(norm, h, state, 3 if call.train else 2)


@PARTS.add(ARITHMETIC, norms=0)
def scale_in_training(_, h, state, call):
    return 2 * h if call.train else h, state


@PARTS.add(ARITHMETIC, lambda rate: Doubling(), norms=0)
def scale_by_attribute(doubling, h, state, call):
    return doubling(h), state


@PARTS.add(ARITHMETIC, norms=0)
def activation_in_training(_, h, state, call):
    return jnp.cos(h) if call.train else h, state

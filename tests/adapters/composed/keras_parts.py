"""Parts for Keras. Each adds to a functional model, and `custom` gives it a call of its own."""

import functools

import jax
import jax.numpy as jnp
import keras
import numpy as np
from keras import layers

import mcbn_jax as mcbn
from tests.adapters.composed import parts
from tests.adapters.composed.parts import ARITHMETIC, STRUCTURE, SUPPORTED, WIDTH, Built, Call

PARTS = parts.Parts()


def build(chosen, rate, seed):
    inputs = keras.Input((WIDTH,))
    call = Call(None, rate, parts.mask_of(inputs)[:, 0])  # Only a layer knows whether it trains.
    x = inputs
    for part in chosen:
        h = dense()(x)
        x = x + keras.ops.tanh(part.forward(h, call))
    model = keras.Model(inputs, x)
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        weight.assign(parts.random_like(weight.value, rng))

    def run(batch, train):
        def apply(trainable, non_trainable, batch):
            return model.stateless_call(trainable, non_trainable, batch, training=train)[0]

        trainable = [variable.value for variable in model.trainable_variables]
        non_trainable = [variable.value for variable in model.non_trainable_variables]
        return jax.jit(apply)(trainable, non_trainable, batch)

    return Built(lambda: mcbn.from_keras(model), run)


def dense():
    """Every weight is replaced later, and zeros are the quickest to make."""
    return layers.Dense(WIDTH, kernel_initializer="zeros")


def built_norm(width=WIDTH):
    norm = layers.BatchNormalization()
    norm.build((None, width))
    return norm


class Custom(layers.Layer):
    def __init__(self, forward, norm):
        super().__init__()
        self.forward = forward
        self.norm = norm
        self.last = layers.Identity()

    def compute_output_spec(self, h, rows, training=False):
        return keras.KerasTensor(h.shape, h.dtype)

    def build(self):
        pass

    def call(self, h, rows, training=False):
        norm = functools.partial(self.norm, training=training) if self.norm else None
        h = self.forward(norm, h, Call(training, 0.0, rows))
        # Keras hands the last explicit `training` on to all later layers, so set it back.
        return self.last(h, training=training)


def custom(forward=None, *, width=WIDTH):
    """Makes a part of `forward(norm, h, call)`, run in a layer. A width of 0 means no `norm`."""
    if forward is None:
        return functools.partial(custom, width=width)

    @functools.wraps(forward)
    def part(h, call):
        norm = built_norm(width) if width else None
        return Custom(forward, norm)(h, call.mask)

    return part


class Subclass(layers.BatchNormalization):
    def call(self, h, training=None, mask=None):
        return 2 * super().call(jnp.sin(h), training=training, mask=mask)


class HandWritten(layers.Layer):
    def build(self, shape):
        self.mean = self.add_weight(shape=(WIDTH,), initializer="zeros", trainable=False)
        self.var = self.add_weight(shape=(WIDTH,), initializer="ones", trainable=False)

    def compute_output_shape(self, shape):
        return shape

    def call(self, h, training=False):
        if not training:
            return parts.standardize(h, self.mean.value, self.var.value)
        self.mean.assign(0.9 * self.mean.value + 0.1 * h.mean(0))
        self.var.assign(0.9 * self.var.value + 0.1 * h.var(0))
        return parts.standardize(h, h.mean(0), h.var(0))


class DropPath(layers.Layer):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate
        self.seeds = keras.random.SeedGenerator(0)

    def compute_output_shape(self, shape):
        return shape

    def call(self, h, training=False):
        if not training:
            return h
        noise = keras.random.uniform((len(h), 1), seed=self.seeds)
        return h * jnp.floor(1 - self.rate + noise) / (1 - self.rate)


class Cell(layers.Layer):
    state_size = WIDTH

    def build(self, shape):
        self.norm = built_norm()

    def call(self, h, states, training=False):
        h = jnp.tanh(self.norm(h + states[0], training=training))
        return h, [h]


def two_steps(h):
    return keras.ops.stack([h, h * h], axis=1)


@PARTS.add(SUPPORTED)
def plain(h, call):
    return layers.BatchNormalization()(h)


@PARTS.add(SUPPORTED)
@custom
def live_by_argument(norm, h, call):
    return norm(h, training=call.train)


@PARTS.add(SUPPORTED)
def shared(h, call):
    norm = layers.BatchNormalization()
    return norm(h) + norm(h * h)


@PARTS.add(SUPPORTED, live=False)
def frozen_by_attribute(h, call):
    return layers.BatchNormalization(trainable=False)(h)


@PARTS.add(SUPPORTED, live=False)
@custom
def frozen_by_argument(norm, h, call):
    return norm(h, training=False)


@PARTS.add(SUPPORTED, live=False)
def frozen_sub_model(h, call):
    backbone = keras.Sequential([keras.Input((WIDTH,)), dense(), layers.BatchNormalization()])
    backbone.trainable = False
    return backbone(h)


@PARTS.add(SUPPORTED)
@custom
def masked(norm, h, call):
    return norm(h, mask=call.mask)


@PARTS.add(SUPPORTED)
def subclass(h, call):
    return Subclass()(h)


@PARTS.add(SUPPORTED, norms=2)
def nested(h, call):
    inner = keras.Sequential([dense(), layers.BatchNormalization()])
    x = keras.Input((WIDTH,))
    y = inner(dropout(x, call))
    return keras.Model(x, frozen_by_attribute(y, call))(h)


@PARTS.add(SUPPORTED)
def shared_by_two_sub_models(h, call):
    norm = layers.BatchNormalization()
    first = keras.Sequential([keras.Input((WIDTH,)), norm])
    second = keras.Sequential([keras.Input((WIDTH,)), dense(), norm])
    return first(h) + second(h * h)


@PARTS.add(SUPPORTED, norms=0)
def dropout(h, call):
    return layers.Dropout(call.rate)(h)


@PARTS.add(SUPPORTED, norms=0)
def drop_path(h, call):
    return layers.Dropout(call.rate, noise_shape=(None, 1))(h)


@PARTS.add(SUPPORTED, norms=0)
def drop_path_by_hand(h, call):
    return DropPath(call.rate)(h)


@PARTS.add(STRUCTURE)
def scan_carried(h, call):
    return layers.RNN(Cell())(two_steps(h))


@PARTS.add(STRUCTURE)
def time_distributed(h, call):
    steps = layers.TimeDistributed(layers.BatchNormalization())(two_steps(h))
    return keras.ops.mean(steps, axis=1)


@PARTS.add(STRUCTURE)
@custom
def vmapped(norm, h, call):
    views = jnp.stack([h, h * h])
    return keras.ops.vectorized_map(norm, views).mean(0)


@PARTS.add(STRUCTURE)
@custom
def remat(norm, h, call):
    return keras.remat(lambda h: norm(h))(h)


@PARTS.add(STRUCTURE, live=False)
def renorm(h, call):
    return layers.BatchNormalization(renorm=True)(h)


@PARTS.add(STRUCTURE, live=False)
def hand_written(h, call):
    return HandWritten()(h)


@PARTS.add(STRUCTURE)
@custom
def mask_in_training(norm, h, call):
    return norm(h, mask=call.mask if call.train else None)


@PARTS.add(STRUCTURE)
@custom
def mask_in_inference(norm, h, call):
    return norm(h, mask=None if call.train else call.mask)


@PARTS.add(STRUCTURE)
@custom
def mask_changes_calls(norm, h, call):
    first, second = (call.mask, None) if call.train else (None, call.mask)
    return norm(h, mask=first) + norm(h * h, mask=second)


@PARTS.add(STRUCTURE)
@custom
def ghost_halves(norm, h, call):
    return parts.by_halves(norm, h, call.train)


@PARTS.add(STRUCTURE)
@custom
def ghost_chunks(norm, h, call):
    return parts.by_chunks(norm, h, call.train)


@PARTS.add(STRUCTURE)
@custom(width=2 * WIDTH)
def ghost_reshape(norm, h, call):
    return parts.by_reshape(norm, h, call.train)


@PARTS.add(STRUCTURE)
@custom
def other_shape(norm, h, call):
    return parts.with_extra_rows(norm, h, call.train)


@PARTS.add(STRUCTURE)
@custom
def live_and_frozen(norm, h, call):
    return norm(h) + norm(h * h, training=False)


@PARTS.add(STRUCTURE)
@custom
def auxiliary_head(head, h, call):
    if call.train:
        head(h)
    return h


@PARTS.add(STRUCTURE)
@custom
def second_call_in_training(norm, h, call):
    h = norm(h)
    return norm(h * h) if call.train else h


@PARTS.add(STRUCTURE)
@custom
def second_call_in_inference(norm, h, call):
    h = norm(h)
    return h if call.train else norm(h * h)


@PARTS.add(ARITHMETIC, norms=0)
@custom(width=0)
def scale_in_training(_, h, call):
    return 2 * h if call.train else h


@PARTS.add(ARITHMETIC, norms=0)
@custom(width=0)
def activation_in_training(_, h, call):
    return jnp.cos(h) if call.train else h

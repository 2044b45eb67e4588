"""One architecture in every framework:

    Dense -> dropout -> BN `a` -> tanh -> frozen BN -> shared BN `b` twice -> Dense

`training(batch)` is the framework's own training mode, with the dropout rate at 0, and
`inference(x)` its inference call. No running statistic has its initial value.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import mcbn_jax as mcbn
from tests.helpers import KEY, normal, randomized

X = normal(8, 3)


class Subject(NamedTuple):
    wrap: Callable[..., tuple[Any, Any]]
    training: Callable[[Any], Any]
    state: Callable[[], Any]
    inference: Callable[[Any], Any] | None = None


def _forward(x, first, drop, a, frozen, b, last):
    h = frozen(jnp.tanh(a(drop(first(x)))))
    return last(b(h) + b(h * h))


class Linen(nn.Module):
    rate: float

    @nn.compact
    def __call__(self, x, train=False):
        a, b = (nn.BatchNorm(not train, momentum=m, name=n) for n, m in (("a", 0.9), ("b", 1.0)))
        drop = nn.Dropout(self.rate, deterministic=not train)
        return _forward(x, nn.Dense(4), drop, a, nn.BatchNorm(True, name="frozen"), b, nn.Dense(2))


def linen():
    params = randomized(Linen(0.5), X)
    return Subject(
        lambda **options: (mcbn.from_linen(Linen(0.5), **options), params),
        lambda batch: Linen(0.0).apply(params, batch, True, mutable="batch_stats")[0],
        lambda: params,
        lambda x: Linen(0.5).apply(params, x),
    )


class NNX(nnx.Module):
    def __init__(self, rate):
        rngs = nnx.Rngs(0)
        self.first, self.last = nnx.Linear(3, 4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)
        self.drop = nnx.Dropout(rate, rngs=rngs)
        self.a, self.b = nnx.BatchNorm(4, rngs=rngs), nnx.BatchNorm(4, momentum=1.0, rngs=rngs)
        self.frozen = nnx.BatchNorm(4, use_running_average=True, rngs=rngs)
        self.frozen.mean[...] = jnp.arange(4.0) / 4

    def __call__(self, x):
        return _forward(x, self.first, self.drop, self.a, self.frozen, self.b, self.last)


def nnx_():
    model = NNX(0.5)
    model(3 * X)

    def inference(x):
        clone = nnx.clone(model)
        clone.eval()
        return clone(x)

    return Subject(
        lambda **options: mcbn.from_nnx(model, **options),
        lambda batch: NNX(0.0)(batch),
        lambda: (
            nnx.state(model, nnx.Not(nnx.RngKey)),
            model.drop.deterministic,
            type(model.a) is nnx.BatchNorm,
        ),
        inference,
    )


def haiku():
    import haiku as hk

    def forward(x, is_training, rate=0.5, initializing=False):
        a, frozen, b = (hk.BatchNorm(True, True, 0.9, name=n) for n in ("a", "frozen", "b"))
        return _forward(
            x,
            hk.Linear(4),
            lambda h: hk.dropout(hk.next_rng_key(), rate, h) if is_training else h,
            lambda h: a(h, is_training),
            lambda h: frozen(h, initializing),
            lambda h: b(h, is_training),
            hk.Linear(2),
        )

    transformed = hk.transform_with_state(forward)
    weights, state = transformed.init(KEY, X, True, initializing=True)
    state = transformed.apply(weights, state, KEY, X, True, initializing=True)[1]
    return Subject(
        lambda **options: (mcbn.from_haiku(transformed, **options), (weights, state)),
        lambda batch: transformed.apply(weights, state, KEY, batch, True, rate=0.0)[0],
        lambda: (weights, state),
        lambda x: transformed.apply(weights, state, KEY, x, False)[0],
    )


def equinox():
    import equinox as eqx

    class Model(eqx.Module):
        first: Any
        drop: Any
        a: Any
        frozen: Any
        b: Any
        last: Any

        def __init__(self):
            self.first, self.last = eqx.nn.Linear(3, 4, key=KEY), eqx.nn.Linear(4, 2, key=KEY)
            self.drop = eqx.nn.Dropout(0.5)
            self.a, self.b = (eqx.nn.BatchNorm(4, "batch", mode="batch") for _ in range(2))
            self.frozen = eqx.nn.BatchNorm(4, "batch", mode="batch", inference=True)

        def __call__(self, x, state, *, key):
            h, state = self.a(self.drop(self.first(x), key=key), state)
            h, state = self.frozen(jnp.tanh(h), state)
            once, state = self.b(h, state)
            twice, state = self.b(h * h, state)
            return self.last(once + twice), state

    model, state = eqx.nn.make_with_state(Model)()
    plain = eqx.tree_at(lambda m: m.drop.p, model, 0.0)

    def call(model, batch, state):
        one_row = functools.partial(model, key=KEY)
        return jax.vmap(one_row, (0, None), (0, None), axis_name="batch")(batch, state)

    state = call(plain, 3 * X, state)[1]
    return Subject(
        lambda **options: mcbn.from_equinox(model, state, **options),
        lambda batch: call(plain, batch, state)[0],
        lambda: (eqx.filter(model, eqx.is_array), state),
        lambda x: call(eqx.nn.inference_mode(model), x, state)[0],
    )


def keras():
    import keras
    from keras import layers

    def build(rate):
        keras.utils.set_random_seed(0)
        a, b = layers.BatchNormalization(name="a"), layers.BatchNormalization(name="b")
        frozen = layers.BatchNormalization(
            name="frozen", trainable=False, moving_mean_initializer="ones"
        )
        first, last = (
            layers.Dense(n, kernel_initializer=keras.initializers.HeNormal(n)) for n in (4, 2)
        )
        x = keras.Input((3,))
        h = frozen(keras.ops.tanh(a(layers.Dropout(rate)(first(x)))))
        return keras.Model(x, last(b(h) + b(h * h)))

    model = build(0.5)
    model(3 * X, training=True)
    return Subject(
        lambda **options: mcbn.from_keras(model, **options),
        lambda batch: build(0.0)(batch, training=True),
        lambda: (
            [np.array(v) for v in model.variables],
            type(model.get_layer("a")) is layers.BatchNormalization,
        ),
        model,
    )


def torch_():
    import torch

    class Model(torch.nn.Module):
        def __init__(self, rate):
            super().__init__()
            torch.manual_seed(0)
            self.first, self.last = torch.nn.Linear(3, 4), torch.nn.Linear(4, 2)
            self.drop = torch.nn.Dropout(rate)
            self.a, self.b = torch.nn.BatchNorm1d(4), torch.nn.BatchNorm1d(4, momentum=None)
            self.frozen = torch.nn.BatchNorm1d(4).eval()
            self.frozen.running_mean += torch.arange(4) / 4

        def forward(self, x):
            h = self.frozen(torch.tanh(self.a(self.drop(self.first(x)))))
            return self.last(self.b(h) + self.b(h * h))

    def call(module, x):
        return module(torch.tensor(np.asarray(x))).detach().numpy()

    model = Model(0.5)
    call(model, 3 * X)
    return Subject(
        lambda **options: mcbn.from_torch(model, X[:1], **options),
        lambda batch: call(Model(0.0), batch),
        lambda: (
            [value.numpy().copy() for value in model.state_dict().values()],
            [part.training for part in model.modules()],
        ),
        lambda x: call(copy.deepcopy(model).eval(), x),
    )


FRAMEWORKS = {
    "linen": linen,
    "nnx": nnx_,
    "haiku": haiku,
    "equinox": equinox,
    "keras": keras,
    "torch": torch_,
}

"""Dense -> BN -> tanh in every framework, computing in a given half-precision dtype."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

import mcbn_jax as mcbn
from tests.adapters.subjects import Subject, X
from tests.helpers import KEY


def linen(dtype):
    model = nn.Sequential([nn.Dense(4, dtype=dtype), nn.BatchNorm(False, dtype=dtype), jnp.tanh])
    params = jax.jit(model.init)(KEY, X)
    return Subject(
        wrap=lambda: (mcbn.from_linen(model), params),
        training=lambda batch: model.apply(params, batch, mutable="batch_stats")[0],
        state=lambda: params,
    )


def nnx_(dtype):
    options = {"dtype": jnp.dtype(dtype), "rngs": nnx.Rngs(0)}
    model = nnx.Sequential(nnx.Linear(3, 4, **options), nnx.BatchNorm(4, **options), jnp.tanh)
    return Subject(lambda: mcbn.from_nnx(model), model, lambda: nnx.state(model))


def haiku(dtype):
    import haiku as hk

    def forward(x, is_training):
        return jnp.tanh(hk.BatchNorm(True, True, 0.9)(hk.Linear(4)(x), is_training))

    transformed = hk.transform_with_state(forward)
    params = jax.jit(transformed.init, static_argnums=2)(KEY, X.astype(dtype), True)
    return Subject(
        wrap=lambda: (mcbn.from_haiku(transformed), params),
        training=lambda batch: transformed.apply(*params, KEY, batch, True)[0],
        state=lambda: params,
    )


def equinox(dtype):
    import equinox as eqx

    model, state = eqx.nn.make_with_state(eqx.nn.Sequential)(
        [
            eqx.nn.Linear(3, 4, dtype=dtype, key=KEY),
            eqx.nn.BatchNorm(4, "batch", mode="batch", dtype=dtype),
            eqx.nn.Lambda(jnp.tanh),
        ]
    )
    over_rows = jax.vmap(model, (0, None), (0, None), axis_name="batch")
    return Subject(
        wrap=lambda: mcbn.from_equinox(model, state),
        training=lambda batch: over_rows(batch, state)[0],
        state=lambda: state,
    )


def keras(dtype):
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    policy = f"mixed_{dtype}"
    stack = [layers.Dense(4, dtype=policy), layers.BatchNormalization(dtype=policy)]
    model = keras.Sequential([keras.Input((3,)), *stack, layers.Activation("tanh", dtype=policy)])
    return Subject(
        wrap=lambda: mcbn.from_keras(model),
        training=lambda batch: model(batch, training=True),
        state=lambda: model.get_weights(),
    )


def torch_(dtype):
    import torch

    torch.manual_seed(0)
    half = getattr(torch, dtype)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Tanh())
    model.to(half)

    def training(batch):
        outputs = model(torch.tensor(batch.tolist(), dtype=half))
        return jnp.asarray(outputs.tolist(), dtype)

    return Subject(lambda: mcbn.from_torch(model, X), training, model.state_dict)


HALF_PRECISION = {
    "linen": linen,
    "nnx": nnx_,
    "haiku": haiku,
    "equinox": equinox,
    "keras": keras,
    "torch": torch_,
}

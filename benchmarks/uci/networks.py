"""Training several networks at once, and sampling from them."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np

import mcbn_jax as mcbn
from benchmarks.uci.data import Data, Part

# The longer of two training lengths in each grid. The shorter is a fifth of it.
EPOCHS = {
    "boston": 500,
    "concrete": 500,
    "energy": 750,
    "kin8nm": 100,
    "power": 100,
    "protein": 40,
    "wine": 150,
    "yacht": 1250,
}


class DropoutMLP(nn.Module):
    hidden: tuple[int, ...]
    rate: float

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        for width in self.hidden:
            x = nn.Dropout(self.rate, deterministic=not train)(nn.relu(nn.Dense(width)(x)))
        return nn.Dense(1)(x)


class Setting(NamedTuple):
    """The hyper-parameters that set a program's shape. `l2` and the seed go under `vmap`."""

    epochs: int
    batch_size: int = 32
    dropout: float = 0.0
    heteroscedastic: bool = False

    def model(self, data: Data) -> nn.Module:
        if self.dropout:
            return DropoutMLP(data.hidden, self.dropout)
        return mcbn.models.MLP(hidden=data.hidden, heteroscedastic=self.heteroscedastic)

    def __str__(self) -> str:
        return "-".join(f"{name}{value:g}" for name, value in self._asdict().items() if value)


def train(
    data: Data, part: Part, setting: Setting, seeds: Sequence[int], l2s: Sequence[float]
) -> list[Any]:
    """The variables of one network for each pair of seed and `l2`."""

    def one(seed: Any, l2: Any) -> Any:
        return mcbn.training.fit(
            jax.random.key(seed),
            setting.model(data),
            part.x_train,
            part.y_train,
            batch_size=setting.batch_size,
            num_epochs=setting.epochs,
            loss="gaussian_nll" if setting.heteroscedastic else "squared_error",
            l2=l2,
            progress=False,
        )[0]

    stacked = jax.device_get(jax.vmap(one)(np.array(seeds), np.array(l2s)))
    return [jax.tree.map(lambda leaf, i=i: leaf[i], stacked) for i in range(len(seeds))]


@functools.partial(jax.jit, static_argnums=0)
def standard_pass(model: nn.Module, variables: Any, x: jax.Array) -> Any:
    """With running statistics, and without dropout."""
    return model.apply(variables, x)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _dropout_passes(model: nn.Module, count: int, seed: int, variables: Any, x: jax.Array) -> Any:
    return jax.lax.map(
        lambda key: model.apply(variables, x, train=True, rngs={"dropout": key}),
        jax.random.split(jax.random.key(seed), count),
    )


def samples(data: Data, part: Part, setting: Setting, variables: Any, seed: int, count: int) -> Any:
    """`count` stochastic passes over the held-out rows, in the data's units."""
    model = setting.model(data)
    if setting.dropout:
        return part.in_units(_dropout_passes(model, count, seed, variables, part.x))
    net = mcbn.from_linen(model)
    stats = mcbn.sample_stats(
        jax.random.key(seed),
        net,
        variables,
        part.x_train,
        batch_size=setting.batch_size,
        num_samples=count,
    )
    return part.in_units(mcbn.sample_outputs(net, variables, stats, part.x))

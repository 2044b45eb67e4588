"""What the parts on CIFAR-10 share: the protocol, the network and the rows.

The test file is split in two. The reference rows fit the monitors and choose Tent's number of
steps, and the methods were developed on them. Only the other rows are scored.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import jax
import numpy as np
from scipy import special

import mcbn_jax as mcbn
from benchmarks.common import Params, Run, load
from benchmarks.images.train import Recipe, scale, train
from benchmarks.shift.corruptions import corrupt

RECIPE = Recipe(epochs=15, batch_size=32, learning_rate=0.05)


@dataclass(frozen=True)
class Protocol:
    recipe: Recipe = RECIPE
    reference_rows: int = 2500
    cifar100_development_rows: int = 500
    corrupted_rows: int = 1600
    rows_per_call: int = 100
    level: float = 0.05
    seed: int = 0
    # Detection.
    batch_size: int = 16
    reference_batches: int = 400
    clean_shuffles: int = 4
    mixed_batches: int = 100
    permutations: int = 999
    # Single rows.
    foreign_rows: int = 500
    # Adaptation.
    num_draws: int = 128
    clean_sizes: tuple[int, ...] = (2, 8, 32, 128)
    mild_sizes: tuple[int, ...] = (32,)
    severe_sizes: tuple[int, ...] = (32, 128)
    one_class_size: int = 128
    clean_repeats: int = 8
    corrupted_repeats: int = 2
    rows_scored_after_adapting: int = 1000
    tent_steps: tuple[int, ...] = (1, 3, 10)


QUICK = Protocol(
    recipe=Recipe(epochs=1, batch_size=8, learning_rate=0.05),
    reference_rows=120,
    cifar100_development_rows=10,
    corrupted_rows=20,
    rows_per_call=20,
    batch_size=4,
    reference_batches=20,
    clean_shuffles=1,
    mixed_batches=2,
    permutations=19,
    foreign_rows=20,
    num_draws=8,
    clean_sizes=(4,),
    mild_sizes=(4,),
    severe_sizes=(4,),
    one_class_size=4,
    clean_repeats=2,
    corrupted_repeats=1,
    rows_scored_after_adapting=10,
    tent_steps=(1,),
)


class Images(NamedTuple):
    """`x` is [N, H, W, 3] bytes."""

    x: np.ndarray
    y: np.ndarray

    def take(self, rows: slice | np.ndarray) -> "Images":
        return Images(self.x[rows], self.y[rows])


class StandardPass(NamedTuple):
    """What the peers see of each image: the softmax, and the inputs of the last layer."""

    probs: np.ndarray
    features: np.ndarray


def in_calls(function: Callable[[np.ndarray], jax.Array], x: np.ndarray, size: int) -> np.ndarray:
    """A function of independent rows, on `size` rows at a time, so that it compiles once."""
    results = []
    for start in range(0, len(x), size):
        padded = np.arange(start, start + size) % len(x)
        results.append(function(x[padded]))
    return np.concatenate(results)[: len(x)]


class _Tiny(nn.Module):
    """Stands in for the ResNet in a quick run, with the same names for its last two parts."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = nn.BatchNorm(not train, name="block_2")(nn.Dense(4)(x))
        return nn.Dense(10, name="head")(x.mean((1, 2)))


class _Plain(nn.Module):
    """A second network to adapt: five convolutions with max pooling, and no shortcuts."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        for width, pools in ((16, True), (32, False), (32, True), (64, True), (64, False)):
            x = nn.Conv(width, (3, 3), use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(not train, momentum=0.9)(x))
            x = nn.max_pool(x, (2, 2), (2, 2)) if pools else x
        return nn.Dense(10)(x.mean((1, 2)))


MODELS = {"resnet8": mcbn.models.ResNet, "plain": _Plain}


@functools.partial(jax.jit, static_argnums=0)
def _last_features(model: nn.Module, params: Params, x: jax.Array) -> jax.Array:
    _, state = model.apply(
        params, x, capture_intermediates=lambda module, _: module.name == "block_2"
    )
    (activations,) = state["intermediates"]["block_2"]["__call__"]
    return activations.mean((1, 2))


class Experiment:
    """The trained network and its data. What is costly is made only if a missing step needs it."""

    def __init__(self, run: Run, protocol: Protocol, data: Path, name: str = "resnet8") -> None:
        self.run, self.protocol, self.data, self.name = run, protocol, data, name
        training, test = (load(data / f"cifar10_{part}.npz") for part in ("train", "test"))
        self.training = Images(training["x"], training["y"])
        held_out = Images(test["x"], test["y"])
        self.reference = held_out.take(slice(protocol.reference_rows))
        self.scored = held_out.take(slice(protocol.reference_rows, None))
        self.model = _Tiny() if run.quick else MODELS[name]()
        self.net = mcbn.from_linen(self.model)
        checkpoint = run.work / f"{name}.msgpack"
        x, y = scale(self.training.x), self.training.y
        self.params, _ = train(self.model, x, y, protocol.recipe, checkpoint)
        self.corrupted = functools.cache(self._corrupted)
        self.monitor = functools.cache(self._monitor)

    def _corrupted(self, name: str, level: str) -> Images:
        x, y = self.scored.take(slice(self.protocol.corrupted_rows))
        return Images(corrupt(x, name, level, self.protocol.seed), y)

    def _monitor(self, with_likelihood: bool, index: int) -> mcbn.shift.Monitor:
        """Each `index` splits the reference rows anew."""
        return mcbn.shift.fit(
            jax.random.key(self.protocol.seed + index),
            self.net,
            self.params,
            scale(self.reference.x),
            batch_size=self.protocol.batch_size,
            likelihood=mcbn.Categorical() if with_likelihood else None,
            num_samples=self.protocol.reference_batches,
        )

    @functools.cached_property
    def draws(self) -> mcbn.Stats:
        return mcbn.sample_stats(
            jax.random.key(self.protocol.seed),
            self.net,
            self.params,
            scale(self.training.x),
            batch_size=self.protocol.recipe.batch_size,
            num_samples=self.protocol.num_draws,
        )

    def standard_pass(self, name: str, x: np.ndarray) -> StandardPass:
        """Kept under `name`, which must stand for the same images in every part."""

        def compute() -> np.ndarray:
            of_rows = functools.partial(_last_features, self.model, self.params)
            return in_calls(of_rows, scale(x), self.protocol.rows_per_call)

        features = self.run.step(f"peers/features/{name}", compute).astype(np.float64)
        head = jax.device_get(self.params["params"]["head"])
        logits = features @ head["kernel"] + head["bias"]
        return StandardPass(special.softmax(logits, axis=-1), features)

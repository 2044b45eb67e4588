"""The workloads, and the ways to run each. All give the same result."""

import functools
import math
from typing import Any, NamedTuple, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

import mcbn_jax as mcbn

BATCH_SIZE = 32
MOMENTUM = 0.9  # Of the reference models.

Product: TypeAlias = Any
"""A traced matrix product or convolution. JAX has no public type for it."""


class Workload(NamedTuple):
    """A model and a query.

    Attributes:
        name: The title of its rows in the tables.
        model: The Flax model.
        shape: That of the query, with the rows first.
        num_draws: T.
        tiles: Values of `tile=` to compare with the automatic one.
        with_mesh: Whether to time it on a mesh of all devices too.
    """

    name: str
    model: nn.Module
    shape: tuple[int, ...]
    num_draws: int
    tiles: tuple[tuple[int, int], ...]
    with_mesh: bool = False


_MLP, _RESNET = mcbn.models.MLP(), mcbn.models.ResNet(depth=20)
_IMAGE = (32, 32, 3)
WORKLOADS = {
    "mlp-row": Workload("MLP, T 500, 1 row", _MLP, (1, 13), 500, ((500, 1), (125, 1))),
    "mlp-bulk": Workload(
        "MLP, T 500, 8,192 rows",
        _MLP,
        (8192, 13),
        500,
        ((1, 4096), (1, 8192), (50, 512), (125, 128), (500, 64)),
        with_mesh=True,
    ),
    "resnet8-bulk": Workload(
        "ResNet-8, T 32, 64 images",
        mcbn.models.ResNet(),
        (64, *_IMAGE),
        32,
        ((1, 16), (1, 64)),
        with_mesh=True,
    ),
    "resnet20-image": Workload(
        "ResNet-20, T 32, 1 image", _RESNET, (1, *_IMAGE), 32, ((8, 1), (16, 1), (32, 1))
    ),
    "resnet20-bulk": Workload(
        "ResNet-20, T 32, 64 images", _RESNET, (64, *_IMAGE), 32, ((1, 16), (1, 64))
    ),
}
QUICK = {
    "mlp-bulk": Workload("MLP", _MLP, (16, 13), 4, ((2, 8),), with_mesh=True),
    "resnet20-bulk": Workload("ResNet", mcbn.models.ResNet(width=4), (2, 8, 8, 3), 2, ()),
}


class Setup:
    """Random weights and inputs: speed does not depend on the values."""

    def __init__(self, workload: Workload) -> None:
        self.model, self.num_draws, rng = (
            workload.model,
            workload.num_draws,
            np.random.default_rng(0),
        )
        row = workload.shape[1:]
        self.x = jnp.asarray(rng.normal(size=workload.shape), jnp.float32)
        self.batches = jnp.asarray(rng.normal(size=(self.num_draws, BATCH_SIZE, *row)), jnp.float32)
        self.data = self.batches.reshape(-1, *row)
        self.net = mcbn.from_linen(self.model)
        self.params = jax.jit(self.model.init)(jax.random.key(0), self.x)
        self.stats = mcbn.collect_stats(self.net, self.params, self.batches)
        # On the device, as a fit returns it.
        self.likelihood = jax.device_put(mcbn.Categorical() if len(row) > 1 else mcbn.Gaussian(1.0))
        self.operands = self.net, self.params, self.stats, self.x, self.likelihood
        flat = {f"{path}/{k}": v for path, s in self.stats.items() for k, v in s._asdict().items()}
        self.nested = traverse_util.unflatten_dict(flat, sep="/")
        self.arrays = flat | traverse_util.flatten_dict(self.params["params"], sep="/")
        self._batch_list = list(self.batches)
        self.one_pass, self.plain_vmap = jax.jit(self._one_pass), jax.jit(self._plain_vmap)

    def predict(self, **options: Any) -> Any:
        return mcbn.predict(*self.operands, **options)

    def draw(self, net: mcbn.Network | None = None) -> mcbn.Stats:
        return mcbn.sample_stats(
            jax.random.key(0),
            net or self.net,
            self.params,
            self.data,
            batch_size=BATCH_SIZE,
            num_samples=self.num_draws,
        )

    def _summary(self, samples: Any) -> Any:
        if self.x.ndim > 2:
            return jax.nn.softmax(samples).mean(0)
        return samples.mean(0), samples.var(0)

    def comparable(self, result: Any) -> np.ndarray:
        if isinstance(result, mcbn.RegressionPrediction):
            return np.stack([result.mean, result.epistemic_var])
        return np.asarray(getattr(result, "probs", result))

    def _one_pass(self, params: Any, batch: Any, x: Any) -> Any:
        zeroed = params | {"batch_stats": jax.tree.map(jnp.zeros_like, params["batch_stats"])}
        _, moved = self.model.apply(zeroed, batch, train=True, mutable="batch_stats")
        return self.model.apply(params | jax.tree.map(lambda s: s / (1 - MOMENTUM), moved), x)

    def loop(self) -> Any:
        """What one writes by hand: a jitted call that draws and evaluates, T times."""
        outputs = [self.one_pass(self.params, batch, self.x) for batch in self._batch_list]
        return self._summary(np.stack(outputs))

    def _plain_vmap(self, params: Any, stats: Any, x: Any) -> Any:
        return self._summary(
            jax.vmap(lambda s: self.model.apply(params | {"batch_stats": s}, x))(stats)
        )

    def vmap(self) -> Any:
        return self.plain_vmap(self.params, self.nested, self.x)

    @functools.cached_property
    def products(self) -> list[Product]:
        """The matrix products and convolutions of one pass."""
        eqns = jax.make_jaxpr(self.model.apply)(self.params, self.x).eqns
        return [e for e in eqns if e.primitive.name in ("dot_general", "conv_general_dilated")]


def flops(product: Product) -> int:
    return int(2 * product.outvars[0].aval.size * math.prod(product.invars[1].aval.shape[:-1]))

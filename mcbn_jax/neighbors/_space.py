"""The space in which rows are near or far: features, their sketch, whitening, and the search."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from mcbn_jax._base.identity import Watched
from mcbn_jax._base.pytrees import take_rows
from mcbn_jax._base.types import AnyArray, Inputs, Outputs, Params, PyTree
from mcbn_jax._engine.tiling import ceil_div, tile_size
from mcbn_jax._math.moments import EPSILON, average
from mcbn_jax.calibration._labelled import Model
from mcbn_jax.kernel import sample_outputs
from mcbn_jax.kernel._row_stats import outputs_and_row_stats
from mcbn_jax.network import Network, Stats
from mcbn_jax.storage._codec import stored

_LEAST_VARIANCE = 1e-3  # Of a row, as a share of the layer's. Below it there may be only rounding.
_LINEAR_RANGE = 4  # Further out a feature grows as its log, so that no sentinel sets the scale.
_LEAST_STD = 0.01  # A feature that varies less is not magnified.
_SHRINKAGE = 0.05  # Is added to each eigenvalue before whitening.
_NO_VARIANCE = 1e-4  # A direction with a smaller eigenvalue is not asked for.
_ROWS_PER_DIRECTION = 4  # With fewer rows than this for each, the last directions are noise.
_DIRECTIONS_STEP = 32  # Their number is rounded up, so that like fits share their programs.
_ROWS_AT_ONCE = 2048
_BLOCK = 1024
_COPY = 1e-4  # A squared distance below this share of the squared lengths may be all rounding.
_NEVER = 1e12  # The squared distance of a row that is not to be found.


def features(own: Stats, center: Stats) -> Float[Array, "N F"]:
    """Each channel's mean and log standard deviation in a row, in units of the layer's own."""
    columns = []
    # By their order, since a PyTorch wrapper may have put a prefix before the keys of one.
    for row, layer in zip(
        *([each[path] for path in sorted(each)] for each in (own, center)), strict=True
    ):
        var = layer.var + EPSILON
        columns.append((row.mean - layer.mean) / jnp.sqrt(var))
        columns.append(jnp.log(row.var / var + _LEAST_VARIANCE) / 2)
    table = jnp.concatenate([each.reshape(len(each), -1) for each in columns], axis=1)
    return _LINEAR_RANGE * jnp.arcsinh(table.astype(jnp.float32) / _LINEAR_RANGE)


@stored("sketch")
class Sketch(NamedTuple):
    """Standardizes the features, and adds them up with random signs if they are too many to hold.

    Feature j goes to column j mod W. Such a sum keeps distances, on average.
    """

    center: Float[AnyArray, "R W"]
    factor: Float[AnyArray, "R W"]

    @classmethod
    def of(cls, examples: Float[np.ndarray, "n F"], most_columns: int) -> Self:
        """A few rows will do, since `Whitening` standardizes the columns again."""
        count = examples.shape[1]
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), count)
        width = min(count, most_columns)
        parts = examples.mean(0), signs / np.hypot(examples.std(0), _LEAST_STD)
        return cls(*(np.pad(part, (0, -count % width)).reshape(-1, width) for part in parts))

    def __call__(self, table: Float[Array, "N F"]) -> Float[Array, "N W"]:
        padded = jnp.pad(table, [(0, 0), (0, self.center.size - table.shape[1])])
        columns = padded.reshape(len(table), *self.center.shape)
        return ((columns - self.center[None]) * self.factor[None]).sum(1)


@stored("whitening")
class Whitening(NamedTuple):
    """Scales each leading principal direction of the standardized sketches by (λ + 0.05)^-1/2."""

    center: Float[AnyArray, " W"]
    basis: Float[AnyArray, "W D"]

    @classmethod
    def of(cls, sketches: Float[np.ndarray, "M W"], most_directions: int) -> Self:
        center = sketches.mean(0, dtype=np.float64)
        centered = (part - center for part in _in_parts(sketches))
        covariance = sum(part.T @ part for part in centered) / len(sketches)
        std = np.sqrt(np.diag(covariance))
        # `Sketch` has magnified a constant column. Twice over, a platform's rounding would show.
        std = np.where(std < _LEAST_STD**2, 1, np.hypot(std, _LEAST_STD))
        eigenvalues, vectors = np.linalg.eigh(covariance / np.outer(std, std))
        count = min((eigenvalues > _NO_VARIANCE).sum(), len(sketches) // _ROWS_PER_DIRECTION)
        count = min(_DIRECTIONS_STEP * ceil_div(max(count, 1), _DIRECTIONS_STEP), most_directions)
        basis = (vectors / np.sqrt(eigenvalues + _SHRINKAGE) / std[:, None])[:, ::-1][:, :count]
        return cls(center.astype(np.float32), basis.astype(np.float32))


def _in_parts(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, ceil_div(len(rows), _ROWS_AT_ONCE))


class Found(NamedTuple):
    """The nearest kept rows of each query, the nearest first.

    Attributes:
        slots: Their places among the kept rows.
        distances: Their squared distances.
        radius: The query's squared distance from the average training row.
    """

    slots: Int[AnyArray, "N k"]
    distances: Float[AnyArray, "N k"]
    radius: Float[AnyArray, " N"]


@stored("space")
class Space(NamedTuple):
    """The kept rows as points. Those of a classifier are compared by direction alone.

    The points lie in blocks, the last of which is filled up with zeros. A search widens one block
    at a time from float16. Widening all at once takes a CPU thirty times as long as one query.
    """

    sketch: Sketch
    whitening: Whitening
    points: Float[AnyArray, "blocks block D"]
    lengths: Float[AnyArray, " M"]  # Squared.

    @classmethod
    def of(
        cls, sketch: Sketch, sketches: np.ndarray, most_directions: int, by_direction: bool
    ) -> Self:
        whitening = Whitening.of(sketches, most_directions)
        count, size = len(sketches), tile_size(len(sketches), _BLOCK)
        blocks = np.zeros((ceil_div(count, size), size, whitening.basis.shape[1]), np.float16)
        points = blocks.reshape(-1, blocks.shape[-1])[:count]
        for part, target in zip(_in_parts(sketches), _in_parts(points), strict=True):
            white = (part - whitening.center) @ whitening.basis
            target[:] = _unit(white) if by_direction else white
        lengths = np.einsum("md,md->m", points, points, dtype=np.float32)
        return cls(sketch, whitening, blocks, lengths)

    def search(
        self, table: Float[Array, "N F"], count: int, *, by_direction: bool, skips_copies: bool
    ) -> Found:
        """A correction skips copies of its query, so that repeated rows cannot flatter it."""
        centered = self.sketch(table) - self.whitening.center[None]
        white = jnp.matmul(centered, self.whitening.basis, precision="highest")
        queries = _unit(white) if by_direction else white

        def with_block(points: Array) -> Array:
            return jnp.matmul(queries, points.astype(queries.dtype).T, precision="highest")

        by_block = jax.lax.map(with_block, self.points).swapaxes(0, 1)
        products = jax.lax.collapse(by_block, 1)[:, : len(self.lengths)]
        lengths = (queries**2).sum(1, keepdims=True)
        distances = lengths + self.lengths[None] - 2 * products
        if skips_copies:
            is_copy = distances < _COPY * (lengths + self.lengths.mean())
            distances = jnp.where(is_copy, _NEVER, distances)
        nearness, slots = jax.lax.top_k(-distances, min(count, len(self.lengths)))
        return Found(slots, jnp.maximum(-nearness, 0), (white**2).sum(1))


def _unit(rows: AnyArray) -> AnyArray:
    return rows / ((rows**2).sum(1, keepdims=True) + EPSILON) ** 0.5


class Looking(NamedTuple):
    """The `params` of `with_features`.

    Attributes:
        params: The network's own.
        center: The average of the draws, as a set of one.
        look: What to make of the features.
    """

    params: Params
    center: Stats
    look: Partial


def with_features(net: Network, *, is_one_pass: bool) -> Network:
    """A network that returns `(outputs, look(features))`, for the engine to tile and to spread.

    The features depend on no draw, so the engine computes them once for each row. With
    `is_one_pass` the outputs come from that same pass.
    """
    return Network(net.batch_stats, _WithFeatures(net, is_one_pass))


@dataclass(frozen=True)
class _WithFeatures(Watched):
    net: Network
    is_one_pass: bool
    checks_its_stats: ClassVar[bool] = True  # `fit` checks them, and a `Memory` takes no others.

    def __call__(self, looking: Looking, stats: Stats, x: Inputs) -> tuple[Outputs, PyTree]:
        params, center, look = looking
        outputs, own = outputs_and_row_stats(self.net, params, take_rows(center, 0), x)
        if not self.is_one_pass:
            outputs = self.net.apply(params, stats, x)
        return outputs, look(features(own, center))


def look_at(model: Model, stats: Stats, x: Inputs, look: Partial) -> tuple[Outputs, PyTree]:
    """The outputs under the average of the draws, and `look(features)`, on the host."""
    center = average(stats)
    net, looking = with_features(model.net, is_one_pass=True), Looking(model.params, center, look)
    return take_rows(jax.device_get(sample_outputs(net, looking, center, x, **model.keywords)), 0)

"""Summaries of draws that merge, so that a prediction never holds all T outputs.

Each is built from a tile of draws and `valid`, which is False for draws that only fill the tile.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Bool, Float

from mcbn_jax._base import pytrees
from mcbn_jax._base.types import PyTree

Valid: TypeAlias = Bool[Array, " T"] | None
"""Which draws of a tile count. None means all."""

EPSILON = 1e-5
"""Batch normalization adds about this to a variance, so a unit that varies less counts as dead.

Saved monitors, memories and checksums rely on it.
"""


@jax.jit
def average(draws: PyTree) -> PyTree:
    """The mean of the draws, as a set of one."""
    return jax.tree.map(lambda leaf: leaf.mean(0, keepdims=True), draws)


class Summary(Protocol):
    """A pytree that stands for some draws, and can take in another for other draws."""

    def merge(self, other: Self, /) -> Self: ...


SummaryT = TypeVar("SummaryT", bound=Summary)


@pytrees.register
@dataclass(frozen=True)
class Summaries:
    """Several summaries of the same draws, which are the leaves of a tree with this `structure`."""

    parts: list[Summary]
    structure: PyTreeDef = field(metadata={"static": True})

    def merge(self, other: Self) -> Self:
        merged = [a.merge(b) for a, b in zip(self.parts, other.parts, strict=True)]
        return type(self)(merged, self.structure)

    def map(self, function: Callable[[Any], PyTree]) -> PyTree:
        """The tree, with `function` of each summary in its place."""
        return jax.tree.unflatten(self.structure, [function(part) for part in self.parts])


def _masked(values: Float[Array, "T ..."], valid: Valid) -> Float[Array, "T ..."]:
    if valid is None:
        return values
    return jnp.where(valid.reshape((-1,) + (1,) * (values.ndim - 1)), values, 0)


def _sum(values: Float[Array, "T ..."], valid: Valid) -> Float[Array, "..."]:
    return _masked(values, valid).sum(0)


def as_vectors(values: Float[Array, "N ..."]) -> Float[Array, "N ... D"]:
    """Outputs of shape [N] are vectors of one element."""
    return values if values.ndim > 1 else values[..., None]


def outer(values: Float[Array, "N ..."]) -> Float[Array, "N ... D D"]:
    return as_vectors(values)[..., :, None] * as_vectors(values)[..., None, :]


class Total(NamedTuple):
    """A plain sum over the draws."""

    value: Array

    @classmethod
    def of(cls, values: Float[Array, "T ..."], valid: Valid) -> Self:
        return cls(_sum(values, valid))

    def merge(self, other: Self) -> Self:
        return type(self)(self.value + other.value)


class Norm(NamedTuple):
    """The root of a sum of squares, kept as `unit * sqrt(scaled)` so that they stay in range."""

    unit: Array
    scaled: Array

    @classmethod
    def of(cls, values: Float[Array, "T ..."], valid: Valid) -> Self:
        largest = jax.lax.stop_gradient(jnp.abs(values).max(0))
        precision = jnp.finfo(values.dtype)
        unit = jnp.clip(largest, precision.tiny, 1 / precision.tiny)
        return cls(unit, _sum((values / unit[None]) ** 2, valid))

    def merge(self, other: Self) -> Self:
        unit = jnp.maximum(self.unit, other.unit)
        scaled = self.scaled * (self.unit / unit) ** 2 + other.scaled * (other.unit / unit) ** 2
        return type(self)(unit, scaled)

    @property
    def value(self) -> Array:
        return self.unit * jnp.sqrt(self.scaled)


class Moments(NamedTuple):
    """Centred moments, merged as in Chan, Golub and LeVeque (1979).

    The mean is kept as an offset from one of the draws. A large mean then costs the variance no
    digits, and equal draws have a variance of exactly 0.

    Attributes:
        size: The number of draws.
        origin: One of the draws.
        offset: The mean, less `origin`.
        squares: The sum of squared deviations from the mean.
        products: The sum of their outer products, if a covariance is wanted.
    """

    size: Array
    origin: Array
    offset: Array
    squares: Array
    products: Array | None

    @classmethod
    def of(cls, values: Float[Array, "T ..."], valid: Valid, full_cov: bool = False) -> Self:
        size = _sum(jnp.ones(len(values), values.dtype), valid)
        origin = jax.lax.stop_gradient(values[0])
        shifted = values - origin[None]
        offset = _sum(shifted, valid) / jnp.maximum(size, 1)
        centred = shifted - offset[None]
        products = None
        if full_cov:
            vectors = jax.vmap(as_vectors)(_masked(centred, valid))
            products = jnp.einsum("t...i,t...j->...ij", vectors, vectors, precision="highest")
        # As a product, since XLA's own sum of squares is several times slower for a lone output.
        ones = jnp.ones(len(values), values.dtype)
        squares = jnp.tensordot(ones, _masked(centred**2, valid), 1, precision="highest")
        return cls(size, origin, offset, squares, products)

    def merge(self, other: Self) -> Self:
        size = self.size + other.size
        share = other.size / jnp.maximum(size, 1)
        gap = (other.origin - self.origin) + (other.offset - self.offset)
        products = self.products
        if products is not None and other.products is not None:
            products = products + other.products + self.size * share * outer(gap)
        squares = self.squares + other.squares + self.size * share * gap**2
        return type(self)(size, self.origin, self.offset + share * gap, squares, products)

    @property
    def mean(self) -> Array:
        return self.origin + self.offset

    @property
    def var(self) -> Array:
        return self.squares / self.size


class LogTotal(NamedTuple):
    """A sum of exponentials, kept as `exp(top) * scaled` so that it cannot underflow."""

    top: Array
    scaled: Array

    @classmethod
    def of(cls, logs: Float[Array, "T ..."], valid: Valid) -> Self:
        top = jax.lax.stop_gradient(jnp.maximum(logs.max(0), jnp.finfo(logs.dtype).min))
        return cls(top, _sum(jnp.exp(logs - top[None]), valid))

    def merge(self, other: Self) -> Self:
        top = jnp.maximum(self.top, other.top)
        scaled = self.scaled * jnp.exp(self.top - top) + other.scaled * jnp.exp(other.top - top)
        return type(self)(top, scaled)

    def log_mean(self, count: int) -> Array:
        empty = self.scaled == 0
        log = self.top + jnp.log(jnp.where(empty, 1, self.scaled) / count)
        return jnp.where(empty, -jnp.inf, log)

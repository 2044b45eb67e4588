"""What a likelihood can ask for over the draws.

A reducer only names values. The library summarizes them for a tile of draws, leaves out the draws
that merely fill the tile, and merges the tiles, so no likelihood has to.
"""

import abc
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mcbn_jax._base import pytrees
from mcbn_jax._base.types import PyTree
from mcbn_jax._math.moments import LogTotal, Moments, Summary, Total, Valid


@dataclass(frozen=True)
class Reducer(abc.ABC):
    """One draw's values, [N, ...]. Once the library has stacked a tile's, they are [T, N, ...]."""

    values: Array

    @abc.abstractmethod
    def _summary(self, valid: Valid, full_cov: bool) -> Summary:
        """Summarizes the stacked values."""

    @property
    def _floats(self) -> Array:
        return self.values.astype(jnp.promote_types(self.values.dtype, jnp.float32))


def is_reducer(node: object) -> bool:
    return isinstance(node, Reducer)


@pytrees.register
class Mean(Reducer):
    """Asks for `E_t[values]`. `Likelihood.finish` gets an array with the shape of `values`.

    Args:
        values: One draw's values, [N, ...]. Booleans give the share of draws that are true.
    """

    def _summary(self, valid: Valid, full_cov: bool) -> Total:
        return Total.of(self._floats, valid)


@pytrees.register
class MeanAndVariance(Reducer):
    """Asks for `E_t[values]` and `Var_t[values]`. `Likelihood.finish` gets a named `(mean, var)`.

    The variance divides by T, and loses no digits to a large mean.

    Args:
        values: One draw's values, [N, ...].
    """

    def _summary(self, valid: Valid, full_cov: bool) -> Moments:
        return Moments.of(self._floats, valid, full_cov)


@pytrees.register
class LogMeanExp(Reducer):
    """Asks for `log E_t[exp(values)]`, without underflow. `Likelihood.finish` gets an array.

    Args:
        values: One draw's logarithms, [N, ...], such as log probabilities. They may be -inf.
    """

    def _summary(self, valid: Valid, full_cov: bool) -> LogTotal:
        return LogTotal.of(self._floats, valid)


@pytrees.register
class AllDraws(Reducer):
    """Asks for every draw's values, as for a quantile. `Likelihood.finish` gets [N, ..., T].

    All T outputs of a row are then held at once, for as many rows as the memory budget allows.

    Args:
        values: One draw's values, [N, ...].
    """

    def _summary(self, valid: Valid, full_cov: bool) -> "_Stacked":
        return _Stacked(self.values)


class _Stacked(NamedTuple):
    values: Float[Array, "T N ..."]

    def merge(self, other: Self) -> Self:
        raise AssertionError("AllDraws gets all draws at once.")


class Spread(NamedTuple):
    """The mean and the variance over the draws."""

    mean: Float[Array, "N ..."]
    var: Float[Array, "N ..."]


class JointSpread(NamedTuple):
    """What takes the place of a `Spread` with `full_cov=True`."""

    mean: Float[Array, "N ..."]
    var: Float[Array, "N ..."]
    cov: Float[Array, "N ... D D"]


def result_of(summary: Summary, num_draws: int) -> PyTree:
    """What `Likelihood.finish` gets in the place of a reducer, from its summary of all draws."""
    match summary:
        case Total():
            return summary.value / num_draws
        case Moments(products=None):
            return Spread(summary.mean, summary.var)
        case Moments(products=jax.Array() as products):
            return JointSpread(summary.mean, summary.var, products / num_draws)
        case LogTotal():
            return summary.log_mean(num_draws)
        case _Stacked():
            return jnp.moveaxis(summary.values, 0, -1)
    raise AssertionError(f"No reducer makes a {type(summary).__name__}.")

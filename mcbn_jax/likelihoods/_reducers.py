"""What a likelihood can ask for over the draws, and how its samples become a prediction.

A reducer only names values. The library summarizes them for a tile of draws, leaves out the draws
that merely fill the tile, and merges the tiles, so no likelihood has to. A user's methods are
mapped over the draws and the rows, so their results cannot depend on tiles, padding or devices.
"""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mcbn_jax._base import pytrees
from mcbn_jax._base.pytrees import abstract_rows, length, take_rows
from mcbn_jax._base.types import Outputs, PyTree, Samples, Shapes
from mcbn_jax._math.moments import LogTotal, Moments, Summaries, Summary, Total, Valid
from mcbn_jax.likelihoods._protocol import Likelihood, ResultT, is_custom
from mcbn_jax.predictions import Prediction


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


def _is_reducer(node: object) -> bool:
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


def _result_of(summary: Summary, num_draws: int) -> PyTree:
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


def summary_of(
    likelihood: Likelihood[Any], samples: Samples, valid: Valid, full_cov: bool
) -> Summaries:
    """Summarizes a tile of draws, [T, N, ...]. It merges with those of the other tiles."""
    stacked = jax.vmap(lambda outputs: call_reduce(likelihood, outputs))(samples)
    reducers, structure = jax.tree.flatten(stacked, _is_reducer)
    return Summaries([reducer._summary(valid, full_cov) for reducer in reducers], structure)


def prediction_of(likelihood: Likelihood[ResultT], summary: Summaries, num_draws: int) -> ResultT:
    """The prediction, from the summary of all draws."""
    return call_finish(likelihood, summary.map(lambda part: _result_of(part, num_draws)))


def needs_all_draws(likelihood: Likelihood[Any], outputs: Shapes) -> bool:
    """Whether `summary_of` must get all draws of its rows at once, for outputs like these."""
    reducers = jax.tree.leaves(jax.eval_shape(call_reduce, likelihood, outputs), _is_reducer)
    return any(isinstance(reducer, AllDraws) for reducer in reducers)


def call_reduce(likelihood: Likelihood[Any], outputs: Outputs) -> PyTree:
    """`likelihood.reduce(outputs)`. A user's is checked, and sees each row by itself."""
    if not is_custom(type(likelihood)):
        return likelihood.reduce(outputs)
    name = f"{type(likelihood).__name__}.reduce"

    def checked(rows: Outputs) -> PyTree:
        reducers = likelihood.reduce(rows)
        leaves = jax.tree.leaves(reducers, _is_reducer)
        if not leaves or not all(map(_is_reducer, leaves)):
            raise TypeError(
                f"{name} must return a reducer or a pytree of them, but returned {reducers!r}. "
                "Wrap each array in mcbn.Mean, MeanAndVariance, LogMeanExp or AllDraws."
            )
        if not all(isinstance(reducer.values, jax.Array) for reducer in leaves):
            raise TypeError(
                f"{name} must give each reducer one JAX array, but returned {reducers!r}. Use a "
                "reducer for each array, and leave constants to finish."
            )
        return reducers

    outputs = likelihood._read(outputs)
    if not all(leaf.ndim for leaf in jax.tree.leaves(outputs)):
        raise ValueError(
            f"{name} needs samples of shape [T, N, ...], but they have no row axis. For one row "
            "pass samples[:, None]."
        )
    return _row_by_row(checked, outputs, name)


def call_finish(likelihood: Likelihood[ResultT], reduced: PyTree) -> ResultT:
    """`likelihood.finish(reduced)`. A user's is checked, and sees each row by itself."""
    if not is_custom(type(likelihood)):
        return likelihood.finish(reduced)

    def expanded(rows: PyTree) -> PyTree:
        """A prediction may hold a variance that only broadcasts, and so has no row axis."""
        return jax.tree.map(
            lambda node: node._expanded() if isinstance(node, Prediction) else node,
            likelihood.finish(rows),
            is_leaf=lambda node: isinstance(node, Prediction),
        )

    return _row_by_row(expanded, reduced, f"{type(likelihood).__name__}.finish")


def _row_by_row(function: Callable[[PyTree], PyTree], rows: PyTree, name: str) -> PyTree:
    """`function(rows)`, from calls on one row each. It must keep the row axis."""

    def checked(some: PyTree) -> PyTree:
        result = function(some)
        _check_rows(result, length(some), name)
        return result

    def on_one(row: PyTree) -> PyTree:
        return take_rows(checked(jax.tree.map(lambda leaf: leaf[None], row)), 0)

    jax.eval_shape(checked, abstract_rows(rows, 2))  # Any axis of one element passes for one row.
    return jax.vmap(on_one)(rows)


def _check_rows(result: PyTree, num_rows: int, name: str) -> None:
    for leaf in jax.tree.leaves(result) or [None]:
        if not hasattr(leaf, "shape"):
            raise TypeError(
                f"{name} must return arrays, but returned a {type(leaf).__name__}. Put arrays "
                "of shape [N, ...] in a prediction, a dict, a named tuple or another pytree."
            )
        if leaf.shape[:1] != (num_rows,):
            raise ValueError(
                f"{name} must keep a leading row axis, but for {num_rows} row(s) it returned an "
                f"array of shape {leaf.shape}. Axis 0 is the rows, not the draws: do not reduce "
                "or squeeze it, and pass what differs by row through the model."
            )

"""From samples to a prediction, through a likelihood's `reduce` and `finish`.

A user's methods are mapped over the draws and over the rows. Whatever they compute, it then cannot
depend on the tiles, the padding or the devices.
"""

from collections.abc import Callable
from typing import Any

import jax

from mcbn_jax._base.pytrees import abstract_rows, length, take_rows
from mcbn_jax._base.types import Outputs, PyTree, Samples, Shapes
from mcbn_jax._math.moments import Summaries, Valid
from mcbn_jax.likelihoods._protocol import Likelihood, ResultT, is_custom
from mcbn_jax.likelihoods._reducers import AllDraws, is_reducer, result_of
from mcbn_jax.predictions import Prediction


def summary_of(
    likelihood: Likelihood[Any], samples: Samples, valid: Valid, full_cov: bool
) -> Summaries:
    """Summarizes a tile of draws, [T, N, ...]. It merges with those of the other tiles."""
    stacked = jax.vmap(lambda outputs: call_reduce(likelihood, outputs))(samples)
    reducers, structure = jax.tree.flatten(stacked, is_reducer)
    return Summaries([reducer._summary(valid, full_cov) for reducer in reducers], structure)


def prediction_of(likelihood: Likelihood[ResultT], summary: Summaries, num_draws: int) -> ResultT:
    """The prediction, from the summary of all draws."""
    return call_finish(likelihood, summary.map(lambda part: result_of(part, num_draws)))


def needs_all_draws(likelihood: Likelihood[Any], outputs: Shapes) -> bool:
    """Whether `summary_of` must get all draws of its rows at once, for outputs like these."""
    reducers = jax.tree.leaves(jax.eval_shape(call_reduce, likelihood, outputs), is_reducer)
    return any(isinstance(reducer, AllDraws) for reducer in reducers)


def call_reduce(likelihood: Likelihood[Any], outputs: Outputs) -> PyTree:
    """`likelihood.reduce(outputs)`. A user's is checked, and sees each row by itself."""
    if not is_custom(type(likelihood)):
        return likelihood.reduce(outputs)
    name = f"{type(likelihood).__name__}.reduce"

    def checked(rows: Outputs) -> PyTree:
        reducers = likelihood.reduce(rows)
        leaves = jax.tree.leaves(reducers, is_reducer)
        if not leaves or not all(map(is_reducer, leaves)):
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

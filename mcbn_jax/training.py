"""A small optax loop for the paper's objective. MCBN itself never needs it.

It needs the `train` extra.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from tqdm.auto import trange

from mcbn_jax._base.pytrees import is_concrete, length, take_rows
from mcbn_jax._base.types import (
    AnyArray,
    ArrayLike,
    Inputs,
    Outputs,
    Params,
    PyTree,
    Scalar,
    Shapes,
)
from mcbn_jax._checks.errors import require
from mcbn_jax._checks.limits import MAX_INDEX
from mcbn_jax._checks.settings import as_count, as_key, as_positive
from mcbn_jax._data.reader import ArgumentNames, Reader, Reply
from mcbn_jax._data.rows import as_rows
from mcbn_jax._data.targets import read_labels, read_values
from mcbn_jax._math.densities import normal_log_density, pick

__all__ = ["fit"]

optax = require("optax", "train")

_LOSSES: dict[str, Callable[[Outputs, Array], Array]] = {
    "squared_error": lambda outputs, y: 0.5 * (outputs - y) ** 2,
    "gaussian_nll": lambda outputs, y: -normal_log_density(y - outputs[0], outputs[1]),
    "cross_entropy": lambda outputs, y: -pick(jax.nn.log_softmax(outputs), y),
}


class _Model(Protocol):
    """As much of a linen module as training needs."""

    @property
    def init(self) -> Callable[..., Params]: ...
    @property
    def apply(self) -> Callable[..., Outputs]: ...


class _State(NamedTuple):
    variables: Params
    adam: PyTree


class _Job(NamedTuple):
    """What stays the same throughout training. All of it is traced."""

    key: PRNGKeyArray
    x: Inputs
    y: Array
    l2: AnyArray
    learning_rate: AnyArray
    num_epochs: int


def fit(
    key: PRNGKeyArray,
    model: _Model,
    x: Inputs,
    y: ArrayLike | None,
    *,
    batch_size: int,
    num_epochs: int,
    loss: str = "squared_error",
    l2: ArrayLike = 0.0,
    learning_rate: ArrayLike = 3e-3,
    progress: bool = True,
) -> tuple[Params, Float[Array, " num_epochs"]]:
    """Trains a linen model on `E_rows[loss] + l2 * Σ ||W||²`, with cosine-decayed Adam.

    Whole epochs are compiled, and each drops the rows that do not fill a batch. The key, the data,
    `l2` and `learning_rate` are traced, so `jax.vmap` trains many seeds or grid points at once.

    Args:
        key: For the initial weights, the order of the rows and any dropout.
        model: A module called as `model(x, train=...)`, such as those in `models`.
        x: Inputs, with a leading row axis.
        y: Targets or labels, or None if `x` is a loader of `(inputs, targets)`.
        batch_size: Rows to a step. Give MCBN the same.
        num_epochs: Passes over the data.
        loss: `"squared_error"` (half of it), `"cross_entropy"`, or `"gaussian_nll"` for a model
            that returns `(mean, variance)`.
        l2: The λ of `prior.from_l2`. It covers the weights that have two axes or more.
        learning_rate: The first step size.
        progress: Whether to show a progress bar.

    Returns:
        The variables, and each epoch's mean objective.

    Examples:
        >>> key, model = jax.random.key(0), mcbn.models.MLP()
        >>> params, losses = mcbn.training.fit(
        ...     key, model, x_train, x_train[:, 0], batch_size=32, num_epochs=20, progress=False
        ... )
        >>> bool(losses[-1] < losses[0])
        True
    """
    if loss not in _LOSSES:
        raise ValueError(f"loss must be one of {list(_LOSSES)}, but got {loss!r}.")
    data = Reader(ask=lambda rows: Reply.TAKES).labelled(x, y, None, ArgumentNames())
    x, num_rows = as_rows(data.x, "x")
    batch_size = as_count(batch_size, "batch_size", 2)
    if batch_size > num_rows:
        raise ValueError(f"batch_size is {batch_size}, but x has only {num_rows} rows. Lower it.")
    num_epochs = as_count(num_epochs, "num_epochs", maximum=MAX_INDEX // (num_rows // batch_size))
    l2 = as_positive(l2, "l2", zero=True)
    learning_rate = as_positive(learning_rate, "learning_rate")
    x = jax.tree.map(jnp.asarray, x)
    init_key, key = jax.random.split(as_key(key))
    state = _initial_state(model, init_key, x)
    outputs = jax.eval_shape(functools.partial(model.apply, train=False), state.variables, x)
    job = _Job(key, x, _targets(outputs, data.y, loss), l2, learning_rate, num_epochs)

    stride = _epochs_per_call(num_rows // batch_size)
    losses = []
    with trange(num_epochs, desc="training", unit="epoch", disable=not progress) as bar:
        for first in range(0, num_epochs, stride):
            count = min(stride, num_epochs - first)
            state, part = _epochs(model, loss, batch_size, job, state, first, count)
            losses.append(part)
            if progress and is_concrete(part):
                bar.set_postfix(loss=f"{np.asarray(part)[count - 1]:.4f}", refresh=False)
            bar.update(count)
    history = jnp.concatenate(losses)[:num_epochs]
    if is_concrete(history) and not jnp.isfinite(history[-1]):
        raise ValueError("The loss is not finite. Look for NaN in x, or lower learning_rate.")
    return state.variables, history


def _epochs_per_call(steps: int) -> int:
    """How many epochs make about 500 steps, so that the overhead of a call does not show."""
    return max(1, 500 // steps)


def _targets(outputs: Shapes, y: ArrayLike, loss: str) -> Array:
    if isinstance(outputs, tuple) != (loss == "gaussian_nll"):
        raise ValueError(
            f"loss={loss!r} does not suit the model's outputs. 'gaussian_nll' is the one for "
            "(mean, variance), and for nothing else."
        )
    shape = jax.tree.leaves(outputs)[0].shape
    if loss == "cross_entropy":
        labels = read_labels(y, shape[:-1], shape[-1], maskable=False)
        return labels.as_labels(shape[:-1], shape[-1]).values
    return read_values(y, shape, maskable=False).as_values(shape).values


@functools.partial(jax.jit, static_argnums=0)
def _initial_state(model: _Model, key: PRNGKeyArray, x: Inputs) -> _State:
    variables = model.init(key, take_rows(x, slice(2)), train=False)
    return _State(variables, optax.scale_by_adam().init(variables["params"]))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _epochs(
    model: _Model, loss: str, batch_size: int, job: _Job, state: _State, first: int, count: int
) -> tuple[_State, Array]:
    """Runs `count` epochs from epoch `first`. Their losses come in an array of a fixed length."""
    num_rows = length(job.x)
    steps = num_rows // batch_size

    def objective(
        weights: PyTree, variables: Params, rows: Array, key: PRNGKeyArray
    ) -> tuple[Scalar, PyTree]:
        outputs, updated = model.apply(
            {**variables, "params": weights},
            take_rows(job.x, rows),
            train=True,
            mutable="batch_stats",
            rngs={"dropout": key},
        )
        penalty = sum((w**2).sum() for w in jax.tree.leaves(weights) if w.ndim > 1)
        return _LOSSES[loss](outputs, job.y[rows]).sum() / batch_size + job.l2 * penalty, updated

    def step(state: _State, batch: tuple[Array, PRNGKeyArray]) -> tuple[_State, Scalar]:
        variables, adam = state
        weights = variables["params"]
        differentiated = jax.value_and_grad(objective, has_aux=True)
        (value, updated), grads = differentiated(weights, variables, *batch)
        angle = jnp.pi * adam.count / (steps * job.num_epochs)
        rate = job.learning_rate * (1 + jnp.cos(angle)) / 2
        updates, adam = optax.scale_by_adam().update(grads, adam)
        weights = optax.apply_updates(weights, jax.tree.map(lambda u: -rate * u, updates))
        stepped = _State({**variables, **updated, "params": weights}, adam)
        # Flax widens its running statistics to 64-bit inputs, but a loop's state keeps its types.
        return jax.tree.map(lambda new, old: new.astype(old.dtype), stepped, state), value

    def epoch(i: Array, carry: tuple[_State, Array]) -> tuple[_State, Array]:
        state, losses = carry
        keys = jax.random.split(jax.random.fold_in(job.key, first + i), steps + 1)
        rows = jax.random.permutation(keys[0], num_rows)[: steps * batch_size]
        state, values = jax.lax.scan(step, state, (rows.reshape(steps, -1), keys[1:]))
        return state, losses.at[i].set(values.mean())

    return jax.lax.fori_loop(0, count, epoch, (state, jnp.zeros(_epochs_per_call(steps))))

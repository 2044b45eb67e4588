"""A function with one step of each kind, so that a stage can be told by its steps' names."""

import jax
import jax.numpy as jnp

from mcbn_jax._engine.staging import flatten
from tests.helpers import normal

WEIGHTS, STATS, X = normal(3), normal(3, seed=1), normal(2, 3, seed=2)


def function(stats, x):
    weights = jnp.exp(WEIGHTS)  # Once.
    scale = jax.jit(jnp.sin)(stats)  # For each draw.
    rows = jax.checkpoint(jnp.tanh)(x + weights[None])  # For each row.
    jnp.cosh(rows)  # Never used.
    return {"y": rows * scale[None]}


def program_of(function):
    """Under a trace, as in the kernel, so that steps on the weights alone are recorded too."""
    programs = []
    jax.eval_shape(lambda: programs.append(flatten(function, STATS, X)))
    return programs[0]


def names(steps):
    return [step.name for step in steps if step.name != "broadcast_in_dim"]

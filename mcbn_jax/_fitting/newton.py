"""A bounded Newton search over a few log-scale parameters, usable under `jit`, `vmap` and `grad`.

A variance that tends to 0 flattens the loss below float32's resolution long before its gradient
loses accuracy. General optimizers stop there; this one follows the gradient to the bound.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Point: TypeAlias = Float[Array, " P"]

_MAX_STEPS = 80
_MAX_MOVE = 2.0
_CONVERGED = 1e-4


def _newton_step(gradient: Point, hessian: Float[Array, "P P"], free: Array) -> Point:
    """A descent direction: the Hessian is equilibrated and its eigenvalues made positive."""
    gradient = jnp.where(free, gradient, 0)
    fixed_gradient = jax.lax.stop_gradient(gradient)
    size = jnp.sqrt(jnp.maximum(jnp.abs(jnp.diag(hessian)), jnp.abs(fixed_gradient)) + 1e-30)
    both = free[:, None] & free[None]
    scaled = jnp.where(both, hessian / size[:, None] / size[None], jnp.eye(len(free)))
    values, vectors = jnp.linalg.eigh(scaled)
    along = (vectors * (gradient / size)[:, None]).sum(0) / jnp.maximum(jnp.abs(values), 1e-4)
    return jnp.where(free, -(vectors * along[None]).sum(1) / size, 0)


def minimize(
    loss: Callable[[Point, Any], Array],
    data: Any,
    starts: Float[Array, "K P"],
    lower: Point,
    upper: Point,
) -> Point:
    """Descends from the best of `starts`. The result is differentiable in `data`."""
    fixed, starts, lower, upper = jax.lax.stop_gradient((data, starts, lower, upper))

    def value(point: Point) -> Array:
        return loss(point, fixed)

    def derivatives(point: Point) -> tuple[Array, Point, Array]:
        def gradient(point: Point) -> tuple[Point, tuple[Array, Point]]:
            level, slope = jax.value_and_grad(value)(point)
            return slope, (level, slope)

        hessian, (level, slope) = jax.jacfwd(gradient, has_aux=True)(point)
        return level, slope, hessian

    def improve(state: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
        point, _, count = state
        level, slope, hessian = derivatives(point)
        free = ~(((point <= lower) & (slope >= 0)) | ((point >= upper) & (slope <= 0)))
        step = _newton_step(slope, hessian, free)
        step /= jnp.maximum(1, jnp.abs(step).max() / _MAX_MOVE)
        allowed = level + 1e-6 * (1 + jnp.abs(level))

        def is_too_long(step: Point) -> Array:
            is_better = value(jnp.clip(point + step, lower, upper)) <= allowed
            return ~is_better & (jnp.abs(step).max() > _CONVERGED)

        step = jax.lax.while_loop(is_too_long, lambda step: step / 4, step)
        moved = jnp.clip(point + step, lower, upper)
        return moved, jnp.abs(moved - point).max(), count + 1

    starts = jnp.clip(starts, lower[None], upper[None])
    start = starts[jnp.nanargmin(jax.lax.map(value, starts))]
    point, _, _ = jax.lax.while_loop(
        lambda state: (state[1] > _CONVERGED) & (state[2] < _MAX_STEPS),
        improve,
        (start, jnp.ones_like(start[0]), jnp.array(0)),
    )
    # A step of zero length, whose derivative is that of the implicit function theorem.
    slope = jax.grad(loss)(point, data)
    step = _newton_step(slope, derivatives(point)[2], (point > lower) & (point < upper))
    return point + (step - jax.lax.stop_gradient(step))

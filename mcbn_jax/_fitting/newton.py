"""A bounded Newton search over a few log-scale parameters, usable under `jit`, `vmap` and `grad`.

A variance that tends to 0 flattens the loss below float32's resolution long before its gradient
loses accuracy. General optimizers stop there; this one follows the gradient to the bound.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mcbn_jax._base.types import PyTree, Scalar

Point: TypeAlias = Float[Array, " P"]
Loss: TypeAlias = Callable[[Point, PyTree], Scalar]

_MAX_STEPS = 80
_MAX_MOVE = 2.0  # The longest step, in any one parameter.
_CONVERGED = 1e-4  # The search ends with a step shorter than this.
_LEAST_CURVATURE = 1e-4  # Of the scaled Hessian, so that a flat direction has a finite step.
_TINY = 1e-30  # Keeps the scale of a parameter without any effect above 0.
_ROUNDING = 1e-6  # A step may raise the loss by this share, which is float32's noise.
_BACKTRACK = 4  # A step that raises it more is shortened by this factor.


class _Derivatives(NamedTuple):
    value: Scalar
    gradient: Point
    hessian: Float[Array, "P P"]


class _Search(NamedTuple):
    point: Point
    last_move: Scalar
    num_steps: Int[Array, ""]


def _newton_step(gradient: Point, hessian: Float[Array, "P P"], free: Array) -> Point:
    """Newton's step in the `free` parameters, made to descend even where the loss is not convex.

    With a diagonal D, and `D⁻¹ H D⁻¹ = V Λ Vᵀ`, it is `-D⁻¹ V |Λ|⁻¹ Vᵀ D⁻¹ g`. D brings parameters
    whose curvatures differ by many orders to one scale.
    """
    gradient = jnp.where(free, gradient, 0)
    # Where a curvature passes through 0, the slope still tells the parameter's scale.
    magnitude = jnp.maximum(jnp.abs(jnp.diag(hessian)), jnp.abs(jax.lax.stop_gradient(gradient)))
    scale = jnp.sqrt(magnitude + _TINY)
    both_free = free[:, None] & free[None]
    scaled = jnp.where(both_free, hessian / scale[:, None] / scale[None], jnp.eye(len(free)))
    curvatures, directions = jnp.linalg.eigh(scaled)
    # These products are written as sums, which have full precision on every platform.
    slopes = (directions * (gradient / scale)[:, None]).sum(0)
    distances = slopes / jnp.maximum(jnp.abs(curvatures), _LEAST_CURVATURE)
    return jnp.where(free, -(directions * distances[None]).sum(1) / scale, 0)


def _derivatives(loss: Loss, point: Point, data: PyTree) -> _Derivatives:
    def gradient(point: Point) -> tuple[Point, tuple[Scalar, Point]]:
        level, slope = jax.value_and_grad(loss)(point, data)
        return slope, (level, slope)

    hessian, (level, slope) = jax.jacfwd(gradient, has_aux=True)(point)
    return _Derivatives(level, slope, hessian)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def minimize(
    loss: Loss, data: PyTree, starts: Float[Array, "K P"], lower: Point, upper: Point
) -> Point:
    """Descends from the best of `starts`. The result is differentiable in `data`."""

    def value(point: Point) -> Scalar:
        return loss(point, data)

    def improve(search: _Search) -> _Search:
        point = search.point
        level, slope, hessian = _derivatives(loss, point, data)
        pressed = ((point <= lower) & (slope >= 0)) | ((point >= upper) & (slope <= 0))
        step = _newton_step(slope, hessian, free=~pressed)
        step /= jnp.maximum(1, jnp.abs(step).max() / _MAX_MOVE)
        allowed = level + _ROUNDING * (1 + jnp.abs(level))

        def is_too_long(step: Point) -> Array:
            is_better = value(jnp.clip(point + step, lower, upper)) <= allowed
            return ~is_better & (jnp.abs(step).max() > _CONVERGED)

        step = jax.lax.while_loop(is_too_long, lambda step: step / _BACKTRACK, step)
        moved = jnp.clip(point + step, lower, upper)
        return _Search(moved, jnp.abs(moved - point).max(), search.num_steps + 1)

    def goes_on(search: _Search) -> Array:
        return (search.last_move > _CONVERGED) & (search.num_steps < _MAX_STEPS)

    starts = jnp.clip(starts, lower[None], upper[None])
    start = starts[jnp.nanargmin(jax.lax.map(value, starts))]
    search = _Search(start, last_move=jnp.ones_like(start[0]), num_steps=jnp.array(0))
    return jax.lax.while_loop(goes_on, improve, search).point


@minimize.defjvp
def _minimize_jvp(
    loss: Loss, primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]
) -> tuple[Point, Point]:
    """By the implicit function theorem, the minimum moves with `data` as a Newton step from it."""
    data, _, lower, upper = primals
    fixed, *others = jax.lax.stop_gradient(primals)
    point = minimize(loss, fixed, *others)
    hessian = _derivatives(loss, point, fixed).hessian
    free = (point > lower) & (point < upper)

    def step(data: PyTree) -> Point:
        return _newton_step(jax.grad(loss)(point, data), hessian, free)

    at_the_minimum, movement = jax.jvp(step, (data,), (tangents[0],))
    # The difference is 0, and gives the point its own derivative under a further `grad`.
    return point + (at_the_minimum - jax.lax.stop_gradient(at_the_minimum)), movement

"""Reductions, running sums and sorting."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, DTypeLike

from mcbn_jax.adapters._torch.operators.registry import Ints, implements


def _axes(dim: int | Ints | None) -> tuple[int, ...] | None:
    """The axes as JAX takes them. To PyTorch, an empty list means all."""
    return (dim,) if isinstance(dim, int) else tuple(dim or ()) or None


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(
        x: Array,
        dim: int | Ints | None = None,
        keepdim: bool = False,
        dtype: DTypeLike | None = None,
    ) -> Array:
        return function(x, axis=_axes(dim), keepdims=keepdim)

    return reduce


implements("sum.dim_IntList", promotes=True)(_reduction(jnp.sum))
implements("mean", "mean.dim", promotes=True)(_reduction(jnp.mean))
implements("prod", "prod.dim_int", promotes=True)(_reduction(jnp.prod))
implements("amax", "max")(_reduction(jnp.max))
implements("amin", "min")(_reduction(jnp.min))
implements("any", "any.dim", "any.dims")(_reduction(jnp.any))


@implements("var.correction", promotes=True)
def variance(
    x: Array, dim: Ints | None = None, correction: float | None = None, keepdim: bool = False
) -> Array:
    correction = 1 if correction is None else correction
    return jnp.var(x, _axes(dim), correction=correction, keepdims=keepdim)


@implements("var_mean.correction", promotes=True)
def variance_and_mean(
    x: Array, dim: Ints | None = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Array, Array]:
    return variance(x, dim, correction, keepdim), jnp.mean(x, _axes(dim), keepdims=keepdim)


@implements("linalg_vector_norm", promotes=True)
def norm(
    x: Array,
    ord: int = 2,
    dim: Ints | None = None,
    keepdim: bool = False,
    dtype: DTypeLike | None = None,
) -> Array:
    """`ord` may be a float too, which JAX takes although its annotation does not."""
    axes = _axes(dim)
    # A vector of zeros is kept from the root, so that its gradient is 0 as in PyTorch, and not NaN.
    is_zero = jnp.all(x == 0, axes, keepdims=True)
    norms = jnp.linalg.vector_norm(jnp.where(is_zero, 1, x), axis=axes, keepdims=True, ord=ord)
    norms = jnp.where(is_zero, 0, norms)
    return norms if keepdim else jnp.squeeze(norms, axes)


@implements("argmax")
def argmax(x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    return jnp.argmax(x, dim, keepdims=keepdim)


@implements("argmin")
def argmin(x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    return jnp.argmin(x, dim, keepdims=keepdim)


@implements("max.dim")
def max_and_index(x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    return jnp.max(x, dim, keepdims=keepdim), argmax(x, dim, keepdim)


@implements("min.dim")
def min_and_index(x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    return jnp.min(x, dim, keepdims=keepdim), argmin(x, dim, keepdim)


@implements("cumsum", promotes=True)
def cumsum(x: Array, dim: int, dtype: DTypeLike | None = None) -> Array:
    return jnp.cumsum(x, dim)


@implements("sort", "sort.stable")
def sort(
    x: Array, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Array, Array]:
    order = jnp.argsort(x, dim, descending=descending)
    return jnp.take_along_axis(x, order, dim), order


@implements("topk")
def top_k(
    x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Array, Array]:
    order = jnp.take(jnp.argsort(x, dim, descending=largest), jnp.arange(k), dim)
    return jnp.take_along_axis(x, order, dim), order

"""Reductions, running sums and sorting."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, DTypeLike

from mcbn_jax.adapters._torch.operators.registry import Ints, along, implements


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


@implements("cumprod", promotes=True)
def cumprod(x: Array, dim: int, dtype: DTypeLike | None = None) -> Array:
    return jnp.cumprod(x, dim)


@implements("logcumsumexp", promotes=True)
def logcumsumexp(x: Array, dim: int) -> Array:
    return jax.lax.cumlogsumexp(x, dim % x.ndim)


def running_extreme(function: Callable[..., Array], x: Array, dim: int) -> tuple[Array, Array]:
    """The extreme so far, and its index. Of equal entries the latest wins, and NaN beats all."""
    axis = dim % x.ndim
    is_record = (x == function(x, axis)) | jnp.isnan(x)
    positions = along(jnp.arange(x.shape[axis]), axis, x.ndim)
    index = jax.lax.cummax(jnp.where(is_record, positions, 0), axis)
    return jnp.take_along_axis(x, index, axis), index


implements("cummax")(functools.partial(running_extreme, jax.lax.cummax))
implements("cummin")(functools.partial(running_extreme, jax.lax.cummin))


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


def _ranked(x: Array, rank: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    """The entry that `rank` others come before, and its index. NaN comes last."""
    index = jnp.take_along_axis(jnp.argsort(x, dim), rank, dim)
    value = jnp.take_along_axis(x, index, dim)
    return (value, index) if keepdim else (value.squeeze(dim), index.squeeze(dim))


@implements("kthvalue")
def kth_value(x: Array, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Array, Array]:
    return _ranked(x, jnp.full((1,) * x.ndim, k - 1), dim, keepdim)


@implements("median.dim")
def median(x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    """The lower of two middle entries, or the first NaN."""
    length, count = x.shape[dim], jnp.sum(~jnp.isnan(x), dim, keepdims=True)
    return _ranked(x, jnp.where(count < length, count, (length - 1) // 2), dim, keepdim)


@implements("nanmedian.dim")
def median_of_numbers(x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    count = jnp.sum(~jnp.isnan(x), dim, keepdims=True)
    return _ranked(x, jnp.maximum(count - 1, 0) // 2, dim, keepdim)


implements("median")(lambda x: median(x.ravel(), 0)[0])
implements("nanmedian")(lambda x: median_of_numbers(x.ravel(), 0)[0])

"""Arithmetic, comparisons and logic."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mcbn_jax.adapters._torch.operators.registry import Number, Operand, implements


def broadcasting(function: Callable[..., Array]) -> Callable[..., Array]:
    """Lets operands of unequal rank broadcast, as they always do in PyTorch."""

    @functools.wraps(function)
    def with_equal_ranks(*operands: Operand | None, **options: Number | str | None) -> Array:
        rank = max(operand.ndim for operand in operands if isinstance(operand, jax.Array))
        ranked = [
            jax.lax.broadcast_to_rank(operand, rank) if isinstance(operand, jax.Array) else operand
            for operand in operands
        ]
        return function(*ranked, **options)

    return with_equal_ranks


_SAME_IN_NUMPY = (
    "abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "exp", "exp2",
    "expm1", "floor", "log", "log10", "log1p", "log2", "reciprocal", "round", "sign", "sin", "sinh",
    "sqrt", "tan", "trunc",
)  # fmt: skip
_ARITHMETIC: dict[str, Callable[..., Array]] = {
    **{name: getattr(jnp, name) for name in _SAME_IN_NUMPY},
    "neg": jnp.negative,
    "rsqrt": jax.lax.rsqrt,
    "erf": jax.lax.erf,
    "erfc": jax.lax.erfc,
    "atan2": jnp.arctan2,
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
    "mul.Tensor mul.Scalar": jnp.multiply,
    "fmod.Tensor fmod.Scalar": jnp.fmod,
    "remainder.Tensor remainder.Scalar": jnp.remainder,
}
_LOGIC: dict[str, Callable[..., Array]] = {
    "eq.Tensor eq.Scalar": jnp.equal,
    "ne.Tensor ne.Scalar": jnp.not_equal,
    "lt.Tensor lt.Scalar": jnp.less,
    "le.Tensor le.Scalar": jnp.less_equal,
    "gt.Tensor gt.Scalar": jnp.greater,
    "ge.Tensor ge.Scalar": jnp.greater_equal,
    "isnan": jnp.isnan,
    "isinf": jnp.isinf,
    "logical_not": jnp.logical_not,
    "logical_and": jnp.logical_and,
    "logical_or": jnp.logical_or,
    "logical_xor": jnp.logical_xor,
    "bitwise_not": jnp.bitwise_not,
    "bitwise_and.Tensor bitwise_and.Scalar": jnp.bitwise_and,
    "bitwise_or.Tensor bitwise_or.Scalar": jnp.bitwise_or,
    "bitwise_xor.Tensor bitwise_xor.Scalar": jnp.bitwise_xor,
    "where.self": jnp.where,
}
for _names, _function in _ARITHMETIC.items():
    implements(*_names.split(), promotes=True)(broadcasting(_function))
for _names, _function in _LOGIC.items():
    implements(*_names.split())(broadcasting(_function))


@implements("add.Tensor", "add.Scalar", promotes=True)
@broadcasting
def add(x: Operand, other: Operand, alpha: Number = 1) -> Array:
    return jnp.add(x, other if alpha == 1 else alpha * other)


@implements("sub.Tensor", "sub.Scalar", promotes=True)
@broadcasting
def subtract(x: Operand, other: Operand, alpha: Number = 1) -> Array:
    return jnp.subtract(x, other if alpha == 1 else alpha * other)


@implements("div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode", promotes=True)
@broadcasting
def divide(x: Operand, other: Operand, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return jnp.true_divide(x, other)
    if rounding_mode == "floor":
        return jnp.floor_divide(x, other)
    if jnp.issubdtype(jnp.result_type(x, other), jnp.floating):
        return jnp.trunc(jnp.true_divide(x, other))
    return jnp.floor_divide(x - jnp.fmod(x, other), other)


@implements("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar", promotes=True)
@broadcasting
def power(x: Operand, exponent: Operand) -> Array:
    if isinstance(exponent, float) and exponent.is_integer():
        exponent = int(exponent)  # JAX then multiplies, which is faster.
    return jnp.power(x, exponent)


@implements("clamp", "clamp.Tensor", promotes=True)
@broadcasting
def clamp(x: Array, min: Operand | None = None, max: Operand | None = None) -> Array:
    return jnp.clip(x, min, max)

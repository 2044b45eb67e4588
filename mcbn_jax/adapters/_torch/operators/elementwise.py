"""Arithmetic, comparisons, logic and activations, and Python's arithmetic on sizes."""

import functools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mcbn_jax.adapters._torch.operators.registry import NotCovered, Number, Operand, implements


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


def compare(function: Callable[..., Array], x: Operand, other: Operand) -> Array:
    """An array of no axes takes the dtype of one with axes, if both are floats or both integers."""
    if (
        isinstance(x, jax.Array)
        and isinstance(other, jax.Array)
        and bool(x.ndim) != bool(other.ndim)
    ):
        for kind in (jnp.floating, jnp.integer):
            if jnp.issubdtype(x.dtype, kind) and jnp.issubdtype(other.dtype, kind):
                dtype = x.dtype if x.ndim else other.dtype
                x, other = x.astype(dtype), other.astype(dtype)
    return broadcasting(function)(x, other)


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
    "__lshift__.Tensor __lshift__.Scalar": lambda x, bits: x * jnp.power(2, jnp.minimum(bits, 32)),
    "fmod.Tensor fmod.Scalar": jnp.fmod,
    "remainder.Tensor remainder.Scalar": jnp.remainder,
}
_COMPARISONS: dict[str, Callable[..., Array]] = {
    "eq.Tensor eq.Scalar": jnp.equal,
    "ne.Tensor ne.Scalar": jnp.not_equal,
    "lt.Tensor lt.Scalar": jnp.less,
    "le.Tensor le.Scalar": jnp.less_equal,
    "gt.Tensor gt.Scalar": jnp.greater,
    "ge.Tensor ge.Scalar": jnp.greater_equal,
}
_LOGIC: dict[str, Callable[..., Array]] = {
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
    "__rshift__.Tensor __rshift__.Scalar": jnp.right_shift,
    "where.self": jnp.where,
}
for _names, _function in _ARITHMETIC.items():
    implements(*_names.split(), promotes=True)(broadcasting(_function))
for _names, _function in _COMPARISONS.items():
    implements(*_names.split())(functools.partial(compare, _function))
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


implements("relu")(jax.nn.relu)
implements("tanh", promotes=True)(jnp.tanh)
implements("sigmoid", promotes=True)(jax.nn.sigmoid)
implements("silu", promotes=True)(jax.nn.silu)
implements("mish", promotes=True)(jax.nn.mish)
implements("log_sigmoid", promotes=True)(jax.nn.log_sigmoid)
implements("hardsigmoid", promotes=True)(jax.nn.hard_sigmoid)
implements("hardswish", promotes=True)(jax.nn.hard_swish)


@implements("hardtanh")
def hardtanh(x: Array, min_val: float = -1, max_val: float = 1) -> Array:
    return jnp.clip(x, min_val, max_val)


@implements("leaky_relu", promotes=True)
def leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    return jax.nn.leaky_relu(x, negative_slope)


@implements("rrelu_with_noise_functional", promotes=True)
def randomized_leaky_relu(
    x: Array, noise: Array, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> tuple[Array, Array]:
    if training:
        raise NotCovered("training=True, which is random")
    return jax.nn.leaky_relu(x, (lower + upper) / 2), noise


@implements("elu", promotes=True)
def elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    negative_part = jnp.where(x > 0, 0, x)  # Or the unused branch overflows, and its gradient too.
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(input_scale * negative_part))


@implements("gelu", promotes=True)
def gelu(x: Array, approximate: str = "none") -> Array:
    return jax.nn.gelu(x, approximate=approximate == "tanh")


@implements("softplus", promotes=True)
def softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    return jnp.where(beta * x > threshold, x, jax.nn.softplus(beta * x) / beta)


@implements("_softmax", promotes=True)
def softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    return jax.nn.softmax(x, dim)


@implements("_log_softmax", promotes=True)
def log_softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    return jax.nn.log_softmax(x, dim)


for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "neg", "pow", "getitem"):
    implements(f"python.{_name}")(getattr(operator, _name))
for _name in ("ceil", "floor", "trunc"):
    implements(f"python.{_name}")(getattr(math, _name))
implements("python.sym_float")(float)
implements("python.sym_max")(max)
implements("python.sym_min")(min)


@implements("sym_size.int")
def size(x: Array, dim: int) -> int:
    return x.shape[dim]

"""Adds steps to a graph that catch a value which its type cannot hold here, but can in PyTorch.

That befalls an input that is cast to the example's dtype, and whole numbers that JAX computes in 32
bits. A concrete value is refused. A traced one sets a flag, which makes NaN of all outputs and
batch statistics, whatever row it came from: within a graph, no axis is known to be the rows.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import PyTree
from mcbn_jax._checks.errors import ModelError
from mcbn_jax._data.arrays import USE_64_BITS
from mcbn_jax.adapters._torch.graph import BATCH_NORM, Graph, OperatorCall, Ref, describe
from mcbn_jax.adapters._torch.operators.registry import OPERATORS, implements

# The operators whose result can be larger than any operand. The first read an index, too.
_SCATTERS = {"scatter_add", "scatter_reduce", "index_put", "index_reduce"}
_GROWING = _SCATTERS | {
    "add", "sub", "mul", "neg", "abs", "pow", "__lshift__", "sum", "prod", "cumsum", "cumprod",
    "mm", "bmm", "addmm", "linear", "bilinear", "convolution", "avg_pool1d", "avg_pool2d",
    "avg_pool3d",
}  # fmt: skip
_REMAINDERS = {"remainder", "fmod"}
_CAST_ARGUMENT = {"_to_copy": 0, "copy": 1}


def guarded(graph: Graph, input_dtypes: Sequence[np.dtype]) -> Graph:
    """The graph with those steps. It takes inputs of any dtype, and casts them itself."""
    steps: list[OperatorCall] = []
    unused = map(Ref, itertools.count(-1, -1))

    def add(operator: str, *args: PyTree, target: Ref | None = None) -> Ref:
        steps.append(OperatorCall(operator, args, {}, target or next(unused), (), ""))
        return steps[-1].target

    flag: Ref | None = None
    inputs = tuple(next(unused) for _ in graph.inputs)
    for given, cast, dtype in zip(inputs, graph.inputs, input_dtypes, strict=True):
        message = (
            f"An input holds a value that does not fit {dtype}, the dtype of the example. Call "
            "from_torch with an example in the dtype of these rows."
        )
        flag = add("guard.flag", flag, add("guard.is_lost", given, dtype), message)
        add("guard.cast", given, dtype, target=cast)

    is_narrow = jax.dtypes.canonicalize_dtype(np.int64) == np.int32
    doubles = {step.target for step in graph.steps if any(each.is_double for each in step.results)}
    for step in graph.steps:
        if step.operator == BATCH_NORM and step.args.path is not None:
            step = step._replace(args=step.args._replace(x=add("guard.spoil", flag, step.args.x)))
        steps.append(step)
        if not is_narrow:
            continue
        operand = step.args[_CAST_ARGUMENT.get(step.operator, 0)] if step.args else None
        is_integer = [each.dtype for each in step.results] == [np.int32]
        is_integer_cast = is_integer and step.operator in _CAST_ARGUMENT
        family = step.operator.partition(".")[0]
        if (
            (is_integer_cast or family in _REMAINDERS)
            and type(operand) is Ref
            and operand in doubles
        ):
            found = add("guard.lacks_units", operand)
        elif is_integer_cast:
            found = add("guard.needs_64_bits", operand)
        elif is_integer and family in _GROWING:
            found = add("guard.has_wrapped", step.target, step.operator, step.args, step.kwargs)
        else:
            continue
        message = (
            f"A number is too large for 32 bits in {describe(step.operator, step.caller)}. "
            f"Compute with smaller ones, or {USE_64_BITS} before from_torch."
        )
        flag = add("guard.flag", flag, found, message)

    outputs = jax.tree.map(lambda output: add("guard.spoil", flag, output), graph.outputs)
    return graph._replace(inputs=inputs, steps=tuple(steps), outputs=outputs)


implements("guard.cast")(jnp.astype)


@implements("guard.is_lost")
def _is_lost(x: Array, dtype: np.dtype) -> Array | None:
    """Which values a cast would change by more than rounding, or None if it can change none."""
    if np.can_cast(x.dtype, dtype):
        return None
    if jnp.issubdtype(dtype, jnp.inexact):
        if jnp.iscomplexobj(x) and jnp.issubdtype(dtype, jnp.floating):
            return x.imag != 0
        return jnp.isfinite(x) & ~jnp.isfinite(x.astype(dtype))
    cast = x.astype(dtype)
    return (cast.astype(x.dtype) != x) | ((cast < 0) != (x < 0))


@implements("guard.needs_64_bits")
def _needs_64_bits(x: Array) -> Array | None:
    """Beyond 64 bits, as for the logarithm of 0, PyTorch's cast is arbitrary too."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return _is_lost(x, np.dtype(np.int32))
    x = x.astype(jnp.float32)
    return ((x >= 2.0**31) | (x < -(2.0**31))) & (abs(x) < 2.0**63)


@implements("guard.lacks_units")
def _lacks_units(x: Array) -> Array:
    """Where float32 has lost the last digits that a remainder or an index of a float64 reads."""
    return (abs(x) > 2.0**24) & (abs(x) < 2.0**63)


@implements("guard.has_wrapped")
def _has_wrapped(result: Array, operator: str, args: PyTree, kwargs: dict[str, PyTree]) -> Array:
    """Repeats a step in floats. Wrapping moves a result by 2**32 or more, and rounding far less."""

    def as_floats(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x.astype(float) if isinstance(x, jax.Array) else x, tree)

    is_scatter = operator.partition(".")[0] in _SCATTERS
    args = (as_floats(args[0]), *args[1:]) if is_scatter else as_floats(args)
    rough: Array = OPERATORS[operator].function(*args, **kwargs)
    return abs(rough - result.astype(float)) > 2.0**31


@implements("guard.flag")
def _flag(flag: Array | None, found: Array | None, message: str) -> Array | None:
    """Whether a traced value has been lost so far, or None if none can have been."""
    if found is None:
        return flag
    is_found = found.any()
    if not is_concrete(is_found):
        return is_found if flag is None else flag | is_found
    if is_found:
        raise ModelError(message)
    return flag


@implements("guard.spoil")
def _spoil(flag: Array | None, x: Array) -> Array:
    """Integers have no NaN, so they take their type's lowest value, and booleans False."""
    if flag is None:
        return x
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return x * jnp.where(flag, jnp.nan, 1).astype(x.dtype)  # So the gradient is NaN too.
    return jnp.where(flag, False if x.dtype == bool else jnp.iinfo(x.dtype).min, x)

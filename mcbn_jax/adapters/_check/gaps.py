"""Telling a real difference between two outputs from rounding."""

import jax.numpy as jnp
import numpy as np

from mcbn_jax._base.types import AnyArray
from mcbn_jax._engine.staging import Program

# A difference is real if it exceeds this share of the outputs' spread over the rows...
_SHARE_OF_SPREAD = 1e-3
# ...and this many units in the last place of the largest output, in full and in half precision...
_ULPS = 100
_HALF_PRECISION_ULPS = 16
# ...and this many times the change from merely rounding the statistics in another way.
_TIMES_THE_SENSITIVITY = 10
# But one above this share of the largest output always is.
_MOST = 1e-2
_HALF_PRECISION_MOST = 0.1


def on_host(array: AnyArray) -> np.ndarray:
    return np.asarray(array, np.float64)


def finite_part(array: AnyArray) -> np.ndarray:
    """With 0 in the place of infinities, such as masked logits."""
    return np.nan_to_num(on_host(array), nan=0, posinf=0, neginf=0)


def differences(first: AnyArray, second: AnyArray) -> np.ndarray:
    """Elementwise. Equal infinities do not differ, and a NaN differs from everything."""
    first, second = on_host(first), on_host(second)
    with np.errstate(invalid="ignore"):
        gaps = np.where(first == second, 0, np.abs(first - second))
    return np.where(np.isnan(gaps), np.inf, gaps)


def gap(first: AnyArray, second: AnyArray) -> float:
    return float(differences(first, second).max(initial=0))


def largest(array: AnyArray) -> float:
    return float(np.abs(finite_part(array)).max(initial=np.finfo(np.float64).tiny))


def tolerance(output: AnyArray, epsilon: float, sensitivity: float) -> float:
    """The largest gap from `output` that rounding can explain.

    Args:
        output: One array, with a leading row axis.
        epsilon: That of the coarsest float type in the model.
        sensitivity: How much `output` changes when the statistics are rounded in another way.
    """
    is_half = epsilon > np.finfo(np.float32).eps
    spread = finite_part(output).std(0).max(initial=0)
    rounding = (_HALF_PRECISION_ULPS if is_half else _ULPS) * epsilon * largest(output)
    explained = max(_SHARE_OF_SPREAD * spread, rounding, _TIMES_THE_SENSITIVITY * sensitivity)
    return float(min(explained, (_HALF_PRECISION_MOST if is_half else _MOST) * largest(output)))


def coarsest_epsilon(program: Program) -> float:
    """Of the float types that a pass computes in. It is never finer than float32's."""
    equations = [step.equation for step in program.steps]
    equations += [inner for step in program.steps for inner in step.equation.nested()]
    dtypes = {getattr(result.aval, "dtype", None) for each in equations for result in each.outputs}
    floats = [
        dtype for dtype in dtypes if dtype is not None and jnp.issubdtype(dtype, jnp.floating)
    ]
    return max(float(jnp.finfo(dtype).eps) for dtype in [jnp.float32, *floats])

"""Gaps between outputs: those that rounding explains, and those from other rows or precisions."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from mcbn_jax._base.pytrees import length, take_rows
from mcbn_jax._base.types import AnyArray, Inputs, Outputs
from mcbn_jax._base.warn import warn
from mcbn_jax._engine.devices import platform_of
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

_FULL = ("highest", "float32", "F32_F32_F32", "F64_F64_F64")
_FULL_ON_A_CPU = (None, "default", "high", "bfloat16", "tensorfloat32")  # It ignores these.


def on_host(array: AnyArray) -> np.ndarray:
    return np.asarray(array, np.float64)


def finite_part(array: AnyArray) -> np.ndarray:
    """The array with 0 in the place of infinities, such as masked logits."""
    return np.nan_to_num(on_host(array), nan=0, posinf=0, neginf=0)


def differences(first: AnyArray, second: AnyArray) -> np.ndarray:
    """The absolute differences. Equal infinities have none, and a NaN differs from everything."""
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
    """The largest epsilon among float32 and the float types that a pass computes in."""
    equations = [step.equation for step in program.steps]
    equations += [inner for step in program.steps for inner in step.equation.nested()]
    dtypes = {getattr(result.aval, "dtype", None) for each in equations for result in each.outputs}
    floats = [
        dtype for dtype in dtypes if dtype is not None and jnp.issubdtype(dtype, jnp.floating)
    ]
    return max(float(jnp.finfo(dtype).eps) for dtype in [jnp.float32, *floats])


def check_independence(
    apply: Callable[[Inputs], Outputs], batch: Inputs, allowed: list[float]
) -> None:
    """Refuses a model in which a row's outputs depend on the other rows, or on its place.

    `allowed` is the gap that rounding explains, for each output.
    """
    outputs = jax.tree.leaves(apply(batch))
    rows = np.arange(length(batch))

    def outputs_of(chosen: np.ndarray) -> list[AnyArray]:
        return jax.tree.leaves(apply(take_rows(batch, chosen)))

    for kept in _halves(rows):
        found = outputs_of(np.where(kept, rows, rows[kept][0]))
        for before, after in zip(outputs, found, strict=True):
            if np.any(differences(before, after)[kept] > _allowance(before)):
                raise _dependent("the other rows of the batch")

    fewer_or_more = np.array([0, 1]) if len(rows) > 2 else np.array([0, 1, 0])
    for cause, chosen in {"place": np.roll(rows, 1), "number of neighbours": fewer_or_more}.items():
        for before, after, most in zip(outputs, outputs_of(chosen), allowed, strict=True):
            if gap(np.asarray(before)[chosen], after) > most:
                raise _dependent(f"its {cause} in the batch")


def _halves(rows: np.ndarray) -> Iterator[np.ndarray]:
    """Masks such that, of any two rows, one of the masks has the first and not the second."""
    for bit in range(int(rows[-1]).bit_length()):
        has_the_bit = (rows >> bit) % 2 == 1
        yield has_the_bit
        yield ~has_the_bit


def _allowance(output: AnyArray) -> np.ndarray:
    """How far other neighbours may move each element of a row: 1e-4 of its spread, and 4 ulps.

    So little, since a row in the same place of the same program gives the same bits on a CPU. It is
    for each element, so that a large output cannot hide a small one.
    """
    values = finite_part(output)
    return 1e-4 * values.std(0) + 4 * float(np.finfo(np.float32).eps) * np.abs(values).max(0)


def _dependent(cause: str) -> ValueError:
    return ValueError(
        f"A row's output depends on {cause}, so results would change with how a query is split. "
        "If the inference call still uses batch statistics somewhere, make that layer use stored "
        "ones. If the model relates rows on purpose, make each sequence or set one row. For a "
        'packed graph, see "Graphs" in docs/guide/adapters.md.'
    )


def check_precision(outputs_under: Callable[[Inputs], Outputs], batch: Inputs) -> float | None:
    """The error of the precision in use, as a share of the spread between draws. It may warn.

    By default a recent GPU rounds the inputs of a product to TF32, and a TPU to bfloat16. An error
    that is small beside the outputs can still be large beside their spread between draws.

    Args:
        outputs_under: The outputs on `batch`, under the statistics of the rows that it is given.
        batch: The rows. Resamples of them stand in for other training batches.

    Returns:
        The share for the output where it is largest, or None if the precision is the highest.
    """
    setting = jax.default_matmul_precision.value
    if setting in _FULL or (setting in _FULL_ON_A_CPU and platform_of(None) == "cpu"):
        return None
    num_rows = length(batch)
    resamples = np.random.default_rng(0).integers(num_rows, size=(8, num_rows))

    def draw() -> list[np.ndarray]:
        draws = [outputs_under(take_rows(batch, rows)) for rows in resamples]
        return jax.tree.leaves(jax.tree.map(lambda *each: on_host(np.stack(each)), *draws))

    in_use = draw()
    with jax.default_matmul_precision("highest"):
        exact = draw()
    error = max(map(_share_of_spread, in_use, exact))
    if error > 0.05:
        warn(
            f"Matrix products at the precision in use move the outputs by {error:.0%} of their "
            "spread between draws, so the uncertainty is partly rounding. Draw and predict inside "
            '`with jax.default_matmul_precision("highest"):`. If the inputs are far from 0, '
            "training on standardized ones also helps."
        )
    return error


def _share_of_spread(
    in_use: Float[np.ndarray, "T N ..."], exact: Float[np.ndarray, "T N ..."]
) -> float:
    """The RMS error over the RMS spread, for the entry of the last axis where it is largest."""
    is_finite = np.isfinite(exact).all(0)  # A masked logit is not.
    errors = np.where(is_finite, in_use, 0) - np.where(is_finite, exact, 0)
    errors = np.where(np.isnan(errors), np.inf, errors)
    variances = np.where(is_finite, exact, 0).var(0, ddof=1)
    axes = tuple(range(max(1, variances.ndim - 1)))
    squared_error = (errors**2).mean(0).sum(axes)
    variance = variances.sum(axes)
    varies = variance > 0
    return float(np.sqrt(squared_error[varies] / variance[varies]).max(initial=0))

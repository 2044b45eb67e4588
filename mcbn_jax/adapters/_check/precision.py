"""Measuring what an accelerator's quick matrix products do to the draws.

By default a recent GPU rounds the inputs of a product to TF32, and a TPU to bfloat16. An error that
is small beside the outputs can still be large beside their spread between draws, which is what
MCBN reports.
"""

from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Float

from mcbn_jax._base.pytrees import length, take_rows
from mcbn_jax._base.types import Inputs, Outputs
from mcbn_jax._base.warn import warn
from mcbn_jax._engine.devices import platform_of
from mcbn_jax.adapters._check.gaps import on_host

_NUM_DRAWS = 8
_NOTICEABLE_SHARE = 0.05  # Of the spread between draws.
_FULL = ("highest", "float32", "F32_F32_F32", "F64_F64_F64")
_FULL_ON_A_CPU = (None, "default", "high", "bfloat16", "tensorfloat32")  # It ignores these.


def check_precision(outputs_under: Callable[[Inputs], Outputs], batch: Inputs) -> float | None:
    """The error of the precision in use, as a share of the spread between draws. It may warn.

    Args:
        outputs_under: The outputs on `batch`, under the statistics of the rows that it is given.
        batch: The rows. Resamples of them stand in for other training batches.

    Returns:
        The share for the output where it is largest, or None if the precision is the highest.
    """
    if _is_highest():
        return None
    num_rows = length(batch)
    resamples = np.random.default_rng(0).integers(num_rows, size=(_NUM_DRAWS, num_rows))

    def draw() -> list[np.ndarray]:
        draws = [outputs_under(take_rows(batch, rows)) for rows in resamples]
        return jax.tree.leaves(jax.tree.map(lambda *each: on_host(np.stack(each)), *draws))

    in_use = draw()
    with jax.default_matmul_precision("highest"):
        exact = draw()
    error = max(map(_share_of_spread, in_use, exact))
    if error > _NOTICEABLE_SHARE:
        _warn_of_rounding(error)
    return error


def _is_highest() -> bool:
    setting = jax.default_matmul_precision.value
    return setting in _FULL or (setting in _FULL_ON_A_CPU and platform_of(None) == "cpu")


def _share_of_spread(
    in_use: Float[np.ndarray, "T N ..."], exact: Float[np.ndarray, "T N ..."]
) -> float:
    """A ratio of root mean squares for each entry of the last axis, and of those the largest."""
    is_finite = np.isfinite(exact).all(0)  # A masked logit is not.
    errors = np.where(is_finite, in_use, 0) - np.where(is_finite, exact, 0)
    errors = np.where(np.isnan(errors), np.inf, errors)
    variances = np.where(is_finite, exact, 0).var(0, ddof=1)
    axes = tuple(range(max(1, variances.ndim - 1)))
    squared_error = (errors**2).mean(0).sum(axes)
    variance = variances.sum(axes)
    varies = variance > 0
    return float(np.sqrt(squared_error[varies] / variance[varies]).max(initial=0))


def _warn_of_rounding(error: float) -> None:
    warn(
        f"Matrix products at the precision in use move the outputs by {error:.0%} of their spread "
        "between draws, so the uncertainty is partly rounding. Draw and predict inside "
        '`with jax.default_matmul_precision("highest"):`. If the inputs are far from 0, '
        "training on standardized ones also helps."
    )

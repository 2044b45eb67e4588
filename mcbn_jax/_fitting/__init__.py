"""The searches behind `tau` and `calibration`."""

import functools
import operator
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from mcbn_jax._base.display import named_tuple
from mcbn_jax._base.pytrees import is_concrete


class FitInfo(NamedTuple):
    """How a fit ended. With several outputs, each has its own entry.

    Attributes:
        at_bound: Whether a fitted value is at an end of its range, or could not be told at all.
        loss: The objective at the fit, in the targets' units. Lower is better.
    """

    at_bound: Bool[Array, "..."]
    loss: Float[Array, "..."]

    def __repr__(self) -> str:
        return named_tuple(self)


def report(likelihood: Any, loss: Array, bounds: dict[str, Array], full_output: bool) -> Any:
    """A fit's result. `bounds` maps what reaching each bound means to whether it was reached."""
    if is_concrete(loss, bounds):
        if not np.isfinite(loss).all():
            raise ValueError(
                "The score is not finite, so nothing can be fitted. Look for NaN or infinite "
                "outputs in samples, or labels of probability 0, and mask them with `where=`."
            )
        reasons = [reason for reason, reached in bounds.items() if np.any(reached)]
        if reasons:
            warnings.warn(
                f"The fit reached a bound, at {likelihood}: {'; '.join(reasons)}.", stacklevel=3
            )
    at_bound = functools.reduce(operator.or_, bounds.values())
    return (likelihood, FitInfo(at_bound, loss)) if full_output else likelihood


def unchecked(kind: Any, *values: Any) -> Any:
    """A likelihood like `kind` with other values, which `report` vouches for."""
    return jax.tree.unflatten(jax.tree.structure(kind), values)

"""The searches behind `tau` and `calibration`."""

import functools
import operator
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
from jaxtyping import Array, Bool, Float

from mcbn_jax._base.display import named_tuple
from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.warn import Topic, warn
from mcbn_jax.likelihoods import Likelihood

Bounds: TypeAlias = dict[str, Bool[Array, "..."]]
"""Maps the warning for each end of a search's range to whether that end was reached."""

_Fitted = TypeVar("_Fitted", bound=Likelihood)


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


def report(
    likelihood: _Fitted, loss: Array, bounds: Bounds, full_output: bool
) -> _Fitted | tuple[_Fitted, FitInfo]:
    """What a public fit returns. Where the values are concrete, it also refuses or warns."""
    if is_concrete(loss, bounds):
        if not np.isfinite(np.asarray(loss)).all():
            raise ValueError(
                "The score is not finite, so nothing can be fitted. Look for NaN or infinite "
                "outputs in samples or from the model, or labels of probability 0, and mask them "
                "with `where=`, which must leave every output a target. If the model returns a "
                "log-variance, exponentiate it in the model's call."
            )
        reasons = [reason for reason, reached in bounds.items() if np.asarray(reached).any()]
        if reasons:
            warn(f"The fit reached a bound, at {likelihood}: {'; '.join(reasons)}.", Topic.AT_BOUND)
    return (likelihood, FitInfo(_any_of(bounds), loss)) if full_output else likelihood


@jit()
def _any_of(bounds: Bounds) -> Bool[Array, "..."]:
    return functools.reduce(operator.or_, bounds.values())

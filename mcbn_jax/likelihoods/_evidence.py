"""A few numbers about a classifier's outputs, which tell logits from probabilities.

They are reduced on the device along with the result, so that the outputs never travel to the host.

Logits can have any value, so nothing proves that outputs are not logits. The more labels stay
inside [0, 1], and the better they fit its ends or sum to 1, the less likely it is.
"""

import enum
from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mcbn_jax._base.types import AnyArray, PyTree

Packed: TypeAlias = Float[Array, "fields *heads"]
"""The `Evidence` of all rows as one array, which takes one transfer to read."""


class Evidence(NamedTuple):
    """On the device each field has a value for each row. On the host it has one for all rows.

    For several heads, each field has a further, last axis over them.

    Attributes:
        low: The smallest output.
        high: The largest.
        sum_error: The furthest from 1 that the probabilities of one label sum, if they are such.
        has_fraction: 1 if some output lies strictly between 0 and 1, and otherwise 0.
        num_labels: How many labels the outputs are for. More draws add none, as they are alike.
        num_saturated: How many of those have a class of probability 0, if these are probabilities.
    """

    low: AnyArray
    high: AnyArray
    sum_error: AnyArray
    has_fraction: AnyArray
    num_labels: AnyArray
    num_saturated: AnyArray

    @classmethod
    def of(
        cls,
        outputs: Float[Array, "T N ... K"],
        probs: Float[Array, "T N ... C"],
        counts: Bool[Array, "T N ..."],
    ) -> Self:
        """The evidence of each row.

        Args:
            outputs: The model's outputs for each label.
            probs: The probability of each class, if the outputs are probabilities.
            counts: Which labels to look at.
        """
        outputs, probs = jax.lax.stop_gradient((outputs, probs))
        within_a_row = tuple(range(2, counts.ndim))

        def largest(values: Array, least: float) -> Float[Array, " N"]:
            kept = jnp.where(counts, values.astype(outputs.dtype), least)
            return kept.max((0, *within_a_row), initial=least)

        def number(flags: Array) -> Float[Array, " N"]:
            return (flags & counts).sum(within_a_row, dtype=outputs.dtype).max(0)

        return cls(
            low=-largest(-outputs.min(-1), -np.inf),
            high=largest(outputs.max(-1), -np.inf),
            sum_error=largest(jnp.abs(probs.sum(-1) - 1), 0),
            has_fraction=largest(((outputs > 0) & (outputs < 1)).any(-1), 0),
            num_labels=number(counts),
            num_saturated=number(probs.min(-1) < jnp.finfo(probs.dtype).tiny),
        )

    def merge(self, other: Self) -> Self:
        """Takes in other draws of the same rows."""
        larger: Self = jax.tree.map(jnp.maximum, self, other)
        return larger._replace(low=jnp.minimum(self.low, other.low))

    def packed(self) -> Packed:
        whole = Evidence(
            low=jnp.min(self.low, axis=0, initial=np.inf),
            high=jnp.max(self.high, axis=0, initial=-np.inf),
            sum_error=jnp.max(self.sum_error, axis=0, initial=0),
            has_fraction=jnp.max(self.has_fraction, axis=0, initial=0),
            num_labels=jnp.sum(self.num_labels, axis=0),
            num_saturated=jnp.sum(self.num_saturated, axis=0),
        )
        return jnp.stack(whole)

    @classmethod
    def read(cls, packed: Packed) -> Self:
        """Waits for the device, and brings the evidence to the host."""
        return cls(*np.asarray(packed))

    def with_rows(self, other: Self) -> Self:
        """Takes in other rows, on the host."""
        return type(self)(
            low=np.minimum(self.low, other.low),
            high=np.maximum(self.high, other.high),
            sum_error=np.maximum(self.sum_error, other.sum_error),
            has_fraction=np.maximum(self.has_fraction, other.has_fraction),
            num_labels=self.num_labels + other.num_labels,
            num_saturated=self.num_saturated + other.num_saturated,
        )


NO_EVIDENCE = Evidence(*np.array([np.inf, -np.inf, 0, 0, 0, 0]))


class SummaryWithEvidence(NamedTuple):
    """A summary of some draws, with the evidence of the same draws if there is any."""

    summary: PyTree
    evidence: Evidence | None

    def merge(self, other: Self) -> Self:
        summary = self.summary.merge(other.summary)
        if self.evidence is None or other.evidence is None:
            return type(self)(summary, None)
        return type(self)(summary, self.evidence.merge(other.evidence))


def pack(evidence: Evidence | None) -> Packed | None:
    return None if evidence is None else evidence.packed()


MAX_PROBABILITY = 1.001  # With rounding.
SUM_TOLERANCE = 0.02  # How far from 1 probabilities can sum, after rounding to 16 bits.
_EXACT_SUM = 1e-5  # Logits do not come this near by chance, even for one label.
_ENOUGH_ROUGH_SUMS = 4
_ENOUGH_TO_SUSPECT = 10
_ENOUGH_TO_REFUSE = 20
_WIDE = 2 / 3  # Logits that spread over this much of [0, 1] would be likely to leave it.
_NEAR_AN_END = 0.02  # So would those that come this near to an end, as a share of their spread.


class Verdict(enum.Enum):
    LOGITS = "nothing speaks against logits"
    DOUBTFUL = "they may be either"
    PROBABILITIES = "they are probabilities"


def _is_inside(seen: Evidence) -> bool:
    """Outputs that are all equal say nothing."""
    return bool(0 <= seen.low < seen.high <= 1)


def by_sums(seen: Evidence) -> Verdict:
    """Whether the outputs are distributions over their last axis."""
    if not _is_inside(seen) or seen.sum_error > SUM_TOLERANCE:
        return Verdict.LOGITS
    is_enough = seen.sum_error <= _EXACT_SUM or seen.num_labels >= _ENOUGH_ROUGH_SUMS
    return Verdict.PROBABILITIES if is_enough and seen.has_fraction else Verdict.DOUBTFUL


def by_range(seen: Evidence) -> Verdict:
    """Whether something keeps the outputs inside [0, 1]."""
    if not _is_inside(seen) or seen.num_labels < _ENOUGH_TO_SUSPECT:
        return Verdict.LOGITS
    spread = seen.high - seen.low
    margin = min(float(seen.low), 1 - float(seen.high))
    fits_the_ends = spread >= _WIDE or 0 < margin < _NEAR_AN_END * spread
    is_enough = fits_the_ends and seen.num_labels >= _ENOUGH_TO_REFUSE
    return Verdict.PROBABILITIES if is_enough and seen.has_fraction else Verdict.DOUBTFUL

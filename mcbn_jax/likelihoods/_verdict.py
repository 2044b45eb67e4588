"""Weighing the `Evidence`: do outputs that should be logits look like probabilities?

Logits can have any value, so nothing proves that they are not. The more labels stay inside [0, 1],
and the better they fit its ends or sum to 1, the less likely it is. docs/index.md has these rules.
"""

import enum

from mcbn_jax.likelihoods._evidence import Evidence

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

"""What a file holds."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._protocol import LikelihoodTree
from mcbn_jax.network import Stats

JSON: TypeAlias = "Mapping[str, JSON] | Sequence[JSON] | str | int | float | bool | None"


class Attachment(NamedTuple):
    """A `Predictor`'s own entries. Storage keeps them, and leaves their meaning to it.

    Attributes:
        header: Plain values. A tuple comes back as a list.
        arrays: Arrays of numbers, booleans or text, by name.
    """

    header: dict[str, JSON]
    arrays: dict[str, np.ndarray]


class Contents(NamedTuple):
    """The draws, what the outputs mean if that is known, and the rest of a `Predictor` if any."""

    stats: Stats
    likelihood: Likelihood | LikelihoodTree | None
    predictor: Attachment | None = None

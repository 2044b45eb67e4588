"""What a file holds."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np

from mcbn_jax._base.types import Params
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._protocol import LikelihoodTree
from mcbn_jax.network import Stats

JSON: TypeAlias = "Mapping[str, JSON] | Sequence[JSON] | str | int | float | bool | None"


class Attachment(NamedTuple):
    """A `Predictor`'s or a `Monitor`'s entries. Storage keeps them, and leaves their meaning to it.

    Attributes:
        header: Plain values. A tuple comes back as a list.
        arrays: Arrays of numbers, booleans or text, by name.
    """

    header: dict[str, JSON]
    arrays: dict[str, np.ndarray]


class Contents(NamedTuple):
    """The draws, what the outputs mean if that is known, and the entries of higher layers.

    Only a monitor that is alone in its file comes without draws. `stats` is then empty.
    """

    stats: Stats
    likelihood: Likelihood | LikelihoodTree | None
    predictor: Attachment | None = None
    monitor: Attachment | None = None


@runtime_checkable
class Storable(Protocol):
    """What `save` takes in the place of draws. It is a `Monitor`, which storage cannot import."""

    def _contents(self, params: Params) -> Contents:
        """What its file holds. It refuses `params` that it was not made for."""

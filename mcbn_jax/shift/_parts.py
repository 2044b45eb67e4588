"""The records that a `Monitor` is made of."""

from typing import NamedTuple

from jaxtyping import Float

from mcbn_jax._base.types import AnyArray, Shape
from mcbn_jax.shift._metric import Metric
from mcbn_jax.shift._pooling import LayerPool
from mcbn_jax.shift._rows import Doubt


class Layout(NamedTuple):
    """The shapes that a monitor was fitted for. They are static.

    Attributes:
        batch_size: The rows in a batch.
        layers: Each layer's path and the shape of its statistics, in the order of the pass.
        row: The shape of one row of each array of the inputs.
        copies: How often a single row stands in the batch that gives its statistics.
    """

    batch_size: int
    layers: tuple[tuple[str, Shape], ...]
    row: tuple[Shape, ...]
    copies: int


class BatchTest(NamedTuple):
    """For `detect` on a batch's own statistics.

    Attributes:
        metric: Of all the features.
        means: Of the means alone. They are nearly Gaussian, so a small offset stands out among
            them, where the heavy tails of the other features would hide it.
        reference: The sorted scores of the reference batches.
    """

    metric: Metric
    means: Metric
    reference: Float[AnyArray, " n"]


class PooledTest(NamedTuple):
    """For `detect` where a row has statistics in every layer. It uses the `RowTest`'s metric."""

    pools: dict[str, LayerPool]
    reference: Float[AnyArray, " n"]


class RowTest(NamedTuple):
    """What `novelty` needs.

    Attributes:
        metric: For the layers in which a row has statistics.
        reference: The sorted scores of the reference rows.
        companions: The arrays of the made-up rows that share a row's batch. Empty where a row has
            a variance by itself.
        doubt: For a classifier, how its entropy counts.
    """

    metric: Metric
    reference: Float[AnyArray, " n"]
    companions: list[AnyArray]
    doubt: Doubt | None

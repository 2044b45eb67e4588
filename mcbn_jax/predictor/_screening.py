"""Drawing, and what `fit` looks for on the way: dirty rows, and a model that mixes its rows."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import length, take_rows
from mcbn_jax._base.types import Inputs, Outputs, Params
from mcbn_jax._engine.staging import flatten
from mcbn_jax._fitting.outliers import Outliers
from mcbn_jax.adapters._check import gaps
from mcbn_jax.calibration._labelled import Model, Rows
from mcbn_jax.network import Network, Stats
from mcbn_jax.predictor._job import Job
from mcbn_jax.predictor._report import Note
from mcbn_jax.sampling import collect_stats, sample_stats
from mcbn_jax.sampling._subsets import subsets

DEFAULT_DRAWS = 128
_CHUNK = 128
_MOST_SHARED = 0.2  # Of the validation rows. If these have no error, a coverage of 90% is 87.5%.
_MOST_CHANCE = 0.1  # With more equal rows than this expected for each, repeats prove no copying.


def check_independence(model: Model, stats: Stats, x: Inputs) -> None:
    """Refuses a model whose rows affect each other, by two programs on up to eight rows of `x`."""
    batch = _spread_rows(x, 8)
    draw = jax.tree.map(lambda leaf: np.asarray(leaf)[0], stats)
    rounded_otherwise = jax.tree.map(lambda leaf: np.nextafter(leaf, 2 * leaf), draw)
    apply = functools.partial(_outputs, model.net, model.params)
    with jax.default_matmul_precision("highest"):
        epsilon = gaps.coarsest_epsilon(flatten(apply, draw, batch))
        pairs = zip(apply(draw, batch), apply(rounded_otherwise, batch), strict=True)
        allowed = [gaps.tolerance(one, epsilon, gaps.gap(one, other)) for one, other in pairs]
        gaps.check_independence(functools.partial(apply, draw), batch, allowed)


@jit(0)
def _outputs(net: Network, params: Params, stats: Stats, x: Inputs) -> Outputs:
    """The arrays of one pass, with 0 for NaN, which differs even from itself."""
    leaves = jax.tree.leaves(net.apply(params, stats, x))
    return [jnp.where(jnp.isnan(leaf), 0, leaf) for leaf in leaves]


def _spread_rows(x: Inputs, most: int) -> Inputs:
    return take_rows(x, np.linspace(0, length(x) - 1, min(length(x), most)).astype(int))


@dataclass
class Survey:
    """What is kept of inputs that may be too large to hold, or that pass only once.

    Attributes:
        numbers: Each row's number in what the user passed.
        digests: Its hash.
        distances: That of its floats from those of a typical row of its batch.
        share: Of all rows, those that were seen.
    """

    numbers: list[int] = field(default_factory=list)
    digests: list[int] = field(default_factory=list)
    distances: list[float] = field(default_factory=list)
    share: float = 1.0

    @classmethod
    def of(cls, x: Inputs, numbers: np.ndarray, share: float = 1.0) -> "Survey":
        """Of the rows of `x` that have these numbers."""
        survey = cls(share=share)
        for some in np.array_split(numbers, len(numbers) // _CHUNK + 1):
            survey.add(take_rows(x, some), some)
        return survey

    def passing(self, batches: Iterable[Inputs]) -> Iterator[Inputs]:
        """A loader's batches, whose rows are numbered as they come."""
        for batch in batches:
            self.add(jax.device_get(batch), len(self.numbers) + np.arange(length(batch)))
            yield batch

    def add(self, x: Inputs, numbers: np.ndarray) -> None:
        squares = np.zeros(len(numbers))
        for leaf in jax.tree.leaves(x):
            if jnp.issubdtype(leaf.dtype, jnp.floating):  # Integers may be indices.
                values = _table(leaf)
                offsets = values - np.median(_spread_rows(values, 15), axis=0)
                squares += np.einsum("nf,nf->n", offsets, offsets, dtype=np.float64)
        self.numbers += numbers.tolist()
        self.digests += [hash(row.tobytes()) for row in _table(x)]
        self.distances += np.sqrt(squares).tolist()

    @property
    def outliers(self) -> list[int]:
        found = Outliers.of(np.reshape(self.distances, (-1, 1, 1)))
        return [self.numbers[row] for row in found.rows]


def draw(
    key: PRNGKeyArray, job: Job, batch_size: int, num_samples: int | None
) -> tuple[Stats, Survey]:
    """The draws, and a survey of the training rows in them, since no other can spoil a draw."""
    (net, params, keywords), (data, batches) = job.model, job.training
    if batches is not None:  # Without `num_samples`, a loader may run out before the default.
        survey = Survey()
        some = survey.passing(batches if num_samples else itertools.islice(batches, DEFAULT_DRAWS))
        return collect_stats(net, params, some, num_samples=num_samples, **keywords), survey
    count = num_samples or DEFAULT_DRAWS
    stats = sample_stats(
        key, net, params, data.x, batch_size=batch_size, num_samples=count, **keywords
    )
    drawn = np.unique(np.asarray(subsets(key, length(data.x), batch_size, count)))
    return stats, Survey.of(data.x, drawn, share=len(drawn) / length(data.x))


def _table(x: Inputs) -> Float[np.ndarray, "N F"]:
    leaves = [np.asarray(leaf, np.float32) for leaf in jax.tree.leaves(x)]
    return np.concatenate([leaf.reshape(len(leaf), -1) for leaf in leaves], axis=1)


def repeats(val: Rows, inputs: Survey, training: Survey) -> Note:
    """Notes rows that are copies. Rows of a few discrete features repeat without being copies."""
    y = val.y
    whole = [hash((x, row.tobytes())) for x, row in zip(inputs.digests, y, strict=True)]
    counts = np.unique(whole, return_counts=True)[1]
    some = take_rows(val, slice(_CHUNK))
    notes = Note(0)
    # Copies widen the variance of every mean over the rows by this factor.
    widening = (counts**2).sum() / len(y)
    if widening > 1.5 and len(y) * _chance_of_equality((some.x, some.y)) < _MOST_CHANCE:
        notes |= Note.REPEATED_ROWS
    seen = np.isin(inputs.digests, training.digests).sum()
    are_many = seen > max(2, _MOST_SHARED * training.share * len(y))
    if (
        are_many
        and len(training.digests) / training.share * _chance_of_equality(some.x) < _MOST_CHANCE
    ):
        notes |= Note.TRAINING_ROWS
    return notes


def _chance_of_equality(x: Inputs) -> float:
    """That two rows are equal, if up to 256 of their columns were independent."""
    table = _table(x)
    different = np.stack(list({row.tobytes(): row for row in table}.values()))
    columns = _spread_rows(different.T, 256)
    equal_pairs = (columns[:, :, None] == columns[:, None]).sum((1, 2)) - len(different)
    all_pairs = len(different) * (len(different) - 1)
    return float(np.prod((equal_pairs + 1) / (all_pairs + 1)))

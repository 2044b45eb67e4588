"""The kept training rows, and the two questions that they answer."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Int, UInt32

from mcbn_jax._base import pytrees
from mcbn_jax._base.display import named_tuple
from mcbn_jax._base.pytrees import is_concrete, length, num_bytes
from mcbn_jax._base.types import AnyArray, Inputs, Params
from mcbn_jax._checks.checksums import are_its_draws, are_its_weights
from mcbn_jax._checks.limits import MAX_RESULT_BYTES
from mcbn_jax._checks.settings import as_count
from mcbn_jax._checks.stats import as_draws
from mcbn_jax._data.chunks import Padded
from mcbn_jax._data.frames import Columns
from mcbn_jax._engine.devices import Options, as_options
from mcbn_jax._engine.diagnose import reader_for
from mcbn_jax._engine.tiling import MIB
from mcbn_jax._math.moments import average
from mcbn_jax.kernel._predict import Launched, as_cov_limit, predict_padded
from mcbn_jax.kernel._row_stats import check_describes_rows
from mcbn_jax.kernel._samples import one_pass
from mcbn_jax.likelihoods import Conditioned, Likelihood
from mcbn_jax.likelihoods._correlated import Correlated
from mcbn_jax.likelihoods._heads import Averaged, Heads
from mcbn_jax.neighbors._lessons import NUM_NEIGHBORS, LabelLessons, Lessons, Near, Reach
from mcbn_jax.neighbors._space import Found, Looking, Space, with_features
from mcbn_jax.network import Network, Stats
from mcbn_jax.predictions import Prediction, RegressionPrediction
from mcbn_jax.storage._codec import stored

_FAR = 400  # In the place of a feature that has overflowed. No finite one is larger.


@stored("memory", on_device=True)
@pytrees.register
@dataclass(frozen=True, repr=False, eq=False)
class Memory:
    """Training rows as the network's layers see them, and how they correct its predictions.

    `neighbors.fit` makes it. It holds features and targets of those rows, and for a dense network
    the features reveal the inputs. It belongs to the weights and the draws that it was fitted for:
    an eager call refuses others, and a traced one gives NaN.

    Attributes:
        likelihood: That of the prediction before the correction.
        is_corrected: False if validation showed no gain. Predictions are then those of
            `mcbn.predict`. A regression has an entry for each output.
        indices: The number in `x_train` of each kept row.
        columns: If it was fitted on frames, the names of their columns.
    """

    likelihood: Likelihood
    is_corrected: Bool[AnyArray, "..."]
    indices: Int[AnyArray, " M"]
    _space: Space
    _lessons: Lessons
    _reach: Reach
    _coefficients: Float[AnyArray, "..."]
    _draw_checksums: Float[AnyArray, "T 2"]
    _checksum: UInt32[AnyArray, ""]
    _crc: UInt32[AnyArray, ""]
    _num_classes: int = field(metadata={"static": True})
    columns: Columns = field(metadata={"static": True})

    def __post_init__(self) -> None:
        if not len(self.indices) == len(self._space.lengths) == length(self._lessons):
            raise ValueError("its memory's rows do not match each other")

    def __repr__(self) -> str:
        if not isinstance(self.is_corrected, AnyArray) or not is_concrete(self):
            return "Memory(...)"
        rows, directions = len(self.indices), self._space.points.shape[-1]
        count, total = np.count_nonzero(self.is_corrected), self.is_corrected.size
        effect = f"{count} of {total} output(s) corrected"
        return (
            f"Memory({rows:,} training rows in {directions} directions, "
            f"{num_bytes(self) / MIB:.3g} MiB, {effect})"
        )

    def _belongs_to(self, params: Params, stats: Stats) -> Bool[AnyArray, ""]:
        """Refuses other weights or draws, unless that is known only when the program runs."""
        found = {
            "weights": are_its_weights(self._checksum, self._crc, params),
            "draws": are_its_draws(self, self._draw_checksums, stats),
        }
        for name, matches in found.items():
            if is_concrete(matches) and not matches:
                raise ValueError(
                    f"memory was fitted for other {name}. Pass the params and the stats that "
                    "`neighbors.fit` was given, or call it again with these."
                )
        return np.asarray(True) if is_concrete(found) else found["weights"] & found["draws"]

    def _search(self, table: Float[Array, "N F"], count: int, *, skips_copies: bool) -> Found:
        is_of_labels = isinstance(self._lessons, LabelLessons)
        return self._space.search(
            table, count, by_direction=is_of_labels, skips_copies=skips_copies
        )

    def _near(self, table: Float[Array, "N F"]) -> Near:
        table = jnp.nan_to_num(table, nan=_FAR, posinf=_FAR, neginf=-_FAR)
        found = self._search(table, NUM_NEIGHBORS, skips_copies=True)
        return self._lessons.near(found, self._reach, self._num_classes)


def predict(
    net: Network,
    params: Params,
    stats: Stats,
    x: Inputs,
    memory: Memory,
    *,
    full_cov: bool = False,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
    tile: tuple[int, int] | None = None,
    max_result_bytes: int = MAX_RESULT_BYTES,
) -> Prediction:
    """`mcbn.predict`, corrected by each row's 50 nearest training rows, in one compiled call.

    With one draw, the same pass gives the outputs and finds the neighbors. With T, that takes one
    pass more. A row never consults a copy of itself, and away from the data the correction fades.

    Args:
        net: The network.
        params: The weights that `memory` was fitted for.
        stats: The draws that it was fitted for.
        x: As in `mcbn.predict`.
        memory: From `neighbors.fit`.
        full_cov: As in `mcbn.predict`.
        mesh: As in `mcbn.predict`. Every device gets the whole memory.
        memory_budget: As in `mcbn.predict`.
        tile: As in `mcbn.predict`.
        max_result_bytes: As in `mcbn.predict`.

    Returns:
        A `RegressionPrediction` or a `ClassificationPrediction`.
    """
    x, stats = _read(net, params, x, memory), as_draws(stats)[0]
    options = as_options(mesh, memory_budget, tile)
    cov_limit = as_cov_limit(full_cov, max_result_bytes)
    launched = corrected_padded(
        net, params, stats, x, memory.likelihood, options, cov_limit, memory
    )
    return launched.holding(launched.arrays.prediction).trimmed()


def _read(net: Network, params: Params, x: Inputs, memory: Memory) -> Inputs:
    check_describes_rows(net)
    if not isinstance(memory, Memory):
        raise TypeError(f"memory must come from `neighbors.fit`, but got {memory!r}.")
    return reader_for(net, params, memory.columns).uncopied_rows(x, "x")


def corrected_padded(
    net: Network,
    params: Params,
    stats: Stats,
    x: Inputs,
    likelihood: Likelihood,
    options: Options,
    cov_limit: int | None,
    memory: Memory,
    *,
    derive: Partial | None = None,
    checks_values: bool = True,
) -> Padded[Launched]:
    """`predict_padded`, with the correction in the same program."""
    is_sound = memory._belongs_to(params, stats)
    if isinstance(likelihood, Conditioned):  # The memory has checked the network that is wrapped.
        likelihood = pytrees.with_values(likelihood, is_linearized=False)
    correlated = None
    if isinstance(likelihood, Correlated) and likelihood.correlation is not None:
        # It is that of the corrected errors, and so comes after the correction.
        correlated, likelihood = likelihood, pytrees.with_values(likelihood, correlation=None)
    launched = predict_padded(
        with_features(net, is_one_pass=len(memory._draw_checksums) == 1),
        Looking(params, average(stats), Partial(Memory._near, memory)),
        stats,
        x,
        Heads((likelihood, Averaged())),
        options,
        cov_limit,
        derive=Partial(_correct, memory, is_sound, correlated, derive),
        checks_values=checks_values,
    )
    return launched.holding(launched.arrays.derived)


def _correct(
    memory: Memory,
    is_sound: Array,
    correlated: Correlated | None,
    derive: Partial | None,
    heads: tuple[Prediction, Near],
) -> Launched:
    def unless_unsound(leaf: Array) -> Array:
        zero = jax.lax.stop_gradient(leaf - leaf)  # On a CPU, `exp` of a constant NaN is garbage.
        return jnp.where(is_sound, leaf, zero / zero)

    corrected = memory._lessons.corrected(*heads, memory._coefficients, memory.is_corrected)
    if correlated is not None:
        corrected = correlated._correlate(cast(RegressionPrediction, corrected))
    prediction = jax.tree.map(unless_unsound, corrected)
    return Launched(prediction, None, None if derive is None else derive(prediction))


class Nearest(NamedTuple):
    """The training rows that each query resembles most, the nearest first.

    Attributes:
        indices: Their numbers in `x_train`, or in the order that its loader yielded them. -1 for a
            query that is not finite.
        distances: In the whitened features. For a classifier they lie between 0 and 2.
    """

    indices: Int[Array, "N k"]
    distances: Float[Array, "N k"]

    def __repr__(self) -> str:
        return named_tuple(self)


def nearest(
    net: Network,
    params: Params,
    stats: Stats,
    x: Inputs,
    memory: Memory,
    *,
    k: int = 5,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
) -> Nearest:
    """The kept training rows that look most like each row of `x` to the network's layers.

    It costs one pass. `plot.nearest` shows the result for images.

    Args:
        net: The network.
        params: The weights that `memory` was fitted for.
        stats: The draws that it was fitted for.
        x: As in `mcbn.predict`.
        memory: From `neighbors.fit`.
        k: How many to find for each row.
        mesh: As in `mcbn.predict`.
        memory_budget: As in `mcbn.predict`.

    Returns:
        Their `indices` and `distances`, with shape [N, k]. A copy of the query is among them.
    """
    x, stats = _read(net, params, x, memory), as_draws(stats)[0]
    k = as_count(k, "k", why="It is the rows to find.", maximum=len(memory.indices))
    center = average(stats)
    look = Partial(_finding(k), memory, memory._belongs_to(params, stats))
    finding = with_features(net, is_one_pass=True), Looking(params, center, look)
    _, found = one_pass(*finding, center, x, as_options(mesh, memory_budget))
    return found


@functools.cache
def _finding(count: int) -> functools.partial[Nearest]:
    """One function for each count, so that `jit` knows it again."""
    return functools.partial(_find, count)


def _find(count: int, memory: Memory, is_sound: Array, table: Float[Array, "N F"]) -> Nearest:
    found = memory._search(table, count, skips_copies=False)
    is_found = is_sound & jnp.isfinite(found.distances)
    indices = jnp.where(is_found, memory.indices[found.slots], -1)
    return Nearest(indices, jnp.where(is_found, jnp.sqrt(found.distances), jnp.nan))

"""What `shift.fit` learns, and the refusal of any network, weights or rows but its own."""

import math
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, UInt32

from mcbn_jax._base import pytrees
from mcbn_jax._base.pytrees import is_concrete, length, num_bytes, shapes
from mcbn_jax._base.types import AnyArray, Inputs, Params, Shape
from mcbn_jax._checks.checksums import are_its_weights
from mcbn_jax._checks.errors import ModelError, check_network, explained
from mcbn_jax._data.frames import Columns
from mcbn_jax._engine.diagnose import reader_for
from mcbn_jax._engine.tiling import MIB
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._protocol import LikelihoodTree
from mcbn_jax.network import Network, Stats
from mcbn_jax.sampling._batch_stats import jitted_stats_of_batch
from mcbn_jax.shift._metric import LayerMetric, Metric
from mcbn_jax.shift._model import stats_of_row
from mcbn_jax.storage import _format
from mcbn_jax.storage._codec import build, stored
from mcbn_jax.storage._draws import check_concrete

KNOT_TAILS = np.array([1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05])
"""The share of usual scores above each knot of an `EntropyTest`. Saved monitors rely on them."""


@stored("batch_test")
class BatchTest(NamedTuple):
    """For `detect` on a batch's own statistics.

    Attributes:
        metric: Of all the features.
        means: A metric of the means alone. They are nearly Gaussian, so a small offset stands out
            there, where the heavy tails of the other features would hide it.
        reference: The sorted scores of the reference batches.
    """

    metric: Metric
    means: Metric
    reference: Float[AnyArray, " n"]


@stored("layer_pool")
class LayerPool(NamedTuple):
    """The usual law of a batch's mean direction in one layer.

    Attributes:
        center: The mean direction of usual rows.
        location: The mean of its log distance over batches of other rows.
        spread: Its standard deviation there.
    """

    center: Float[AnyArray, " F"]
    location: Float[AnyArray, ""]
    spread: Float[AnyArray, ""]


@stored("pooled_test")
class PooledTest(NamedTuple):
    """For `detect` where a row has statistics in every layer. It uses the `RowTest`'s metric."""

    pools: dict[str, LayerPool]
    reference: Float[AnyArray, " n"]


@stored("entropy_test")
class EntropyTest(NamedTuple):
    """How a classifier's entropy joins a row's score.

    Attributes:
        likelihood: The classifier's, or a pytree in which only classifiers are left.
        stats: The one draw that the entropy is computed under.
        score_knots: Quantiles of the usual rows' scores under the metric.
        entropy_knots: Quantiles of their entropies.
    """

    likelihood: Likelihood | LikelihoodTree
    stats: Stats
    score_knots: Float[AnyArray, " K"]
    entropy_knots: Float[AnyArray, " K"]


@stored("row_test")
class RowTest(NamedTuple):
    """What `novelty` needs.

    Attributes:
        metric: For the layers in which a row has statistics.
        reference: The sorted scores of the reference rows.
        fillers: The arrays of the made-up rows that share a row's batch. Empty where a row has a
            variance by itself.
        entropy: For a classifier, how its entropy counts.
    """

    metric: Metric
    reference: Float[AnyArray, " n"]
    fillers: list[AnyArray]
    entropy: EntropyTest | None


@stored("monitor", on_device=True)
@pytrees.register
@dataclass(frozen=True, repr=False, eq=False)
class Monitor:
    """The usual law of a network's statistics, for `detect` and `novelty`. Get one from `fit`.

    It is an immutable pytree, so it passes through `jit`. It holds no weights and no input row,
    though like the draws it reveals means and covariances of the data.

    Attributes:
        columns: If it was fitted on frames, the names of their columns. `detect` and `novelty`
            then take columns by name.

    Examples:
        >>> monitor = mcbn.shift.fit(jax.random.key(0), net, params, x_train, batch_size=5)
        >>> monitor.save("monitor.npz", params=params)
        >>> mcbn.shift.Monitor.load("monitor.npz", params=params).layers
        ('norm_0', 'norm_1')
    """

    _batches: BatchTest | PooledTest  # The test of `detect`.
    _rows: RowTest  # The test of `novelty`.
    _checksum: UInt32[AnyArray, ""]  # Of the weights.
    _batch_size: int = field(metadata={"static": True})
    # Each layer's path and the shape of its statistics, in the order of the pass.
    _layers: tuple[tuple[str, Shape], ...] = field(metadata={"static": True})
    # The shape of one row of each array of the inputs.
    _row_shapes: tuple[Shape, ...] = field(metadata={"static": True})
    # How often a single row stands in the batch that gives its statistics.
    _copies: int = field(metadata={"static": True})
    columns: Columns = field(default=(), metadata={"static": True})
    # Files of version 2 lack the next four, and run at whatever precision the caller has set.
    _crc: UInt32[AnyArray, ""] | None = None  # Of every weight.
    _precision: Literal["highest"] | None = field(default=None, metadata={"static": True})
    _row_types: tuple[str, ...] = field(default=(), metadata={"static": True})
    # How many different rows the reference batches hold.
    _num_batched: int = field(default=0, metadata={"static": True})

    def __post_init__(self) -> None:
        """Checks the fields against each other, since they may come from a file."""
        if is_concrete(self):
            _check_shapes(self)
            _check_values(self)

    @property
    def batch_size(self) -> int:
        """The number of rows that `detect` takes."""
        return self._batch_size

    @property
    def layers(self) -> tuple[str, ...]:
        """The paths of the layers that it watches, in the order of the pass."""
        return tuple(path for path, _ in self._layers)

    def save(self, path: str | os.PathLike[str], *, params: Params = None) -> None:
        """Writes one `.npz` file at exactly `path`, atomically. So does `mcbn.save(path, monitor)`.

        Args:
            path: A regular file, or where one is to be.
            params: The weights that it was fitted with. Only a fingerprint is stored.
        """
        self._save(path, params)

    @staticmethod
    def load(
        path: str | os.PathLike[str], *, params: Params = None, max_bytes: int = 2**31
    ) -> "Monitor":
        """Reads what `save` wrote, or the monitor in a predictor's file. It runs no code from it.

        Args:
            path: The file.
            params: If given, they must be the weights that the file was saved with.
            max_bytes: As in `mcbn.load`.

        Returns:
            The monitor, which answers as the saved one did.

        Raises:
            ValueError: If the file is damaged, holds no monitor, or is of other weights.
        """
        with _format.reading(path, "monitor", params, max_bytes) as record:
            monitor: Monitor = build(record)
        return monitor

    def _save(self, path: str | os.PathLike[str], params: Params) -> None:
        check_concrete(self, params)
        if params is not None:
            check_weights(has_its_weights(self, params))
        _format.save(path, self, "monitor", params)

    def __repr__(self) -> str:
        if not hasattr(self._rows.reference, "shape"):
            return "Monitor(without arrays)"
        seen = f"their own statistics in {len(self._rows.metric)} layers"
        if self._rows.fillers:
            seen = f"their effect on {length(self._rows.fillers)} made-up rows"
        if self._rows.entropy is not None:
            seen += ", and the entropy"
        lines = {
            "layers": len(self.layers),
            "batches": f"of {self.batch_size} rows, ranked among {self._batches.reference.size:,}",
            "rows": f"ranked among {self._rows.reference.size:,}, by {seen}",
            "size": f"{num_bytes(self) / MIB:.3g} MiB",
        }
        return "\n".join(["Monitor", *(f"  {name:7}  {value}" for name, value in lines.items())])


def _check_shapes(monitor: Monitor) -> None:
    batches, rows = monitor._batches, monitor._rows
    units = {path: math.prod(shape) for path, shape in monitor._layers}
    features = {path: 2 * count for path, count in units.items()}
    if isinstance(batches, PooledTest):
        fits = _widths(batches.pools) == _widths(rows.metric) == features
    else:
        fits = _widths(batches.metric) == features and _widths(batches.means) == units
    if not (fits and rows.metric and _widths(rows.metric).items() <= features.items()):
        raise ValueError("The monitor's metrics do not match its layers.")
    if monitor._batch_size < 2 or monitor._copies not in (1, 2):
        raise ValueError("The monitor's batch size or its number of copies is out of range.")
    if not {len(monitor.columns), len(monitor._row_types)} <= {0, len(monitor._row_shapes)}:
        raise ValueError("The monitor's columns or types do not match its inputs.")
    if rows.fillers:
        wanted = [(length(rows.fillers), *shape) for shape in monitor._row_shapes]
        if shapes(rows.fillers) != wanted:
            raise ValueError("The monitor's filler rows have the wrong shape.")
    if rows.entropy is not None:
        draw = {path: ((1, *shape), (1, *shape)) for path, shape in monitor._layers}
        if shapes(rows.entropy.stats) != draw or len(rows.entropy.score_knots) != len(KNOT_TAILS):
            raise ValueError("The monitor's test of the entropy has the wrong shape.")


def _widths(layers: Mapping[str, LayerMetric | LayerPool]) -> dict[str, int]:
    return {path: len(layer.center) for path, layer in layers.items()}


def _check_values(monitor: Monitor) -> None:
    """All are finite, divisors are positive, and what is searched is sorted."""
    for keys, leaf in jax.tree.leaves_with_path(monitor, lambda node: isinstance(node, Likelihood)):
        if isinstance(leaf, Likelihood):
            continue  # It checks itself.
        values, name = np.asarray(leaf), jax.tree_util.keystr(keys[-1:], simple=True)
        is_sound = np.isfinite(values).all()
        if name in ("scale", "variances", "residual", "spread"):
            is_sound &= (values > 0).all()
        if name in ("reference", "score_knots", "entropy_knots"):
            is_sound &= values.size > 0 and (np.diff(values) >= 0).all()
        if not is_sound:
            raise ValueError(f"monitor{jax.tree_util.keystr(keys)} is out of range or of order.")


def read_rows(net: Network, params: Params, monitor: Monitor, x: Inputs, name: str) -> Inputs:
    """Rows like those that `monitor` was fitted on, with their columns in that order."""
    check_network(net)
    check_type(monitor)
    rows = reader_for(net, params, monitor.columns).rows(x, name)
    _check_rows(monitor, rows, name)
    return rows


def check_suits(
    net: Network, params: Params, monitor: Monitor, example: Inputs, columns: Columns
) -> None:
    """Refuses a monitor that does not suit a predictor with these inputs. It runs no pass."""
    check_type(monitor)
    for own, wanted in zip(monitor.columns, columns, strict=False):
        if own and wanted and own != wanted:
            raise ValueError(
                f"monitor was fitted on the columns {list(own)}, and the predictor on "
                f"{list(wanted)}. Call `shift.fit` on the predictor's columns, in that order."
            )
    _check_rows(monitor, example, "The predictor's input")
    with explained("x", example):
        check_architecture(monitor, jitted_stats_of_batch.eval_shape(net, params, example))
    check_weights(has_its_weights(monitor, params))


def check_type(monitor: object) -> None:
    if not isinstance(monitor, Monitor):
        raise TypeError(
            f"monitor must be a Monitor, but got {type(monitor).__name__}. Make one with "
            "`shift.fit`, and check the order of the arguments. A predictor has one only after "
            "`with_monitor`."
        )


def _check_rows(monitor: Monitor, x: Inputs, name: str) -> None:
    wanted = monitor._row_shapes
    if tuple(leaf.shape[1:] for leaf in jax.tree.leaves(x)) != wanted:
        raise ValueError(
            f"{name} has shape {shapes(x)}, but monitor was fitted on rows of shape "
            f"{', '.join(map(str, wanted))}. Pass such rows behind a leading row axis (for a "
            f"single row, {name}[None]), or call `shift.fit` on rows like these."
        )


def check_architecture(monitor: Monitor, stats: Stats) -> None:
    """Refuses a network whose statistics for one batch have other shapes than the monitor's."""
    given = {path: layer.mean.shape for path, layer in stats.items()}
    wanted = dict(monitor._layers)
    if given != wanted:
        path = min(path for path in {*given, *wanted} if given.get(path) != wanted.get(path))
        raise ModelError(
            f"monitor comes from another architecture or another `layers=`: for layer {path!r} it "
            f"holds {wanted.get(path, 'nothing')}, and this network has "
            f"{given.get(path, 'nothing')}. Call `shift.fit` with this network."
        )


def checked_stats_of_row(net: Network, params: Params, monitor: Monitor, row: Inputs) -> Stats:
    """One row's statistics, taken as `fit` took them."""
    stats = stats_of_row(net, monitor._copies, params, monitor._rows.fillers, row)
    check_architecture(monitor, stats)
    return stats


def at_its_precision(monitor: Monitor) -> AbstractContextManager[None]:
    """That of the model's products in `fit`. To a monitor, other rounding is a shift."""
    if monitor._precision is None:
        return nullcontext()
    return jax.default_matmul_precision(monitor._precision)


def has_its_weights(monitor: Monitor, params: Params) -> Bool[AnyArray, ""]:
    return are_its_weights(monitor._checksum, monitor._crc, params)


def check_weights(matches: Bool[AnyArray, ""]) -> None:
    if is_concrete(matches) and not matches:
        raise ValueError(
            "monitor was fitted for other weights than params, under which the usual statistics "
            "differ. Pass the params that it was fitted with, or call `shift.fit` again with these."
        )

"""Learning a `Monitor` from usual inputs."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from mcbn_jax._base.pytrees import abstract_rows, is_concrete, length, num_bytes
from mcbn_jax._base.types import Inputs, Params
from mcbn_jax._base.warn import warn
from mcbn_jax._checks.checksums import checksum, crc
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.limits import MAX_RESULT_BYTES, check_working_size
from mcbn_jax._checks.settings import as_count, as_key
from mcbn_jax._data import loaders
from mcbn_jax._data.chunks import map_chunks
from mcbn_jax._data.frames import Columns
from mcbn_jax._data.reader import Data, Reader, gathered
from mcbn_jax._engine.devices import Options, as_options, placed
from mcbn_jax._engine.diagnose import reader_for
from mcbn_jax.centering import running_stats
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._protocol import LikelihoodTree
from mcbn_jax.network import Network, Stats
from mcbn_jax.sampling._batch_stats import NO_VARIANCE, check_model, jitted_stats_of_batch
from mcbn_jax.shift._detect import fit_batch_test, fit_pooled_test
from mcbn_jax.shift._model import layer_order, only_classifiers
from mcbn_jax.shift._monitor import BatchTest, Monitor, PooledTest
from mcbn_jax.shift._novelty import MAX_ROWS, Classifier, choose_view, fit_row_test
from mcbn_jax.shift._usual import (
    Roles,
    Source,
    assign_roles,
    check_enough_rows,
    draw_batches,
    fewest_rows,
    find_extremes,
    originals,
    roles_by_group,
)

_FEWEST_SAMPLES = 20  # With fewer, no p-value falls below 0.05.
_COPIES_HELD = 4  # Of `num_samples` statistics: two parts, and their features.
_AVERAGED = 64  # Batches, for a network without running statistics.


def fit(
    key: PRNGKeyArray,
    net: Network,
    params: Params,
    x: Inputs | Iterable[Inputs],
    *,
    batch_size: int,
    likelihood: Likelihood | LikelihoodTree | None = None,
    num_samples: int = 400,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
) -> Monitor:
    """Learns what the network's statistics usually are, for `detect` and `novelty`.

    A layer's features are each unit's mean and log standard deviation. The key splits the rows:

    - A third gives each layer's covariance of the features, as up to 256 principal directions and
      one variance for all others. So a shift shows even if it only breaks a correlation.
    - A sixth chooses how far to shrink that covariance, by held-out likelihood, and standardizes
      each layer's log Mahalanobis distance. A score is a soft maximum of those over layers.
    - Half gives the reference scores, among which a new score is ranked.

    Copies of a row stay in one part, and a few rows with extreme values draw a warning. The model's
    products run at the highest precision, here and in the tests, so a monitor suits any platform.

    It learns that for single rows and for batches; `novelty` and `detect` say by which statistics.
    It costs up to `2.5 * num_samples` passes over a batch and 2,048 rows more, and what
    `novelty` costs for up to 7,168 rows. Far rows can triple that. It cannot be traced. The monitor
    keeps fewer directions for a large network, so that they take at most 216 MiB, or a ResNet's 72.

    Args:
        key: A random key.
        net: The network.
        params: Its parameters.
        x: Usual inputs, best ones that the model did not train on: at least `20 * batch_size` rows
            and at least 100. More rows make the tests sharper and the rate of false alarms more
            exact. Rows in any form that `predict` takes, memory maps, or a shuffled loader, whose
            targets are dropped. A loader may have any batch size and be endless. It is read into
            host memory until it starts over, or has given 1 GiB or `2 * num_samples` batches of
            `batch_size`, but at least 8,192 rows. Pass a list of batches as `iter(batches)`.
        batch_size: The rows in each batch that `detect` will get. It need not be that of training.
            Larger batches show smaller shifts.
        likelihood: With a classifier's, `novelty` weighs the entropy too, under the running
            statistics or else the usual batch's. A regression's is accepted and changes nothing.
            For several heads, a pytree as for `predict`.
        num_samples: The number of reference batches, and of those that the covariance is learnt
            from. The smallest p-value of `detect` is `1 / (1 + num_samples)`.
        mesh: Devices to spread the batches and rows over.
        memory_budget: Bytes of rows to hold at once, with the default of `predict`.

    Returns:
        The `Monitor`. It remembers the names of a frame's columns.

    Examples:
        >>> monitor = mcbn.shift.fit(jax.random.key(0), net, params, x_train, batch_size=5)
        >>> monitor.batch_size, monitor.layers
        (5, ('norm_0', 'norm_1'))
    """
    key = as_key(key)
    check_network(net)
    options = as_options(mesh, memory_budget)
    batch_size = as_count(batch_size, "batch_size", 2, NO_VARIANCE)
    why = "It is the number of reference batches, and no p-value is below 1 / (1 + num_samples)."
    num_samples = as_count(num_samples, "num_samples", _FEWEST_SAMPLES, why)
    likelihood = only_classifiers(likelihood)
    data = _read(reader_for(net, params), x, batch_size, num_samples)
    x = data.x
    if not is_concrete(key, params, x, likelihood):
        raise TypeError("shift.fit cannot be traced. Call it outside jit, and pass the monitor in.")
    check_model(net, params, x, "x", batch_size)
    check_enough_rows(length(x), batch_size)
    return _fit(key, net, params, data, _Settings(batch_size, num_samples, likelihood, options))


def refit(net: Network, params: Params, monitor: Monitor, x: Inputs, options: Options) -> Monitor:
    """A monitor like this one, for which `x` is usual. From few rows it errs towards silence."""
    entropy = monitor._rows.entropy
    likelihood = None if entropy is None else entropy.likelihood
    settings = _Settings(monitor.batch_size, len(monitor._batches.reference), likelihood, options)
    return _fit(jax.random.key(0), net, params, Data(x, monitor.columns), settings)


class _Settings(NamedTuple):
    batch_size: int
    num_samples: int
    likelihood: Likelihood | LikelihoodTree | None
    options: Options


def _fit(
    key: PRNGKeyArray, net: Network, params: Params, data: Data, settings: _Settings
) -> Monitor:
    batch_size, num_samples, likelihood, options = settings
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    roles = assign_roles(rng, length(data.x))
    one_batch = jitted_stats_of_batch.eval_shape(net, params, abstract_rows(data.x, batch_size))
    held = (
        num_samples * _COPIES_HELD * (num_bytes(one_batch) + batch_size * roles.learning.itemsize)
    )
    request = f"The statistics of {num_samples:,} batches"
    check_working_size(held, MAX_RESULT_BYTES, options.budget, request, "Lower num_samples")

    draw = jax.tree.map(lambda leaf: np.zeros((1, *leaf.shape), leaf.dtype), one_batch)
    usual = Source(net, placed(params, options.mesh), data.x, options, batch_size, draw)
    with jax.default_matmul_precision("highest"):  # The one that all platforms have in common.
        rows, batches = _split(rng, usual, roles, num_samples)
        return _learn(usual, rows, batches, likelihood, data.columns)


def _split(
    rng: np.random.Generator, usual: Source, rows: Roles, num_samples: int
) -> tuple[Roles, Roles]:
    """The single rows and the batches in each role. Copies of a row share a role."""
    batches = draw_batches(rng, rows, usual.batch_size, num_samples)
    shuffled = np.concatenate(rows)
    used = shuffled[np.isin(shuffled, np.concatenate([*_capped(rows), *batches], axis=None))]
    extremes = find_extremes(usual, used)
    if extremes.sway_average or extremes.sway_tail:  # They stay, since a heavy tail may be usual.
        extremes.warn("The monitor takes them for usual, so it may miss a shift.")
    firsts = originals(usual, used)
    if firsts is None:
        return _capped(rows), batches

    sizes, needed = np.bincount(firsts), fewest_rows(usual.batch_size)
    if np.count_nonzero(sizes) < needed:
        warn(
            f"x repeats {np.count_nonzero(sizes):,} different rows, but this monitor needs "
            f"{needed:,}. Unless new rows repeat them too, it will raise too many false alarms. "
            "Pass more rows that differ."
        )
    # A row that is too frequent for one role to hold is one that new rows will repeat.
    is_frequent = sizes[firsts] > 2 * len(used) / needed
    rows = roles_by_group(rng, used, np.where(is_frequent, np.arange(len(used)), firsts))
    return _capped(rows), draw_batches(rng, rows, usual.batch_size, num_samples)


def _capped(rows: Roles) -> Roles:
    return Roles(*(part[:most] for part, most in zip(rows, MAX_ROWS, strict=True)))


def _learn(
    usual: Source,
    rows: Roles,
    batches: Roles,
    likelihood: Likelihood | LikelihoodTree | None,
    columns: Columns,
) -> Monitor:
    net, params, draw = usual.net, usual.params, usual.draw
    order = layer_order(net, params, draw, usual.read(batches.learning[0]))
    classifier = None if likelihood is None else Classifier(likelihood, _one_draw(usual, batches))

    view = choose_view(usual, rows)
    row_test = fit_row_test(usual, rows, view, classifier)
    batch_test: BatchTest | PooledTest
    if not view.fillers and len(view.layers) >= len(order):  # A lone row has statistics everywhere.
        batch_test = fit_pooled_test(usual, batches, rows, view, row_test.metric)
    else:
        batch_test = fit_batch_test(usual, batches)
    _check_references(batch_test.reference, row_test.reference)

    monitor = Monitor(
        _batches=batch_test,
        _rows=row_test,
        _checksum=checksum(params),
        _batch_size=usual.batch_size,
        _layers=tuple((path, draw[path].mean.shape[1:]) for path in order),
        _row_shapes=tuple(leaf.shape[1:] for leaf in jax.tree.leaves(usual.x)),
        _copies=view.copies,
        columns=columns,
        _crc=crc(params),
        _precision="highest",
        _row_types=tuple(leaf.dtype.name for leaf in jax.tree.leaves(abstract_rows(usual.x, 1))),
        _num_batched=len(np.unique(batches.reference)),
    )
    return jax.device_put(jax.device_get(monitor))  # It is then tied to no mesh.


def _read(reader: Reader, x: Inputs | Iterable[Inputs], batch_size: int, num_samples: int) -> Data:
    if not loaders.is_loader(x):
        return reader.data(x, "x")
    wanted = max(2 * num_samples * batch_size, 2 * max(MAX_ROWS))
    sample = functools.partial(loaders.sample, wanted=wanted, needed=fewest_rows(batch_size))
    return gathered(reader.batches(x, "x"), "x", sample)


def _one_draw(usual: Source, batches: Roles) -> Stats:
    """The statistics that give the entropy: the running ones, or else the usual batch's."""
    if usual.net.running_stats is not None:
        return running_stats(usual.net, usual.params, usual.read(batches.learning[0]))
    size = usual.chunk_size(batches.tuning)
    stats = map_chunks(usual.batch_stats, batches.learning[:_AVERAGED], size)
    return jax.tree.map(lambda leaf: leaf.mean(0, keepdims=True), stats)


def _check_references(*references: jax.typing.ArrayLike) -> None:
    if not all(np.isfinite(scores).all() for scores in references):
        raise ValueError(
            "The statistics of some rows of x overflow, though the rows are finite. Drop or clip "
            "rows with extreme values, or scale the inputs as in training."
        )

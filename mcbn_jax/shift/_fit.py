"""Learning a `Monitor` from usual inputs."""

from collections.abc import Iterable

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int, PRNGKeyArray

from mcbn_jax._base.pytrees import is_concrete, take_rows
from mcbn_jax._base.types import Inputs, Params
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.inputs import as_unread_rows, is_iterable_of_batches
from mcbn_jax._checks.limits import MAX_RESULT_BYTES, check_working_size
from mcbn_jax._checks.settings import as_count, as_key
from mcbn_jax._engine.devices import placed
from mcbn_jax._engine.options import as_options
from mcbn_jax.centering import running_stats
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._classification import Classification
from mcbn_jax.likelihoods._heads import as_likelihood
from mcbn_jax.likelihoods._protocol import LikelihoodTree
from mcbn_jax.network import Network, Stats
from mcbn_jax.sampling._batch_stats import NO_VARIANCE, check_finite, check_model, stats_of_batches
from mcbn_jax.shift import _usual
from mcbn_jax.shift._fit_rows import MAX_ROWS, Classifier, fit_rows
from mcbn_jax.shift._gathering import Source
from mcbn_jax.shift._learning import learn
from mcbn_jax.shift._metric import score
from mcbn_jax.shift._monitor import Monitor
from mcbn_jax.shift._order import layer_order
from mcbn_jax.shift._parts import BatchTest, Layout
from mcbn_jax.shift._usual import Split
from mcbn_jax.shift._weights import checksum

_FEWEST_SAMPLES = 20  # With fewer, no p-value falls below 0.05.
_COPIES_HELD = 4  # Of `num_samples` statistics: two parts, and their features.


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
      each layer's log Mahalanobis distance. A score is the log-sum-exp of those over the layers.
    - Half gives the reference scores, among which a new score is ranked.

    That is done once for batches and once for single rows. It costs `2.5 * num_samples` passes over
    a batch, and what `novelty` costs for up to 7,168 rows. It cannot be traced.

    Args:
        key: A random key.
        net: The network.
        params: Its parameters.
        x: Usual inputs, best ones that the model did not train on: at least `20 * batch_size` rows
            and at least 100. More rows make the tests sharper and the rate of false alarms more
            exact. Arrays in any form that `predict` takes, memory maps, or a shuffled loader of
            inputs without targets. A loader may have any batch size and be endless. It is read
            into host memory until it starts over, or has given 1 GiB or `2 * num_samples` batches
            of `batch_size`, but at least 8,192 rows. Pass a list of batches as `iter(batches)`.
        batch_size: The rows in each batch that `detect` will get. It need not be that of training.
            Larger batches show smaller shifts.
        likelihood: With a classifier's, `novelty` weighs the entropy too, under the running
            statistics or else the usual batch's. A regression's is accepted and changes nothing.
            For several heads, a pytree as for `predict`.
        num_samples: The number of reference batches, and of those that the covariance is learnt
            from. The smallest p-value of `detect` is `1 / (1 + num_samples)`.
        mesh: Devices to spread the batches and rows over.
        memory_budget: Bytes of rows to hold at once, with the default of `predict`.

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
    likelihood = _only_classifiers(likelihood)
    if not is_concrete(key, params, x, likelihood):
        raise TypeError("shift.fit cannot be traced. Call it outside jit, and pass the monitor in.")
    x, num_rows = _read(x, batch_size, num_samples)
    stats_bytes = check_model(net, params, x, "x", batch_size)
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    parts = _usual.split(rng, num_rows, batch_size)
    held = num_samples * _COPIES_HELD * (stats_bytes + batch_size * parts.learning.itemsize)
    request = f"The statistics of {num_samples:,} batches"
    check_working_size(held, MAX_RESULT_BYTES, options.budget, request, "Lower num_samples")

    source = Source(net, placed(params, mesh), x, options, stats_bytes)
    batches, average = _fit_batches(source, _draw_batches(rng, parts, batch_size, num_samples))
    example = source.read(parts.learning[:batch_size])
    order = layer_order(net, params, average, example)
    classifier = None
    if likelihood is not None:
        standard = average if net.running_stats is None else running_stats(net, params, example)
        classifier = Classifier(likelihood, standard)
    rows, copies = fit_rows(source, parts, classifier)

    layout = Layout(
        batch_size=batch_size,
        layers=tuple((path, average[path].mean.shape[1:]) for path in order),
        row=tuple(leaf.shape for leaf in jax.tree.leaves(take_rows(example, 0))),
        copies=copies,
    )
    _check_references(batches.reference, rows.reference)
    monitor = Monitor(layout, batches, rows, checksum(params))
    return jax.device_put(jax.device_get(monitor))  # It is then tied to no mesh.


def _only_classifiers(
    likelihood: Likelihood | LikelihoodTree | None,
) -> Likelihood | LikelihoodTree | None:
    """The same with None for each regression, or None if no classifier is left."""
    if likelihood is None:
        return None
    as_likelihood(likelihood)
    kept = jax.tree.map(
        lambda head: head if isinstance(head, Classification) else None,
        likelihood,
        is_leaf=lambda node: isinstance(node, Likelihood),
    )
    return kept if jax.tree.leaves(kept) else None


def _read(x: Inputs | Iterable[Inputs], batch_size: int, num_samples: int) -> tuple[Inputs, int]:
    if is_iterable_of_batches(x):
        wanted = max(2 * num_samples * batch_size, 2 * max(MAX_ROWS))
        x = _usual.read_loader(x, _usual.rows_needed(batch_size), wanted)
    return as_unread_rows(x, "x")


def _draw_batches(
    rng: np.random.Generator, parts: Split, batch_size: int, num_samples: int
) -> Split:
    """The rows of each part's batches, with shape [T, M]."""

    def draw(rows: Int[np.ndarray, " n"], count: int) -> Int[np.ndarray, "T M"]:
        return np.stack([rng.choice(rows, batch_size, replace=False) for _ in range(count)])

    return Split(
        learning=draw(parts.learning, num_samples),
        tuning=draw(parts.tuning, (num_samples + 1) // 2),
        reference=draw(parts.reference, num_samples),
    )


def _fit_batches(source: Source, batches: Split) -> tuple[BatchTest, Stats]:
    """The test, and the average statistics as a set of one draw."""

    def stats_of(x: Inputs) -> Stats:
        return jax.device_get(stats_of_batches(source.net, source.options, source.params, x).stats)

    size = source.chunk_size(batches.tuning)
    learning = source.map(stats_of, batches.learning, size)
    tuning = source.map(stats_of, batches.tuning, size)
    check_finite(learning)
    check_finite(tuning)
    metric = learn(learning, tuning)
    scores = source.map(lambda x: score(metric, stats_of(x)), batches.reference, size)
    average = jax.tree.map(lambda leaf: leaf.mean(0, keepdims=True), learning)
    return BatchTest(metric, np.sort(scores)), average


def _check_references(*references: jax.typing.ArrayLike) -> None:
    if not all(np.isfinite(scores).all() for scores in references):
        raise ValueError(
            "The statistics of some rows of x overflow, though the rows are finite. Drop or clip "
            "rows with extreme values, or scale the inputs as in training."
        )

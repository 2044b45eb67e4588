"""Whether a batch is like the usual ones."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mcbn_jax._base import pytrees
from mcbn_jax._base.display import brief
from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import is_concrete, unsharded
from mcbn_jax._base.types import Inputs, Params
from mcbn_jax._checks.errors import check_network, explained
from mcbn_jax._data.rows import as_rows
from mcbn_jax._engine import convolutions
from mcbn_jax.network import Network
from mcbn_jax.sampling._batch_stats import _finite_rows, _one_batch, not_finite
from mcbn_jax.shift import _origin
from mcbn_jax.shift._metric import combined, larger_scores
from mcbn_jax.shift._monitor import Monitor
from mcbn_jax.shift._parts import BatchTest
from mcbn_jax.shift._pooling import directions, pooled_scores
from mcbn_jax.shift._ranking import p_values

_LAYERS_SHOWN = 12


@pytrees.register
@dataclass(frozen=True, repr=False, eq=False)
class Detection:
    """What `detect` found in a batch. It is an immutable pytree.

    Attributes:
        p_value: The share of usual batches that look at least as unusual. Small means shifted.
        by_layer: For each layer's path, how far its statistics lie from the usual ones: a
            standardized log distance, about 0 ± 1 for usual batches and larger under a shift. It
            still grows where `p_value` has reached its floor. Each layer normalizes by the new
            inputs themselves, so a shift shows most where it enters and may fade behind that.
        layers: The keys of `by_layer` in the order of the pass, which a pytree's dict forgets.
    """

    p_value: Float[Array, ""]
    by_layer: dict[str, Float[Array, ""]]
    layers: tuple[str, ...] = field(metadata={"static": True})

    def __repr__(self) -> str:
        shown = self.layers
        if len(shown) > _LAYERS_SHOWN and is_concrete(self) and hasattr(self.p_value, "shape"):
            peaks = {path: np.asarray(self.by_layer[path]).max(initial=-np.inf) for path in shown}
            largest = sorted(shown, key=lambda path: -peaks[path])[:_LAYERS_SHOWN]
            shown = tuple(path for path in shown if path in largest)
        width = max(len(str(path)) for path in shown)
        lines = [f"  {path!s:{width}}  {brief(self.by_layer[path])}" for path in shown]
        if len(shown) < len(self.layers):
            lines.append(f"  and {len(self.layers) - len(shown)} layers with lower scores")
        return "\n".join([f"Detection(p_value={brief(self.p_value)})", *lines])


class _Checked(NamedTuple):
    """The result, and what an eager call refuses by."""

    detection: Detection
    finite_rows: Bool[Array, " M"]
    has_its_weights: Bool[Array, ""]


def detect(net: Network, params: Params, monitor: Monitor, batch: Inputs) -> Detection:
    """Tests whether a batch comes from the distribution that `monitor` was fitted on.

    Each layer scores the batch by its distance from the usual ones. Where every layer gives a row
    statistics of its own, as in a convolutional network, that is the distance of the mean direction
    in which the rows deviate. All rows then weigh the same, so use `novelty` to find a few odd
    ones. In any other network it is the distance of the batch's statistics, or of its means alone
    if that is larger. A soft maximum over the layers is ranked among those of n reference batches:

        p_value = (1 + #{reference scores >= score}) / (1 + n)

    It is one compiled call, costs about one pass over the batch, and runs under `jit` and `vmap`.

    An alarm at `p_value <= α` is false for a share α of usual batches, if a batch's rows are drawn
    independently from the distribution of the rows given to `fit`. Neighbouring frames of a video
    or rows sorted by class are not, and raise alarms. Any change counts, also a harmless one such
    as a new mix of classes. A new relation of inputs to targets does not show at all.

    The reference batches overlap, so the rate is approximate: trust it down to about
    `α = 2 * batch_size / rows`, for the rows given to `fit`. Every test in a stream has its own
    chance of a false alarm. For fewer, wait for several alarms in a row, on batches that share no
    row.

    Args:
        net: The network.
        params: The weights that `monitor` was fitted with.
        monitor: From `fit`.
        batch: Exactly `monitor.batch_size` rows, in any form that `predict` takes.

    Raises:
        ValueError: For a batch of another size, or a monitor of another architecture. An eager call
            also refuses a row that is not finite, and other weights. A traced one then gives NaN.

    Examples:
        >>> monitor = mcbn.shift.fit(jax.random.key(0), net, params, x_train, batch_size=5)
        >>> found = mcbn.shift.detect(net, params, monitor, x_test + 10)
        >>> bool(found.p_value < 0.01), bool(found.by_layer["norm_0"] > 3)
        (True, True)
    """
    check_network(net)
    _origin.check_monitor(monitor)
    batch, num_rows = as_rows(batch, "batch")
    _origin.check_rows(monitor, batch, "batch")
    size = monitor.batch_size
    if num_rows != size:
        raise ValueError(
            f"batch has {num_rows} rows, but monitor was fitted for batches of {size}, and the "
            f"usual statistics depend on that number. Pass {size} rows at a time, call `shift.fit` "
            "with another batch_size, or score any number of rows with `shift.novelty`."
        )
    checked = _detect(net, params, monitor, batch)
    _origin.check_weights(checked.has_its_weights)
    if is_concrete(checked.finite_rows) and not np.asarray(checked.finite_rows).all():
        raise not_finite(f"Row {np.asarray(checked.finite_rows).argmin()} of batch")
    return checked.detection


@jit(0)
def _detect(net: Network, params: Params, monitor: Monitor, batch: Inputs) -> _Checked:
    params, monitor, batch = unsharded((params, monitor, batch))
    with explained("batch", batch):
        scores = _scores(net, params, monitor, batch)
    finite_rows = _finite_rows(batch)
    has_its_weights = _origin.has_its_weights(monitor, params)
    is_sound = finite_rows.all() & has_its_weights

    scores = {path: jnp.where(is_sound, score, jnp.nan) for path, score in scores.items()}
    p_value = p_values(monitor._batches.reference, combined(scores))[0]
    by_layer = {path: score[0] for path, score in scores.items()}
    return _Checked(Detection(p_value, by_layer, monitor.layers), finite_rows, has_its_weights)


def _scores(
    net: Network, params: Params, monitor: Monitor, batch: Inputs
) -> dict[str, Float[Array, " 1"]]:
    test = monitor._batches
    if isinstance(test, BatchTest):
        stats = convolutions.call(functools.partial(_one_batch, net, params), batch)
        _origin.check_layers(monitor, stats)
        one_draw = jax.tree.map(lambda leaf: leaf[None], stats)
        return larger_scores(test.metric, test.means, one_draw)
    stats_of = functools.partial(_origin.checked_row_stats, net, params, monitor)
    by_row = directions(monitor._rows.metric, jax.vmap(stats_of)(batch))
    means = {path: rows.mean(0, keepdims=True) for path, rows in by_row.items()}
    return pooled_scores(test.pools, means, monitor.batch_size)

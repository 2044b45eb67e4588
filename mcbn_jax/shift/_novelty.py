"""Whether single rows are like the usual ones."""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import length, unsharded
from mcbn_jax._base.types import Inputs, Params
from mcbn_jax._checks.errors import check_network, explained
from mcbn_jax._data.rows import as_rows
from mcbn_jax._engine.options import Options, as_options
from mcbn_jax.network import Network
from mcbn_jax.sampling._batch_stats import _finite_rows
from mcbn_jax.shift import _origin
from mcbn_jax.shift._metric import score
from mcbn_jax.shift._monitor import Monitor
from mcbn_jax.shift._ranking import p_values
from mcbn_jax.shift._rows import entropies, map_rows, with_entropy


def novelty(
    net: Network,
    params: Params,
    monitor: Monitor,
    x: Inputs,
    *,
    memory_budget: int | None = None,
) -> Float[Array, " N"]:
    """A p-value for each row: the share of usual rows that look at least as unusual.

    An image or a sequence has statistics of its own, over its positions. The layers in which it has
    them are used, and no others. In a network without such a layer, the row joins a fixed batch of
    15 made-up rows. Its score is the distance of those statistics from the usual ones. If `fit` was
    given a classifier's likelihood, the score is `-log P(distance) - log P(entropy)`, with the tail
    probabilities of usual rows. It is ranked among the scores of the n reference rows:

        p = (1 + #{reference scores >= score}) / (1 + n)

    For a row from the distribution of those given to `fit`, `P(p <= α) <= α`, whatever the model.
    That holds on average over the reference rows, and needs rows that the model did not train on.
    A row's p-value does not depend on the other rows of `x`.

    It is one compiled call, and runs under `jit`. It costs one pass for an image, that of 16 rows
    in a dense network, and one more for the entropy.

    Args:
        net: The network.
        params: The weights that `monitor` was fitted with.
        monitor: From `fit`.
        x: Any number of rows, in any form that `predict` takes.
        memory_budget: Bytes of temporary memory, with the default of `predict`.

    Returns:
        The p-values, from `1 / (1 + n)` to 1. Small means unusual. A row that is not finite gets
        NaN, so flag rows by `~(p > α)` to include those.

    Raises:
        ValueError: For a monitor of another architecture. An eager call also refuses other weights.
            A traced one then gives NaN.

    Examples:
        >>> monitor = mcbn.shift.fit(jax.random.key(0), net, params, x_train, batch_size=5)
        >>> rows = jnp.array([[0.1, -0.2, 0.3], [9.0, 0.0, -9.0]])
        >>> (mcbn.shift.novelty(net, params, monitor, rows) < 0.05).tolist()
        [False, True]
    """
    check_network(net)
    _origin.check_monitor(monitor)
    options = as_options(None, memory_budget)
    x, _ = as_rows(x, "x")
    _origin.check_rows(monitor, x, "x")
    p, has_its_weights = _novelty(net, options, params, monitor, x)
    _origin.check_weights(has_its_weights)
    return p


@jit(0, 1)
def _novelty(
    net: Network, options: Options, params: Params, monitor: Monitor, x: Inputs
) -> tuple[Float[Array, " N"], Bool[Array, ""]]:
    params, monitor, x = unsharded((params, monitor, x))
    metric, reference, _, doubt = monitor._rows
    has_its_weights = _origin.has_its_weights(monitor, params)
    if length(x) == 0:
        return jnp.zeros(0, reference.dtype), has_its_weights

    stats_of = functools.partial(_origin.checked_row_stats, net, params, monitor)
    with explained("x", x):
        scores = map_rows(stats_of, functools.partial(score, metric), x, options)
    if doubt is not None:
        entropy = entropies(net, options, params, doubt.stats, doubt.likelihood, x)
        scores = with_entropy(doubt, scores, entropy)
    is_sound = _finite_rows(x) & has_its_weights
    return jnp.where(is_sound, p_values(reference, scores), jnp.nan), has_its_weights

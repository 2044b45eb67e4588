"""The temperature of a classifier, from stored logits or from the network."""

import functools
from typing import Any

import jax
from jax.sharding import Mesh
from jaxtyping import Array

from mcbn_jax._base.pytrees import unsharded
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.targets import as_labels
from mcbn_jax._engine.compile import jit_passes
from mcbn_jax._engine.devices import placed
from mcbn_jax._engine.options import Options, as_options
from mcbn_jax._engine.passes import Extras, Passes, as_query
from mcbn_jax._fitting import report, temperature, unchecked
from mcbn_jax.likelihoods import Bernoulli, Categorical
from mcbn_jax.likelihoods._protocol import as_samples
from mcbn_jax.network import Network, Stats

_CATEGORICAL = Categorical()


def fit_temperature(
    samples: Any,
    y: Any,
    likelihood: Categorical | Bernoulli = _CATEGORICAL,
    *,
    where: Any = None,
    full_output: bool = False,
) -> Any:
    """Fits the temperature through the average of probabilities.

    It minimizes the mean of `-log E_t[softmax(samples_t / temperature)[y]]` between 0.01 and 100.
    Reaching a bound raises a warning, or under `jit` shows in `info.at_bound`.

    Args:
        samples: Logits of shape [T, N, ...], from `sample_outputs` on rows not trained on.
        y: Their labels.
        likelihood: The kind to return. Its own temperature is ignored.
        where: Which labels to use, with the shape of `y` or of its leading axes.
        full_output: Whether to return `(likelihood, FitInfo)`.

    Examples:
        >>> mcbn.calibration.fit_temperature([[[4.0, 0.0]] * 4], [0, 0, 0, 1])
        Categorical(temperature=3.641)
    """
    _check_classifier(likelihood)
    samples = as_samples(samples, likelihood)
    labels, mask = _labels(samples, y, likelihood, where)
    best, loss, bounds = temperature.search(
        functools.partial(_stored_losses, samples, likelihood, labels, mask)
    )
    return report(unchecked(likelihood, best), loss, bounds, full_output)


def fit_temperature_streaming(
    net: Network,
    params: Any,
    stats: Stats,
    x: Any,
    y: Any,
    likelihood: Categorical | Bernoulli = _CATEGORICAL,
    *,
    where: Any = None,
    full_output: bool = False,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
) -> Any:
    """`fit_temperature` without storing the outputs, for dense prediction.

    It runs the T passes twice, in the memory of `predict`, whose arguments it shares.
    """
    _check_classifier(likelihood)
    check_network(net)
    options = as_options(mesh, memory_budget)
    model = as_query(params, stats, x, mesh)
    outputs = jax.eval_shape(lambda query: Passes(net, query, options).stack(), model)
    labels, mask = placed(_labels(outputs, y, likelihood, where), mesh)
    best, loss, bounds = temperature.search(
        functools.partial(_streamed_losses, net, options, model, likelihood, labels, mask)
    )
    return report(unchecked(likelihood, best), loss, bounds, full_output)


def _check_classifier(likelihood: Any) -> None:
    if not isinstance(likelihood, Categorical | Bernoulli):
        raise TypeError(
            f"likelihood must be Categorical() or Bernoulli(), but got {likelihood!r}. For "
            "regression use `tau.fit` or `fit_scales`."
        )


def _labels(outputs: Any, y: Any, likelihood: Any, where: Any) -> tuple[Array, Array]:
    *shape, num_classes = jax.eval_shape(likelihood._logits, outputs).shape[1:]
    labels, mask = as_labels(y, tuple(shape), num_classes, where)
    if not labels.size:
        raise ValueError("y has no rows, so there is nothing to fit. Pass validation data.")
    return labels.reshape(labels.shape or 1), mask.reshape(mask.shape or 1)


@jax.jit
def _stored_losses(samples: Array, likelihood: Any, labels: Array, mask: Array, grid: Array) -> Any:
    samples, labels, mask = unsharded((samples, labels, mask))
    totals = temperature.label_totals(samples, None, likelihood, labels, grid)
    return temperature.row_losses(totals, len(samples), mask).sum(0) / mask.sum()


@jit_passes(static_argnums=(0, 1))
def _streamed_losses(
    net: Network, options: Options, model: Any, kind: Any, labels: Array, mask: Array, grid: Array
) -> Any:
    passes = Passes(net, model, options)
    passes.check(kind)
    losses = passes.fold(
        lambda outputs, valid, extras: temperature.label_totals(
            outputs, valid, kind, extras.per_row[0], extras.shared
        ),
        lambda totals, extras: temperature.row_losses(totals, passes.num_draws, extras.per_row[1]),
        Extras(grid, unsharded((labels, mask))),
    )
    return losses.sum(0) / mask.sum()

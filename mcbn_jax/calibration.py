"""Temperatures, variance scales and the batch size, chosen on validation data."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray

from mcbn_jax import _passes, tau
from mcbn_jax._fitting import report, temperature, unchecked, variances
from mcbn_jax._inputs import as_count, as_rows
from mcbn_jax._mesh import placed, unsharded
from mcbn_jax._outputs import as_samples, check_likelihood, class_logits
from mcbn_jax._passes import Options, Passes
from mcbn_jax._targets import as_labels
from mcbn_jax.kernel import sample_outputs
from mcbn_jax.likelihoods import Bernoulli, Categorical, Gaussian, Heteroscedastic, Likelihood
from mcbn_jax.network import Network, Stats
from mcbn_jax.sampling import sample_stats

__all__ = [
    "BatchSizeChoice",
    "choose_batch_size",
    "fit_scales",
    "fit_temperature",
    "fit_temperature_streaming",
]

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

    Example:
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
    options = _passes.options(net, mesh, memory_budget)
    model = placed((params, stats, as_rows(x, "x")[0]), mesh)
    outputs = jax.eval_shape(lambda p, s, x: Passes(net, p, s, x, options).stack(), *model)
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
    *shape, num_classes = jax.eval_shape(class_logits, outputs, likelihood).shape[1:]
    labels, mask = as_labels(y, tuple(shape), num_classes, where)
    if not labels.size:
        raise ValueError("y has no rows, so there is nothing to fit. Pass validation data.")
    return labels.reshape(labels.shape or 1), mask.reshape(mask.shape or 1)


@jax.jit
def _stored_losses(samples: Array, likelihood: Any, labels: Array, mask: Array, grid: Array) -> Any:
    samples, labels, mask = unsharded((samples, labels, mask))
    totals = temperature.label_totals(samples, None, likelihood, labels, grid)
    return temperature.row_losses(totals, len(samples), mask).sum(0) / mask.sum()


@functools.partial(jax.jit, static_argnums=(0, 1))
def _streamed_losses(
    net: Network, options: Options, model: Any, kind: Any, labels: Array, mask: Array, grid: Array
) -> Any:
    params, stats, x = model
    passes = Passes(net, params, stats, x, options)
    passes.check(kind)
    losses = passes.fold(
        lambda outputs, valid, grid, row: (
            temperature.label_totals(outputs, valid, kind, row[0], grid),
        ),
        lambda totals, _, row: temperature.row_losses(totals[0], passes.num_draws, row[1]),
        grid,
        unsharded((labels, mask)),
    )
    return losses.sum(0) / mask.sum()


def fit_scales(
    samples: Any, y: Any, *, objective: str = "nll", where: Any = None, full_output: bool = False
) -> Any:
    """Fits both scales of `Heteroscedastic`, for each output.

    `samples` is the pair `(means, variances)` from `sample_outputs`. All else is as in `tau.fit`.
    """
    data = variances.residuals(samples, y, Heteroscedastic(), objective, where)
    noise, scale, loss, bounds = variances.fit(data, objective, True)
    return report(unchecked(Heteroscedastic(), scale, noise), loss, bounds, full_output)


class BatchSizeChoice(NamedTuple):
    """The result of `choose_batch_size`.

    Attributes:
        batch_size: The best candidate.
        stats: Its draws.
        likelihood: The likelihood fitted to them.
        losses: Each candidate's validation score. Lower is better.
    """

    batch_size: int
    stats: Stats
    likelihood: Likelihood
    losses: dict[int, float]

    def __repr__(self) -> str:
        losses = ", ".join(f"{size}: {loss:.4g}" for size, loss in self.losses.items())
        return (
            f"BatchSizeChoice(batch_size={self.batch_size}, likelihood={self.likelihood}, "
            f"losses={{{losses}}})"
        )


def choose_batch_size(
    key: PRNGKeyArray,
    net: Network,
    params: Any,
    data: Any,
    x: Any,
    y: Any,
    likelihood: Likelihood,
    *,
    batch_sizes: Sequence[int],
    num_samples: int,
    objective: str = "nll",
    where: Any = None,
) -> BatchSizeChoice:
    """Chooses the batch size of the draws by validation score, on the host.

    Smaller batches spread the draws more. Each candidate is scored after its own fit of the
    likelihood, since that is how it would be used.

    Args:
        key: A random key, the same for every candidate.
        net: The network.
        params: Its parameters.
        data: The training inputs.
        x: Validation inputs.
        y: Their targets.
        likelihood: The kind to fit. Its own values are ignored.
        batch_sizes: The candidates. Include the size used in training.
        num_samples: T, the number of draws.
        objective: As in `tau.fit`. Classification has `"nll"` only.
        where: Which targets to use.
    """
    check_likelihood(likelihood)
    sizes = [as_count(size, "batch_sizes", 2) for size in batch_sizes]
    if not sizes:
        raise ValueError("batch_sizes is empty. Pass candidates such as [16, 32, 64].")
    if isinstance(likelihood, Categorical | Bernoulli) and objective != "nll":
        raise ValueError(f"objective must be 'nll' for classification, but got {objective!r}.")

    def fit(stats: Stats) -> Any:
        shared: dict[str, Any] = {"where": where, "full_output": True}
        if isinstance(likelihood, Categorical | Bernoulli):
            return fit_temperature_streaming(net, params, stats, x, y, likelihood, **shared)
        fitter: Any = tau.fit if isinstance(likelihood, Gaussian) else fit_scales
        return fitter(sample_outputs(net, params, stats, x), y, objective=objective, **shared)

    fits, losses = {}, {}
    for size in sizes:
        stats = sample_stats(key, net, params, data, batch_size=size, num_samples=num_samples)
        with warnings.catch_warnings(record=True) as caught:  # Only the winner's are of interest.
            warnings.simplefilter("always", UserWarning)
            fitted, info = fit(stats)
        fits[size], losses[size] = (stats, fitted, caught), float(jnp.mean(info.loss))
    best = min(losses, key=losses.__getitem__)
    stats, fitted, caught = fits[best]
    for warning in caught:
        warnings.warn(warning.message, stacklevel=2)
    return BatchSizeChoice(best, stats, fitted, losses)

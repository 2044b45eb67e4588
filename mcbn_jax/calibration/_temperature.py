"""The temperature of a classifier, from stored logits or from the network."""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple, Self, overload

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float
from typing_extensions import TypeVar

from mcbn_jax._base.programs import jit, quick_jit
from mcbn_jax._base.pytrees import is_concrete, unsharded, with_values
from mcbn_jax._base.types import AnyArray, ArrayLike, Inputs, Params, PyTree, Samples, Shapes
from mcbn_jax._checks.errors import check_network
from mcbn_jax._data.reader import ArgumentNames
from mcbn_jax._data.targets import Masked, read_labels
from mcbn_jax._engine.devices import Options, as_options, placed
from mcbn_jax._engine.diagnose import reader_for
from mcbn_jax._engine.passes import Extras, Passes, Query, as_query
from mcbn_jax._fitting import FitInfo, outliers, report, temperature
from mcbn_jax._fitting.outliers import Outliers
from mcbn_jax._math.moments import Valid
from mcbn_jax.likelihoods import Categorical
from mcbn_jax.likelihoods._classification import Classification
from mcbn_jax.likelihoods._evidence import Evidence, Packed, SummaryWithEvidence
from mcbn_jax.likelihoods._protocol import as_samples, is_custom, unsupported
from mcbn_jax.network import Network, Stats

_Kind = TypeVar("_Kind", bound=Classification, default=Categorical)
_CATEGORICAL = Categorical()


class _Sweep(NamedTuple):
    """What one pass over the data shows.

    Attributes:
        losses: The loss at each temperature of a grid.
        evidence: That of the outputs.
        outliers: By the grid's last two temperatures, as `outliers.HOT_TEMPERATURES` explains.
    """

    losses: Float[Array, " K"]
    evidence: Packed
    outliers: Outliers

    @classmethod
    def of(cls, row_losses: Float[Array, "N K"], labels: Masked, evidence: Evidence) -> Self:
        leads = row_losses[:, -1] - row_losses[:, -2]
        found = Outliers.of(leads[:, None, None])
        return cls(row_losses.sum(0) / labels.mask.sum(), evidence.packed(), found)


@overload
def fit_temperature(
    samples: Samples,
    y: ArrayLike,
    likelihood: _Kind = ...,
    *,
    where: ArrayLike | None = ...,
    full_output: Literal[False] = ...,
) -> _Kind: ...
@overload
def fit_temperature(
    samples: Samples,
    y: ArrayLike,
    likelihood: _Kind = ...,
    *,
    where: ArrayLike | None = ...,
    full_output: Literal[True],
) -> tuple[_Kind, FitInfo]: ...
@overload
def fit_temperature(
    samples: Samples,
    y: ArrayLike,
    likelihood: _Kind = ...,
    *,
    where: ArrayLike | None = ...,
    full_output: bool,
) -> _Kind | tuple[_Kind, FitInfo]: ...
def fit_temperature(
    samples: Samples,
    y: ArrayLike,
    likelihood: Classification = _CATEGORICAL,
    *,
    where: ArrayLike | None = None,
    full_output: bool = False,
) -> Classification | tuple[Classification, FitInfo]:
    """Fits the temperature through the average of probabilities.

    It minimizes the mean of `-log E_t[softmax(samples_t / temperature)[y]]` between 0.01 and 100.
    An eager call that reaches a bound looks on, from 1e-10 to 1e10, and warns if it finds no clear
    minimum there either. Under `jit` the bound shows in `info.at_bound`. An eager call also warns
    of a few rows whose logits outweigh all others, and names them.

    Args:
        samples: Logits of shape [T, N, ...], from `sample_outputs` on rows not trained on.
        y: Their labels.
        likelihood: The kind to return. Its own temperature is ignored.
        where: Which labels to use, with the shape of `y` or of its leading axes.
        full_output: Whether to return `(likelihood, FitInfo)`.

    Returns:
        A likelihood of that kind with the fitted temperature, and on request how the fit ended.

    Examples:
        >>> mcbn.calibration.fit_temperature([[[4.0, 0.0]] * 4], [0, 0, 0, 1])
        Categorical(temperature=3.641)
    """
    _check_classifier(likelihood)
    samples = as_samples(samples, likelihood)
    labels = _labels(samples, y, likelihood, where)
    best = _search(functools.partial(_stored_losses, samples, likelihood, labels), likelihood)
    fitted = with_values(likelihood, temperature=best.temperature)
    return report(fitted, best.loss, best.bounds, full_output)


@overload
def fit_temperature_streaming(
    net: Network,
    params: Params,
    stats: Stats,
    x: Inputs,
    y: ArrayLike | None,
    likelihood: _Kind = ...,
    *,
    where: ArrayLike | None = ...,
    full_output: Literal[False] = ...,
    mesh: Mesh | None = ...,
    memory_budget: int | None = ...,
) -> _Kind: ...
@overload
def fit_temperature_streaming(
    net: Network,
    params: Params,
    stats: Stats,
    x: Inputs,
    y: ArrayLike | None,
    likelihood: _Kind = ...,
    *,
    where: ArrayLike | None = ...,
    full_output: Literal[True],
    mesh: Mesh | None = ...,
    memory_budget: int | None = ...,
) -> tuple[_Kind, FitInfo]: ...
@overload
def fit_temperature_streaming(
    net: Network,
    params: Params,
    stats: Stats,
    x: Inputs,
    y: ArrayLike | None,
    likelihood: _Kind = ...,
    *,
    where: ArrayLike | None = ...,
    full_output: bool,
    mesh: Mesh | None = ...,
    memory_budget: int | None = ...,
) -> _Kind | tuple[_Kind, FitInfo]: ...
def fit_temperature_streaming(
    net: Network,
    params: Params,
    stats: Stats,
    x: Inputs,
    y: ArrayLike | None,
    likelihood: Classification = _CATEGORICAL,
    *,
    where: ArrayLike | None = None,
    full_output: bool = False,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
) -> Classification | tuple[Classification, FitInfo]:
    """`fit_temperature` without storing the outputs, for dense prediction.

    It runs the T passes twice, in the memory of `predict`. Looking past a bound takes up to three
    more runs.

    Args:
        net: The network.
        params: Its parameters.
        stats: The draws.
        x: Rows that were not trained on.
        y: Their labels, or None if `x` is a loader of `(inputs, labels)`.
        likelihood: As in `fit_temperature`.
        where: As in `fit_temperature`.
        full_output: As in `fit_temperature`.
        mesh: As in `predict`.
        memory_budget: As in `predict`.

    Returns:
        What `fit_temperature` returns.
    """
    _check_classifier(likelihood)
    check_network(net)
    options = as_options(mesh, memory_budget)
    data = reader_for(net, params).labelled(x, y, where, ArgumentNames())
    query = as_query(params, stats, data.x, mesh)
    samples = jax.eval_shape(lambda query: Passes(net, query, options).stack(), query)
    labels = placed(_labels(samples, data.y, likelihood, data.where), mesh)
    sweep = functools.partial(_streamed_losses, net, options, query, likelihood, labels)
    best = _search(sweep, likelihood)
    fitted = with_values(likelihood, temperature=best.temperature)
    return report(fitted, best.loss, best.bounds, full_output)


def _check_classifier(likelihood: object) -> None:
    if not isinstance(likelihood, Classification):
        raise TypeError(
            f"likelihood must be Categorical() or Bernoulli(), but got {likelihood!r}. For "
            "regression use `tau.fit` or `fit_scales`."
        )
    if is_custom(type(likelihood)):
        remedy = "Fit Categorical() or Bernoulli(), and pass its temperature to your class."
        raise unsupported(likelihood, "The fit of a temperature", remedy)


def _labels(
    samples: Samples | Shapes, y: ArrayLike, likelihood: Classification, where: ArrayLike | None
) -> Masked:
    """The labels, with at least a row axis."""
    _, *shape, num_classes = jax.eval_shape(likelihood._logits, samples).shape
    labels = read_labels(y, tuple(shape), num_classes, where).as_labels(tuple(shape), num_classes)
    if not labels.values.size:
        raise ValueError("y has no rows, so there is nothing to fit. Pass validation data.")
    return labels if shape else jax.tree.map(jnp.atleast_1d, labels)


def _search(
    sweep: Callable[[Float[AnyArray, " K"]], _Sweep], likelihood: Classification
) -> temperature.Fit:
    """The best temperature. The outputs are checked after the first sweep."""
    sweeps: list[_Sweep] = []

    def losses_at(grid: Float[AnyArray, " K"]) -> Float[Array, " K"]:
        sweeps.append(sweep(grid))
        if len(sweeps) == 1 and is_concrete(sweeps[0].evidence):
            seen = Evidence.read(sweeps[0].evidence)
            likelihood._check_kind(seen)
            if likelihood._is_saturated(seen):
                likelihood._warn_of_saturation()
        return sweeps[-1].losses

    best = temperature.search(losses_at)
    if is_concrete(best):
        # The first grid is hot enough, unless the logits are on another scale altogether.
        is_hotter = float(best.temperature) > 2 * outliers.HOT_TEMPERATURES[-1]
        outliers.warn_of(sweeps[-2 if is_hotter else 0].outliers.rows, "y")
    return best


@quick_jit()
def _stored_losses(
    samples: Array, likelihood: Classification, labels: Masked, grid: Float[Array, " K"]
) -> _Sweep:
    samples, labels = unsharded((samples, labels))
    totals = temperature.label_totals(samples, None, likelihood, labels.values, grid)
    losses = temperature.row_losses(totals, len(samples), labels.mask)
    return _Sweep.of(losses, labels, likelihood._evidence(samples, labels.mask))


@jit(0, 1)
def _streamed_losses(
    net: Network,
    options: Options,
    query: Query,
    likelihood: Classification,
    labels: Masked,
    grid: Float[Array, " K"],
) -> _Sweep:
    passes = Passes(net, query, options)
    passes.check(likelihood)

    def reduce(samples: Samples, valid: Valid, extras: Extras) -> SummaryWithEvidence:
        labels, grid = extras.per_row, extras.shared
        totals = temperature.label_totals(samples, valid, likelihood, labels.values, grid)
        return SummaryWithEvidence(totals, likelihood._evidence(samples, labels.mask))

    def finish(seen: SummaryWithEvidence, extras: Extras) -> tuple[Float[Array, "N K"], PyTree]:
        losses = temperature.row_losses(seen.summary, passes.num_draws, extras.per_row.mask)
        return losses, seen.evidence

    losses, evidence = passes.fold(reduce, finish, Extras(shared=grid, per_row=unsharded(labels)))
    return _Sweep.of(losses, labels, evidence)

"""The batch size of the draws."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from mcbn_jax import tau
from mcbn_jax._base.pytrees import length
from mcbn_jax._base.types import ArrayLike, Inputs, Params
from mcbn_jax._base.warn import Caution, collecting, warn
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.limits import MAX_CANDIDATES, MAX_RESULT_BYTES, limit_for_draws
from mcbn_jax._checks.settings import as_count
from mcbn_jax._data.reader import ArgumentNames
from mcbn_jax._engine.diagnose import reader_for
from mcbn_jax._fitting import FitInfo
from mcbn_jax.calibration._labelled import check_correlated
from mcbn_jax.calibration._scales import fit_scales
from mcbn_jax.calibration._temperature import fit_temperature_streaming
from mcbn_jax.kernel import sample_outputs
from mcbn_jax.likelihoods import Gaussian, Heteroscedastic, Likelihood
from mcbn_jax.likelihoods._classification import Classification
from mcbn_jax.likelihoods._protocol import check_likelihood
from mcbn_jax.network import Network, Stats
from mcbn_jax.sampling import sample_stats

_REGRESSION_FITS: dict[type[Likelihood], Callable[..., tuple[Likelihood, FitInfo]]] = {
    Gaussian: tau.fit,
    Heteroscedastic: fit_scales,
}


class _Candidate(NamedTuple):
    batch_size: int
    stats: Stats
    likelihood: Likelihood
    loss: float
    cautions: list[Caution]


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
    params: Params,
    data: Inputs,
    x: Inputs,
    y: ArrayLike | None,
    likelihood: Likelihood,
    *,
    batch_sizes: Sequence[int],
    num_samples: int,
    objective: str = "nll",
    correlated: bool = False,
    where: ArrayLike | None = None,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
    max_result_bytes: int = MAX_RESULT_BYTES,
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
        y: Their targets, or None if `x` is a loader of `(inputs, targets)`.
        likelihood: The kind to fit. Its own values are ignored.
        batch_sizes: The candidates. Include the size used in training.
        num_samples: T, the number of draws.
        objective: As in `tau.fit`. Classification has `"nll"` only.
        correlated: As in `tau.fit`.
        where: Which targets to use.
        mesh: As in `predict`.
        memory_budget: As in `predict`.
        max_result_bytes: The most that a regression's stored samples may take. By default 2 GiB.
            Above that, it also admits more draws.

    Returns:
        The best size, its draws and their likelihood, and each candidate's score.
    """
    check_likelihood(likelihood)
    check_network(net)
    reader = reader_for(net, params)
    training = reader.data(data, "data")
    val = reader.with_columns_of(training).labelled(x, y, where, ArgumentNames())
    sizes = _as_sizes(batch_sizes, length(training.x))
    is_classifier = isinstance(likelihood, Classification)
    if is_classifier and objective != "nll":
        raise ValueError(f"objective must be 'nll' for classification, but got {objective!r}.")
    check_correlated(correlated, likelihood)
    if not is_classifier and type(likelihood) not in _REGRESSION_FITS:
        raise TypeError(
            f"choose_batch_size has no fit for {type(likelihood).__name__}. Pass Gaussian(1.0), "
            "Heteroscedastic(), Categorical() or Bernoulli()."
        )

    def fit(stats: Stats) -> tuple[Likelihood, FitInfo]:
        if isinstance(likelihood, Classification):
            return fit_temperature_streaming(
                net,
                params,
                stats,
                val.x,
                val.y,
                likelihood,
                where=val.where,
                full_output=True,
                mesh=mesh,
                memory_budget=memory_budget,
            )
        samples = sample_outputs(
            net,
            params,
            stats,
            val.x,
            mesh=mesh,
            memory_budget=memory_budget,
            max_result_bytes=max_result_bytes,
        )
        fit_regression = _REGRESSION_FITS[type(likelihood)]
        return fit_regression(
            samples,
            val.y,
            objective=objective,
            correlated=correlated,
            where=val.where,
            full_output=True,
        )

    def try_size(size: int) -> _Candidate:
        stats = sample_stats(
            key,
            net,
            params,
            training.x,
            batch_size=size,
            num_samples=num_samples,
            mesh=mesh,
            memory_budget=memory_budget,
            max_result_bytes=limit_for_draws(max_result_bytes),
        )
        with collecting() as cautions:  # Only the winner's are of interest.
            fitted, info = fit(stats)
        return _Candidate(size, stats, fitted, float(jnp.mean(info.loss)), cautions)

    losses: dict[int, float] = {}

    def scored(size: int) -> _Candidate:
        candidate = try_size(size)
        losses[size] = candidate.loss
        return candidate

    # `min` lets go of each candidate that loses, and so of its draws.
    best = min(map(scored, sizes), key=lambda candidate: candidate.loss)
    for caution in best.cautions:
        warn(*caution)
    return BatchSizeChoice(best.batch_size, best.stats, best.likelihood, losses)


def _as_sizes(batch_sizes: Sequence[int], num_rows: int) -> list[int]:
    given = itertools.islice(batch_sizes, MAX_CANDIDATES + 1)
    sizes = [as_count(size, "batch_sizes", 2) for size in given]
    if not 0 < len(sizes) <= MAX_CANDIDATES:
        problem = f"has over {MAX_CANDIDATES:,} candidates" if sizes else "is empty"
        raise ValueError(f"batch_sizes {problem}. Pass a few, such as [16, 32, 64].")
    if max(sizes) > num_rows:
        raise ValueError(
            f"batch_sizes holds {max(sizes)}, but data has only {num_rows} rows. Leave it out."
        )
    return sizes

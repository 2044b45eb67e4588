"""Evaluating a query under every draw, in one compiled call."""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._checks.inputs import as_rows
from mcbn_jax._checks.settings import as_count
from mcbn_jax._engine.compile import jit_passes
from mcbn_jax._engine.devices import placed, unsharded
from mcbn_jax._engine.passes import Options, Passes, as_options
from mcbn_jax.likelihoods import Heteroscedastic, Likelihood, _outputs, _predictive
from mcbn_jax.network import Network, Stats
from mcbn_jax.predictions import Prediction

_MAX_RESULT_BYTES = 2**31


def sample_outputs(
    net: Network,
    params: Any,
    stats: Stats,
    x: Any,
    *,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
    tile: tuple[int, int] | None = None,
    max_result_bytes: int = _MAX_RESULT_BYTES,
) -> Any:
    """The model's outputs under each draw: `outputs[t] = net.apply(params, stats[t], x)`.

    The arguments are those of `predict`.

    Returns:
        What the model returns, with shape [T, N, ...] on every array.

    Examples:
        >>> mcbn.sample_outputs(net, params, stats, x_test).shape
        (20, 5, 1)
    """
    options = as_options(net, mesh, memory_budget, tile)
    limit = as_count(max_result_bytes, "max_result_bytes")
    return _sample_outputs(net, options, limit, *placed((params, stats, as_rows(x, "x")[0]), mesh))


@jit_passes(static_argnums=(0, 1, 2))
def _sample_outputs(
    net: Network, options: Options, limit: int, params: Any, stats: Stats, x: Any
) -> Any:
    passes = Passes(net, params, stats, x, options)
    _check_size(
        passes.num_draws * passes.num_rows * passes.row_bytes,
        limit,
        f"sample_outputs for {passes.num_draws:,} draws of {passes.num_rows:,} rows",
        "Use `predict`, which keeps no draws, or stream the rows with `predict_batches`",
    )
    return passes.stack()


def predict(
    net: Network,
    params: Any,
    stats: Stats,
    x: Any,
    likelihood: Likelihood,
    *,
    full_cov: bool = False,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
    tile: tuple[int, int] | None = None,
    max_result_bytes: int = _MAX_RESULT_BYTES,
) -> Any:
    """The predictive distribution at `x`. It never holds all T outputs.

    With `f_t = net.apply(params, stats[t], x)`, regression gives

        mean = E_t[f_t]        cov = variance_scale * Cov_t[f_t] + I / tau

    and classification averages probabilities. See Teye et al. (2018), Algorithm 1.

    Args:
        net: The network.
        params: Its parameters.
        stats: T draws, from `sample_stats`, `collect_stats`, `thin` or `load`.
        x: An array or a pytree of arrays, with a leading row axis. A tuple is passed to the
            model as several arguments.
        likelihood: What the outputs mean.
        full_cov: For regression, also compute the covariance between outputs.
        mesh: Devices to spread the rows or the draws over. Every one gets the whole result.
        memory_budget: Bytes of temporary memory on each device. By default 64 MiB on a CPU and
            1 GiB elsewhere. A tile is never less than one draw of one row.
        tile: `(draws, rows)` to evaluate at once, in place of the automatic choice.
        max_result_bytes: A larger covariance is refused before any work. By default 2 GiB.

    Returns:
        A `RegressionPrediction` or a `ClassificationPrediction`.

    Examples:
        >>> prediction = mcbn.predict(net, params, stats, x_test, mcbn.Gaussian(tau=4.0))
        >>> prediction.std.shape, prediction.aleatoric_var[0].item()
        ((5, 1), 0.25)
    """
    options = as_options(net, mesh, memory_budget, tile)
    _outputs.check_likelihood(likelihood)
    limit = as_count(max_result_bytes, "max_result_bytes") if full_cov else None
    operands = placed((params, stats, as_rows(x, "x")[0], likelihood), mesh)
    return _checked(_predict(net, options, limit, *operands), likelihood)


@jit_passes(static_argnums=(0, 1, 2))
def _predict(
    net: Network,
    options: Options,
    cov_limit: int | None,
    params: Any,
    stats: Stats,
    x: Any,
    likelihood: Likelihood,
) -> Prediction:
    passes = Passes(net, params, stats, x, options)
    passes.check(likelihood)
    full_cov = cov_limit is not None
    if cov_limit is not None:
        _check_cov_size(passes.num_rows, jax.tree.leaves(passes.row)[0].shape, cov_limit)
    prediction: Prediction = passes.fold(
        lambda outputs, valid, likelihood, _: _predictive.reduce(
            outputs, valid, likelihood, full_cov
        ),
        lambda summary, likelihood, _: _predictive.finish(summary, likelihood, passes.num_draws),
        likelihood,
    )
    return prediction


def summarize(
    samples: Any,
    likelihood: Likelihood,
    *,
    full_cov: bool = False,
    max_result_bytes: int = _MAX_RESULT_BYTES,
) -> Any:
    """What `predict` returns, from stored samples of any method: MCBN, dropout or an ensemble.

    Args:
        samples: Outputs of shape [T, N, ...], or for `Heteroscedastic` a pair of such arrays.
        likelihood: What the outputs mean.
        full_cov: For regression, also compute the covariance between outputs.
        max_result_bytes: As in `predict`.

    Examples:
        >>> mcbn.summarize([[9999.0], [10001.0]], mcbn.Gaussian(tau=0.5)).var.item()
        3.0
    """
    samples = _outputs.as_samples(samples, likelihood)
    if full_cov:
        shape = jax.tree.leaves(samples)[0].shape[1:] or (1,)
        _check_cov_size(shape[0], shape[1:], as_count(max_result_bytes, "max_result_bytes"))
    return _checked(_summarize(bool(full_cov), samples, likelihood), likelihood)


@functools.partial(jax.jit, static_argnums=0)
def _summarize(full_cov: bool, samples: Any, likelihood: Likelihood) -> Prediction:
    summary = _predictive.reduce(unsharded(samples), None, likelihood, full_cov)
    return _predictive.finish(summary, likelihood, len(jax.tree.leaves(samples)[0]))


def _checked(prediction: Any, likelihood: Likelihood) -> Any:
    if (
        isinstance(likelihood, Heteroscedastic)
        and is_concrete(prediction)
        and np.any(np.isnan(prediction.aleatoric_var) & np.isfinite(prediction.mean))
    ):
        raise _outputs.negative_variance()
    return prediction


def _check_cov_size(num_rows: int, row: tuple[int, ...], limit: int) -> None:
    _check_size(
        num_rows * math.prod(row + row[-1:]) * jax.dtypes.canonicalize_dtype(float).itemsize,
        limit,
        f"full_cov for {num_rows:,} rows of shape {row}",
        "Leave out full_cov, or stream the rows with `predict_batches`",
    )


def _check_size(size: int, limit: int, request: str, remedy: str) -> None:
    if size > limit:
        raise ValueError(
            f"{request} would take {size / 2**30:,.3g} GiB ({size:,} bytes), and max_result_bytes "
            f"is {limit:,}. {remedy}; or raise max_result_bytes."
        )

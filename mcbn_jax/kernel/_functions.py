"""Whole functions from a regression's posterior. It is an extension to the paper."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from mcbn_jax._base.programs import jit
from mcbn_jax._base.pytrees import abstract_rows, length, num_bytes
from mcbn_jax._base.types import Inputs, Params
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.limits import MAX_RESULT_BYTES, check_result_size
from mcbn_jax._checks.settings import as_count, as_key
from mcbn_jax._checks.stats import as_draws
from mcbn_jax._data.chunks import Padded
from mcbn_jax._engine.devices import as_options
from mcbn_jax._engine.diagnose import reader_for
from mcbn_jax.kernel._linearize import network_for
from mcbn_jax.kernel._predict import Launched, predict, predict_padded
from mcbn_jax.likelihoods import Conditioned, Likelihood
from mcbn_jax.likelihoods._functions import Functions
from mcbn_jax.likelihoods._protocol import check_likelihood, is_custom, unsupported
from mcbn_jax.likelihoods._regression import Regression
from mcbn_jax.network import Network, Stats
from mcbn_jax.predictions import RegressionPrediction


def sample_functions(
    key: PRNGKeyArray,
    net: Network,
    params: Params,
    stats: Stats,
    x: Inputs,
    likelihood: Likelihood[RegressionPrediction],
    *,
    num_samples: int,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
    max_result_bytes: int = MAX_RESULT_BYTES,
) -> Float[Array, "S N ..."]:
    """Random functions from the posterior, at `x` and without the noise.

    Each is a random sum of the draws, with ε_t standard normal:

        f(x) = mean(x) + sqrt(variance_scale / T) Σ_t ε_t (f_t(x) - E_t[f_t(x)])

    For a `Conditioned`, ε has each output's posterior covariance. Their mean and variance are
    `predict`'s `mean` and `epistemic_var`. The key alone sets the functions, so another call
    evaluates the same ones at other rows. It costs what `predict` does, and runs under `jit`,
    `vmap` and `grad`. A `Predictor` has a method for it, which knows its units.

    Args:
        key: A random key.
        net: The network, linearized or not.
        params: Its parameters.
        stats: The draws. A single one has no spread, so every function is the mean.
        x: As in `predict`.
        likelihood: A fitted `Gaussian`, `Heteroscedastic` or `Conditioned`.
        num_samples: S, the number of functions.
        mesh: As in `predict`.
        memory_budget: As in `predict`.
        max_result_bytes: A larger result is refused before any work. By default 2 GiB.

    Returns:
        Their values, with shape [S, N, ...], in the units of the model's outputs.

    Examples:
        >>> key, noise = jax.random.key(0), mcbn.Gaussian(tau=4.0)
        >>> f = mcbn.sample_functions(key, net, params, stats, x_test, noise, num_samples=3)
        >>> f.shape, f.argmax(1).shape  # Each function's best row: a step of Thompson sampling.
        ((3, 5, 1), (3, 1))
    """
    key, options = as_key(key), as_options(mesh, memory_budget)
    check_network(net)
    _check_is_regression(likelihood)
    num_samples, num_draws = as_count(num_samples, "num_samples"), as_draws(stats)[1]
    x = reader_for(net, params, likelihood._columns).uncopied_rows(x, "x")
    one_row = _predict.eval_shape(net, params, stats, abstract_rows(x, 1), likelihood).mean
    check_result_size(
        num_samples * (length(x) * num_bytes(one_row) + num_draws * one_row.dtype.itemsize),
        as_count(max_result_bytes, "max_result_bytes"),
        f"{num_samples:,} functions at {length(x):,} rows",
        "Lower num_samples, or pass fewer rows at a time with the same key",
    )
    likelihood = likelihood._for_draws(stats)
    net, params = network_for(likelihood, net, params, stats)
    functions = Functions(likelihood, _weights(key, num_samples, num_draws))
    launched: Padded[Launched[Any]] = predict_padded(net, params, stats, x, functions, options)
    return _by_function(launched.holding(launched.arrays.prediction.values).trimmed())


_predict = jax.jit(predict, static_argnums=0)
_by_function = jax.jit(lambda values: jnp.moveaxis(values, -1, 0))


@jit(1, 2)
def _weights(key: PRNGKeyArray, num_samples: int, num_draws: int) -> Float[Array, "T S"]:
    return jax.random.normal(key, (num_samples, num_draws)).T


def _check_is_regression(likelihood: Likelihood[Any]) -> None:
    check_likelihood(likelihood)
    remedy = "`sample_outputs` gives the model's own outputs under each draw."
    if is_custom(type(likelihood)):
        raise unsupported(likelihood, "sample_functions", remedy)
    if not isinstance(likelihood, Regression | Conditioned):
        raise TypeError(f"sample_functions is for a regression, but got {likelihood}. {remedy}")

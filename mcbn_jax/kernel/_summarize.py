"""The predictive distribution, from stored samples."""

import functools
from typing import overload

import jax

from mcbn_jax._base.pytrees import length, unsharded
from mcbn_jax._base.types import PyTree, Samples
from mcbn_jax._checks.limits import MAX_RESULT_BYTES, check_cov_sizes
from mcbn_jax._checks.settings import as_count
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._evidence import Packed, pack
from mcbn_jax.likelihoods._heads import as_likelihood, cov_rows
from mcbn_jax.likelihoods._protocol import LikelihoodTree, PredictionT, as_samples
from mcbn_jax.predictions import Prediction


@overload
def summarize(
    samples: Samples,
    likelihood: Likelihood[PredictionT],
    *,
    full_cov: bool = False,
    max_result_bytes: int = MAX_RESULT_BYTES,
) -> PredictionT: ...


@overload
def summarize(
    samples: Samples,
    likelihood: LikelihoodTree,
    *,
    full_cov: bool = False,
    max_result_bytes: int = MAX_RESULT_BYTES,
) -> PyTree: ...


def summarize(
    samples: Samples,
    likelihood: Likelihood | LikelihoodTree,
    *,
    full_cov: bool = False,
    max_result_bytes: int = MAX_RESULT_BYTES,
) -> PyTree:
    """What `predict` returns, from stored samples of any method: MCBN, dropout or an ensemble.

    Args:
        samples: Outputs of shape [T, N, ...], or for `Heteroscedastic` a pair of such arrays.
            For several heads, a pytree of those.
        likelihood: What the outputs mean. For several heads, a pytree as in `predict`.
        full_cov: For regression, also compute the covariance between outputs.
        max_result_bytes: As in `predict`.

    Examples:
        >>> mcbn.summarize([[9999.0], [10001.0]], mcbn.Gaussian(tau=0.5)).var.item()
        3.0
    """
    likelihood = as_likelihood(likelihood)
    samples = as_samples(samples, likelihood)
    if full_cov:
        shape = jax.tree.leaves(samples)[0].shape[1:] or (1,)
        rows = cov_rows(likelihood, samples, leading_axes=2)
        limit = as_count(max_result_bytes, "max_result_bytes")
        check_cov_sizes(shape[0], rows, limit, "pass fewer rows of samples at a time")
    prediction, evidence = _summarize(bool(full_cov), samples, likelihood)
    likelihood._check_outputs(evidence)
    likelihood._check_prediction(prediction)
    return prediction


@functools.partial(jax.jit, static_argnums=0)
def _summarize(
    full_cov: bool, samples: Samples, likelihood: Likelihood
) -> tuple[Prediction, Packed | None]:
    samples = unsharded(samples)
    summary = likelihood._reduce(samples, None, full_cov)
    return likelihood._finish(summary, length(samples)), pack(likelihood._evidence(samples))

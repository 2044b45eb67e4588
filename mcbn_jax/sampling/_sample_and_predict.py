"""The paper's algorithm in one call."""

from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from mcbn_jax._base.types import Inputs, Params
from mcbn_jax._checks.limits import MAX_RESULT_BYTES, limit_for_draws
from mcbn_jax.kernel import predict
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._protocol import PredictionT
from mcbn_jax.network import Network
from mcbn_jax.sampling._sample import sample_stats


def sample_and_predict(
    key: PRNGKeyArray,
    net: Network,
    params: Params,
    data: Inputs,
    x: Inputs,
    likelihood: Likelihood[PredictionT],
    *,
    batch_size: int,
    num_samples: int,
    full_cov: bool = False,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
    max_result_bytes: int = MAX_RESULT_BYTES,
) -> PredictionT:
    """Algorithm 1 of Teye et al. (2018): `sample_stats`, then `predict`.

    For more than one query, call the two yourself and keep the statistics.
    `max_result_bytes` limits the covariance. Above its default, it also admits more draws.
    """
    stats = sample_stats(
        key,
        net,
        params,
        data,
        batch_size=batch_size,
        num_samples=num_samples,
        mesh=mesh,
        memory_budget=memory_budget,
        max_result_bytes=limit_for_draws(max_result_bytes),
    )
    return predict(
        net,
        params,
        stats,
        x,
        likelihood,
        full_cov=full_cov,
        mesh=mesh,
        memory_budget=memory_budget,
        max_result_bytes=max_result_bytes,
    )

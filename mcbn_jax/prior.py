"""Weight decay as a prior on the batch statistics, in both directions.

`from_l2`, `to_l2` and `implied_tau` convert between the two. `kl`, `regularizer` and the two
objectives train with the prior. `batch_law` and `gradient_agreement` test its assumptions.
"""

import contextlib
import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from mcbn_jax._base import pytrees
from mcbn_jax._base.display import named_tuple, one_line
from mcbn_jax._base.pytrees import is_concrete, length
from mcbn_jax._base.types import AnyArray, ArrayLike, Inputs, Params, Scalar
from mcbn_jax._checks.errors import check_network
from mcbn_jax._checks.limits import MAX_RESULT_BYTES
from mcbn_jax._checks.settings import as_count, as_positive
from mcbn_jax._checks.stats import as_draws
from mcbn_jax._checks.units import check_unit
from mcbn_jax._data.arrays import as_float
from mcbn_jax._engine.devices import check_mesh, placed
from mcbn_jax._engine.diagnose import reader_for
from mcbn_jax._math.densities import safe_sqrt
from mcbn_jax._math.moments import Moments
from mcbn_jax.network import Network, Stats
from mcbn_jax.sampling import sample_stats

__all__ = [
    "Agreement",
    "BatchLaw",
    "Prior",
    "batch_law",
    "from_l2",
    "gaussian_kl",
    "gradient_agreement",
    "implied_tau",
    "kl",
    "negative_elbo",
    "regularizer",
    "to_l2",
    "training_objective",
]

_MIN_VARIANCE = 1e-12
# Stacked by `scan`, or with Haiku's singleton axes, these have the rank of a weight matrix.
_NOT_WEIGHTS = {"average", "b", "bias", "mean", "offset", "scale", "var"}


@pytrees.register
@dataclass(frozen=True, init=False)
class Prior:
    """Independent priors on every unit: `μ_B ~ N(0, mean_variance)`, `σ_B ~ N(0, std_variance)`.

    Attributes:
        mean_variance: A variance, or `inf` for a flat prior.
        std_variance: Likewise.
    """

    mean_variance: AnyArray
    std_variance: AnyArray

    def __init__(self, mean_variance: ArrayLike, std_variance: ArrayLike) -> None:
        for name, value in {"mean_variance": mean_variance, "std_variance": std_variance}.items():
            object.__setattr__(self, name, _scalar(value, name, infinite=True))

    __repr__ = one_line


def from_l2(l2: ArrayLike, *, num_data: ArrayLike, tau: ArrayLike) -> Prior:
    """The prior that the penalty `l2 * Σ ||W||²` implies: `Prior(inf, 1 / (2 N τ l2))`.

    It assumes white inputs to each layer and a large batch; `gradient_agreement` tests that.

    Args:
        l2: λ. `optax.add_decayed_weights(c)` ahead of the optimizer is λ = c / 2. AdamW's
            decoupled decay is not an L2 penalty.
        num_data: N, the number of training rows.
        tau: The noise precision in the units of training, or 1 for classification.

    Returns:
        A prior that is flat on the means.

    Examples:
        >>> mcbn.prior.from_l2(1e-4, num_data=1000, tau=5.0)
        Prior(mean_variance=inf, std_variance=1)
    """
    l2, tau = _scalar(l2, "l2", zero=True), _scalar(tau, "tau")
    return Prior(np.inf, _remaining_factor(num_data, tau, l2))


def to_l2(prior: Prior, *, num_data: ArrayLike, tau: ArrayLike) -> Scalar:
    """The inverse of `from_l2`: `1 / (2 N τ std_variance)`, for a flat prior on the means.

    Args:
        prior: One with a flat prior on the means, as `from_l2` returns.
        num_data: As in `from_l2`.
        tau: As in `from_l2`.

    Returns:
        The scalar λ.
    """
    return _remaining_factor(num_data, _scalar(tau, "tau"), _std_variance(prior))


def implied_tau(prior: Prior, l2: ArrayLike, *, num_data: ArrayLike) -> Scalar:
    """The τ under which a prior and a weight decay agree: `1 / (2 N l2 std_variance)`.

    Args:
        prior: One with a flat prior on the means, as `from_l2` returns.
        l2: As in `from_l2`.
        num_data: As in `from_l2`.

    Returns:
        The scalar τ.
    """
    variance = _scalar(_std_variance(prior), "prior.std_variance")
    return _remaining_factor(num_data, _scalar(l2, "l2"), variance)


def _scalar(value: ArrayLike, name: str, **allowed: bool) -> AnyArray:
    array = as_positive(value, name, **allowed)
    if array.size != 1:
        raise ValueError(
            f"{name} must be a scalar, but has shape {array.shape}. The objective has one for all "
            "outputs and units."
        )
    return array.reshape(())


def _remaining_factor(num_data: ArrayLike, first: AnyArray, second: AnyArray) -> Scalar:
    """Solves `2 N τ l2 std_variance = 1` for one of the last three, given the other two."""
    return 1 / (2 * jnp.asarray(_scalar(num_data, "num_data")) * first * second)


def _std_variance(prior: Prior) -> Array:
    """The variance of a prior that a weight decay can equal. Any other is refused, or NaN."""
    if is_concrete(prior) and np.isfinite(prior.mean_variance):
        raise ValueError(
            "prior has a finite mean_variance, and that term's gradient lies along the mean input, "
            "so no weight decay equals it. Make it inf, or train with `regularizer`."
        )
    return jnp.where(jnp.isinf(prior.mean_variance), prior.std_variance, jnp.nan)


def gaussian_kl(
    mean: ArrayLike, var: ArrayLike, prior_mean: ArrayLike, prior_var: ArrayLike
) -> Float[Array, "..."]:
    """`KL(N(mean, var) || N(prior_mean, prior_var))`, elementwise.

    An infinite `prior_var` is the flat prior of density 1, which leaves the negative entropy.

    Args:
        mean: Of the first distribution.
        var: Its variance, which is positive.
        prior_mean: Of the second.
        prior_var: Its variance, which may be infinite.

    Returns:
        The divergences in nats, in the shape that the arguments broadcast to.

    Examples:
        >>> mcbn.prior.gaussian_kl(1.0, 1.0, 0.0, 1.0).item()
        0.5
    """
    return _kl(
        as_float(mean, "mean") - as_float(prior_mean, "prior_mean"),
        as_positive(var, "var"),
        as_positive(prior_var, "prior_var", infinite=True),
    )


def _kl(gap: Array, var: AnyArray, prior_var: AnyArray) -> Float[Array, "..."]:
    flat = jnp.isinf(prior_var)
    finite = jnp.where(flat, 1, prior_var)
    cross = jnp.where(flat, -math.log(2 * math.pi), jnp.log(finite) + (var + gap**2) / finite)
    return 0.5 * (cross - jnp.log(var) - 1)


def kl(stats: Stats, prior: Prior) -> Scalar:
    """The divergence of the drawn statistics from the prior.

    That is `Σ_units KL(q(μ_B) || p) + KL(q(σ_B) || p)`, with q the Gaussian of the draws' moments.
    It is differentiable in the weights through `sample_stats`. Variances are floored at 1e-12, so
    that a dead unit leaves the value and the gradient finite.

    Args:
        stats: At least two draws, from `sample_stats`.
        prior: The prior on them.

    Returns:
        A scalar in nats.
    """
    if not isinstance(prior, Prior):
        raise TypeError(f"prior must be a Prior, as `from_l2` returns, but got {prior!r}.")
    stats, num_draws = as_draws(stats)
    as_count(num_draws, "The number of draws in stats", 2, "The KL needs their variance.")
    total = jnp.zeros(())
    for layer in stats.values():
        std = jnp.sqrt(jnp.maximum(layer.var, _MIN_VARIANCE))
        for draws, variance in ((layer.mean, prior.mean_variance), (std, prior.std_variance)):
            q = Moments.of(jnp.asarray(draws), None)
            total += _kl(q.mean, jnp.maximum(q.var, _MIN_VARIANCE), variance).sum()
    return total


def regularizer(stats: Stats, prior: Prior, *, num_data: ArrayLike, tau: ArrayLike) -> Scalar:
    """A loss term to use in place of weight decay: `Ω = kl / (N τ)`.

    Args:
        stats: At least two draws, from `sample_stats`.
        prior: The prior on them.
        num_data: As in `from_l2`.
        tau: As in `from_l2`.

    Returns:
        The scalar Ω.

    Examples:
        >>> prior = mcbn.prior.Prior(mean_variance=jnp.inf, std_variance=1.0)
        >>> def penalty(params, key):
        ...     stats = mcbn.sample_stats(key, net, params, x_train, batch_size=32, num_samples=8)
        ...     return mcbn.prior.regularizer(stats, prior, num_data=100, tau=1.0)
        >>> jax.grad(penalty)(params, jax.random.key(0))["params"]["dense_0"]["kernel"].shape
        (3, 50)
    """
    return kl(stats, prior) / _scalar(num_data, "num_data") / _scalar(tau, "tau")


def negative_elbo(
    log_likelihoods: ArrayLike, stats: Stats, prior: Prior, *, num_data: ArrayLike
) -> Scalar:
    """The variational objective `-(N / M) Σ_i ln p(y_i) + kl`.

    Args:
        log_likelihoods: Of shape [M, ...], for a batch of M rows in training mode.
        stats: At least two draws, from `sample_stats`.
        prior: The prior on them.
        num_data: As in `from_l2`.

    Returns:
        A scalar to minimize.
    """
    return -_per_row(log_likelihoods) * _scalar(num_data, "num_data") + kl(stats, prior)


def training_objective(log_likelihoods: ArrayLike, penalty: ArrayLike, *, tau: ArrayLike) -> Scalar:
    """The usual objective `-1 / (M τ) Σ_i ln p(y_i) + penalty`: for regression, ½ MSE + penalty.

    With `regularizer` as the penalty, it is `negative_elbo / (N τ)`.

    Args:
        log_likelihoods: Of shape [M, ...], for a batch of M rows in training mode.
        penalty: A weight decay, or `regularizer`.
        tau: As in `from_l2`.

    Returns:
        A scalar to minimize.
    """
    return -_per_row(log_likelihoods) / _scalar(tau, "tau") + as_float(penalty, "penalty")


def _per_row(log_likelihoods: ArrayLike) -> Scalar:
    """The log-likelihoods summed within each row, and averaged over the rows."""
    values = as_float(log_likelihoods, "log_likelihoods")
    if not values.ndim or not len(values):
        raise ValueError(
            "log_likelihoods needs an entry for each row of the batch, not their mean."
        )
    return values.sum() / len(values)


class BatchLaw(NamedTuple):
    """For each unit, `μ_B ~ N(mean, mean_variance)` and `σ_B ~ N(std, std_variance)`."""

    mean: Float[Array, " F"]
    mean_variance: Float[Array, " F"]
    std: Float[Array, " F"]
    std_variance: Float[Array, " F"]

    def __repr__(self) -> str:
        return named_tuple(self)


def batch_law(activations: ArrayLike, *, batch_size: int) -> BatchLaw:
    """The central-limit law of a layer's batch mean and standard deviation.

    For a unit of variance σ² and kurtosis κ, and M rows drawn from N without replacement,

        mean_variance = c σ² / M      std_variance = c σ² (κ - 1) / (4 M)      c = (N - M) / (N - 1)

    It holds at the first normalized layer. Later ones see a batch that was centred by itself, and
    vary less.

    Args:
        activations: The layer's inputs for all N training rows, with shape [N, F].
        batch_size: M.

    Returns:
        The mean and the variance of both statistics, for each unit.
    """
    h = as_float(activations, "activations")
    size = as_count(batch_size, "batch_size", 2)
    if h.ndim not in (1, 2) or size > len(h):
        raise ValueError(
            f"activations must have shape [N, F] with N at least batch_size, {size}, but have "
            f"{h.shape}. The law does not hold for a convolution, whose pixels are dependent."
        )
    centred = h - h.mean(0, keepdims=True)
    check_unit(jnp.abs(centred).max(initial=0), "The deviations of activations", "Rescale them")
    var = (centred**2).mean(0)
    kurtosis = ((centred**2 / jnp.where(var == 0, 1, var)[None]) ** 2).mean(0)
    mean_variance = var / size * ((len(h) - size) / (len(h) - 1))
    std_variance = mean_variance * jnp.maximum(kurtosis - 1, 0) / 4
    return BatchLaw(h.mean(0), mean_variance, safe_sqrt(var), std_variance)


class Agreement(NamedTuple):
    """The gradient of `regularizer` against that of the weight decay, for one weight array.

    Attributes:
        cosine: Of the angle between them.
        ratio: The first's norm over the second's. Both are 1 where the correspondence holds.
    """

    cosine: float
    ratio: float

    def __repr__(self) -> str:
        return f"Agreement(cosine={self.cosine:.3f}, ratio={self.ratio:.3f})"


def gradient_agreement(
    key: PRNGKeyArray,
    net: Network,
    params: Params,
    data: Inputs,
    *,
    l2: ArrayLike,
    tau: ArrayLike,
    batch_size: int,
    num_samples: int,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
    max_result_bytes: int = MAX_RESULT_BYTES,
) -> dict[str, Agreement]:
    """For each layer, how nearly the prior `from_l2` pulls on the weights as weight decay does.

    It runs on the host.

    Args:
        key: As in `sample_stats`.
        net: As in `sample_stats`.
        params: As in `sample_stats`.
        data: All the training rows.
        l2: As in `from_l2`.
        tau: As in `from_l2`.
        batch_size: As in `sample_stats`.
        num_samples: As in `sample_stats`.
        mesh: As in `sample_stats`.
        memory_budget: As in `sample_stats`.
        max_result_bytes: As in `sample_stats`.

    Returns:
        An entry for each weight array, by its path in `params`. Weights after the last stochastic
        layer are left out: the prior does not reach them.
    """
    check_mesh(mesh)
    check_network(net)
    data = reader_for(net, params).uncopied_rows(data, "data")
    num_data = length(data)
    l2 = _scalar(l2, "l2")
    prior = from_l2(l2, num_data=num_data, tau=tau)
    entries, structure = jax.tree.flatten_with_path(params)
    paths = [
        jax.tree_util.keystr(keys, simple=True, separator="/").removesuffix("/value")
        for keys, _ in entries
    ]
    leaves = [leaf for _, leaf in entries]
    weights = {
        i: leaf
        for i, leaf in enumerate(leaves)
        if jnp.ndim(leaf) > 1
        and jnp.issubdtype(leaf.dtype, jnp.floating)
        and paths[i].rpartition("/")[2] not in _NOT_WEIGHTS
    }

    def draw(weights: dict[int, Array]) -> Stats:
        whole = jax.tree.unflatten(structure, [weights.get(i, v) for i, v in enumerate(leaves)])
        return sample_stats(
            key,
            net,
            whole,
            data,
            batch_size=batch_size,
            num_samples=num_samples,
            mesh=mesh,
            memory_budget=memory_budget,
            max_result_bytes=max_result_bytes,
        )

    penalty = jax.jit(functools.partial(regularizer, prior=prior, num_data=num_data, tau=tau))
    # With Explicit axes, an eager `grad` needs the mesh to be set.
    with contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh):
        gradients = jax.grad(lambda weights: penalty(draw(weights)))(placed(weights, mesh))
    result = {}
    for i, found in jax.device_get(gradients).items():
        gradient = np.asarray(found, np.float64)  # The squares of a small one underflow in float32.
        decay = 2 * float(l2) * np.asarray(weights[i], np.float64)
        norm = np.linalg.norm(gradient.ravel())
        decay_norm = np.linalg.norm(decay.ravel())
        if norm:
            cosine = (gradient * decay).sum() / (norm * decay_norm)
            result[paths[i]] = Agreement(float(cosine), float(norm / decay_norm))
    return result

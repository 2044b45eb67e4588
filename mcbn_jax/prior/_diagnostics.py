"""The assumptions behind the correspondence, in a form that can be measured on a real model."""

import contextlib
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from mcbn_jax._base.display import named_tuple
from mcbn_jax._base.types import ArrayLike, Inputs, Params
from mcbn_jax._checks.inputs import as_float, as_unread_rows
from mcbn_jax._checks.limits import MAX_RESULT_BYTES
from mcbn_jax._checks.settings import as_count
from mcbn_jax._checks.units import check_unit
from mcbn_jax._engine.devices import check_mesh, placed
from mcbn_jax._math.densities import safe_sqrt
from mcbn_jax.network import Network, Stats
from mcbn_jax.prior._objectives import regularizer
from mcbn_jax.prior._prior import from_l2, scalar
from mcbn_jax.sampling import sample_stats

# Stacked by `scan`, or with Haiku's singleton axes, these have the rank of a weight matrix.
_NOT_WEIGHTS = {"average", "b", "bias", "mean", "offset", "scale", "var"}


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

    It runs on the host. The arguments are those of `sample_stats` and `from_l2`, with all the
    training rows as `data`.

    Returns:
        An entry for each weight array, by its path in `params`. Weights after the last stochastic
        layer are left out: the prior does not reach them.
    """
    check_mesh(mesh)
    data, num_data = as_unread_rows(data, "data")
    l2 = scalar(l2, "l2")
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

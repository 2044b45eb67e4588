"""How much a prediction would change under another set of random draws."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array

from mcbn_jax._checks.inputs import as_rows
from mcbn_jax._checks.settings import as_count
from mcbn_jax._engine.compile import jit_passes
from mcbn_jax._engine.devices import placed
from mcbn_jax._engine.passes import Options, Passes, as_options
from mcbn_jax._math import densities
from mcbn_jax._math.moments import Total
from mcbn_jax.kernel import predict
from mcbn_jax.likelihoods import (
    Bernoulli,
    Categorical,
    Gaussian,
    Heteroscedastic,
    Likelihood,
    _outputs,
)
from mcbn_jax.network import Network, Stats
from mcbn_jax.predictions import ClassificationPrediction, RegressionPrediction


def standard_error(
    net: Network,
    params: Any,
    stats: Stats,
    x: Any,
    likelihood: Likelihood,
    *,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
) -> dict[str, Array]:
    """The Monte Carlo standard error of `predict`'s result, by the delta method.

    It falls as `1 / sqrt(T)`: to halve it, draw four times as many. It holds for random draws, and
    overstates the error of thinned ones. It costs two predictions, and takes `predict`'s arguments.

    Returns:
        An error for each element of the prediction's attribute of that name: `mean`, `std` and
        `epistemic_var` for regression, or `probs`, `entropy` and `mutual_information`.

    Examples:
        >>> errors = mcbn.standard_error(net, params, stats, x_test, mcbn.Gaussian(4.0))
        >>> sorted(errors), errors["std"].shape
        (['epistemic_var', 'mean', 'std'], (5, 1))
    """
    options, x = as_options(net, mesh, memory_budget), as_rows(x, "x")[0]
    prediction = predict(net, params, stats, x, likelihood, mesh=mesh, memory_budget=memory_budget)
    return dict(
        _errors(
            net, options, placed((params, stats, x), mesh), placed(likelihood, mesh), prediction
        )
    )


@jit_passes(static_argnums=(0, 1))
def _errors(net: Network, options: Options, model: Any, likelihood: Any, prediction: Any) -> Any:
    params, stats, x = model
    passes = Passes(net, params, stats, x, options)
    count = as_count(passes.num_draws, "The number of draws in stats", 2, "Draw more.")
    is_classifier = isinstance(likelihood, Categorical | Bernoulli)
    influence: Any = _classification if is_classifier else _regression

    def reduce(outputs: Any, valid: Any, likelihood: Any, prediction: Any) -> tuple[Total]:
        return (
            Total.of(jax.tree.map(jnp.square, influence(outputs, likelihood, prediction)), valid),
        )

    def finish(summary: tuple[Total], *_: Any) -> Any:
        return jax.tree.map(lambda s: jnp.sqrt(s / count / (count - 1)), summary[0].value)

    return passes.fold(reduce, finish, likelihood, prediction, copies=6)


def _regression(
    outputs: Any, likelihood: Gaussian | Heteroscedastic, prediction: RegressionPrediction
) -> dict[str, Array]:
    """Each draw's first-order effect on the prediction."""
    means, noise = _outputs.means_and_noise(outputs, likelihood)
    scale = _outputs.per_output(likelihood.variance_scale, "variance_scale", means.shape[1:])
    mean = means - prediction.mean[None]
    epistemic = scale[None] * mean**2 - prediction.epistemic_var[None]
    var = epistemic + (noise - prediction.aleatoric_var[None])
    std = var / (2 * jnp.where(prediction.std == 0, 1, prediction.std))[None]
    return {"mean": mean, "epistemic_var": epistemic, "std": std}


def _classification(
    outputs: Any, likelihood: Categorical | Bernoulli, prediction: ClassificationPrediction
) -> dict[str, Array]:
    logs = _outputs.tempered(_outputs.class_logits(outputs, likelihood), likelihood.temperature)
    mean_logs = prediction._by_class[None]
    probs = jnp.exp(logs) - jnp.exp(mean_logs)
    entropy = -(probs * jnp.where(jnp.isneginf(mean_logs), 0, mean_logs)).sum(-1)
    expected = densities.entropy(logs) - prediction.expected_entropy[None]
    return {
        "probs": probs[..., 1] if isinstance(likelihood, Bernoulli) else probs,
        "entropy": entropy,
        "mutual_information": entropy - expected,
    }

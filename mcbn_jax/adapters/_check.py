"""A test, on the host, that MCBN is exact for one particular model."""

import warnings
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from mcbn_jax._base.pytrees import is_concrete
from mcbn_jax._base.types import Inputs, Outputs, Params
from mcbn_jax._checks.errors import check_network, explained
from mcbn_jax._checks.inputs import as_rows
from mcbn_jax._checks.settings import as_count
from mcbn_jax._checks.stats import as_stats
from mcbn_jax.adapters._network import Capture, capture
from mcbn_jax.adapters._plan import Plan, plan_for
from mcbn_jax.network import Network, Stats

_USUAL_EPSILON = 1e-5


@dataclass(frozen=True)
class Report:
    """What `check` found.

    Attributes:
        stochastic: The keys of the statistics that MCBN draws.
        frozen: Layers that keep their running statistics.
        round_trip_error: The largest gap between replayed and training-mode outputs, relative to
            the largest output. None for `from_functions`, which has no training mode to compare.
    """

    stochastic: tuple[str, ...]
    frozen: tuple[str, ...]
    round_trip_error: float | None

    def __repr__(self) -> str:
        error = self.round_trip_error
        return (
            f"Report\n  stochastic        {', '.join(self.stochastic)}\n"
            f"  frozen            {', '.join(self.frozen) or 'none'}\n"
            f"  round_trip_error  {'not measured' if error is None else format(error, '.1e')}"
        )


def check(net: Network, params: Params, batch: Inputs) -> Report:
    """Verifies a network on one training batch, and raises with the fix if it is not exact.

    Replaying the batch's statistics must give the training-mode outputs, the outputs must depend
    on the statistics, and no row may affect another. It warns where a layer's own variance
    cancels in floating point.

    Examples:
        >>> report = mcbn.check(net, params, x_train[:32])
        >>> report.stochastic, report.frozen, report.round_trip_error < 1e-5
        (('norm_0', 'norm_1'), (), True)
    """
    check_network(net)
    batch, num_rows = as_rows(batch, "batch")
    if not is_concrete(params, batch):
        raise TypeError("check reads values on the host. Call it outside jit, vmap and grad.")
    plan, reference = None, None
    with explained("batch", batch), jax.default_matmul_precision("highest"):
        batch = jax.tree.map(jnp.asarray, batch)
        if isinstance(net.batch_stats, Capture):
            plan = plan_for(net.batch_stats.adapter, params, batch)
            reference, stats = jax.jit(capture, static_argnums=0)(
                net.batch_stats.adapter, params, batch
            )
        else:
            stats = as_stats(net.batch_stats(params, batch), "The result of batch_stats")
        apply = jax.jit(net.apply)
        outputs = apply(params, stats, batch)
        copies = apply(params, stats, jax.tree.map(lambda v: v[np.zeros(len(v), int)], batch))
        shifted = apply(params, jax.tree.map(lambda s: 2 * s + 1, stats), batch)
    as_count(num_rows, "The number of rows in batch", 2, "Pass a batch of the training size.")
    if plan:
        _warn_of_cancellation(plan, stats)
    if not all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves((batch, stats))) or any(
        jnp.isnan(leaf).any() for leaf in jax.tree.leaves(outputs)
    ):
        raise ValueError(
            "batch, or the model's result for it, is not finite. Look for NaN in both."
        )

    kinds = [leaf.dtype for leaf in jax.tree.leaves((params, batch, outputs))]
    tolerance = 0.1 if {jnp.dtype("bfloat16"), jnp.dtype("float16")} & set(kinds) else 1e-2
    error = None if reference is None else _gap(reference, outputs)
    if error is not None and error > tolerance:
        raise ValueError(
            f"Replaying the statistics misses the training-mode outputs by {error:.1e}. If the "
            "inputs are far from 0, standardize them. Otherwise find the layer with `layers=` and "
            "leave it out, or wrap the model with `from_functions`."
        )
    if _gap(outputs, copies, rows=slice(1)) > tolerance / 100:
        raise ValueError(
            "A row's output depends on the other rows of the batch, so the inference call still "
            "uses batch statistics somewhere. Make that layer use stored ones, through "
            "eval_kwargs or in the `apply` of `from_functions`."
        )
    if _gap(outputs, shifted) == 0:
        raise ValueError(
            "The outputs do not depend on the statistics, so all draws would be equal. Check that "
            "params are the trained ones, and that the `apply` of `from_functions` uses its stats."
        )
    return Report(tuple(stats), plan.frozen if plan else (), error)


def _gap(expected: Outputs, found: Outputs, rows: slice = slice(None)) -> float:
    gaps = []
    for a, b in zip(jax.tree.leaves(expected), jax.tree.leaves(found), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        scale = np.abs(a[np.isfinite(a)]).max(initial=1e-30)
        differs = a[rows] != b[rows]
        gaps.append(np.abs(a[rows][differs] - b[rows][differs]).max(initial=0) / scale)
    return float(max(gaps))


def _warn_of_cancellation(plan: Plan, stats: Stats) -> None:
    for key, layer in stats.items():
        mean, var = np.asarray(layer.mean), np.asarray(layer.var)
        rounding = np.finfo(mean.dtype).eps * mean**2
        one_pass = plan.stochastic[key.partition("#")[0]].one_pass
        if one_pass and np.any(rounding > 0.02 * (var + _USUAL_EPSILON)):
            warnings.warn(
                f"Layer {key!r} has features whose mean dwarfs their spread, so its one-pass "
                "variance suffers cancellation. MCBN reproduces what training used. To mend both, "
                "centre the inputs or train with use_fast_variance=False.",
                stacklevel=3,
            )

"""A test, on the host, that MCBN is exact for one particular model."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mcbn_jax._base.pytrees import is_concrete, length, shapes, take_rows
from mcbn_jax._base.types import AnyArray, Inputs, Outputs, Params
from mcbn_jax._base.warn import warn
from mcbn_jax._checks.errors import check_network, explained
from mcbn_jax._checks.settings import as_count
from mcbn_jax._checks.stats import as_stats
from mcbn_jax._data.arrays import as_array
from mcbn_jax._engine.diagnose import check_rows, explaining, reader_for
from mcbn_jax._engine.staging import flatten
from mcbn_jax.adapters._check.gaps import (
    check_independence,
    check_precision,
    coarsest_epsilon,
    gap,
    largest,
    on_host,
    tolerance,
)
from mcbn_jax.adapters._check.reference import Reference, by_path, training_reference
from mcbn_jax.adapters._network import Capture, Replay
from mcbn_jax.adapters._plan import Plan
from mcbn_jax.network import LayerStats, Network, Stats


@dataclass(frozen=True)
class Report:
    """What `check` found. Print it for a summary.

    Attributes:
        stochastic: The keys of the statistics that MCBN draws.
        frozen: Layers that keep their running statistics.
        round_trip_error: The largest gap between replayed and training-mode outputs, relative to
            the largest output. None if there was nothing to compare with.
        not_compared: What that figure does not cover, and why.
        precision_error: How far matrix products at the precision in use move the outputs, as a
            share of their spread between draws. None if that precision is the highest, as on a CPU.
    """

    stochastic: tuple[str, ...]
    frozen: tuple[str, ...]
    round_trip_error: float | None
    not_compared: tuple[str, ...] = ()
    precision_error: float | None = None

    def __repr__(self) -> str:
        error = self.round_trip_error
        lines = [
            "Report",
            f"  stochastic        {', '.join(self.stochastic)}",
            f"  frozen            {', '.join(self.frozen) or 'none'}",
            f"  round_trip_error  {'not measured' if error is None else format(error, '.1e')}",
            *(f"  not_compared      {part}" for part in self.not_compared),
        ]
        if self.precision_error is not None:
            lines.append(f"  precision_error   {self.precision_error:.1%} of the draws' spread")
        return "\n".join(lines)


def check(net: Network, params: Params, batch: Inputs, *, expected: Outputs = None) -> Report:
    """Verifies a network on one training batch, and raises with the fix if it is not exact.

    Replaying the batch's statistics must give the outputs of the model's own training call, in
    which dropout is replaced by its mean. The outputs must depend on the statistics, and no row may
    affect another. It warns where a layer's own variance cancels in floating point.

    Those tests use the highest precision for matrix products. Where a lower one is in use, as by
    default on a GPU or a TPU, it also measures what that does to the draws, and warns above 5% of
    their spread.

    Args:
        net: The network.
        params: Its parameters.
        batch: Training inputs, as many as in a training batch. A loader is read whole.
        expected: The training-mode outputs on `batch` with dropout off, to compare with in place
            of the training call. A network from `from_functions` has no other reference.

    Returns:
        A `Report` of the stochastic and the frozen layers, and of the errors that were measured.

    Raises:
        ValueError: If one of the tests fails.

    Examples:
        >>> report = mcbn.check(net, params, x_train[:32])
        >>> report.stochastic, report.frozen, report.round_trip_error < 1e-5
        (('norm_0', 'norm_1'), (), True)
    """
    check_network(net)
    batch = reader_for(net, params).rows(batch, "batch")
    num_rows = length(batch)
    if not is_concrete(params, batch, expected):
        raise TypeError("check reads values on the host. Call it outside jit, vmap and grad.")
    as_count(num_rows, "The number of rows in batch", 2, "Pass a batch of the training size.")
    batch = jax.tree.map(jnp.asarray, batch)
    planner = net.batch_stats.planner if isinstance(net.batch_stats, Capture) else None

    @jax.jit
    def batch_stats(params: Params, batch: Inputs) -> Stats:
        return as_stats(net.batch_stats(params, batch), "The result of batch_stats")

    @jax.jit
    def apply(params: Params, stats: Stats, x: Inputs) -> Outputs:
        return net.apply(params, stats, x)

    with jax.default_matmul_precision("highest"):
        with explaining(net, params, "batch", batch):
            stats = batch_stats(params, batch)
            program = flatten(functools.partial(apply, params), stats, batch)
            check_rows(program, num_rows, "batch", batch)
        outputs = apply(params, stats, batch)
        plan = planner.plan(params, batch) if planner else None
        cancelling = _warn_of_cancellation(plan, stats) if plan else []
        if not _is_finite(batch, stats, outputs):
            net.apply(params, net.batch_stats(params, batch), batch)  # Eagerly it may say why.
            raise ValueError(
                "batch, or the model's result for it, is not finite. Look for NaN in both."
            )

        epsilon = coarsest_epsilon(program)
        reversed_stats = batch_stats(params, take_rows(batch, slice(None, None, -1)))
        rounded_otherwise = apply(params, jax.tree.map(_next_float, reversed_stats), batch)
        allowed = jax.tree.map(
            lambda output, other: tolerance(output, epsilon, gap(output, other)),
            outputs,
            rounded_otherwise,
        )
        check_independence(functools.partial(apply, params, stats), batch, jax.tree.leaves(allowed))
        _check_dependence(outputs, apply(params, jax.tree.map(lambda s: 2 * s + 1, stats), batch))
        if expected is not None:
            reference = _given_reference(expected, outputs)
        elif isinstance(net.apply, Replay) and net.apply.planner is planner:
            with explained("batch", batch):
                reference = training_reference(planner, params, batch)
        else:
            note = "the outputs, since `from_functions` has no training call; pass expected="
            reference = Reference({}, (note,))

    notes = reference.not_compared
    if cancelling:  # Such a variance is mostly rounding, which differs from program to program.
        allowed = jax.tree.map(lambda _: np.inf, allowed)
        notes += (f"the error with any bound, since the variance of {cancelling[0]!r} cancels",)
    error, unmatched = _compare(by_path(outputs), by_path(allowed), reference)
    frozen = plan.frozen if plan else ()
    precision_error = check_precision(
        lambda rows: apply(params, batch_stats(params, rows), batch), batch
    )
    return Report(tuple(stats), frozen, error, notes + unmatched, precision_error)


def _next_float(array: Array) -> np.ndarray:
    host = np.asarray(array)
    return np.nextafter(host, host.dtype.type(np.inf))


def _is_finite(batch: Inputs, stats: Stats, outputs: Outputs) -> bool:
    """An output may be infinite, as a masked logit is."""
    is_finite = all(np.isfinite(on_host(leaf)).all() for leaf in jax.tree.leaves((batch, stats)))
    return is_finite and not any(np.isnan(on_host(leaf)).any() for leaf in jax.tree.leaves(outputs))


def _check_dependence(outputs: Outputs, under_other_stats: Outputs) -> None:
    if not any(jax.tree.leaves(jax.tree.map(gap, outputs, under_other_stats))):
        raise ValueError(
            "The outputs do not depend on the statistics, so all draws would be equal. Check that "
            "params are the trained ones, and that the `apply` of `from_functions` uses its stats."
        )


def _given_reference(expected: Outputs, outputs: Outputs) -> Reference:
    mismatch = ValueError(
        f"expected must be what the model returns for batch, of shape {shapes(outputs)}. Pass "
        "the outputs of its training call alone, without any updated state."
    )
    try:
        arrays = jax.tree.map(lambda _, given: as_array(given, "expected"), outputs, expected)
    except (TypeError, ValueError) as error:  # Another structure.
        raise mismatch from error
    if shapes(arrays) != shapes(outputs):
        raise mismatch
    return Reference(by_path(arrays))


def _compare(
    outputs: dict[str, AnyArray], allowed: dict[str, AnyArray], reference: Reference
) -> tuple[float | None, tuple[str, ...]]:
    """The largest relative gap, and a note for each output that the reference has no match for."""
    errors = []
    unmatched = []
    for path, output in outputs.items():
        if path in reference.outputs:
            candidates = [reference.outputs[path]]
        else:  # Training may return more, such as `(logits, auxiliary)` for `logits`.
            candidates = [] if reference.random else list(reference.outputs.values())
        gaps = [gap(wanted, output) for wanted in candidates if wanted.shape == output.shape]
        if not gaps:
            if reference.outputs and path not in reference.random:
                unmatched.append(f"output{path}, which the training call has no match for")
            continue
        errors.append(min(gaps) / largest(output))
        if min(gaps) > allowed[path]:
            raise _not_exact(errors[-1], reference)
    return max(errors, default=None), tuple(unmatched)


def _not_exact(error: float, reference: Reference) -> ValueError:
    noise = " Dropout and noise were replaced by their means." if reference.had_noise else ""
    return ValueError(
        f"Replaying the statistics misses the training-mode outputs by {error:.1e}.{noise} The "
        "model's inference call computes something else than its training call. If that is meant, "
        "as with a softmax in inference alone, pass the outputs that you want as expected=. If the "
        "inputs are far from 0, standardize them. Otherwise make the two calls agree, or wrap the "
        "model with `from_functions`."
    )


def _warn_of_cancellation(plan: Plan, stats: Stats) -> list[str]:
    """Warns of the layers whose one-pass variance, `E[x²] - E[x]²`, cancels, and lists them."""

    def cancels(layer: LayerStats) -> bool:
        """Whether rounding takes 2% of a feature's variance, with the usual epsilon added."""
        mean, var = np.asarray(layer.mean), np.asarray(layer.var)
        rounding = np.finfo(mean.dtype).eps * mean**2
        return bool(np.any(rounding > 0.02 * (var + 1e-5)))

    one_pass = [key for key in stats if plan.stochastic[key.partition("#")[0]].one_pass]
    cancelling = [key for key in one_pass if cancels(stats[key])]
    for key in cancelling:
        warn(
            f"Layer {key!r} has features whose mean dwarfs their spread, so its one-pass variance "
            "suffers cancellation. MCBN computes it as training did. To mend both, centre the "
            "inputs or train with use_fast_variance=False."
        )
    return cancelling

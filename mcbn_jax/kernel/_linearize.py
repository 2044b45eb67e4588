"""The draws to first order: a backward pass in the place of T passes. It is an extension."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float

from mcbn_jax._base import jax_internals
from mcbn_jax._base.identity import Watched
from mcbn_jax._base.jax_internals import Body, Equation
from mcbn_jax._base.programs import quick_jit
from mcbn_jax._base.pytrees import copy_host_arrays, length
from mcbn_jax._base.types import AnyArray, Inputs, Outputs, Params, PyTree, Samples
from mcbn_jax._checks.errors import ModelError, check_network
from mcbn_jax._checks.stats import as_draws, as_stats, check_layers
from mcbn_jax._engine import staging
from mcbn_jax._engine.diagnose import final_activation, probe, reader_for, trace_pass
from mcbn_jax._engine.staging import Program, Stage, Value, Varies
from mcbn_jax._math.moments import EPSILON, average
from mcbn_jax.kernel._samples import only_draw, sample_outputs
from mcbn_jax.likelihoods import Conditioned, Likelihood
from mcbn_jax.likelihoods._classification import CHANNELS_FIRST
from mcbn_jax.likelihoods._conditioned import conditioned_heads
from mcbn_jax.network import LayerStats, Network, Stats

_MAX_OUTPUTS = 64
_ROUNDING = 1e-3  # Of an average of draws, in the layer's own units.

_Arrays: TypeAlias = dict[Value, AnyArray]


class Linearized(NamedTuple):
    """The `params` of a network from `linearize`.

    Attributes:
        params: Those of the original network.
        center: The statistics about which it is linear, as a set of one draw.
    """

    params: Params
    center: Stats


def linearize(net: Network, params: Params, stats: Stats) -> tuple[Network, Linearized]:
    """A network that is of first order in the statistics, so that further draws cost little.

    With ω the means and log variances of a draw, and ω̄ those of the average of `stats`, it returns

        f(x; ω̄) + J(x) · (ω - ω̄)        with J = ∂f/∂ω at ω̄

    A row then costs one pass, and a backward pass for each output. What the model does after its
    last product, such as a softmax or the softplus of a variance, is kept exact if it has up to
    64 values. It is an approximation, so see `linearization_error`, and calibrate the new network.

    Args:
        net: The network. It may have up to 64 outputs for each row, and JAX must be able to
            differentiate it.
        params: Its parameters.
        stats: The draws that it will be used with, or others of about the same average.
            `calibration.condition` needs the same ones.

    Returns:
        `(net, params)`, which every function takes in the place of the originals.

    Examples:
        >>> linear = mcbn.linearize(net, params, stats)
        >>> mcbn.predict(*linear, stats, x_test, mcbn.Gaussian(tau=4.0)).std.shape
        (5, 1)
    """
    check_network(net)
    if not jax_internals.can_run_equations():
        raise RuntimeError(f"linearize cannot work with JAX {jax.__version__}. Use an earlier one.")
    net, params = original(net, params)
    center = average(copy_host_arrays(as_draws(stats)[0]))
    return first_order(net), Linearized(params, center)


def first_order(net: Network) -> Network:
    optional = (each and _Original(each) for each in (net.running_stats, net.row_stats))
    return Network(_Original(net.batch_stats), _FirstOrder(net), *optional)


def is_linearized(net: Network) -> bool:
    return isinstance(net.apply, _FirstOrder)


def check_conditioned_on(net: Network, likelihood: Likelihood) -> None:
    """Conditioning weighs the draws so finely that their second order would spoil it."""
    if any(head.is_linearized != is_linearized(net) for head in conditioned_heads(likelihood)):
        fitted, given = ("not ", "") if is_linearized(net) else ("", "not ")
        raise ValueError(
            f"This Conditioned was fitted on a network that was {fitted}linearized, and net is "
            f"{given}linearized. Pass the network that it was fitted on, or condition this one."
        )


def check_linear_about(net: Network, params: Params, stats: Stats) -> None:
    """`network_for` finds a `Conditioned`'s network again from its draws alone."""
    if is_linearized(net) and _is_off_center(_checked(params).center, average(stats)):
        raise ValueError(
            "net was linearized about other draws than stats, and conditioning needs the "
            "same. Pass both results of `linearize(net, params, stats)`."
        )


@quick_jit()
def _is_off_center(center: Stats, mean: Stats) -> Bool[Array, ""]:
    is_off = jnp.array(False)
    for path, step in _step(center, mean).items():
        var = mean[path].var + EPSILON
        is_off |= (step.mean**2 / var + (step.var / var) ** 2).max() > _ROUNDING**2
    return is_off


def network_for(
    likelihood: Likelihood, net: Network, params: Params, stats: Stats
) -> tuple[Network, Params]:
    """So that a predictor's likelihood serves the user's own network, whatever `fit` chose."""
    if isinstance(likelihood, Conditioned) and likelihood.is_linearized and not is_linearized(net):
        return linearize(net, params, stats)
    check_conditioned_on(net, likelihood)  # For one head among others, it would change those too.
    return net, params


def original(net: Network, params: Params) -> tuple[Network, Params]:
    """The network that this one was linearized from, or else itself."""
    if isinstance(net.apply, _FirstOrder):
        return net.apply.net, _checked(params).params
    return net, params


def cost_in_passes(net: Network, params: Params, stats: Stats, x: Inputs) -> int:
    """Of the linearized network, if a backward pass takes as long as two forward ones."""
    program = trace_pass(*original(net, params), stats, x, 1)
    is_allowed = _size(program.outputs) <= _MAX_OUTPUTS
    return 1 + 2 * _size(_features(_head(program)) if is_allowed else program.outputs)


def _size(values: list[Value]) -> int:
    return sum(value.type.size for value in values)


def _checked(params: Params) -> Linearized:
    if not isinstance(params, Linearized):
        raise ModelError(
            "A linearized network needs the params that came with it, but got "
            f"{type(params).__name__}. Use both results of `net, params = linearize(...)`."
        )
    return params


@dataclass(frozen=True)
class _Original(Watched):
    """A function of the original network, on the params of the linearized one."""

    function: Callable[..., Stats]

    def __call__(self, params: Params, *arguments: PyTree) -> Stats:
        return self.function(_checked(params).params, *arguments)


@dataclass(frozen=True)
class _FirstOrder(Watched):
    """Neither f nor J depends on the draw, so the engine computes them once for each row."""

    net: Network
    checks_its_stats: ClassVar[bool] = True

    def __call__(self, linearized: Params, stats: Stats, x: Inputs) -> Outputs:
        params, center = _checked(linearized)
        center, stats, x = jax_internals.varying_alike((center, as_stats(stats), x))
        whole = probe(self.net, params, center, x)
        of_one_row = trace_pass(self.net, params, center, x, 1)
        under_draw = functools.partial(_row_under, of_one_row, only_draw(center), stats)

        def as_the_model_has_it(values: AnyArray, like: Value) -> Array:
            rows = jnp.reshape(values, (length(x), *like.type.shape[1:]))
            is_marked = final_activation(like) == CHANNELS_FIRST
            return jax_internals.mark(rows, CHANNELS_FIRST) if is_marked else rows

        leaves = map(as_the_model_has_it, jax.vmap(under_draw)(x), whole.outputs)
        return jax.tree.unflatten(jax.tree.structure(whole.shapes), leaves)


def _row_under(program: Program, center: Stats, draw: Stats, row: Inputs) -> list[AnyArray]:
    """The outputs of one row: linear in the draw up to the head, and from there exact."""
    head = _head(program)
    features = _features(head)
    _, unravel = ravel_pytree([jnp.zeros(each.type.shape, each.type.dtype) for each in features])

    def inputs(stats: Stats) -> _Arrays:
        leaves = jax.tree.leaves((stats, jax.tree.map(lambda leaf: leaf[None], row)))
        return program.constants | dict(zip(program.stats + program.x, leaves, strict=True))

    def body(stats: Stats) -> Float[Array, " D"]:
        arrays = staging.run_steps(program.steps, inputs(stats), _passing_gradients)
        return ravel_pytree([arrays[value] for value in features])[0]

    moved = unravel(_extrapolated(body, center, draw)) if features else []
    given = inputs(draw) | dict(zip(features, moved, strict=True))
    arrays = staging.run_steps(head.steps, given, Equation.run)
    return [arrays[value] for value in program.outputs]


def _extrapolated(
    function: Callable[[Stats], Float[Array, " D"]], center: Stats, draw: Stats
) -> Float[Array, " D"]:
    value, pull_back = jax.vjp(function, center)
    units = jnp.eye(len(value), dtype=value.dtype) + jnp.zeros_like(value)[None]
    # One output at a time, so that memory does not grow with their number.
    jacobian = jax.lax.map(lambda unit: ravel_pytree(pull_back(unit))[0], units)
    step, _ = ravel_pytree(_step(center, draw))
    change = jnp.inner(step, jacobian, precision="highest")  # In this order, draws come out first.
    return value + change.astype(value.dtype)


def _step(center: Stats, draw: Stats) -> Stats:
    """`draw - center`, with each variance moved along its logarithm."""
    check_layers(*({path: each[path].mean.shape for path in each} for each in (draw, center)))

    def between(start: LayerStats, end: LayerStats) -> LayerStats:
        var = start.var + EPSILON
        return LayerStats(end.mean - start.mean, var * jnp.log1p((end.var - start.var) / var))

    return {path: between(center[path], draw[path]) for path in center}


def _head(program: Program) -> Stage:
    """The last steps, which stay exact.

    Each value that they read costs a backward pass. So they read more values than they return only
    to keep a sigmoid or a softmax, whose first order would leave [0, 1].
    """
    count = _size(program.outputs)
    if count > _MAX_OUTPUTS:
        raise ModelError(
            f"The model has {count:,} outputs for each row, and a linearized one may have "
            f"{_MAX_OUTPUTS}, since each costs a backward pass. Use a few draws from `thin`, or "
            "linearize a network that returns only the outputs that you need."
        )
    narrow, wide = _last_steps(program, count), _last_steps(program, _MAX_OUTPUTS)
    return wide if _num_bounded(wide) > _num_bounded(narrow) else narrow


def _last_steps(program: Program, width: int) -> Stage:
    """Those that hold no product, and work on at most `width` values."""

    def is_given(value: Value) -> bool:
        if value.step is None or value.varies != Varies.BY_BOTH:
            return value.step is None
        sizes = [each.type.size for each in value.step.inputs if Varies.BY_ROW in each.varies]
        return program.has_effects or value.step.equation.is_product or max(sizes) > width

    head = staging.needed_for(program, program.outputs, is_given)
    return Stage(program.outputs, [], program.outputs) if _size(_features(head)) > width else head


def _features(head: Stage) -> list[Value]:
    """What it reads of the rest of the pass."""
    return [value for value in head.inputs if value.step]


def _num_bounded(head: Stage) -> int:
    """How many of its results come from a sigmoid or a softmax."""
    results = (value for step in head.steps for value in step.outputs)
    return sum(final_activation(value) in ("sigmoid", "softmax") for value in results)


def _passing_gradients(equation: Equation, inputs: Sequence[AnyArray]) -> Sequence[AnyArray]:
    """`stop_gradient` and PyTorch's `detach` are for training. A draw's effect passes them."""
    if equation.name == jax_internals.STOP_GRADIENT:
        return inputs

    def interpret(body: Body, inputs: Sequence[AnyArray]) -> list[AnyArray]:
        return body.walk(inputs, _passing_gradients, lambda constant: constant.array)

    called = equation.called()
    return interpret(called, inputs) if called else equation.run(inputs, interpret)


class LinearizationError(NamedTuple):
    """How far linearized draws are from the full ones, as shares of the latter's std.

    Each is a root mean square over the rows and the outputs. For comparison, the `std` of k random
    draws is off by about `1 / sqrt(2 k)`, and their `mean` by `1 / sqrt(k)`.

    Attributes:
        std: The error in the draws' standard deviation.
        mean: The error in their average.
    """

    std: float
    mean: float


def linearization_error(
    net: Network,
    params: Params,
    stats: Stats,
    x: Inputs,
    *,
    mesh: Mesh | None = None,
    memory_budget: int | None = None,
) -> LinearizationError:
    """Compares `linearize` with the full draws on your own rows. It cannot be traced.

    Args:
        net: The network, linearized or not. One that is not is linearized about `stats`.
        params: Its parameters.
        stats: Two draws or more.
        x: Rows, as in `predict`. Each costs T full passes, and a few dozen will do.
        mesh: As in `predict`.
        memory_budget: As in `predict`.

    Returns:
        The errors in the `std` and in the `mean` of the model's outputs.

    Examples:
        >>> mcbn.linearization_error(net, params, stats, x_test).std < 0.5
        True
    """
    check_network(net)
    stats, num_draws = as_draws(stats)
    x = reader_for(net, params).uncopied_rows(x, "x")
    if num_draws < 2 or not length(x):
        raise ValueError(
            f"A spread needs two draws and a row, but got {num_draws} and {length(x)}. Pass the "
            "draws of `sample_stats`, and a few dozen rows."
        )
    sample = functools.partial(sample_outputs, x=x, mesh=mesh, memory_budget=memory_budget)
    full = _as_table(sample(*original(net, params), stats))
    if not is_linearized(net):
        net, params = linearize(net, params, stats)
    linear = _as_table(sample(net, params, stats))
    std = full.std(0)

    def as_share(error: np.ndarray) -> float:
        """An output that no draw moves has nothing to get wrong."""
        shares = np.divide(error, std, out=np.zeros_like(std), where=std != 0)
        return float(np.sqrt(np.mean(shares**2)))

    return LinearizationError(as_share(linear.std(0) - std), as_share((linear - full).mean(0)))


def _as_table(samples: Samples) -> Float[np.ndarray, "T _"]:
    leaves = [np.asarray(leaf, np.float64) for leaf in jax.tree.leaves(samples)]
    return np.concatenate([leaf.reshape(len(leaf), -1) for leaf in leaves], axis=1)

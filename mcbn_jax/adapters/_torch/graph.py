"""A module's inference call as a list of steps, and running it in JAX."""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mcbn_jax._base.types import Outputs, PyTree, Shape
from mcbn_jax._checks.errors import ModelError
from mcbn_jax._data.arrays import USE_64_BITS
from mcbn_jax.adapters._adapter import LayerCall, Slots, Tracing, refusal, stats_dtype
from mcbn_jax.adapters._torch.operators import OPERATORS, NotCovered
from mcbn_jax.adapters._torch.operators.layers import channel_stats, normalize_channels
from mcbn_jax.network import LayerStats

BATCH_NORM = "batch_norm"
"""The one operator that is left to the adapter. Its arguments are a `Normalization`."""
NUM_ROWS = 2
"""How many rows a module is exported with. PyTorch would take a size of 0 or 1 to be fixed."""


@dataclass(frozen=True, order=True)
class Ref:
    """Stands for an input, a weight, a constant or a step's result, by its number."""

    number: int


class Normalization(NamedTuple):
    """One call of a batch normalization.

    Attributes:
        path: The layer's. It is None if `x` does not come from the rows, as when a convolution
            standardizes its weights.
        live: Whether it asks for batch statistics even in inference.
    """

    path: str | None
    live: bool
    x: Array
    weight: Array | None
    bias: Array | None
    running_mean: Array | None
    running_var: Array | None
    eps: float


class ResultType(NamedTuple):
    """The type that PyTorch gives one result of a step, for the rows that were exported."""

    shape: Shape
    dtype: np.dtype
    is_double: bool  # Whether PyTorch has float64 there, whatever JAX has.


class OperatorCall(NamedTuple):
    """One call of an operator.

    Attributes:
        operator: A key of `OPERATORS`, or `BATCH_NORM`.
        args: Its arguments, with a `Ref` in the place of each array.
        kwargs: Likewise, its keywords.
        target: Where its result goes.
        results: The types of the arrays that it returns. A step that computes a size has none.
        caller: The name of the module that calls it, for messages.
    """

    operator: str
    args: PyTree
    kwargs: dict[str, PyTree]
    target: Ref
    results: tuple[ResultType, ...]
    caller: str


class Graph(NamedTuple):
    """The inference call.

    Attributes:
        inputs: One for each array of the rows.
        weights: The name in `params` of each weight that it reads.
        constants: The other tensors that it reads, such as integer buffers.
        steps: In order.
        outputs: The module's outputs, with a `Ref` in the place of each array.
        row_shapes: None if the steps hold for any number of rows. Otherwise they are for one, and
            this is the shape of a row of each output.
    """

    inputs: tuple[Ref, ...]
    weights: dict[Ref, str]
    constants: dict[Ref, np.ndarray]
    steps: tuple[OperatorCall, ...]
    outputs: Outputs
    row_shapes: tuple[Shape, ...] | None = None

    @property
    def normalizations(self) -> list[Normalization]:
        return [step.args for step in self.steps if step.operator == BATCH_NORM]

    @property
    def kernels(self) -> list[str]:
        """The names of the weights that a convolution takes as they are, as [out, in, *window]."""
        calls = [step.args for step in self.steps if step.operator == "convolution"]
        plain = [kernel for _, kernel, *_, is_transposed, _, _ in calls if not is_transposed]
        return [name for value, name in self.weights.items() if value in plain]

    def digest(self) -> str:
        """A hash that is equal for graphs that compute the same from their weights."""
        types = {value: (each.shape, each.dtype) for value, each in self.constants.items()}
        digest = hashlib.sha256(repr(self._replace(constants={})).encode() + repr(types).encode())
        for constant in self.constants.values():
            digest.update(constant.tobytes())
        return digest.hexdigest()

    def run(
        self,
        params: Mapping[str, Array],
        inputs: Sequence[Array],
        normalize: Callable[[Normalization], Array],
    ) -> Outputs:
        values: dict[Ref, PyTree] = dict(zip(self.inputs, inputs, strict=True))
        values |= {value: jnp.asarray(params[name]) for value, name in self.weights.items()}
        values |= {value: jnp.asarray(constant) for value, constant in self.constants.items()}

        if self.row_shapes is not None:
            return self._run_row_by_row(values, normalize, self.row_shapes)
        for step in self.steps:
            if step.operator == BATCH_NORM:
                values[step.target] = (normalize(_read(values, step.args)),)
            else:
                values[step.target] = _compute(step, values, len(inputs[0]) == NUM_ROWS)
        return _read(values, self.outputs)

    def _run_row_by_row(
        self,
        values: dict[Ref, PyTree],
        normalize: Callable[[Normalization], Array],
        row_shapes: Sequence[Shape],
    ) -> Outputs:
        """Maps each step over the rows, but for the normalizations, which get all rows at once."""
        num_rows = len(values[self.inputs[0]])
        by_row = {value: values.pop(value)[:, None] for value in self.inputs}

        def for_one_row(step: OperatorCall, own: dict[Ref, PyTree]) -> PyTree:
            return _compute(step, values | own, checks_shapes=True)

        for step in self.steps:
            operands = jax.tree.leaves((step.args, step.kwargs))
            own = [each for each in operands if type(each) is Ref and each in by_row]
            if step.operator == BATCH_NORM and own:
                if own != [step.args.x]:
                    raise not_covered([f"{describe(BATCH_NORM, step.caller)}, with weights by row"])
                x = by_row[step.args.x]
                call = _read(values, step.args._replace(x=x.reshape(-1, *x.shape[2:])))
                by_row[step.target] = (normalize(call).reshape(x.shape),)
            elif step.operator == BATCH_NORM:
                values[step.target] = (normalize(_read(values, step.args)),)
            elif own:
                mapped = jax.vmap(functools.partial(for_one_row, step), axis_size=num_rows)
                by_row[step.target] = mapped({each: by_row[each] for each in own})
            else:
                values[step.target] = for_one_row(step, {})

        def output(value: Ref, shape: Shape) -> Array:
            if value in by_row:
                return by_row[value].reshape(num_rows, *shape)
            return jnp.broadcast_to(values[value].reshape(shape), (num_rows, *shape))

        outputs, structure = jax.tree.flatten(self.outputs)
        return jax.tree.unflatten(structure, map(output, outputs, row_shapes))


def _read(values: Mapping[Ref, PyTree], tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: values[leaf] if type(leaf) is Ref else leaf, tree)


def not_covered(what: Sequence[str]) -> ModelError:
    return ModelError(
        f"from_torch does not cover {'; '.join(what)}. Write that part of the module with other "
        "operators, or port the model and use another adapter."
    )


def describe(operator: str, caller: str) -> str:
    place = f"module {caller!r}" if caller else "the module's own forward"
    return f"the operator `{operator}`, in {place}"


def _compute(step: OperatorCall, values: Mapping[Ref, PyTree], checks_shapes: bool) -> PyTree:
    args, kwargs = _read(values, (step.args, step.kwargs))
    operator = OPERATORS[step.operator]
    if operator.promotes:
        args, kwargs = _promoted((args, kwargs), step.results[0].dtype)
    try:
        result = operator.function(*args, **kwargs)
    except NotCovered as option:
        raise not_covered([f"{describe(step.operator, step.caller)}, with {option}"]) from None
    except ModelError:
        raise
    except OverflowError as error:
        raise ModelError(
            f"A number is too large for 32 bits in {describe(step.operator, step.caller)} "
            f"({error}). Use a smaller one, or {USE_64_BITS}."
        ) from error
    except Exception as error:  # PyTorch took these arguments, so the inputs are not to blame.
        cause = f"with these arguments ({type(error).__name__}: {error})"
        raise not_covered([f"{describe(step.operator, step.caller)}, {cause}"]) from error
    if not step.results:
        return result
    if checks_shapes:
        _check_shapes(step, result)
    arrays, structure = jax.tree.flatten(result)
    cast = [array.astype(each.dtype) for array, each in zip(arrays, step.results, strict=False)]
    return jax.tree.unflatten(structure, cast)


def _promoted(tree: PyTree, dtype: np.dtype) -> PyTree:
    """Casts real arrays to `dtype`, or float32 if wider. `abs` needs a complex one as it is."""
    if jnp.issubdtype(dtype, jnp.floating):
        dtype = stats_dtype(dtype)

    def promote(leaf: PyTree) -> PyTree:
        return leaf.astype(dtype) if hasattr(leaf, "astype") and jnp.isrealobj(leaf) else leaf

    return jax.tree.map(promote, tree)


def _check_shapes(step: OperatorCall, result: PyTree) -> None:
    """Refuses shapes other than PyTorch's, which show an option that we read differently."""
    wanted = [each.shape for each in step.results]
    found = [array.shape for array in jax.tree.leaves(result)]
    if found != wanted[: len(found)]:
        cause = f"with arguments for which it gives the shapes {found} in place of {wanted}"
        raise not_covered([f"{describe(step.operator, step.caller)}, {cause}"])


def layer_call(x: Array, live: bool) -> LayerCall:
    return LayerCall(live, False, x.shape[1:2], stats_dtype(x.dtype), one_pass=False)


def on_own_statistics(call: Normalization) -> Array:
    """Normalizes as the module's own inference call does."""
    return _normalize(call, channel_stats(call.x) if call.live else _running(call))


class Hook:
    """Stands in for each batch normalization, during one pass through the graph.

    Attributes:
        slots: As the layers have left them so far.
    """

    def __init__(self, tracing: Tracing, slots: dict[str, Slots]) -> None:
        self._tracing = tracing
        self.slots = dict(slots)

    def __call__(self, call: Normalization) -> Array:
        path = call.path
        if path is None:
            return on_own_statistics(call)
        report = layer_call(call.x, call.live)
        call = call._replace(x=self._tracing.note(path, report, call.x))
        if path not in self.slots:
            return _normalize(call, _running(call))
        if self.slots[path].calls.shape != report.shape:
            raise refusal(
                path,
                "gets different numbers of channels from one call to the next",
                "Use one BatchNorm module for each, called alike in training and inference",
            )

        def capture() -> tuple[Array, LayerStats]:
            stats = channel_stats(call.x)
            return _normalize(call, stats), stats

        y, self.slots[path] = self._tracing.normalize(
            self.slots[path], capture, lambda stats: _normalize(call, stats), lambda: _running(call)
        )
        return y


def _normalize(call: Normalization, stats: LayerStats) -> Array:
    return normalize_channels(call.x, stats, call.weight, call.bias, call.eps)


def _running(call: Normalization) -> LayerStats:
    if call.running_mean is None or call.running_var is None:
        raise ModelError(
            f"Layer {call.path!r} keeps no running statistics, so it cannot be frozen: the rows of "
            "a query would affect one another. Have it in training mode, and in `layers=`."
        )
    return LayerStats(call.running_mean, call.running_var)

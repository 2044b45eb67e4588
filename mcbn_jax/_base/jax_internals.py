"""Every use of JAX's Python internals. None of it runs at import.

When a JAX release breaks the library, the repair belongs here. Three uses only buy speed, and do
without when they are unavailable: `can_run_equations`, for staging, `is_eager`, for compiler
options and padding, and `put_like`. The rest are needed to tell whether a model can be handled
exactly.
"""

import functools
import importlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import jax
import jax.ad_checkpoint
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from mcbn_jax._base.types import AnyArray, PyTree, Shape, Shapes

_Value = TypeVar("_Value")

# How a moved or changed internal shows.
_BROKEN = (AttributeError, ImportError, KeyError, TypeError)
# The primitives that just call a function, and the parameter that holds it.
_PLAIN_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "checkpoint": "jaxpr"}
_CUSTOM_CALLS = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_LOOPS_AND_BRANCHES = {"cond", "scan", "while"}
_HINTS = {"name", "optimization_barrier", "stop_gradient"}
_VIEWS = {"broadcast_in_dim", "iota", "reshape", "squeeze"}
_MOVES = {"broadcast_in_dim", "copy", "reshape", "slice", "squeeze", "stop_gradient", "transpose"}

# The names of other primitives that the library looks for.
ABOVE = ("gt", "ge")
ADD = "add"
BELOW = ("lt", "le")
CONVERT = "convert_element_type"
DIVIDE = "div"
FLOOR = "floor"
SELECT = "select_n"
SIGMOID = "logistic"
STOP_GRADIENT = "stop_gradient"
SUM = "reduce_sum"
# The names of the jitted functions behind `jax.random.normal` and `jax.random.uniform`.
NORMAL = "_normal"
UNIFORM = "_uniform"


@functools.cache
def _internal(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def is_tracer(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def bound_axis_names() -> tuple[Hashable, ...]:
    """The names of the axes of all enclosing maps."""
    return tuple(_internal("jax.extend.core.unsafe_get_axis_names_DO_NOT_USE")())


def varying_axes(array_type: "ArrayType") -> tuple[str, ...]:
    """The axes of an enclosing `shard_map` over which an array of this type differs."""
    return tuple(getattr(array_type, "manual_axis_type").varying)  # noqa: B009


def varying_alike(tree: PyTree) -> PyTree:
    """The arrays, each made to differ over every axis of a `shard_map` that any of them does.

    The gradient of an array that is equal on all devices would be summed over them.
    """
    axes = {axis for leaf in jax.tree.leaves(tree) for axis in varying_axes(jax.typeof(leaf))}

    def cast(leaf: Array) -> Array:
        missing = tuple(axes - set(varying_axes(jax.typeof(leaf))))
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree)


def trace_state() -> object:
    """A token that is equal within one transformation, and differs inside a nested one."""
    return _internal("jax.extend.core.get_opaque_trace_state")()


@functools.cache
def _eager_state() -> object:
    with _internal("jax.core.eval_context")():
        return trace_state()


def is_eager() -> bool:
    """Whether no transformation encloses this call. It is False where JAX cannot tell."""
    try:
        return trace_state() == _eager_state()
    except _BROKEN:
        return False


def put_like(values: np.ndarray, like: Array) -> Array:
    """`jax.device_put` to the devices of `like`. On one device it is several times quicker."""
    sharding = like.sharding
    if isinstance(sharding, NamedSharding):
        sharding = NamedSharding(sharding.mesh, PartitionSpec())
    else:
        try:
            put = _internal("jaxlib._jax.batched_device_put")
            array_type = _array_type(values.shape, values.dtype)
            devices = list(sharding.device_set)
            return put(array_type, sharding, [values], devices, like.committed, enable_x64=True)
        except (*_BROKEN, jax.errors.JaxRuntimeError):  # As under a transfer guard.
            pass
    return jax.device_put(values, sharding if like.committed else None)


@functools.lru_cache(maxsize=4096)
def _array_type(shape: Shape, dtype: np.dtype) -> "ArrayType":
    return _internal("jax.core.ShapedArray")(shape, dtype)


class ArrayType(Protocol):
    """What is known of an array while tracing: the result of `jax.typeof`."""

    @property
    def shape(self) -> Shape: ...
    @property
    def size(self) -> int: ...
    @property
    def dtype(self) -> np.dtype: ...
    @property
    def sharding(self) -> jax.NamedSharding: ...


class Variable(Protocol):
    """The name of an array in a `Body`."""

    @property
    def aval(self) -> ArrayType: ...


class Constant(NamedTuple):
    """An array that a `Body` holds: a literal, or something that the function closed over."""

    aval: ArrayType
    array: AnyArray


def _operand(atom: Any) -> Variable | Constant:
    return Constant(atom.aval, atom.val) if hasattr(atom, "val") else atom


class Mark(NamedTuple):
    """An array that `mark` has named in a traced function."""

    name: str
    shape: Shape


def mark(array: Array, name: str) -> Array:
    """`array` itself, with a step that `Body.marks` will find."""
    return jax.ad_checkpoint.checkpoint_name(array, name)


class Kernel(NamedTuple):
    """The sizes of a convolution's weights."""

    channels_in: int
    channels_out: int
    window: Shape


class Margins(NamedTuple):
    """How many values are added along one axis."""

    before: int
    after: int
    between: int = 0


class Window(NamedTuple):
    """A pooling along one axis."""

    size: int
    stride: int
    dilation: int
    margins: Margins


Interpreter: TypeAlias = Callable[["Body", Sequence[AnyArray]], list[AnyArray]]
"""Evaluates a traced function on arrays, in a way of its own."""


class Equation:
    """One primitive operation of a traced function."""

    def __init__(self, eqn: Any) -> None:
        self._eqn = eqn
        self.name: str = eqn.primitive.name
        self.inputs = [_operand(atom) for atom in eqn.invars]
        self.outputs: list[Variable] = list(eqn.outvars)

    def run(self, inputs: Sequence[AnyArray], interpret: Interpreter | None = None) -> list[Array]:
        """Applies the operation to other arrays. Ask `can_run_equations` first.

        Args:
            inputs: The arrays.
            interpret: Evaluates the bodies of a loop, of branches or of `remat`, in JAX's place.
        """
        primitive = self._eqn.primitive
        params = self._eqn.params
        if interpret and self.is_remat:
            body = functools.partial(interpret, Body(params["jaxpr"]))
            prevent_cse = bool(np.any(params["prevent_cse"]))
            return jax.checkpoint(body, policy=params["policy"], prevent_cse=prevent_cse)(inputs)
        if interpret and self.name in _LOOPS_AND_BRANCHES:
            params = {name: _reinterpreted(value, interpret) for name, value in params.items()}
        with self._eqn.ctx.manager:
            results = primitive.bind(*inputs, **primitive.get_bind_params(params))
        return list(results) if primitive.multiple_results else [results]

    @property
    def is_remat(self) -> bool:
        """Whether it is a call that a gradient computes again, to save memory."""
        return self.name in _PLAIN_CALLS and self.name != "jit"

    @property
    def function_name(self) -> str | None:
        """The name of the function behind a `jit`."""
        return self._eqn.params["name"] if self.name == "jit" else None

    def called(self, *, custom_gradient: bool = False) -> "Body | None":
        """The function behind `jit` or `remat`, and on request behind a custom gradient."""
        calls = _PLAIN_CALLS | _CUSTOM_CALLS if custom_gradient else _PLAIN_CALLS
        found = self._eqn.params.get(calls.get(self.name))
        return None if found is None else Body(found)

    def bodies(self) -> Iterator["Body"]:
        """The functions that this equation holds: what it calls, loops over or branches to."""
        for parameter in self._eqn.params.values():
            for item in parameter if isinstance(parameter, tuple) else (parameter,):
                if hasattr(item, "eqns"):
                    yield Body(item)

    def nested(self) -> Iterator["Equation"]:
        """Every equation inside `bodies`, at any depth."""
        for body in self.bodies():
            yield from body.all_equations()

    def marks(self) -> list[Mark]:
        if self.name == "name":
            return [Mark(self._eqn.params["name"], self.outputs[0].aval.shape)]
        repeats = self._eqn.params["length"] if self.name == "scan" else 1
        return [found for body in self.bodies() for found in body.marks()] * repeats

    def settings(self) -> str:
        """The operation and its parameters as text, without its bodies or a custom gradient."""
        if self.name in _CUSTOM_CALLS:
            return self.name
        plain = {name: value for name, value in self._eqn.params.items() if not _is_body(value)}
        return f"{self.name}{plain!r}"

    @property
    def is_hint(self) -> bool:
        """Whether it returns its inputs, and only speaks to the compiler or to a gradient."""
        return self.name in _HINTS

    @property
    def general_branch(self) -> "Body | None":
        """The `default` of a `platform_dependent`. It takes all inputs but the first."""
        platforms = self._eqn.params.get("branches_platforms") or ()
        branches = self._eqn.params.get("branches", ())
        return Body(branches[platforms.index(None)]) if None in platforms else None

    @property
    def margins(self) -> list[Margins] | None:
        """What a `pad` adds along each axis. None if it also cuts, or is no `pad`."""
        config = self._eqn.params["padding_config"] if self.name == "pad" else None
        if config is None or any(min(low, high) < 0 for low, high, _ in config):
            return None
        return [Margins(*each) for each in config]

    @property
    def max_windows(self) -> list[Window] | None:
        """Along each axis of a max pooling. None if its input is dilated, or if it is none."""
        if self.name != "reduce_window_max" or set(self._eqn.params["base_dilation"]) != {1}:
            return None
        return self._windows

    @property
    def max_gradient_windows(self) -> list[Window] | None:
        """The same for the gradient of one, whose inputs are a cotangent and the pooled array."""
        if self.name != "select_and_scatter_add" or self._eqn.params["select_prim"].name != "ge":
            return None
        return self._windows

    @property
    def _windows(self) -> list[Window]:
        params = self._eqn.params
        sizes, strides = params["window_dimensions"], params["window_strides"]
        dilations = params.get("window_dilation", [1] * len(sizes))
        margins = [Margins(*each) for each in params["padding"]]
        return [Window(*each) for each in zip(sizes, strides, dilations, margins, strict=True)]

    @property
    def is_view(self) -> bool:
        """Whether XLA fuses it into its reader for free, so that storing its result is a waste."""
        return self.name in _VIEWS

    @property
    def only_moves(self) -> bool:
        """Whether every element of its result is an element of its input."""
        return self.name in _MOVES

    @property
    def is_convolution(self) -> bool:
        return self.name == "conv_general_dilated"

    @property
    def is_product(self) -> bool:
        """Whether it is a matrix product or a convolution, or holds one."""
        products = (each.name == "dot_general" or each.is_convolution for each in self.nested())
        return self.name == "dot_general" or self.is_convolution or any(products)

    @property
    def batch_axis(self) -> int:
        """Of a convolution's input."""
        return int(self._eqn.params["dimension_numbers"].lhs_spec[0])

    @property
    def num_groups(self) -> int:
        """Of a convolution's features."""
        return int(self._eqn.params["feature_group_count"])

    @property
    def plain_kernel(self) -> Kernel | None:
        """Of a 2-D convolution in float32 with no groups and no dilated input. Otherwise None."""
        params, kernel = self._eqn.params, self.inputs[1].aval
        is_ungrouped = self.num_groups == params["batch_group_count"] == 1
        if not is_ungrouped or params["lhs_dilation"] != (1, 1) or kernel.dtype != np.float32:
            return None
        axes = params["dimension_numbers"].rhs_spec
        channels_out, channels_in, *window = (kernel.shape[axis] for axis in axes)
        return Kernel(channels_in, channels_out, tuple(window))

    @property
    def has_channels_last(self) -> bool:
        """Whether a convolution has the layouts NHWC and HWIO, or their like for other ranks."""
        numbers = self._eqn.params["dimension_numbers"]
        return bool(numbers == _channels_last(len(numbers.lhs_spec)))

    def run_with_channels_last(self, inputs: Sequence[AnyArray]) -> list[Array]:
        """The same convolution in those layouts, between transposes."""
        old = self._eqn.params["dimension_numbers"]
        new = _channels_last(len(old.lhs_spec))
        params = self._eqn.params | {"dimension_numbers": new}
        operands = list(map(jax.numpy.moveaxis, inputs, old, new))
        (result,) = Equation(self._eqn.replace(params=params)).run(operands)
        return [jax.numpy.moveaxis(result, new.out_spec, old.out_spec)]

    @property
    def is_smaller_than_its_kernel(self) -> bool:
        """Whether the image of a convolution with its channels last has the fewer positions."""
        image, kernel = (operand.aval.shape for operand in self.inputs)
        return math.prod(image[1:-1]) < math.prod(kernel[:-2])

    def run_after_padding(self, inputs: Sequence[AnyArray]) -> list[Array]:
        """The same convolution with its channels last, on an image that was padded beforehand."""
        (image, kernel), params = inputs, self._eqn.params
        around = zip(params["padding"], params["lhs_dilation"], strict=True)
        widths = [(before, after, spread - 1) for (before, after), spread in around]
        padded = jax.lax.pad(image, np.zeros((), image.dtype), [(0, 0, 0), *widths, (0, 0, 0)])
        padded = jax.lax.optimization_barrier(padded)  # Or XLA would fold it back in.
        plain = {"padding": ((0, 0),) * len(widths), "lhs_dilation": (1,) * len(widths)}
        return Equation(self._eqn.replace(params=params | plain)).run([padded, kernel])

    def run_dilated(self, inputs: Sequence[AnyArray]) -> list[Array]:
        """The same plain convolution, with all that is measured along its first axis doubled."""
        params = dict(self._eqn.params)
        for name in ("window_strides", "lhs_dilation", "rhs_dilation"):
            first, second = params[name]
            params[name] = (2 * first, second)
        (before, after), second = params["padding"]
        params["padding"] = ((2 * before, 2 * after), second)
        return Equation(self._eqn.replace(params=params)).run(inputs)


def _channels_last(rank: int) -> jax.lax.ConvDimensionNumbers:
    image = (0, rank - 1, *range(1, rank - 1))
    return jax.lax.ConvDimensionNumbers(image, (rank - 1, rank - 2, *range(rank - 2)), image)


def _is_body(parameter: object) -> bool:
    items = parameter if isinstance(parameter, tuple) else (parameter,)
    return any(hasattr(item, "eqns") for item in items)


def _reinterpreted(parameter: Any, interpret: Interpreter) -> Any:
    if not _is_body(parameter):
        return parameter
    if isinstance(parameter, tuple):
        return tuple(_reinterpreted(branch, interpret) for branch in parameter)
    body = Body(parameter)
    return jax.make_jaxpr(lambda *inputs: interpret(body, inputs))(*parameter.in_avals)


class Body:
    """A traced function: a jaxpr, with or without its constants."""

    def __init__(self, jaxpr: Any) -> None:
        self._jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        arrays = zip(self._jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=False)
        self.constants = {variable: Constant(variable.aval, array) for variable, array in arrays}
        self.inputs: list[Variable] = list(self._jaxpr.invars)
        self.equations = [Equation(eqn) for eqn in self._jaxpr.eqns]
        self.outputs = [_operand(atom) for atom in self._jaxpr.outvars]
        self.has_effects = bool(self._jaxpr.effects)

    def all_equations(self) -> Iterator[Equation]:
        """Every equation, those inside calls, loops and branches too."""
        for equation in self.equations:
            yield equation
            yield from equation.nested()

    def walk(
        self,
        inputs: Sequence[_Value],
        step: Callable[[Equation, list[_Value]], Sequence[_Value]],
        constant: Callable[[Constant], _Value],
    ) -> list[_Value]:
        """Evaluates the function on values of any kind.

        Args:
            inputs: A value for each input.
            step: Gives the results of an equation, from the values that it reads.
            constant: Gives the value that stands for a constant.
        """
        values = dict(zip(self.inputs, inputs, strict=True))
        values |= {variable: constant(held) for variable, held in self.constants.items()}

        def read(operand: Variable | Constant) -> _Value:
            return constant(operand) if isinstance(operand, Constant) else values[operand]

        for equation in self.equations:
            results = step(equation, [read(operand) for operand in equation.inputs])
            values.update(zip(equation.outputs, results, strict=True))
        return [read(operand) for operand in self.outputs]

    def marks(self) -> list[Mark]:
        """What `mark` has named, in order. A mark in a `scan` comes once for each step."""
        return [found for equation in self.equations for found in equation.marks()]

    def inputs_read(self) -> list[bool]:
        """For each input, whether any operation reads it, even one whose result is dropped."""
        read: set[int] = set()
        for equation in self.equations:
            inner = equation.called()
            operands = itertools.compress(equation.inputs, inner.inputs_read()) if inner else None
            read.update(map(id, operands or equation.inputs))
        return [id(variable) in read for variable in self.inputs]

    def inputs_behind(self, outputs: Sequence[int]) -> list[bool]:
        """For each input, whether the outputs at those positions depend on it."""
        return list(self._pruned(outputs)[1])

    def evaluate(self, outputs: Sequence[int]) -> list[np.ndarray]:
        """The values of outputs that depend on no input, also inside a caller's `jit`."""
        pruned, _ = self._pruned(outputs)
        arrays = [self.constants[variable].array for variable in pruned.constvars]
        run = functools.partial(_internal("jax.core.eval_jaxpr"), pruned, arrays)
        with _internal("jax.core.eval_context")():
            return [np.asarray(result) for result in jax.jit(run)()]

    def pruned(self) -> "Body":
        """Without the operations that no output needs."""
        used = range(len(self.outputs))
        jaxpr, _ = self._pruned(used, keeps_inputs=True)
        arrays = [self.constants[variable].array for variable in jaxpr.constvars]
        return Body(_internal("jax.extend.core.ClosedJaxpr")(jaxpr, arrays))

    def _pruned(self, outputs: Sequence[int], keeps_inputs: bool = False) -> tuple[Any, list[bool]]:
        wanted = [position in outputs for position in range(len(self.outputs))]
        # A debug print computes nothing, but JAX would keep it, and all that it reads.
        equations = [eqn for eqn in self._jaxpr.eqns if not eqn.primitive.name.startswith("debug_")]
        prune = _internal("jax.interpreters.partial_eval.dce_jaxpr")
        return prune(self._jaxpr.replace(eqns=equations), wanted, instantiate=keeps_inputs)


def host_bytes(array: AnyArray) -> bytes:
    """The contents of a concrete array or of a random key, also inside a caller's `jit`."""
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        with _internal("jax.core.eval_context")():
            array = jax.random.key_data(array)
    return np.asarray(array).tobytes()


class Traced(NamedTuple):
    """A function's operations, and the shapes of what it returns in their own pytree."""

    body: Body
    shapes: Shapes

    @property
    def types(self) -> PyTree:
        """`shapes` as `ArrayType`s, which also know their mesh."""
        types = [output.aval for output in self.body.outputs]
        return jax.tree.unflatten(jax.tree.structure(self.shapes), types)


def trace(function: Callable[..., PyTree], *args: PyTree) -> Traced:
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    return Traced(Body(jaxpr), shapes)


def trace_jitted(jitted: jax.stages.Wrapped, *args: PyTree) -> Body:
    """The function that `jitted(*args)` runs. The call itself reuses this trace."""
    return Body(jitted.trace(*args).jaxpr)


@functools.cache
def can_run_equations() -> bool:
    """Whether `Equation.run` works with this JAX."""
    scalar = jax.ShapeDtypeStruct((), np.float32)
    try:
        (equation,) = trace(jax.lax.neg, scalar).body.equations
        jax.eval_shape(equation.run, [scalar])
    except _BROKEN:
        return False
    return True

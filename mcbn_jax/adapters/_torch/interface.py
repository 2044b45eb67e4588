"""A module's inputs, outputs and weights, in the form in which the user passes and gets them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jaxtyping import Array

from mcbn_jax._base.types import AnyArray, Inputs, Outputs, Params, PyTree, Shape
from mcbn_jax._checks.errors import ArgumentsError, ModelError
from mcbn_jax._data.rows import as_rows
from mcbn_jax.adapters._adapter import arguments
from mcbn_jax.adapters._torch.copies import Intercepting, jax_dtype

# A reordered kernel has a name of its own, since its shape alone may not tell it from PyTorch's.
_SUFFIX = ".reordered"
_UNTRACEABLE = {
    "_pack_padded_sequence": "`pack_padded_sequence`, whose shapes depend on the lengths. Run the "
    "layer on the padded sequences, and pick or mask its outputs by their lengths",
    "cond": "`torch.cond`, which takes one branch for all rows. Use torch.where",
    "while_loop": "`torch.while_loop`. Use a loop of fixed length",
}


class Interface(NamedTuple):
    """What the example showed of the inputs, and which outputs the user wants.

    Attributes:
        structure: How the input arrays are nested.
        row_shapes: The shape of one row of each.
        dtypes: The dtype in which the module takes each.
        output: The key or the position of the only output to return, if any.
        class_axis: The axis of the outputs that is moved last, if any.
    """

    structure: jax.tree_util.PyTreeDef
    row_shapes: tuple[Shape, ...]
    dtypes: tuple[torch.dtype, ...]
    output: str | int | None
    class_axis: int | None = None

    @classmethod
    def of(
        cls,
        module: torch.nn.Module,
        example: Inputs,
        output: str | int | None,
        class_axis: int | None,
    ) -> Self:
        if isinstance(class_axis, bool) or not isinstance(class_axis, int | np.integer | None):
            raise TypeError(f"class_axis must be an axis such as 1, but got {class_axis!r}.")
        if not isinstance(output, str | int | None):
            raise TypeError(
                f"output must be a key such as 'logits', or a position, but got {output!r}."
            )
        if isinstance(example, Mapping):
            example = dict(example)
        rows, _ = as_rows(example, "example")
        arrays, structure = jax.tree.flatten(rows)
        dtypes = jax.tree.leaves(jax.tree.map(partial(_input_dtype, module), rows, example))
        row_shapes = tuple(array.shape[1:] for array in arrays)
        return cls(structure, row_shapes, tuple(dtypes), output, class_axis)

    def first_alone(self) -> Self | None:
        """That of `example[0]`, if the example is a tuple or a list of several parts."""
        parts = self.structure.unflatten(self.dtypes)
        if not isinstance(parts, list | tuple) or len(parts) < 2:
            return None
        first = jax.tree.structure(parts[0])
        kept = slice(len(jax.tree.leaves(parts[0])))
        return self._replace(
            structure=first, row_shapes=self.row_shapes[kept], dtypes=self.dtypes[kept]
        )

    def zeros(self, num_rows: int) -> tuple[torch.Tensor, ...]:
        pairs = zip(self.row_shapes, self.dtypes, strict=True)
        return tuple(torch.zeros((num_rows, *shape), dtype=dtype) for shape, dtype in pairs)

    def arrays(self, x: Inputs) -> list[Array]:
        """The arrays of `x`, which the graph casts. It refuses rows unlike the example's."""
        arrays, structure = jax.tree.flatten(x)
        if structure != self.structure:
            raise ArgumentsError(
                f"the inputs are nested as {structure}, but the example of from_torch as "
                f"{self.structure}",
                "Nest the inputs as the example is nested",
            )
        each = zip(arrays, self.row_shapes, self.dtypes, strict=True)
        return [_like_the_example(array, shape, jax_dtype(dtype)) for array, shape, dtype in each]

    def call(self, module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> Outputs:
        """Calls the module, and returns its outputs as a pytree of tensors."""
        x = jax.tree.unflatten(self.structure, tensors)
        with Intercepting(_on_the_cpu):
            outputs = _plain(module(**x) if isinstance(x, dict) else module(*arguments(x)))
        if self.output is not None:
            outputs = _chosen(outputs, self.output)
        return outputs if self.class_axis is None else _classes_last(outputs, self.class_axis)


def _on_the_cpu(function: Callable[..., PyTree], args: PyTree, kwargs: PyTree) -> PyTree:
    """Calls a function of PyTorch's with the CPU for any device that the module remembers."""
    name = function.__name__
    if name in _UNTRACEABLE:
        raise ModelError(f"from_torch does not cover {_UNTRACEABLE[name]}.")
    if name in ("cuda", "xpu", "pin_memory"):
        return args[0]
    if name in ("to", "_parse_to"):
        args = ["cpu" if type(each) in (str, int, torch.device) else each for each in args]
    if name == "type" and len(args) > 1:  # As in `x.type(torch.cuda.FloatTensor)`.
        x, kind = args[:2]
        is_name = isinstance(kind, str)
        return x.type(kind.replace(".cuda", "") if is_name else getattr(kind, "dtype", kind))
    if kwargs.get("device") is not None:
        kwargs = {**kwargs, "device": "cpu"}
    return function(*args, **kwargs)


def _classes_last(outputs: Outputs, axis: int) -> Outputs:
    """Moves that axis last, in each output that has it beside the rows."""

    def has_it(leaf: object) -> bool:
        return isinstance(leaf, torch.Tensor) and 0 < abs(axis) < leaf.ndim

    if not any(map(has_it, jax.tree.leaves(outputs))):
        raise ModelError(
            f"No output has the axis class_axis={axis} beside its rows, which are axis 0. For "
            "logits of shape [N, C, H, W], pass class_axis=1."
        )
    return jax.tree.map(lambda leaf: leaf.movedim(axis, -1) if has_it(leaf) else leaf, outputs)


def _input_dtype(module: torch.nn.Module, array: AnyArray, given: object) -> torch.dtype:
    """The dtype in which the module takes an input. Floats that are no tensor take its weights'."""
    if isinstance(given, torch.Tensor):
        return given.dtype
    floats = (weight.dtype for weight in module.parameters() if weight.is_floating_point())
    if jnp.issubdtype(array.dtype, jnp.floating):
        return next(floats, torch.float32)
    return getattr(torch, array.dtype.name)


def _like_the_example(array: Array, row_shape: Shape, dtype: np.dtype) -> Array:
    if array.ndim != 1 + len(row_shape):
        # The caller explains this as a missing row axis.
        raise ValueError(f"The example's rows have shape {row_shape}, not {array.shape[1:]}.")
    if array.shape[1:] != row_shape:
        raise ModelError(
            f"The rows have shape {array.shape[1:]}, but those of the example had {row_shape}, and "
            "the network is for that shape alone. Keep PyTorch's layout, with the channels first. "
            "For another size, call from_torch with an example of it."
        )
    if jnp.issubdtype(array.dtype, jnp.floating) and not jnp.issubdtype(dtype, jnp.floating):
        raise ModelError(
            f"An input is {array.dtype}, where the example had {dtype}. Cast it to that dtype."
        )
    return array


def _plain(outputs: object) -> Outputs:
    """The outputs as a pytree: each mapping and dataclass becomes a dict, without its Nones."""
    if dataclasses.is_dataclass(outputs) and not isinstance(outputs, Mapping):
        outputs = {each.name: getattr(outputs, each.name) for each in dataclasses.fields(outputs)}
    if isinstance(outputs, Mapping):
        return {key: _plain(value) for key, value in outputs.items() if value is not None}
    if isinstance(outputs, list | tuple):
        parts = [_plain(part) for part in outputs]
        if hasattr(outputs, "_make"):  # A named tuple.
            return outputs._make(parts)
        return parts if isinstance(outputs, list) else tuple(parts)
    return outputs


def _chosen(outputs: Outputs, output: str | int) -> Outputs:
    if isinstance(output, str) and hasattr(outputs, "_asdict"):
        outputs = outputs._asdict()
    if isinstance(outputs, dict):
        choices = list(outputs)
    else:
        choices = list(range(len(outputs))) if isinstance(outputs, list | tuple) else []
    if output not in choices:
        remedy = f"Choose among {choices}" if choices else "It returns only one, so leave it out"
        raise ModelError(f"output={output!r} is none of the module's outputs. {remedy}.")
    return outputs[output]


class ParamsFormat(NamedTuple):
    """The names and shapes in `params`.

    Attributes:
        shapes: Of each weight in PyTorch, by its name there.
        reordered: The kernels that are stored as [*window, in, out], the order they are used in.
    """

    shapes: dict[str, Shape]
    reordered: tuple[str, ...]

    def params(self, weights: Mapping[str, np.ndarray]) -> dict[str, Array]:
        """Makes `params` from the weights as PyTorch holds them."""
        params = {}
        for name, weight in weights.items():
            if name in self.reordered:
                params[name + _SUFFIX] = jnp.asarray(np.moveaxis(weight, (0, 1), (-1, -2)))
            else:
                params[name] = jnp.asarray(weight)
        return params

    def weights(self, params: Params) -> dict[str, Array]:
        """The inverse of `params`. XLA cancels it against a convolution's own reordering."""
        weights = {}
        for name, shape in self.shapes.items():
            if name in self.reordered:
                num_out, num_in, *window = shape
                kernel = _entry(params, name + _SUFFIX, (*window, num_in, num_out))
                weights[name] = jnp.moveaxis(kernel, (-1, -2), (0, 1))
            else:
                weights[name] = _entry(params, name, shape)
        return weights


def _entry(params: Params, key: str, shape: Shape) -> Array:
    found = params.get(key) if isinstance(params, Mapping) else None
    if found is None or getattr(found, "shape", None) != shape:
        raise ModelError(
            f"params has no array {key!r} of shape {shape}. Pass the dict that from_torch "
            "returned with this network."
        )
    return found

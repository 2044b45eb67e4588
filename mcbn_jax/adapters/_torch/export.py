"""Exports a module's inference call, and reads it into a `Graph`."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import jax
import torch
from torch.export.graph_signature import InputKind, OutputKind

from mcbn_jax._base.types import PyTree
from mcbn_jax._checks.errors import ModelError
from mcbn_jax.adapters._torch.copies import (
    Filling,
    Intercepting,
    Skeleton,
    jax_dtype,
    layer_path,
    set_inference_mode,
    to_numpy,
    weights,
)
from mcbn_jax.adapters._torch.graph import (
    BATCH_NORM,
    NUM_ROWS,
    Graph,
    Normalization,
    OperatorCall,
    Ref,
    ResultType,
    describe,
    not_covered,
)
from mcbn_jax.adapters._torch.interface import Interface
from mcbn_jax.adapters._torch.operators import OPERATORS
from mcbn_jax.adapters._torch.rows import (
    check_row_by_row,
    other_paths,
    paths_unlike_two,
    without_values,
)

_BATCH_NORMS = {
    "_native_batch_norm_legit_no_training",
    "_native_batch_norm_legit_functional",
    "_native_batch_norm_legit.no_stats",
}
# These say where and how a tensor is stored, and change no value.
_STORAGE_KEYWORDS = {"device", "layout", "memory_format", "non_blocking", "pin_memory"}


def _operator_name(target: Callable[..., object]) -> str:
    """The key in `OPERATORS` of what a node calls."""
    if isinstance(target, torch._ops.OperatorBase):
        return str(target).removeprefix("aten.").removesuffix(".default")
    return f"python.{target.__name__}"


def export(
    skeleton: Skeleton,
    interface: Interface,
    values: Filling,
    still_random: Callable[[str], ModelError],
) -> Graph:
    """The graph of a module's inference call: for any number of rows, or else for one at a time.

    Args:
        skeleton: The module's.
        interface: How to call it.
        values: Its weights, with which to test that one row at a time gives the same.
        still_random: Makes the refusal of a random operator, from a sentence that names it.
    """
    try:
        exported = _trace(skeleton, interface, NUM_ROWS)
        suspects = other_paths(exported.program)
        if suspects == []:
            exported = _decomposed(exported)
            suspects = other_paths(exported.program)
    except ModelError:
        raise
    except Exception:  # Much code cannot take a symbol for a size. Any other fault comes again.
        suspects = None
    if suspects is None:  # The number is hidden in plain integers, so others can only be tried.
        suspects = [3, *paths_unlike_two(skeleton, interface, (8, 64, 256, 1024))]
    else:  # An export passes over a branch such as `if x.shape[0] == 1` unseen.
        suspects += paths_unlike_two(skeleton, interface, (1,))
    if not suspects:
        return _Translator(exported, still_random).graph()

    try:
        exported = _trace(skeleton, interface, 1)
    except ModelError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"torch.export cannot trace the inference call of {skeleton.name}, for any number of "
            f"rows or for one: {type(error).__name__}: {cause}\nThe usual cause is Python code "
            "that reads a tensor's values, as `if x.sum() > 0` and `x.numpy()` do. Use tensor "
            "operations there, such as torch.where. If it cannot take a single row, write "
            "x.size(0) for len(x)."
        ) from error
    try:
        exported = _decomposed(exported)
    except RuntimeError as error:  # As for a write to a view whose entries overlap.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise not_covered([f"a call that PyTorch cannot decompose ({cause})"]) from error
    graph = _Translator(exported, still_random).graph()
    return graph._replace(row_shapes=check_row_by_row(skeleton, interface, values, suspects))


class _Exported(NamedTuple):
    """A program, the module that was exported with the user's as `module`, and its outputs."""

    program: torch.export.ExportedProgram
    root: torch.nn.Module
    structure: jax.tree_util.PyTreeDef


def _trace(skeleton: Skeleton, interface: Interface, num_rows: int) -> _Exported:
    """Exports a copy. The number of rows is a symbol, unless it is 1."""
    structures = []

    class Flat(torch.nn.Module):
        def forward(self, tensors: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
            with Intercepting(without_values):
                outputs, structure = jax.tree.flatten(interface.call(self.module, tensors))
            _check_tensors(outputs)
            structures.append(structure)
            return outputs

    root = Flat()
    root.module = skeleton.with_zeros(nullcontext())
    set_inference_mode(root.module)
    inputs = interface.zeros(num_rows)
    sizes = None if num_rows == 1 else (tuple({0: torch.export.Dim.AUTO} for _ in inputs),)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are about PyTorch's insides, or about our copy.
        program = torch.export.export(root, (inputs,), dynamic_shapes=sizes, strict=False)
    return _Exported(program, root, structures[-1])


def _decomposed(exported: _Exported) -> _Exported:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return exported._replace(program=exported.program.run_decompositions(_decompositions()))


def _decompositions() -> dict[torch._ops.OperatorBase, Callable[..., object]]:
    """PyTorch's own rewrites into its core operators, for all that we do not have."""
    table = torch.export.default_decompositions().materialize()
    return {
        target: rule for target, rule in table.items() if _operator_name(target) not in OPERATORS
    }


def _check_tensors(outputs: list[object]) -> None:
    others = {type(each).__name__ for each in outputs if not isinstance(each, torch.Tensor)}
    if others or not outputs:
        raise ModelError(
            f"The module must return tensors, but it returns {', '.join(sorted(others)) or None}. "
            "If it returns tensors too, choose one with output=."
        )


class _Translator:
    """Reads an exported program into a `Graph`, which holds nothing of PyTorch's."""

    def __init__(self, exported: _Exported, still_random: Callable[[str], ModelError]) -> None:
        self.program, root, self.output_structure = exported
        self.root, self.still_random = root, still_random
        first_names = {id(each): name for name, each in root.module.named_modules()}
        every_module = root.module.named_modules(prefix="module", remove_duplicate=False)
        self.module_names = {name: first_names[id(each)] for name, each in every_module}
        self.values: dict[torch.fx.Node, Ref] = {}
        self.weights: dict[Ref, str] = {}
        self.from_rows: set[torch.fx.Node] = set()

    def graph(self) -> Graph:
        signature = self.program.graph_signature
        nodes = {node.name: node for node in self.program.graph.nodes}
        inputs = [nodes[name] for name in signature.user_inputs]
        returned = [each for each in signature.output_specs if each.kind == OutputKind.USER_OUTPUT]
        outputs = [nodes[each.arg.name] for each in returned]
        needed = _behind(outputs).union(inputs)
        kept = [node for node in nodes.values() if node in needed]
        self.values = {node: Ref(number) for number, node in enumerate(kept)}

        weight_names = {id(each): name for name, each in weights(self.root.module).items()}
        stored = self.program.state_dict | self.program.constants
        held = dict(self.root.named_parameters(remove_duplicate=False))
        held |= dict(self.root.named_buffers(remove_duplicate=False))
        constants = {}
        for spec in signature.input_specs:
            node = nodes[spec.arg.name]
            if spec.kind == InputKind.USER_INPUT or node not in needed:
                continue
            if id(held.get(spec.target)) in weight_names:
                self.weights[self.values[node]] = weight_names[id(held[spec.target])]
            else:
                name = f"the tensor {spec.target.removeprefix('module.')!r}"
                constants[self.values[node]] = to_numpy(stored[spec.target], name)

        calls = [node for node in kept if node.op == "call_function"]
        self._check_operators(calls)
        self.from_rows = set(inputs)
        for node in calls:
            if self.from_rows.intersection(node.all_input_nodes):
                self.from_rows.add(node)
        return Graph(
            inputs=self._plain(inputs),
            weights=self.weights,
            constants=constants,
            steps=tuple(map(self._step, calls)),
            outputs=jax.tree.unflatten(self.output_structure, self._plain(outputs)),
        )

    def _check_operators(self, calls: list[torch.fx.Node]) -> None:
        """Refuses every operator that is not covered, all in one message."""
        missing: dict[str, str] = {}
        for node in calls:
            name = _operator_name(node.target)
            if name in OPERATORS or name in _BATCH_NORMS:
                continue
            if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                raise self.still_random(f" The draw is {describe(name, self._caller(node))}.")
            missing.setdefault(name, describe(name, self._caller(node)))
        if missing:
            raise not_covered(list(missing.values()))

    def _step(self, node: torch.fx.Node) -> OperatorCall:
        name, target, caller = _operator_name(node.target), self.values[node], self._caller(node)
        if name in _BATCH_NORMS:
            return OperatorCall(BATCH_NORM, self._normalization(node), {}, target, (), caller)
        kwargs = {
            key: self._plain(value)
            for key, value in node.kwargs.items()
            if key not in _STORAGE_KEYWORDS
        }
        return OperatorCall(name, self._plain(node.args), kwargs, target, _results(node), caller)

    def _normalization(self, node: torch.fx.Node) -> Normalization:
        names = [argument.name for argument in node.target._schema.arguments]
        given = dict(zip(names, self._plain(node.args), strict=True))
        running_mean = given.get("running_mean")
        buffer = None if running_mean is None else self.weights.get(running_mean)
        path = layer_path(buffer, self._caller(node))
        return Normalization(
            path=path if node.args[0] in self.from_rows else None,
            live=given.get("training", False),
            x=given["input"],
            weight=given["weight"],
            bias=given["bias"],
            running_mean=running_mean,
            running_var=given.get("running_var"),
            eps=given["eps"],
        )

    def _plain(self, argument: object) -> PyTree:
        if isinstance(argument, torch.fx.Node):
            return self.values[argument]
        if isinstance(argument, list | tuple):
            return tuple(map(self._plain, argument))
        return jax_dtype(argument) if isinstance(argument, torch.dtype) else argument

    def _caller(self, node: torch.fx.Node) -> str:
        """The first name of the innermost module around the node."""
        for name, _ in reversed(node.meta.get("nn_module_stack", {}).values()):
            if name in self.module_names:  # Not our root, nor one that was made during the call.
                return self.module_names[name]
        return ""


def _behind(outputs: list[torch.fx.Node]) -> set[torch.fx.Node]:
    """The nodes that the outputs are computed from."""
    found = set(outputs)
    pending = list(outputs)
    while pending:
        new = set(pending.pop().all_input_nodes) - found
        found |= new
        pending += new
    return found


def _results(node: torch.fx.Node) -> tuple[ResultType, ...]:
    value = node.meta.get("val")
    parts = value if isinstance(value, list | tuple) else [value]
    return tuple(
        ResultType(
            tuple(map(_exported_size, part.shape)),
            jax_dtype(part.dtype),
            part.dtype == torch.float64,
        )
        for part in parts
        if isinstance(part, torch.Tensor)
    )


def _exported_size(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else size.node.hint

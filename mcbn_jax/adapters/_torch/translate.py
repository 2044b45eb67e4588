"""Reads an exported program into a `Graph`, which holds nothing of PyTorch's."""

import jax
import torch
from torch.export.graph_signature import InputKind, OutputKind

from mcbn_jax._base.types import PyTree
from mcbn_jax.adapters._torch.export import NUM_ROWS, Exported, operator_name
from mcbn_jax.adapters._torch.graph import (
    BATCH_NORM,
    Graph,
    Normalization,
    Result,
    Step,
    Value,
    describe,
    not_covered,
)
from mcbn_jax.adapters._torch.operators import OPERATORS
from mcbn_jax.adapters._torch.skeleton import layer_path, weights
from mcbn_jax.adapters._torch.tensors import jax_dtype, to_numpy

_BATCH_NORMS = {
    "_native_batch_norm_legit_no_training",
    "_native_batch_norm_legit_functional",
    "_native_batch_norm_legit.no_stats",
}
# These say where and how a tensor is stored, and change no value.
_STORAGE_KEYWORDS = {"device", "layout", "memory_format", "non_blocking", "pin_memory"}


class RandomOperator(Exception):
    """The outputs depend on a random draw. The message says which operator makes it, and where."""


def translate(exported: Exported) -> Graph:
    """Refuses every operator that is not covered, all in one message."""
    return _Translator(exported).graph()


class _Translator:
    def __init__(self, exported: Exported) -> None:
        self.program, self.root, self.output_structure = exported
        self.module_names = {id(each): name for name, each in self.root.module.named_modules()}
        self.values: dict[torch.fx.Node, Value] = {}
        self.weights: dict[Value, str] = {}
        self.from_rows: set[torch.fx.Node] = set()

    def graph(self) -> Graph:
        signature = self.program.graph_signature
        nodes = {node.name: node for node in self.program.graph.nodes}
        inputs = [nodes[name] for name in signature.user_inputs]
        returned = [each for each in signature.output_specs if each.kind == OutputKind.USER_OUTPUT]
        outputs = [nodes[each.arg.name] for each in returned]
        needed = _behind(outputs).union(inputs)
        kept = [node for node in nodes.values() if node in needed]
        self.values = {node: Value(number) for number, node in enumerate(kept)}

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
            num_rows=NUM_ROWS,
        )

    def _check_operators(self, calls: list[torch.fx.Node]) -> None:
        missing: dict[str, str] = {}
        for node in calls:
            name = operator_name(node.target)
            if name in OPERATORS or name in _BATCH_NORMS:
                continue
            if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                raise RandomOperator(describe(name, self._caller(node)))
            missing.setdefault(name, describe(name, self._caller(node)))
        if missing:
            raise not_covered(list(missing.values()))

    def _step(self, node: torch.fx.Node) -> Step:
        name, target, caller = operator_name(node.target), self.values[node], self._caller(node)
        if name in _BATCH_NORMS:
            return Step(BATCH_NORM, self._normalization(node), {}, target, (), caller)
        kwargs = {
            key: self._plain(value)
            for key, value in node.kwargs.items()
            if key not in _STORAGE_KEYWORDS
        }
        return Step(name, self._plain(node.args), kwargs, target, _results(node), caller)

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
            try:
                return self.module_names[id(self.root.get_submodule(name))]
            except (AttributeError, KeyError):  # It was made during the call, or is our root.
                continue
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


def _results(node: torch.fx.Node) -> tuple[Result, ...]:
    value = node.meta.get("val")
    parts = value if isinstance(value, list | tuple) else [value]
    return tuple(
        Result(tuple(map(_exported_size, part.shape)), jax_dtype(part.dtype))
        for part in parts
        if isinstance(part, torch.Tensor)
    )


def _exported_size(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else size.node.hint

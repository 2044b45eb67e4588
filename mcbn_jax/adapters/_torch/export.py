"""Exports a module's inference call for any number of rows, and reads it into a `Graph`."""

import warnings
from collections.abc import Callable

import jax
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export.graph_signature import InputKind, OutputKind

from mcbn_jax._base.types import PyTree
from mcbn_jax._checks.errors import ModelError
from mcbn_jax.adapters._torch.copies import (
    Intercepting,
    Skeleton,
    jax_dtype,
    layer_path,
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

# PyTorch's conditions on the number of rows are tried on these, and around the numbers in them.
_TRIED = (*range(2, 34), 64, 100, 127, 128, 256, 1000, 1024, 4097)
_MOST_ROWS = 2**24  # Conditions on more are about the sizes that PyTorch's kernels can index.
# With these, a module may give a single row back the axis that `squeeze()` took from it.
_RESHAPES = {"__getitem__", "reshape", "squeeze", "unsqueeze", "unsqueeze_", "view"}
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
    module: torch.nn.Module, interface: Interface, still_random: Callable[[str], ModelError]
) -> Graph:
    """The graph of a module's inference call, for any number of rows.

    Args:
        module: A private copy, which is put in inference mode.
        interface: How to call it.
        still_random: Makes the refusal of a random operator, from a sentence that names it.
    """
    structures = []

    class Flat(torch.nn.Module):
        def forward(self, tensors: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
            outputs, structure = jax.tree.flatten(interface.call(self.module, tensors))
            _check_tensors(outputs)
            structures.append(structure)
            return outputs

    root = Flat()
    root.module = module
    root.eval()
    inputs = interface.zeros(NUM_ROWS)
    any_rows = tuple({0: torch.export.Dim.AUTO} for _ in inputs)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about PyTorch's insides, or about our copy.
            program = torch.export.export(root, (inputs,), dynamic_shapes=(any_rows,), strict=False)
            _check_any_number_of_rows(program, type(module).__name__)
            program = program.run_decompositions(_decompositions())
    except ModelError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"torch.export cannot trace the inference call of {type(module).__name__}: "
            f"{type(error).__name__}: {cause}\nThe usual cause is Python code that reads a "
            "tensor's values, as `if x.sum() > 0` and `x.numpy()` do. Use tensor operations there, "
            "such as torch.where."
        ) from error
    _check_any_number_of_rows(program, type(module).__name__)
    return _Translator(program, root, still_random).graph(structures[-1])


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


def _check_any_number_of_rows(program: torch.export.ExportedProgram, name: str) -> None:
    """Refuses a program that holds for some numbers of rows only."""
    inputs = set(program.graph_signature.user_inputs)
    sizes = [node.meta["val"].shape[0] for node in program.graph.nodes if node.name in inputs]
    if not all(isinstance(size, torch.SymInt) and size.node.expr.is_Symbol for size in sizes):
        raise _specializes(name, "it fixes their number, as `len(x)` and a few operators do")

    environment = sizes[0].node.shape_env
    asserted = [each for group in environment.deferred_runtime_asserts.values() for each in group]
    # The symbols as they were made, before PyTorch found any two of them equal.
    symbols = {size.node._expr for size in sizes} | {size.node.expr for size in sizes}
    for condition in dict.fromkeys(each.expr for each in [*environment.guards, *asserted]):
        if not condition.free_symbols <= symbols:
            continue
        numbers = [abs(int(atom)) for atom in condition.atoms() if atom.is_Integer]
        around = [number + step for number in numbers for step in (-1, 0, 1)]
        for num_rows in [*_TRIED, *(each for each in around if 2 <= each <= _MOST_ROWS)]:
            if not condition.xreplace(dict.fromkeys(symbols, num_rows)):
                raise _specializes(name, f"it takes another path for {num_rows} rows than for 2")


def check_one_row(skeleton: Skeleton, interface: Interface) -> None:
    """Refuses a branch such as `if x.shape[0] == 1`, which an export passes over unseen."""
    fake = FakeTensorMode(allow_non_fake_inputs=True)

    def calls(num_rows: int) -> list[str]:
        """The names of the functions that compute a tensor."""
        names = []

        def record(function: Callable[..., PyTree], args: PyTree, kwargs: PyTree) -> PyTree:
            result = function(*args, **kwargs)
            if isinstance(result, torch.Tensor) and function.__name__ not in _RESHAPES:
                names.append(function.__name__)
            return result

        module = skeleton.with_zeros(fake).eval()  # A new one, since a first call may fill a cache.
        with fake:
            inputs = interface.zeros(num_rows)
            with Intercepting(record):
                interface.call(module, inputs)
        return names

    try:
        is_alike = calls(1) == calls(2)
    except Exception:
        # The module's own code may raise anything for one row. Then no result can differ.
        return
    if not is_alike:
        raise _specializes(skeleton.name, "it takes another path for 1 row than for 2")


def _specializes(name: str, cause: str) -> ModelError:
    return ModelError(
        f"{name} specializes on the number of rows in its inference call: {cause}. MCBN needs one "
        "computation for any number. Read the number as `x.shape[0]`, and use it for shapes alone."
    )


class _Translator:
    """Reads an exported program into a `Graph`, which holds nothing of PyTorch's.

    `root` is the module that was exported, and holds the user's as `module`.
    """

    def __init__(
        self,
        program: torch.export.ExportedProgram,
        root: torch.nn.Module,
        still_random: Callable[[str], ModelError],
    ) -> None:
        self.program, self.root, self.still_random = program, root, still_random
        first_names = {id(each): name for name, each in root.module.named_modules()}
        every_module = root.module.named_modules(prefix="module", remove_duplicate=False)
        self.module_names = {name: first_names[id(each)] for name, each in every_module}
        self.values: dict[torch.fx.Node, Ref] = {}
        self.weights: dict[Ref, str] = {}
        self.from_rows: set[torch.fx.Node] = set()

    def graph(self, output_structure: jax.tree_util.PyTreeDef) -> Graph:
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
            outputs=jax.tree.unflatten(output_structure, self._plain(outputs)),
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
        ResultType(tuple(map(_exported_size, part.shape)), jax_dtype(part.dtype))
        for part in parts
        if isinstance(part, torch.Tensor)
    )


def _exported_size(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else size.node.hint

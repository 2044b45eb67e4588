"""Refuses a module whose exported call holds for some numbers of rows only."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode

from mcbn_jax._base.types import PyTree
from mcbn_jax._checks.errors import ModelError
from mcbn_jax.adapters._torch.interface import Interface
from mcbn_jax.adapters._torch.skeleton import Skeleton

# PyTorch's conditions on the number of rows are tried on these, and around the numbers in them.
_TRIED = (*range(2, 34), 64, 100, 127, 128, 256, 1000, 1024, 4097)
_MOST_ROWS = 2**24  # Conditions on more are about the sizes that PyTorch's kernels can index.
# With these, a module may give a single row back the axis that `squeeze()` took from it.
_RESHAPES = {"__getitem__", "reshape", "squeeze", "unsqueeze", "unsqueeze_", "view"}


def check_any_number_of_rows(program: torch.export.ExportedProgram, name: str) -> None:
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
    """An export takes the rows to be several, and so passes over `if x.shape[0] == 1` unseen."""
    fake = FakeTensorMode(allow_non_fake_inputs=True)

    def calls(num_rows: int) -> list[str]:
        module = skeleton.with_zeros(fake).eval()  # A new one, since a first call may fill a cache.
        with fake:
            inputs = interface.zeros(num_rows)
            with _Calls() as recorded:
                interface.call(module, inputs)
        return recorded.names

    try:
        is_alike = calls(1) == calls(2)
    except Exception:  # PyTorch has no result for one row, so ours cannot differ from it.
        return
    if not is_alike:
        raise _specializes(skeleton.name, "it takes another path for 1 row than for 2")


class _Calls(TorchFunctionMode):
    """Lists the functions that compute a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_function__(
        self,
        function: Callable[..., PyTree],
        types: object,
        args: Sequence[PyTree] = (),
        kwargs: Mapping[str, PyTree] | None = None,
    ) -> PyTree:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and function.__name__ not in _RESHAPES:
            self.names.append(function.__name__)
        return result


def _specializes(name: str, cause: str) -> ModelError:
    return ModelError(
        f"{name} specializes on the number of rows in its inference call: {cause}. MCBN needs one "
        "computation for any number. Read the number as `x.shape[0]`, and use it for shapes alone."
    )

"""Whether a module's inference call depends on the number of rows."""

from collections.abc import Callable, Iterable, Sequence

import jax
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from mcbn_jax._base.types import PyTree, Shape
from mcbn_jax._checks.errors import ModelError
from mcbn_jax.adapters._torch.copies import Filling, Intercepting, Skeleton
from mcbn_jax.adapters._torch.interface import Interface
from mcbn_jax.adapters._torch.training import batch_norm_call

# PyTorch's conditions on the number of rows are tried on these, and around the numbers in them.
_TRIED = (*range(2, 34), 64, 100, 127, 128, 256, 1000, 1024, 4097)
_MOST_ROWS = 2**24  # Conditions on more are about the sizes that PyTorch's kernels can index.
_MOST_VALUES = 2**24  # In the inputs of a call that is run for a test.
# With these, a module may give a single row back the axis that `squeeze()` took from it.
_RESHAPES = {"__getitem__", "reshape", "squeeze", "unsqueeze", "unsqueeze_", "view"}
_READS = {"__bool__", "__index__", "__int__", "item", "tolist", "unbind"}


def without_values(function: Callable[..., PyTree], args: PyTree, kwargs: PyTree) -> PyTree:
    """Calls a function of PyTorch's in a trace, in which only the module's constants have values.

    Python may read those that are integers or flags, as TabNet does to tell its kinds of columns.
    And `F.batch_norm` may take a single row.
    """
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    are_known = all(type(each) is torch.Tensor and not each.is_floating_point() for each in tensors)
    if function.__name__ in _READS and are_known:
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            result = function(*args, **kwargs)
            if not any(getattr(leaf, "ndim", 0) for leaf in tree_leaves(result)):
                return result
    call = batch_norm_call(function, args, kwargs)
    return function(*args, **kwargs) if call is None else call.unchecked()


def other_paths(program: torch.export.ExportedProgram) -> list[int] | None:
    """Numbers of rows for which the program does not hold. None if it holds for only one."""
    inputs = set(program.graph_signature.user_inputs)
    sizes = [node.meta["val"].shape[0] for node in program.graph.nodes if node.name in inputs]
    if not all(isinstance(size, torch.SymInt) and size.node.expr.is_Symbol for size in sizes):
        return None

    environment = sizes[0].node.shape_env
    asserted = [each for group in environment.deferred_runtime_asserts.values() for each in group]
    # The symbols as they were made, before PyTorch found any two of them equal.
    symbols = {size.node._expr for size in sizes} | {size.node.expr for size in sizes}
    found = set()
    for condition in dict.fromkeys(each.expr for each in [*environment.guards, *asserted]):
        if not condition.free_symbols <= symbols:
            continue
        numbers = [abs(int(atom)) for atom in condition.atoms() if atom.is_Integer]
        around = [number + step for number in numbers for step in (-1, 0, 1)]
        for num_rows in [*_TRIED, *(each for each in around if 2 <= each <= _MOST_ROWS)]:
            if not condition.xreplace(dict.fromkeys(symbols, num_rows)):
                found.add(num_rows)
                break
    return sorted(found)


def paths_unlike_two(skeleton: Skeleton, interface: Interface, tried: Iterable[int]) -> list[int]:
    """The first number of rows for which the module calls other functions than for 2, if any."""
    fake = FakeTensorMode(allow_non_fake_inputs=True)

    def calls(num_rows: int) -> list[str]:
        """The names of the functions that compute a tensor."""
        names = []

        def record(function: Callable[..., PyTree], args: PyTree, kwargs: PyTree) -> PyTree:
            result = without_values(function, args, kwargs)
            if isinstance(result, torch.Tensor) and function.__name__ not in _RESHAPES:
                names.append(function.__name__)
            return result

        module = skeleton.with_zeros(fake)  # A new one, since a first call may fill a cache.
        with fake:
            module.eval()
            inputs = interface.zeros(num_rows)
            with Intercepting(record):
                interface.call(module, inputs)
        return names

    try:
        usual = calls(2)
        return next(([num_rows] for num_rows in tried if calls(num_rows) != usual), [])
    except Exception:
        # The module's own code may raise anything for that number. Then no result can differ.
        return []


def check_row_by_row(
    skeleton: Skeleton, interface: Interface, values: Filling, suspects: Sequence[int]
) -> tuple[Shape, ...]:
    """Refuses a module that answers a made-up row otherwise alone than among that many.

    Returns:
        The shape of one row of each output.
    """

    def on_fixed_statistics(
        function: Callable[..., PyTree], args: PyTree, kwargs: PyTree
    ) -> PyTree:
        call = batch_norm_call(function, args, kwargs)
        return call.input.tanh() if call and call.training else function(*args, **kwargs)

    def outputs(inputs: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        module = skeleton.filled(values)
        module.eval()
        with Intercepting(on_fixed_statistics):
            return jax.tree.leaves(interface.call(module, [each.clone() for each in inputs]))

    generator = torch.Generator().manual_seed(0)

    def made_up(zeros: torch.Tensor) -> torch.Tensor:
        """Numbers from 0 to 1, which even an index may be."""
        uniform = torch.rand(zeros.shape, generator=generator)
        return (uniform if zeros.is_floating_point() else uniform.round()).to(zeros.dtype)

    row_size = sum(each.numel() for each in interface.zeros(1))
    for suspect in suspects:
        num_rows = max(suspect, 3)
        if suspect > 3 and num_rows * row_size > _MOST_VALUES:
            raise _specializes(skeleton.name, f"takes another path for {suspect} rows than for 2")
        inputs = list(map(made_up, interface.zeros(num_rows)))
        together = outputs(inputs)
        if any(each.shape[:1] != (num_rows,) for each in together):
            raise ModelError(
                f"Every output needs a leading row axis, but for {num_rows} rows {skeleton.name} "
                f"returns the shapes {[tuple(each.shape) for each in together]}. Choose one with "
                "output=."
            )
        for row in (0, num_rows - 1):
            alone = outputs(each[row][None] for each in inputs)
            if len(alone) != len(together) or not all(
                _agree(one, many[row]) for one, many in zip(alone, together, strict=True)
            ):
                raise _specializes(
                    skeleton.name, f"answers otherwise for 1 row than for {num_rows} rows"
                )
    return tuple(tuple(each.shape[1:]) for each in together)


def _agree(found: torch.Tensor, wanted: torch.Tensor) -> bool:
    """Whether they hold the same values, up to rounding. A `squeeze()` may have taken an axis."""
    share = 3e-2 if wanted.element_size() == 2 else 1e-4
    found, wanted = found.double().flatten(), wanted.double().flatten()
    most = share * float(wanted.nan_to_num(0, 0, 0).abs().max()) if len(wanted) else 0
    return len(found) == len(wanted) and torch.allclose(found, wanted, 0, most, equal_nan=True)


def _specializes(name: str, cause: str) -> ModelError:
    return ModelError(
        f"{name} specializes on the number of rows in its inference call: it {cause}. MCBN needs "
        "each row's outputs to depend on that row alone. Use the number for shapes only."
    )

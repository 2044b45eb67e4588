"""Refuses a module whose exported call holds for some numbers of rows only."""

import torch

from mcbn_jax._checks.errors import ModelError

# PyTorch's conditions on sizes are tried on these. It takes 0 and 1 to behave as 2 does.
_TRIED = (*range(2, 34), 64, 100, 127, 128, 256, 1000, 1024, 4097, 65_535)


def check_any_number_of_rows(program: torch.export.ExportedProgram, name: str) -> None:
    inputs = set(program.graph_signature.user_inputs)
    sizes = [node.meta["val"].shape[0] for node in program.graph.nodes if node.name in inputs]
    if not all(isinstance(size, torch.SymInt) and size.node.expr.is_Symbol for size in sizes):
        raise _specializes(name, "it fixes their number, as `len(x)` and `for row in x` do")

    environment = sizes[0].node.shape_env
    asserted = [each for group in environment.deferred_runtime_asserts.values() for each in group]
    # The symbols as they were made, before PyTorch found any two of them equal.
    symbols = {size.node._expr for size in sizes} | {size.node.expr for size in sizes}
    for condition in dict.fromkeys(each.expr for each in [*environment.guards, *asserted]):
        if not condition.free_symbols <= symbols:
            continue
        for num_rows in _TRIED:
            if not condition.xreplace(dict.fromkeys(symbols, num_rows)):
                raise _specializes(name, f"it takes another path for {num_rows} rows than for 2")


def _specializes(name: str, cause: str) -> ModelError:
    return ModelError(
        f"{name} specializes on the number of rows in its inference call: {cause}. MCBN needs one "
        "computation for any number. Read the number as `x.shape[0]`, and use it for shapes alone."
    )

"""Exports a module's inference call, for any number of rows and without in-place operations."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import torch

from mcbn_jax._checks.errors import ModelError
from mcbn_jax.adapters._torch.interface import Interface
from mcbn_jax.adapters._torch.operators import OPERATORS
from mcbn_jax.adapters._torch.rows import check_any_number_of_rows

NUM_ROWS = 2
"""PyTorch takes a size of 0 or 1 to be fixed, so the example's own number of rows is not used."""


class Exported(NamedTuple):
    """An exported call.

    Attributes:
        program: It takes the input tensors, and returns the output tensors.
        root: The module that was exported, which holds the user's as `module`.
        outputs: How the output tensors are nested.
    """

    program: torch.export.ExportedProgram
    root: torch.nn.Module
    outputs: jax.tree_util.PyTreeDef


def operator_name(target: Callable[..., object]) -> str:
    """The key in `OPERATORS` of what a node calls."""
    if isinstance(target, torch._ops.OperatorBase):
        return str(target).removeprefix("aten.").removesuffix(".default")
    return f"python.{target.__name__}"


def export(module: torch.nn.Module, interface: Interface) -> Exported:
    """Takes a private copy, which it puts in inference mode."""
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
            check_any_number_of_rows(program, type(module).__name__)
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
    check_any_number_of_rows(program, type(module).__name__)
    return Exported(program, root, structures[-1])


def _decompositions() -> dict[torch._ops.OperatorBase, Callable[..., object]]:
    """PyTorch's own rewrites into its core operators, for all that we do not have."""
    table = torch.export.default_decompositions().materialize()
    return {
        target: rule for target, rule in table.items() if operator_name(target) not in OPERATORS
    }


def _check_tensors(outputs: list[object]) -> None:
    others = {type(each).__name__ for each in outputs if not isinstance(each, torch.Tensor)}
    if others or not outputs:
        raise ModelError(
            f"The module must return tensors, but it returns {', '.join(sorted(others)) or None}. "
            "If it returns tensors too, choose one with output=."
        )

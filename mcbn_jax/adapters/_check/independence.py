"""Testing that each row's outputs depend on that row alone, as tiling needs."""

from collections.abc import Callable, Iterator

import jax
import numpy as np

from mcbn_jax._base.pytrees import length, take_rows
from mcbn_jax._base.types import AnyArray, Inputs, Outputs
from mcbn_jax.adapters._check.gaps import differences, finite_part, gap

# With other neighbours, a row in the same place of the same program gives the same bits on a CPU.
# So only this share of an output's spread over the rows, and these last places, are allowed for.
_SHARE_OF_SPREAD = 1e-4
_ROUNDING = 4 * float(np.finfo(np.float32).eps)


def check_independence(
    apply: Callable[[Inputs], Outputs], batch: Inputs, allowed: list[float]
) -> None:
    """Tests every row of the batch. `allowed` is what rounding explains of each output."""
    outputs = jax.tree.leaves(apply(batch))
    rows = np.arange(length(batch))

    def outputs_of(chosen: np.ndarray) -> list[AnyArray]:
        return jax.tree.leaves(apply(take_rows(batch, chosen)))

    for kept in _halves(rows):
        found = outputs_of(np.where(kept, rows, rows[kept][0]))
        for before, after in zip(outputs, found, strict=True):
            if np.any(differences(before, after)[kept] > _allowance(before)):
                raise _dependent("the other rows of the batch")

    fewer_or_more = np.array([0, 1]) if len(rows) > 2 else np.array([0, 1, 0])
    for cause, chosen in {"place": np.roll(rows, 1), "number of neighbours": fewer_or_more}.items():
        for before, after, most in zip(outputs, outputs_of(chosen), allowed, strict=True):
            if gap(np.asarray(before)[chosen], after) > most:
                raise _dependent(f"its {cause} in the batch")


def _halves(rows: np.ndarray) -> Iterator[np.ndarray]:
    """Masks such that, of any two rows, one of the masks has the first and not the second."""
    for bit in range(int(rows[-1]).bit_length()):
        has_the_bit = (rows >> bit) % 2 == 1
        yield has_the_bit
        yield ~has_the_bit


def _allowance(output: AnyArray) -> np.ndarray:
    """For each element of a row, so that a large output cannot hide a small one."""
    values = finite_part(output)
    return _SHARE_OF_SPREAD * values.std(0) + _ROUNDING * np.abs(values).max(0)


def _dependent(cause: str) -> ValueError:
    return ValueError(
        f"A row's output depends on {cause}, so results would change with how a query is split. "
        "If the inference call still uses batch statistics somewhere, make that layer use stored "
        "ones. If the model relates rows on purpose, make each sequence or set one row. For a "
        'packed graph, see "Graphs" in docs/adapters.md.'
    )

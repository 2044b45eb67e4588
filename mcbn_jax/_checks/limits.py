"""The limits on sizes, refused before any work is done. docs/reference/limits.md lists them."""

import math

import jax

from mcbn_jax._base.types import Shape
from mcbn_jax._checks.settings import as_count

MAX_RESULT_BYTES = 2**31
MAX_INDEX = 2**31 - 1  # Rows, draws and training steps are numbered in int32.
MAX_GRID_POINTS = 100_000  # Bins, or values of τ. Each takes a pass over the data.
MAX_CANDIDATES = 1000  # Batch sizes. Each takes a compilation and a fit.


class ResultSizeError(ValueError):
    """A result past `max_result_bytes`.

    Attributes:
        finding: What would take how much, for a caller that has other remedies.
    """

    finding: str


def check_result_size(size: int, limit: int, request: str, remedy: str) -> None:
    if size > limit:
        finding = f"{request} would take {size / 2**30:,.3g} GiB ({size:,} bytes)"
        error = ResultSizeError(
            f"{finding}, and max_result_bytes is {limit:,}. {remedy}; or raise max_result_bytes."
        )
        error.finding = finding
        raise error


def cov_bytes(num_rows: int, rows: list[Shape]) -> int:
    """Of the covariances of all heads. `rows` has the shape of a row of each."""
    num_elements = num_rows * sum(math.prod(row + row[-1:]) for row in rows)
    return num_elements * jax.dtypes.canonicalize_dtype(float).itemsize


def check_cov_sizes(num_rows: int, rows: list[Shape], limit: int, remedy: str) -> None:
    of_what = f"shape {rows[0]}" if len(rows) == 1 else f"heads with shapes {rows}"
    check_result_size(
        cov_bytes(num_rows, rows),
        limit,
        f"full_cov for {num_rows:,} rows of {of_what}",
        f"Leave out full_cov, or {remedy}",
    )


def limit_for_draws(max_result_bytes: int) -> int:
    """For a function that draws on the way to another result.

    A limit that was lowered for that result is not meant for the draws, but a raised one is.
    """
    return max(as_count(max_result_bytes, "max_result_bytes"), MAX_RESULT_BYTES)


def check_working_size(size: int, least_limit: int, budget: int, request: str, remedy: str) -> None:
    """Refuses temporary memory that cannot be tiled, if it is above both limits."""
    limit = max(least_limit, budget)
    if size > limit:
        raise ValueError(
            f"{request} would take about {size / 2**30:,.3g} GiB ({size:,} bytes) of memory, and "
            f"the limit is {limit:,}. {remedy}; or raise memory_budget to that size."
        )

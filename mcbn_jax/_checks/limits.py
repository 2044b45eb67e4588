"""Refusing a result that is too large, before any work is done."""

import math

import jax

from mcbn_jax._base.types import Shape

MAX_RESULT_BYTES = 2**31


def check_result_size(size: int, limit: int, request: str, remedy: str) -> None:
    if size > limit:
        raise ValueError(
            f"{request} would take {size / 2**30:,.3g} GiB ({size:,} bytes), and max_result_bytes "
            f"is {limit:,}. {remedy}; or raise max_result_bytes."
        )


def check_cov_size(num_rows: int, row: Shape, limit: int, remedy: str) -> None:
    num_elements = num_rows * math.prod(row + row[-1:])
    check_result_size(
        num_elements * jax.dtypes.canonicalize_dtype(float).itemsize,
        limit,
        f"full_cov for {num_rows:,} rows of shape {row}",
        f"Leave out full_cov, or {remedy}",
    )

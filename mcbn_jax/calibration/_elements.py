"""Streaming labelled rows through the draws, a chunk at a time, for `condition`."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Bool, Float

from mcbn_jax._base.pytrees import filled_window, length, take_rows
from mcbn_jax._base.types import AnyArray, ArrayLike, Inputs, Samples, Shape
from mcbn_jax._checks.settings import num_outputs
from mcbn_jax._checks.targets import aligned, as_mask
from mcbn_jax._fitting.conditioning import Elements


class Names(NamedTuple):
    """The user's names for the arguments."""

    x: str
    y: str
    where: str


class Labelled(NamedTuple):
    """Rows whose values have not been read, so a memory map stays on disk."""

    x: Inputs
    y: AnyArray
    mask: Bool[AnyArray, "N ..."]
    names: Names

    @classmethod
    def of(cls, x: Inputs, y: ArrayLike, where: ArrayLike | None, row: Shape, names: Names) -> Self:
        shape = (length(x), *row)
        labelled = cls(x, aligned(y, shape, names.y), as_mask(where, shape, names.where), names)
        if not labelled.counts.all():
            raise ValueError(
                f"{names.y} has no target for output {labelled.counts.argmin()}, so there is "
                f"nothing to fit. Pass rows for every output, and keep some in {names.where}."
            )
        return labelled

    @property
    def counts(self) -> np.ndarray:
        """The number of targets of each output."""
        num_row_axes = max(self.mask.ndim - 1, 1)
        return np.atleast_1d(self.mask.sum(tuple(range(num_row_axes))))


def chunks(
    evaluate: Callable[[Inputs], Samples], data: Labelled, size: int
) -> Iterator[list[Elements]]:
    """The elements of each output, for `size` rows at a time. A short chunk is padded to `size`."""
    num_rows = length(data.x)
    for start in range(0, num_rows, size):
        rows = np.arange(start, min(start + size, num_rows))
        samples = jax.device_get(evaluate(filled_window(data.x, start, size)))
        yield _by_output(samples, data, rows)


def _by_output(samples: Samples, data: Labelled, rows: np.ndarray) -> list[Elements]:
    means, *variances = (leaf[:, : len(rows)] for leaf in jax.tree.leaves(samples))
    y, mask = np.asarray(data.y[rows], np.float64), np.asarray(data.mask[rows])
    head = variances[0].mean(0, dtype=np.float64) if variances else None
    _check_values(y, means, head, mask, data.names, rows)
    width = num_outputs(y.shape)

    def one_output(output: int) -> Elements:
        kept = mask.reshape(-1, width)[:, output]
        draws = means.reshape(len(means), -1, width)[:, kept, output].T.astype(np.float64)
        mean = draws.mean(1)
        return Elements(
            mean=mean,
            phi=(draws - mean[:, None]) / math.sqrt(len(means)),
            head=None if head is None else head.reshape(-1, width)[kept, output],
            error=y.reshape(-1, width)[kept, output] - mean,
        )

    return [one_output(output) for output in range(width)]


def _check_values(
    y: Float[np.ndarray, "N ..."],
    means: Float[np.ndarray, "T N ..."],
    head: Float[np.ndarray, "N ..."] | None,
    mask: Bool[np.ndarray, "N ..."],
    names: Names,
    rows: np.ndarray,
) -> None:
    def refuse(is_valid: np.ndarray, finding: str, remedy: str) -> None:
        invalid = np.argwhere(mask & ~is_valid)
        if len(invalid):
            raise ValueError(f"{finding}, in row {rows[invalid[0, 0]]}. {remedy}.")

    drop = f"Drop such rows, or mask them with `{names.where}=`"
    refuse(np.isfinite(y), f"{names.y} is not finite", drop)
    refuse(np.isfinite(means).all(0), f"The model's outputs on {names.x} are not finite", drop)
    if head is not None:
        refuse(
            np.isfinite(head) & (head >= 0),
            f"The model's variance on {names.x} is negative or not finite",
            "If it returns a log-variance, exponentiate that in the model's call",
        )


class Subset:
    """A random subset of about `most` of one output's `total` elements, or all if they are few."""

    def __init__(self, most: int, total: int) -> None:
        self._share = most / total
        self._rng = np.random.default_rng(0)
        self._parts: list[Elements] = []

    def add(self, elements: Elements) -> None:
        kept = self._rng.random(len(elements.mean)) < self._share
        self._parts.append(take_rows(elements, kept))

    def joined(self) -> Elements:
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *self._parts)

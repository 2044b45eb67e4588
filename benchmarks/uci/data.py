"""The data sets, their splits and their standardization."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from benchmarks.common import load

NAMES = ("boston", "concrete", "energy", "kin8nm", "power", "protein", "wine", "yacht")


class Data(NamedTuple):
    name: str
    x: np.ndarray
    y: np.ndarray

    @classmethod
    def read(cls, folder: Path, name: str) -> Self:
        arrays = load(folder / "uci" / f"{name}.npz")
        return cls(name, arrays["x"], arrays["y"])

    @property
    def hidden(self) -> tuple[int, int]:
        return (100, 100) if self.name == "protein" else (50, 50)


class Part(NamedTuple):
    """Training and held-out rows. Inputs and `y_train` are standardized by the training rows."""

    x_train: np.ndarray
    y_train: np.ndarray
    x: np.ndarray
    y: np.ndarray  # In the data's own units.
    y_mean: float
    y_std: float

    @classmethod
    def of(cls, data: Data, train: np.ndarray, held_out: np.ndarray) -> Self:
        mean, std = data.x[train].mean(0), data.x[train].std(0)
        x = ((data.x - mean) / np.where(std > 0, std, 1)).astype(np.float32)
        y_mean, y_std = float(data.y[train].mean()), float(data.y[train].std())
        y_train = ((data.y[train] - y_mean) / y_std).astype(np.float32)
        return cls(x[train], y_train, x[held_out], data.y[held_out], y_mean, y_std)

    def in_units(self, outputs: Any) -> Any:
        """A network's outputs in the data's own units."""
        if isinstance(outputs, tuple):
            return self.in_units(outputs[0]), np.asarray(outputs[1]) * self.y_std**2
        return np.asarray(outputs) * self.y_std + self.y_mean


def paper_split(num_rows: int, index: int) -> tuple[np.ndarray, np.ndarray]:
    """A random 80/20 split, seeded by its index."""
    order = np.random.default_rng(index).permutation(num_rows)
    return order[: round(0.8 * num_rows)], order[round(0.8 * num_rows) :]


def fold(rows: np.ndarray, index: int) -> tuple[np.ndarray, np.ndarray]:
    """One of five folds of equal size. The few rows left over always train."""
    held_out = np.arange(len(rows) // 5) + index * (len(rows) // 5)
    return np.delete(rows, held_out), rows[held_out]


def standard_splits(num_rows: int, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The 90/10 splits of Hernández-Lobato and Adams (2015), as in Gal's index files."""
    state = np.random.RandomState(1)
    for _ in range(count):
        order = state.choice(num_rows, num_rows, replace=False)
        yield order[: round(0.9 * num_rows)], order[round(0.9 * num_rows) :]

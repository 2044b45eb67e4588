"""Getting hold of matplotlib, which is imported only when something is drawn."""

from typing import TYPE_CHECKING

import numpy as np

from mcbn_jax._checks.extras import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def new_axes(count: int = 1, size: tuple[float, float] = (5, 3.6)) -> np.ndarray:
    """A row of axes in a new figure."""
    pyplot = require("matplotlib.pyplot", "plot")
    _, grid = pyplot.subplots(1, count, figsize=size, layout="constrained", squeeze=False)
    return grid[0]


def axes(ax: "Axes | None") -> "Axes":
    return new_axes()[0] if ax is None else ax


def legend(ax: "Axes") -> "Axes":
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False)
    return ax

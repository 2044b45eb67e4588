"""Getting hold of matplotlib."""

from typing import Any

from mcbn_jax._checks.extras import require


def new_axes(count: int = 1, size: tuple[float, float] = (5, 3.6)) -> Any:
    pyplot = require("matplotlib.pyplot", "plot")
    return pyplot.subplots(1, count, figsize=size, layout="constrained")[1]


def axes(ax: Any) -> Any:
    return new_axes() if ax is None else ax


def legend(ax: Any) -> Any:
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False)
    return ax

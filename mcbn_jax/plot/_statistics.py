"""Drawn statistics against their theory."""

from typing import TYPE_CHECKING

import numpy as np

from mcbn_jax.network import LayerStats
from mcbn_jax.plot._axes import axes, legend
from mcbn_jax.prior import BatchLaw

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def statistics(
    layer: LayerStats,
    law: BatchLaw,
    *,
    unit: int = 0,
    statistic: str = "mean",
    ax: "Axes | None" = None,
) -> "Axes":
    """A histogram of one unit's drawn statistic, under its central-limit density.

    Args:
        layer: One entry of `stats`.
        law: From `prior.batch_law`, for that layer and batch size.
        unit: Which feature to show.
        statistic: `"mean"` or `"std"`.
        ax: Where to draw.
    """
    if statistic not in ("mean", "std"):
        raise ValueError(f"statistic must be 'mean' or 'std', but got {statistic!r}.")
    if not isinstance(layer, LayerStats) or layer.mean.shape[1:] != law.mean.shape:
        raise ValueError(f"layer must be one entry of stats, of shape [T, *{law.mean.shape}].")
    draws = np.asarray(layer.mean if statistic == "mean" else np.sqrt(layer.var))
    centre = np.ravel(getattr(law, statistic))[unit]
    spread = np.sqrt(np.ravel(getattr(law, f"{statistic}_variance"))[unit])
    ax, z = axes(ax), np.linspace(-4, 4, 200)
    ax.hist(draws.reshape(len(draws), -1)[:, unit], 40, density=True, alpha=0.5, label="draws")
    if spread:
        density = np.exp(-(z**2) / 2) / (spread * np.sqrt(2 * np.pi))
        ax.plot(centre + spread * z, density, "C1", label="central limit")
    ax.set(xlabel=f"batch {statistic} of unit {unit}", ylabel="density")
    return legend(ax)

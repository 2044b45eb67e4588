"""Predictive intervals against the input, and against the errors."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from mcbn_jax._base.types import AnyArray, ArrayLike
from mcbn_jax._checks.inputs import as_array
from mcbn_jax._checks.settings import as_count
from mcbn_jax._checks.targets import as_values
from mcbn_jax.metrics._elements import check_kind
from mcbn_jax.plot._axes import axes, legend
from mcbn_jax.predictions import RegressionPrediction

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _one_output(prediction: RegressionPrediction, output: int | None) -> RegressionPrediction:
    check_kind(prediction, RegressionPrediction)
    mean = prediction.mean
    if mean.ndim > 1 and mean.shape[-1] > 1 and output is None:
        raise ValueError(f"prediction has {mean.shape[-1]} outputs. Choose one with output=.")
    without_cov = dataclasses.replace(prediction, cov=None)
    return jax.tree.map(lambda part: _column(part, output), without_cov)


def _column(values: AnyArray, output: int | None) -> AnyArray:
    values = np.asarray(values)
    return (values[..., output or 0] if values.ndim > 1 else values).reshape(-1)


def _opacity(rank: int) -> float:
    """Of a band, counted from the widest."""
    return min(0.15 + 0.1 * rank, 1)


def bands(
    x: ArrayLike,
    prediction: RegressionPrediction,
    *,
    levels: Sequence[float] = (0.5, 0.9),
    output: int | None = None,
    color: str = "C0",
    ax: "Axes | None" = None,
) -> "Axes":
    """The mean and central intervals against one input feature.

    Args:
        x: One value for each row, in any order.
        prediction: The prediction at those rows.
        levels: The intervals to shade.
        output: Which output to show, if there are several.
        color: Of the line and the bands.
        ax: Where to draw.
    """
    prediction, x = _one_output(prediction, output), np.asarray(as_array(x, "x"))
    if x.size != prediction.mean.size:
        raise ValueError(
            f"x has shape {x.shape}, but must hold one value for each of the "
            f"{prediction.mean.size} rows. Pass the column to plot against."
        )
    ax, order = axes(ax), np.argsort(x.reshape(-1))
    x, prediction = x.reshape(-1)[order], jax.tree.map(lambda v: v[order], prediction)
    for i, level in enumerate(sorted(levels, reverse=True)):
        low, high = prediction.interval(level)
        label = f"{level:.0%} interval"
        ax.fill_between(x, low, high, label=label, color=color, alpha=_opacity(i), lw=0)
    ax.plot(x, prediction.mean, color=color, label="mean")
    ax.set(xlabel="x", ylabel="y")
    return legend(ax)


def sorted_errors(
    prediction: RegressionPrediction,
    y: ArrayLike,
    *,
    levels: Sequence[float] = (0.5, 0.95),
    window: int | None = None,
    output: int | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The paper's plot: absolute errors in order of predicted uncertainty, under the intervals.

    If the uncertainty is informative, the errors' running mean rises with the shading. It is taken
    over `window` rows, by default a tenth of them. The other arguments are those of `bands`.
    """
    one = _one_output(prediction, output)
    targets, _ = as_values(y, prediction.mean.shape, maskable=False)
    errors = np.abs(_column(targets, output) - one.mean)
    ax, order = axes(ax), np.argsort(one.std, kind="stable")
    errors, rank = errors[order], np.arange(len(errors))
    for i, level in enumerate(sorted(levels, reverse=True)):
        half_width = (one.interval(level)[1] - one.mean)[order]
        label = f"{level:.0%} interval"
        ax.fill_between(rank, half_width, label=label, color="C0", alpha=_opacity(i), lw=0)
    ax.scatter(rank, errors, s=6, color="0.35", lw=0, label="error")
    size = max(1, len(errors) // 10) if window is None else as_count(window, "window")
    box = np.full(min(size, len(errors)), 1 / min(size, len(errors)))
    ax.plot(*(np.convolve(v, box, "valid") for v in (rank, errors)), "C1", label="running mean")
    ax.set(xlabel="rows, by predicted std", ylabel="|error|", ylim=(0, None))
    return legend(ax)

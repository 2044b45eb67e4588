"""When a shift came, and in which layers it shows."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from mcbn_jax._base.types import ArrayLike
from mcbn_jax.plot._axes import axes, legend, new_axes
from mcbn_jax.shift import Detection

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_NAMED_LAYERS = 60
_INCHES_PER_NAME = 0.17


def p_values(
    detections: Iterable[Detection] | Detection | ArrayLike,
    *,
    level: float = 0.05,
    ax: "Axes | None" = None,
) -> "Axes":
    """The p-values of successive batches, on a log axis, with the alarms marked.

    Args:
        detections: The results of `shift.detect` in order of time, or their p-values. One result
            that `jax.vmap` or `jax.lax.map` has stacked will do too.
        level: A p-value at or below it is an alarm.
        ax: Where to draw.
    """
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.05, but got {level}.")
    values = _as_p_values(detections)
    # In float32, as `detect` gives them, so that a p-value of 1/20 is an alarm at 0.05.
    alarms = np.flatnonzero(values.astype(np.float32) <= np.float32(level))
    ax = axes(ax)
    ax.plot(values, ".-", lw=0.8)
    ax.plot(alarms, values[alarms], "o", color="C3", ms=4, label="alarm")
    ax.axhline(level, ls=":", color="0.5", zorder=0, label=f"level {level:g}")
    ax.set(xlabel="batch", ylabel="p-value", yscale="log")
    ax.locator_params(axis="x", integer=True)
    return legend(ax)


def _as_p_values(detections: Iterable[Detection] | Detection | ArrayLike) -> np.ndarray:
    listed: object = detections
    if isinstance(detections, Detection):
        listed = np.atleast_1d(detections.p_value)
    elif isinstance(detections, Iterable) and not hasattr(detections, "shape"):
        listed = [each.p_value if isinstance(each, Detection) else each for each in detections]
    values = np.asarray(listed, float)
    if values.ndim != 1:
        raise ValueError(
            f"detections must hold one p-value for each batch, but they have shape {values.shape}. "
            "Pass a list of the results of shift.detect."
        )
    if ((values < 0) | (values > 1)).any():
        raise ValueError(
            "detections holds values outside [0, 1], so they are no p-values. Pass a list of the "
            "results of shift.detect."
        )
    return values


def shift_by_layer(detection: Detection, *, ax: "Axes | None" = None) -> "Axes":
    """One batch's `by_layer` scores as bars, from the first layer of the pass down to the last.

    Args:
        detection: One result of `shift.detect`.
        ax: Where to draw.
    """
    if not isinstance(detection, Detection):
        raise TypeError(
            f"detection must be one result of shift.detect, but got {type(detection).__name__}."
        )
    if np.ndim(detection.p_value):
        raise ValueError(
            "detection holds the results of several batches. Pick one, as in "
            "jax.tree.map(lambda leaf: leaf[-1], detection)."
        )
    layers = detection.layers
    stride = 1 + (len(layers) - 1) // _MOST_NAMED_LAYERS
    named = layers[::stride]
    if ax is None:
        ax = new_axes(size=(5, max(3.6, 0.8 + _INCHES_PER_NAME * len(named))))[0]
    ax.barh(range(len(layers)), [float(detection.by_layer[path]) for path in layers])
    ax.axvline(0, color="0.5", lw=0.8)
    ax.set_yticks(range(0, len(layers), stride), named)
    ax.set(xlabel="shift, in standard deviations of usual batches", ylim=(len(layers) - 0.5, -0.5))
    return ax

"""Pictures of predictions. Each function draws on `ax`, or on a new one, and returns it.

They need the `plot` extra, and import matplotlib on use.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from mcbn_jax import metrics
from mcbn_jax._base.types import AnyArray, ArrayLike, Samples, Scalar
from mcbn_jax._checks.errors import require
from mcbn_jax._checks.settings import as_count
from mcbn_jax._data.arrays import as_array
from mcbn_jax._data.targets import read_values
from mcbn_jax._math.densities import normal_log_density
from mcbn_jax.kernel import summarize
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._protocol import PredictionT, as_samples
from mcbn_jax.metrics._elements import check_kind
from mcbn_jax.neighbors import Nearest
from mcbn_jax.network import LayerStats
from mcbn_jax.predictions import ClassificationPrediction, Prediction, RegressionPrediction
from mcbn_jax.prior import BatchLaw
from mcbn_jax.shift import Detection

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "bands",
    "nearest",
    "p_values",
    "reliability",
    "risk_coverage",
    "score_against_draws",
    "segmentation",
    "shift_by_layer",
    "sorted_errors",
    "statistics",
]

_MOST_QUERIES = 32
_MEASURES = ("entropy", "expected_entropy", "mutual_information")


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

    Returns:
        The axes.
    """
    prediction, x = _one_output(prediction, output), np.asarray(as_array(x, "x"))
    if x.size != prediction.mean.size:
        raise ValueError(
            f"x has shape {x.shape}, but must hold one value for each of the "
            f"{prediction.mean.size} rows. Pass the column to plot against."
        )
    ax, order = _axes(ax), np.argsort(x.reshape(-1))
    x, prediction = x.reshape(-1)[order], jax.tree.map(lambda v: v[order], prediction)
    _shade(ax, x, prediction.interval, levels, color)
    ax.plot(x, prediction.mean, color=color, label="mean")
    ax.set(xlabel="x", ylabel="y")
    return _legend(ax)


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

    If the uncertainty is informative, the errors' running mean rises with the shading.

    Args:
        prediction: A regression's prediction.
        y: Its targets.
        levels: The intervals to shade.
        window: The rows in the running mean, by default a tenth of them.
        output: Which output to show, if there are several.
        ax: Where to draw.

    Returns:
        The axes.
    """
    one = _one_output(prediction, output)
    shape = prediction.mean.shape
    targets, _ = read_values(y, shape, maskable=False).as_values(shape)
    errors = np.abs(_column(targets, output) - one.mean)
    ax, order = _axes(ax), np.argsort(one.std, kind="stable")
    errors, rank = errors[order], np.arange(len(errors))
    _shade(ax, rank, lambda level: ((one.interval(level)[1] - one.mean)[order], 0), levels, "C0")
    ax.scatter(rank, errors, s=6, color="0.35", lw=0, label="error")
    size = max(1, len(errors) // 10) if window is None else as_count(window, "window")
    box = np.full(min(size, len(errors)), 1 / min(size, len(errors)))
    ax.plot(*(np.convolve(v, box, "valid") for v in (rank, errors)), "C1", label="running mean")
    ax.set(xlabel="rows, by predicted std", ylabel="|error|", ylim=(0, None))
    return _legend(ax)


def reliability(
    prediction: Prediction,
    y: ArrayLike,
    *,
    num_bins: int = 15,
    where: ArrayLike | None = None,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The diagram of `metrics.reliability`, for either task. A marker's area is its bin's share.

    Args:
        prediction: A prediction of either kind.
        y: Its targets or labels.
        num_bins: The number of bins, or of levels.
        where: Which elements count.
        label: The curve's name in the legend.
        ax: Where to draw.

    Returns:
        The axes.
    """
    curve = jax.device_get(metrics.reliability(prediction, y, num_bins=num_bins, where=where))
    expected, observed, weight = (part[curve.weight > 0] for part in curve)
    ax = _axes(ax)
    (line,) = ax.plot(expected, observed, label=label)
    ax.scatter(expected, observed, s=6 + 150 * weight, color=line.get_color())
    ax.plot([0, 1], [0, 1], ":", color="0.5", zorder=0)
    if isinstance(prediction, ClassificationPrediction):
        ax.set(xlabel="confidence", ylabel="accuracy")
    else:
        ax.set(xlabel="level of the interval", ylabel="coverage")
    return _legend(ax)


def risk_coverage(
    uncertainty: ArrayLike,
    losses: ArrayLike,
    *,
    where: ArrayLike | None = None,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The curve of `metrics.risk_coverage`: what is gained by abstaining.

    Args:
        uncertainty: A score for each element.
        losses: Each element's loss.
        where: Which elements count.
        label: The curve's name in the legend.
        ax: Where to draw.

    Returns:
        The axes.
    """
    coverage, risk = jax.device_get(metrics.risk_coverage(uncertainty, losses, where=where))
    shown = np.unique(np.linspace(0, len(risk) - 1, 2000).astype(int))
    ax = _axes(ax)
    ax.plot(coverage[shown], risk[shown], label=label)
    ax.set(xlabel="share answered", ylabel="mean loss of the answers")
    return _legend(ax)


def score_against_draws(
    samples: Samples,
    y: ArrayLike,
    likelihood: Likelihood[PredictionT],
    *,
    score: Callable[[PredictionT, ArrayLike], Scalar | float] = metrics.nll,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """How a score changes with the number of draws: the first 1, 2, 4, ..., up to all T.

    Args:
        samples: Outputs of shape [T, N, ...], from `sample_outputs`.
        y: Their targets or labels.
        likelihood: What the outputs mean.
        score: Called as `score(prediction, y)`.
        label: The curve's name in the legend.
        ax: Where to draw.

    Returns:
        The axes.
    """
    samples = as_samples(samples, likelihood)
    total = len(jax.tree.leaves(samples)[0])
    counts = sorted({2**i for i in range(total.bit_length())} | {total})
    firsts = (jax.tree.map(lambda s, n=n: s[:n], samples) for n in counts)
    ax = _axes(ax)
    ax.plot(counts, [float(score(summarize(s, likelihood), y)) for s in firsts], "o-", label=label)
    ax.set_xscale("log", base=2)
    ax.set_xticks(counts[:-2] + counts[-1:] if total & (total - 1) else counts)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set(xlabel="draws, T", ylabel=getattr(score, "__name__", "score"))
    return _legend(ax)


def segmentation(
    images: ArrayLike,
    prediction: ClassificationPrediction,
    *,
    row: int = 0,
    uncertainty: str = "mutual_information",
    palette: ArrayLike | None = None,
    ax: "Sequence[Axes] | np.ndarray | None" = None,
) -> "Sequence[Axes] | np.ndarray":
    """Three panels for one row: the image, the predicted labels and an uncertainty map.

    Args:
        images: The inputs, [N, H, W] or [N, H, W, 1 or 3]. Floats are stretched to full contrast.
        prediction: The dense prediction for them.
        row: Which image to show.
        uncertainty: `"mutual_information"`, `"entropy"` or `"expected_entropy"`.
        palette: An RGB colour for each class, as bytes or as floats up to 1.
        ax: Three axes to draw on.

    Returns:
        The three axes.
    """
    check_kind(prediction, ClassificationPrediction)
    if uncertainty not in _MEASURES:
        raise ValueError(f"uncertainty must be one of {_MEASURES}, but got {uncertainty!r}.")
    images = as_array(images, "images")
    labels = np.squeeze(prediction.labels[row])
    if labels.ndim != 2 or len(images) != len(prediction.log_probs):
        raise ValueError(
            "prediction must have labels of shape [N, H, W] for the N images, but has "
            f"{prediction.labels.shape} for images of shape {images.shape}."
        )
    ax = _new_axes(3, (10, 2.8)) if ax is None else ax
    if np.array(ax, object).size != 3:
        raise ValueError("ax must be three axes, such as plt.subplots(1, 3)[1].")
    _show(ax[0], images[row])
    if palette is None:
        top = max(20, prediction._by_class.shape[-1]) - 0.5
        ax[1].imshow(labels, cmap="tab20", vmin=-0.5, vmax=top, interpolation="nearest")
    else:
        ax[1].imshow(np.asarray(as_array(palette, "palette"))[labels], interpolation="nearest")
    values = np.squeeze(getattr(prediction._expanded(), uncertainty)[row])
    ax[2].figure.colorbar(ax[2].imshow(values, cmap="magma", vmin=0), ax=ax[2], shrink=0.8)
    titles = ("image", "prediction", f"{uncertainty.replace('_', ' ')} (nats)")
    for panel, title in zip(ax, titles, strict=True):
        panel.set(title=title, xticks=[], yticks=[])
    return ax


def nearest(
    images: ArrayLike,
    training_images: ArrayLike,
    found: Nearest,
    *,
    labels: ArrayLike | None = None,
    ax: np.ndarray | None = None,
) -> np.ndarray:
    """A row of panels for each query: its image, and then the training images that it resembles.

    Args:
        images: Up to 32 queries, [N, H, W], or with 1 or 3 channels first or last.
        training_images: Those of `x_train`, in its order. Only the ones shown are read.
        found: The result of `neighbors.nearest` for the queries.
        labels: The training images' labels or names, to write above them beside the distances.
        ax: A grid of N by k + 1 axes to draw on.

    Returns:
        That grid.
    """
    images, known = as_array(images, "images"), as_array(training_images, "training_images")
    indices, distances = map(np.asarray, found)
    shape = len(indices), indices.shape[1] + 1
    if not len(images) == len(indices) <= _MOST_QUERIES or indices.max() >= len(known):
        raise ValueError(
            f"found is of {len(indices):,} queries and names training row {indices.max():,}, and "
            f"there are {len(images):,} images and {len(known):,} training_images. Pass all of "
            f"the latter, and up to {_MOST_QUERIES} queries with their own result."
        )
    if ax is None:
        pyplot, size = require("matplotlib.pyplot", "plot"), (1.2 * shape[1], 1.3 * shape[0])
        _, ax = pyplot.subplots(*shape, figsize=size, layout="constrained", squeeze=False)
    if np.size(ax) != np.prod(shape):
        raise ValueError(f"ax must be a grid of axes, such as plt.subplots{shape}[1].")
    names = None if labels is None else np.asarray(labels)
    if names is not None and names.shape[:1] != known.shape[:1]:
        raise ValueError("labels needs one entry for each training image, such as names[y_train].")
    for (row, column), panel in np.ndenumerate(np.reshape(ax, shape)):
        panel.set_axis_off()
        if not column:
            _show(panel, images[row]).set_title("query", fontsize="small")
        elif (index := indices[row, column - 1]) >= 0:
            name = f"row {index}" if names is None else names[index]
            title = f"{name}, {distances[row, column - 1]:.2f}"
            _show(panel, known[index]).set_title(title, fontsize="small", parse_math=False)
    return ax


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

    Returns:
        The axes.
    """
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.05, but got {level}.")
    values = _as_p_values(detections)
    # In float32, as `detect` gives them, so that a p-value of 1/20 is an alarm at 0.05.
    alarms = np.flatnonzero(values.astype(np.float32) <= np.float32(level))
    ax = _axes(ax)
    ax.plot(values, ".-", lw=0.8)
    ax.plot(alarms, values[alarms], "o", color="C3", ms=4, label="alarm")
    ax.axhline(level, ls=":", color="0.5", zorder=0, label=f"level {level:g}")
    ax.set(xlabel="batch", ylabel="p-value", yscale="log")
    ax.locator_params(axis="x", integer=True)
    return _legend(ax)


def shift_by_layer(detection: Detection, *, ax: "Axes | None" = None) -> "Axes":
    """One batch's `by_layer` scores as bars, from the first layer of the pass down to the last.

    Args:
        detection: One result of `shift.detect`.
        ax: Where to draw.

    Returns:
        The axes.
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
    stride = 1 + (len(layers) - 1) // 60  # More names would not fit.
    named = layers[::stride]
    if ax is None:
        ax = _new_axes(size=(5, max(3.6, 0.8 + 0.17 * len(named))))[0]
    ax.barh(range(len(layers)), [float(detection.by_layer[path]) for path in layers])
    ax.axvline(0, color="0.5", lw=0.8)
    ax.set_yticks(range(0, len(layers), stride), named)
    ax.set(xlabel="shift, in standard deviations of usual batches", ylim=(len(layers) - 0.5, -0.5))
    return ax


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

    Returns:
        The axes.
    """
    if statistic not in ("mean", "std"):
        raise ValueError(f"statistic must be 'mean' or 'std', but got {statistic!r}.")
    if not isinstance(layer, LayerStats) or layer.mean.shape[1:] != law.mean.shape:
        raise ValueError(f"layer must be one entry of stats, of shape [T, *{law.mean.shape}].")
    draws = np.asarray(layer.mean if statistic == "mean" else np.sqrt(layer.var))
    centre = np.ravel(getattr(law, statistic))[unit]
    spread = np.sqrt(np.ravel(getattr(law, f"{statistic}_variance"))[unit])
    ax, z = _axes(ax), np.linspace(-4, 4, 200)
    ax.hist(draws.reshape(len(draws), -1)[:, unit], 40, density=True, alpha=0.5, label="draws")
    if spread:
        density = np.exp(normal_log_density(z, np.ones(()))) / spread
        ax.plot(centre + spread * z, density, "C1", label="central limit")
    ax.set(xlabel=f"batch {statistic} of unit {unit}", ylabel="density")
    return _legend(ax)


def _new_axes(count: int = 1, size: tuple[float, float] = (5, 3.6)) -> np.ndarray:
    """A row of axes in a new figure."""
    pyplot = require("matplotlib.pyplot", "plot")
    _, grid = pyplot.subplots(1, count, figsize=size, layout="constrained", squeeze=False)
    return grid[0]


def _axes(ax: "Axes | None") -> "Axes":
    return _new_axes()[0] if ax is None else ax


def _show(ax: "Axes", image: AnyArray) -> "Axes":
    """Floats are stretched to full contrast."""
    image = np.asarray(image)
    if image.ndim == 3 and image.shape[-1] > 4:
        image = np.moveaxis(image, 0, -1)
    if image.ndim not in (2, 3) or image.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(f"An image must be [H, W] or have 1 or 3 channels, but is {image.shape}.")
    if image.dtype != np.uint8:
        image = image.astype(float)  # The difference of two small integers may wrap around.
        image = (image - image.min()) / (np.ptp(image) or 1)
    ax.imshow(image, cmap="gray")
    return ax


def _legend(ax: "Axes") -> "Axes":
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False)
    return ax


def _one_output(prediction: RegressionPrediction, output: int | None) -> RegressionPrediction:
    """One output's elements, as flat host arrays."""
    check_kind(prediction, RegressionPrediction)
    mean = prediction.mean
    if mean.ndim > 1 and mean.shape[-1] > 1 and output is None:
        raise ValueError(f"prediction has {mean.shape[-1]} outputs. Choose one with output=.")
    without_cov = dataclasses.replace(prediction, cov=None)._expanded()
    return jax.tree.map(lambda part: _column(part, output), without_cov)


def _column(values: AnyArray, output: int | None) -> AnyArray:
    values = np.asarray(values)
    return (values[..., output or 0] if values.ndim > 1 else values).reshape(-1)


def _shade(
    ax: "Axes",
    x: np.ndarray,
    interval: Callable[[float], tuple[ArrayLike, ArrayLike]],
    levels: Sequence[float],
    color: str,
) -> None:
    """A band for each level. The narrower it is, the darker."""
    for i, level in enumerate(sorted(levels, reverse=True)):
        label, alpha = f"{100 * level:g}% interval", min(0.15 + 0.1 * i, 1)
        ax.fill_between(x, *interval(level), label=label, color=color, alpha=alpha, lw=0)


def _as_p_values(detections: Iterable[Detection] | Detection | ArrayLike) -> np.ndarray:
    listed: object = detections
    if isinstance(detections, Detection):
        listed = np.atleast_1d(detections.p_value)
    elif isinstance(detections, Iterable) and not hasattr(detections, "__array__"):
        listed = [each.p_value if isinstance(each, Detection) else each for each in detections]
    values = np.asarray(as_array(listed, "detections"), float)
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

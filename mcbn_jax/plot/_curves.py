"""Curves of a score. Call one several times on an `ax`, with labels, to compare methods."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import numpy as np

from mcbn_jax import metrics
from mcbn_jax._base.types import ArrayLike, Samples, Scalar
from mcbn_jax.kernel import summarize
from mcbn_jax.likelihoods import Likelihood
from mcbn_jax.likelihoods._protocol import PredictionT, as_samples
from mcbn_jax.plot._axes import axes, legend
from mcbn_jax.predictions import ClassificationPrediction, Prediction

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def reliability(
    prediction: Prediction,
    y: ArrayLike,
    *,
    num_bins: int = 15,
    where: ArrayLike | None = None,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The diagram of `metrics.reliability`, for either task. A marker's area is its bin's share."""
    curve = jax.device_get(metrics.reliability(prediction, y, num_bins=num_bins, where=where))
    expected, observed, weight = (part[curve.weight > 0] for part in curve)
    ax = axes(ax)
    (line,) = ax.plot(expected, observed, label=label)
    ax.scatter(expected, observed, s=6 + 150 * weight, color=line.get_color())
    ax.plot([0, 1], [0, 1], ":", color="0.5", zorder=0)
    if isinstance(prediction, ClassificationPrediction):
        ax.set(xlabel="confidence", ylabel="accuracy")
    else:
        ax.set(xlabel="level of the interval", ylabel="coverage")
    return legend(ax)


def risk_coverage(
    uncertainty: ArrayLike,
    losses: ArrayLike,
    *,
    where: ArrayLike | None = None,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The curve of `metrics.risk_coverage`: what is gained by abstaining."""
    coverage, risk = jax.device_get(metrics.risk_coverage(uncertainty, losses, where=where))
    shown = np.unique(np.linspace(0, len(risk) - 1, 2000).astype(int))
    ax = axes(ax)
    ax.plot(coverage[shown], risk[shown], label=label)
    ax.set(xlabel="share answered", ylabel="mean loss of the answers")
    return legend(ax)


def score_against_draws(
    samples: Samples,
    y: ArrayLike,
    likelihood: Likelihood[PredictionT],
    *,
    score: Callable[[PredictionT, ArrayLike], Scalar | float] = metrics.nll,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """`score(prediction, y)` from the first 1, 2, 4, ... of the samples, up to all T."""
    samples = as_samples(samples, likelihood)
    total = len(jax.tree.leaves(samples)[0])
    counts = sorted({2**i for i in range(total.bit_length())} | {total})
    firsts = (jax.tree.map(lambda s, n=n: s[:n], samples) for n in counts)
    ax = axes(ax)
    ax.plot(counts, [float(score(summarize(s, likelihood), y)) for s in firsts], "o-", label=label)
    ax.set_xscale("log", base=2)
    ax.set_xticks(counts[:-2] + counts[-1:] if total & (total - 1) else counts)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set(xlabel="draws, T", ylabel=getattr(score, "__name__", "score"))
    return legend(ax)

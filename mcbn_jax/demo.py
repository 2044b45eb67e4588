"""MCBN on data that ships with scikit-learn. Run it with `python -m mcbn_jax.demo`."""

import argparse
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

import mcbn_jax as mcbn
from mcbn_jax._base.types import Params
from mcbn_jax._checks.extras import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BATCH_SIZE = 32
_KNOWN_DIGITS = 7


def _split(x: np.ndarray, y: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Half for training, a quarter for validation and a quarter for testing."""
    order = np.random.default_rng(0).permutation(len(x))
    return [(x[rows], y[rows]) for rows in np.split(order, [len(x) // 2, 3 * len(x) // 4])]


def _trained(
    model: "mcbn.models.MLP", x: np.ndarray, y: np.ndarray, **recipe: Any
) -> tuple[mcbn.Network, Params, mcbn.Stats]:
    train_key, draw_key = jax.random.split(jax.random.key(0))
    params, _ = mcbn.training.fit(train_key, model, x, y, batch_size=_BATCH_SIZE, **recipe)
    net = mcbn.from_linen(model)
    stats = mcbn.sample_stats(draw_key, net, params, x, batch_size=_BATCH_SIZE, num_samples=200)
    return net, params, stats


def _curve(ax: "Axes") -> None:
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (400, 1))
    train, (x_val, y_val), _ = _split(x, np.sin(1.5 * x) + 0.25 * rng.normal(size=x.shape))
    model = _trained(mcbn.models.MLP(), *train, num_epochs=100, l2=1e-5)
    noise = mcbn.tau.fit(mcbn.sample_outputs(*model, x_val), y_val, fit_scale=False)
    grid = np.linspace(-6, 6, 300)[:, None]
    ax.scatter(*train, s=5, color="0.3", lw=0, zorder=3, label="training data")
    mcbn.plot.bands(grid, mcbn.predict(*model, grid, noise), ax=ax)
    ax.set_title("A 1-D problem, in and beyond the data")


def _diabetes(datasets: ModuleType, ax: "Axes") -> str:
    (x, y), (x_val, y_val), (x_test, y_test) = _split(*datasets.load_diabetes(return_X_y=True))
    y_val, y_test, y = ((part - y.mean()) / y.std() for part in (y_val, y_test, y))
    x_val, x_test, x = ((part - x.mean(0)) / x.std(0) for part in (x_val, x_test, x))
    model = _trained(mcbn.models.MLP(), x, y, num_epochs=10, l2=1e-2)
    noise = mcbn.tau.fit(mcbn.sample_outputs(*model, x_val), y_val, fit_scale=False)
    prediction = mcbn.predict(*model, x_test, noise)
    coverage = mcbn.metrics.coverage(prediction.interval(0.9), y_test)
    mcbn.plot.reliability(prediction, y_test, num_bins=9, ax=ax)
    ax.set_title(f"Diabetes: 90% intervals cover {coverage:.0%}")
    return (
        "Diabetes progression, standardized\n"
        f"  fitted tau {noise.tau:.2f}\n"
        f"  test RMSE {mcbn.metrics.rmse(prediction, y_test):.2f}\n"
        f"  coverage of the 90% intervals on {len(y_test)} test rows: {coverage:.3f}"
    )


def _digits(datasets: ModuleType, ax: "Axes") -> str:
    images, labels = datasets.load_digits(return_X_y=True)
    (x, y), _, (x_test, y_test) = _split(images / 16, labels)
    seen, withheld = y < _KNOWN_DIGITS, y_test >= _KNOWN_DIGITS
    classifier = mcbn.models.MLP(_KNOWN_DIGITS)
    model = _trained(classifier, x[seen], y[seen], num_epochs=60, l2=1e-4, loss="cross_entropy")
    prediction = mcbn.predict(*model, x_test, mcbn.Categorical())
    information = np.asarray(prediction.mutual_information)
    auroc = mcbn.metrics.auroc(information, withheld)
    accuracy = mcbn.metrics.accuracy(prediction, y_test, where=~withheld)
    bins = np.geomspace(1e-5, 1, 30).tolist()
    for rows, label in ((~withheld, "digits 0-6, trained on"), (withheld, "digits 7-9, withheld")):
        ax.hist(information[rows].clip(bins[0], bins[-1]), bins, alpha=0.6, label=label)
    ax.set(xscale="log", xlabel="mutual information (nats)", ylabel="test images")
    ax.set_title(f"Digits: AUROC {auroc:.2f} for withheld classes")
    ax.margins(y=0.25)
    ax.legend(frameon=False)
    return (
        "Digits, trained without 7, 8 and 9\n"
        f"  accuracy on the others {accuracy:.3f}\n"
        f"  AUROC of mutual information for the withheld digits: {auroc:.3f}"
    )


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m mcbn_jax.demo", description=__doc__)
    parser.add_argument("--output", type=Path, default="mcbn_demo.png", help="the figure to write")
    output = parser.parse_args().output
    datasets = require("sklearn.datasets", "demo")
    figure = require("matplotlib.figure", "demo").Figure((13, 3.8), layout="constrained")
    output.parent.mkdir(parents=True, exist_ok=True)
    left, middle, right = figure.subplots(1, 3)
    _curve(left)
    print(_diabetes(datasets, middle), _digits(datasets, right), sep="\n")
    figure.savefig(output, dpi=100)
    print(f"Saved {output}")


if __name__ == "__main__":
    _main()

"""MCBN on made-up data and scikit-learn's. Run it with `python -m mcbn_jax.demo`."""

import argparse
import textwrap
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

import mcbn_jax as mcbn
from mcbn_jax._base.types import Params
from mcbn_jax._checks.errors import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BATCH_SIZE = 32
_KNOWN_DIGITS = 7
_DRIFT = 1.0
_STREAM_BATCHES = 30  # Before the drift, and again after it.


def _split(
    x: np.ndarray, y: np.ndarray, training: float = 0.5, validation: float = 0.25
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Training, validation and test rows. The first two get these shares of them."""
    order = np.random.default_rng(0).permutation(len(x))
    ends = [int(training * len(x)), int((training + validation) * len(x))]
    return [(x[rows], y[rows]) for rows in np.split(order, ends)]


def _trained(
    model: "mcbn.models.MLP", x: np.ndarray, y: np.ndarray, **recipe: Any
) -> tuple[mcbn.Network, Params]:
    train_key, _ = jax.random.split(jax.random.key(0))
    params, _ = mcbn.training.fit(train_key, model, x, y, batch_size=_BATCH_SIZE, **recipe)
    return mcbn.from_linen(model), params


def _drawn(
    model: "mcbn.models.MLP", x: np.ndarray, y: np.ndarray, **recipe: Any
) -> tuple[mcbn.Network, Params, mcbn.Stats]:
    net, params = _trained(model, x, y, **recipe)
    _, draw_key = jax.random.split(jax.random.key(0))
    stats = mcbn.sample_stats(draw_key, net, params, x, batch_size=_BATCH_SIZE, num_samples=200)
    return net, params, stats


def _curve(ax: "Axes") -> None:
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (400, 1))
    train, (x_val, y_val), _ = _split(x, np.sin(1.5 * x) + 0.25 * rng.normal(size=x.shape))
    model = _drawn(mcbn.models.MLP(), *train, num_epochs=100, l2=1e-5)
    noise = mcbn.tau.fit(mcbn.sample_outputs(*model, x_val), y_val, fit_scale=False)
    grid = np.linspace(-6, 6, 300)[:, None]
    ax.scatter(*train, s=5, color="0.3", lw=0, zorder=3, label="training data")
    mcbn.plot.bands(grid, mcbn.predict(*model, grid, noise), ax=ax)
    ax.set_title("A 1-D problem, in and beyond the data")


def _ripples(ax: "Axes") -> str:
    def surface(x: np.ndarray) -> np.ndarray:
        return np.sin(3 * x[:, :1]) * np.cos(3 * x[:, 1:])

    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (3000, 2))
    y = surface(x) + 0.1 * rng.normal(size=(3000, 1))
    (x, y), val, (x_test, y_test) = _split(x, y, training=2 / 3, validation=1 / 6)
    model = _trained(mcbn.models.MLP(), x, y, num_epochs=100)
    arguments = jax.random.key(1), *model, x, *val
    fitted = mcbn.fit(*arguments, mcbn.Gaussian, batch_size=_BATCH_SIZE, y_train=y, neighbors=True)
    standard = mcbn.fit(*arguments, mcbn.Gaussian, batch_size=_BATCH_SIZE, max_passes=1)
    on_test = mcbn.metrics.compare(fitted.predict(x_test), standard.predict(x_test), y_test)
    nll, rmse = on_test["nll"], on_test["rmse"]
    line = np.linspace([-2, 1], [2, 1], 200)
    ax.plot(line[:, 0], surface(line), "k:", label="truth")
    ax.plot(line[:, 0], standard.predict(line).mean, "C1", label="standard pass")
    ax.margins(y=0.35)
    mcbn.plot.bands(line[:, 0], fitted.predict(line), levels=[0.9], ax=ax)
    ax.legend(frameon=False, ncols=2, loc="upper center")
    ax.set_title(f"Ripples: RMSE {rmse.other:.2f}, and {rmse.value:.2f} after fit")
    return (
        "Made-up ripples, too fine for the network: the report of mcbn.fit(..., neighbors=True)\n"
        f"{textwrap.indent(str(fitted.report), '  ')}\n"
        f"  On {len(y_test)} test rows the NLL falls from {nll.other:.2f} to {nll.value:.2f}, and "
        f"the RMSE from {rmse.other:.2f} to {rmse.value:.2f}.\n"
    )


def _diabetes(datasets: ModuleType, ax: "Axes") -> str:
    diabetes = datasets.load_diabetes()
    parts = _split(diabetes.data, diabetes.target)
    (x, y), (x_val, y_val), (x_test, y_test) = parts
    x_val, x_test, x = ((part - x.mean(0)) / x.std(0) for part in (x_val, x_test, x))
    net, params = _trained(mcbn.models.MLP(), x, (y - y.mean()) / y.std(), num_epochs=10, l2=1e-2)
    predictor = mcbn.fit(
        jax.random.key(1),
        net,
        params,
        x,
        x_val,
        y_val,
        mcbn.Gaussian,
        batch_size=_BATCH_SIZE,
        y_train=y,
        target_scale=y.std(),
        target_offset=y.mean(),
    )
    prediction = predictor.predict(x_test)
    coverage = mcbn.metrics.coverage(predictor.interval(x_test), y_test)
    mcbn.plot.reliability(prediction, y_test, num_bins=9, ax=ax)
    ax.set_title(f"Diabetes: 90% intervals cover {coverage:.0%}")
    return (
        "Diabetes progression, in its own units\n"
        f"  choice: {predictor.report.choice}; verdict: {predictor.report.verdict}\n"
        f"  On {len(y_test)} test rows the intervals cover {coverage:.1%}, and the RMSE is "
        f"{mcbn.metrics.rmse(prediction, y_test):.1f}.\n"
    )


def _digits(datasets: ModuleType, ax: "Axes") -> str:
    images, labels = datasets.load_digits(return_X_y=True)
    (x, y), _, (x_test, y_test) = _split(images / 16, labels)
    seen, withheld = y < _KNOWN_DIGITS, y_test >= _KNOWN_DIGITS
    classifier = mcbn.models.MLP(_KNOWN_DIGITS)
    model = _drawn(classifier, x[seen], y[seen], num_epochs=60, l2=1e-4, loss="cross_entropy")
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


def _flow_meter(
    rng: np.random.Generator, count: int, drift: float
) -> tuple[np.ndarray, np.ndarray]:
    """The pressures on either side of a filter, and the flow. The second sensor is `drift` off."""
    pressure, drop = rng.normal(size=count), rng.uniform(0.2, 1.2, count)
    flow = 4 * np.sqrt(drop) - 3 + 0.15 * rng.normal(size=count)
    return np.stack([pressure, pressure - drop + drift], axis=1), flow[:, None]


def _drift(ax: "Axes") -> str:
    rng = np.random.default_rng(0)
    training = _flow_meter(rng, 2000, drift=0)
    net, params, stats = _drawn(mcbn.models.MLP(), *training, num_epochs=30, l2=1e-5)
    usual, _ = _flow_meter(rng, 2000, drift=0)
    monitor = mcbn.shift.fit(jax.random.key(1), net, params, usual, batch_size=_BATCH_SIZE)

    x_before, y_before = _flow_meter(rng, _STREAM_BATCHES * _BATCH_SIZE, drift=0)
    x_after, _ = _flow_meter(rng, _STREAM_BATCHES * _BATCH_SIZE, _DRIFT)
    batches = np.split(np.concatenate([x_before, x_after]), 2 * _STREAM_BATCHES)
    p_values = np.array([mcbn.shift.detect(net, params, monitor, x).p_value for x in batches])
    false_alarms, true_alarms = (p_values <= 0.05).reshape(2, -1).sum(1)
    adapted = mcbn.shift.adapt(net, params, stats, x_after, batch_size=_BATCH_SIZE)

    def rmse(draws: mcbn.Stats, x: np.ndarray, y: np.ndarray) -> float:
        prediction = mcbn.predict(net, params, draws, x, mcbn.Gaussian(1.0))
        return float(mcbn.metrics.rmse(prediction, y))

    later = _flow_meter(rng, len(x_after), _DRIFT)
    before = rmse(stats, x_before, y_before)
    drifted, recovered = rmse(stats, *later), rmse(adapted, *later)
    ax.axvspan(_STREAM_BATCHES - 0.5, len(batches) - 0.5, color="0.92", zorder=-1, label="drift")
    mcbn.plot.p_values(p_values, ax=ax)
    ax.set_title(f"A sensor drifts: RMSE {drifted:.2f}, and {recovered:.2f} after adapting")
    return (
        "\nA made-up flow meter, in which one sensor drifts by about a standard deviation\n"
        f"  alarms at level 0.05: {false_alarms} of {_STREAM_BATCHES} batches before the drift, "
        f"and {true_alarms} of {_STREAM_BATCHES} after\n"
        f"  RMSE {before:.2f} before, {drifted:.2f} after, and {recovered:.2f} once adapted to "
        f"{len(x_after)} unlabelled rows"
    )


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m mcbn_jax.demo", description=__doc__)
    parser.add_argument("--output", type=Path, default="mcbn_demo.png", help="the figure to write")
    output = parser.parse_args().output
    datasets = require("sklearn.datasets", "demo")
    figure = require("matplotlib.figure", "demo").Figure((13, 7.2), layout="constrained")
    output.parent.mkdir(parents=True, exist_ok=True)
    ripples, curve, diabetes, digits, drift = figure.subplot_mosaic("aabbcc;dddeee").values()
    _curve(curve)
    reports = _ripples(ripples), _diabetes(datasets, diabetes), _digits(datasets, digits)
    print(*reports, _drift(drift), sep="\n")
    figure.savefig(output, dpi=100)
    print(f"Saved {output}")


if __name__ == "__main__":
    _main()

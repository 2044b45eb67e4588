"""MCBN against standard batch normalization for segmentation on CamVid. Run it again to resume."""

import functools
from dataclasses import asdict
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np

import mcbn_jax as mcbn
from benchmarks.common import Run, load, parser, temporary_bytes
from benchmarks.images.train import Recipe, scale, train
from mcbn_jax import metrics

MEASURES = ("entropy", "mutual_information")


def boundaries(labels: np.ndarray) -> np.ndarray:
    """Pixels with a neighbour of another label, above, below or beside them."""
    padded = np.pad(labels, [(0, 0), (1, 1), (1, 1)], "edge")
    neighbours = (
        padded[:, :-2, 1:-1],
        padded[:, 2:, 1:-1],
        padded[:, 1:-1, :-2],
        padded[:, 1:-1, 2:],
    )
    return np.any([labels != other for other in neighbours], axis=0)


def mean_iou(predicted: np.ndarray, labels: np.ndarray, num_classes: int) -> float:
    pairs = labels.astype(int) * num_classes + predicted
    confusion = np.bincount(pairs, minlength=num_classes**2).reshape(num_classes, -1)
    hits = np.diag(confusion)
    return float(np.nanmean(hits / (confusion.sum(0) + confusion.sum(1) - hits)))


def scores(prediction: mcbn.ClassificationPrediction, y: np.ndarray, void: int) -> dict[str, Any]:
    known, predicted, edge = y != void, np.asarray(prediction.labels), boundaries(y)
    result = {
        "accuracy %": f"{100 * metrics.accuracy(prediction, y, where=known):.2f}",
        "mean IoU %": f"{100 * mean_iou(predicted[known], y[known], void):.2f}",
        "NLL": f"{metrics.nll(prediction, y, where=known):.3f}",
        "ECE %": f"{100 * metrics.ece(prediction, y, where=known):.2f}",
    }
    for name, short in zip(MEASURES, ("entropy", "MI"), strict=True):
        values = np.asarray(getattr(prediction, name))
        if values.max() > 1e-4:  # One pass has no mutual information.
            result[f"AUROC, {short}"] = f"{metrics.auroc(values, predicted != y, where=known):.3f}"
            means = values[known & edge].mean(), values[known & ~edge].mean()
            result[f"{short}, boundary / interior"] = "{:.3f} / {:.3f}".format(*means)
    return result


def memory(run: Run, net: mcbn.Network, params: Any, stats: Any, x: Any, y: Any, void: int) -> Any:
    """Temporary memory for a few frames. The fit is also run at this size."""
    count, operands = len(jax.tree.leaves(stats)[0]), (net, params, stats, x)
    fit = functools.partial(mcbn.calibration.fit_temperature_streaming, y=y, where=y != void)
    sizes = {
        "all logits": count * y.size * void * 4,
        "predict": temporary_bytes(mcbn.predict, *operands, mcbn.Categorical()),
        "fit_temperature_streaming": temporary_bytes(fit, *operands),
    }
    fitted = run.step(f"four-frames-{count}", lambda: fit(*operands).temperature)
    cells = {f"{name}, MiB": f"{size / 2**20:.0f}" for name, size in sizes.items()}
    return {"T": count, **cells, "temperature": f"{fitted:.3f}"}


def main() -> None:
    args = parser(__doc__).parse_args()
    run, data = Run("camvid", args), load(args.data / "camvid.npz")
    recipe, passes, many = (
        (Recipe(1, 4, 0.05), 2, 4) if args.quick else (Recipe(60, 8, 0.05), 32, 640)
    )
    void = int(data["ignore_label"])
    x_train, x_val, x_test = (scale(data[f"x_{part}"]) for part in ("train", "val", "test"))
    y_val, y_test, model = data["y_val"], data["y_test"], mcbn.models.EncoderDecoder(void)
    params, history = train(
        model, x_train, data["y_train"], recipe, run.work / "encoder_decoder.msgpack"
    )
    net = mcbn.from_linen(model)

    def draw(count: int) -> mcbn.Stats:
        return mcbn.sample_stats(
            jax.random.key(0), net, params, x_train, batch_size=recipe.batch_size, num_samples=count
        )

    def evaluate(method: str, tempered: bool) -> dict[str, Any]:
        stats = draw(passes) if method == "MCBN" else running_stats(params)
        likelihood = mcbn.Categorical()
        if tempered:
            likelihood = mcbn.calibration.fit_temperature_streaming(
                net, params, stats, x_val, y_val, where=y_val != void
            )
        row = {"": method, "temperature": f"{likelihood.temperature:.2f}"}
        row |= scores(mcbn.predict(net, params, stats, x_test, likelihood), y_test, void)
        return {"columns": list(row), "cells": list(row.values())}

    rows = [
        run.step(f"{method}-{tempered}", functools.partial(evaluate, method, tempered))
        for tempered in (False, True)
        for method in ("standard BN", "MCBN")
    ]
    run.table("scores", [dict(zip(row["columns"], row["cells"], strict=True)) for row in rows])

    shown = [0, len(x_test) // 2]
    prediction = mcbn.predict(net, params, draw(passes), x_test[shown], mcbn.Categorical())
    figure, panels = plt.subplots(2, 3, figsize=(10, 5), layout="constrained")
    for row, ax in enumerate(panels):
        mcbn.plot.segmentation(
            data["x_test"][shown], prediction, row=row, palette=data["palette"], ax=ax
        )
    figure.savefig(run.figures / "camvid.png", dpi=80)

    pools = [draw(count) for count in (max(many // 10, 2), many)]
    run.table("memory", [memory(run, net, params, s, x_val[:4], y_val[:4], void) for s in pools])
    run.record(
        recipe=asdict(recipe),
        passes=passes,
        seed=0,
        last_epochs_loss_and_accuracy=history[-3:].round(4).tolist(),
    )


def running_stats(variables: Any) -> mcbn.Stats:
    """Standard batch normalization, as a single draw."""
    return {
        f"{name}/norm": mcbn.LayerStats(part["norm"]["mean"][None], part["norm"]["var"][None])
        for name, part in variables["batch_stats"].items()
    }


if __name__ == "__main__":
    main()

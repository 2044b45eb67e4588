"""Loaders, DataFrames, and what is refused."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest

import mcbn_jax as mcbn
from tests.helpers import close, same
from tests.predictor import tiny
from tests.predictor.tiny import LABELS, OFFSET, SCALE, X_TRAIN, X_VAL, Y_VAL, X, fit, fitted

BATCHES = [X_TRAIN[start : start + 16] for start in range(0, 16 * 16 + 5, 16)]
BATCHES[-1] = BATCHES[-1][:5]


def frame(x, order="abc"):
    return pd.DataFrame(x, columns=list("abc"))[list(order)]


@pytest.mark.parametrize(
    "loader",
    [
        lambda: BATCHES,
        lambda: iter(BATCHES),
        lambda: ([batch] for batch in BATCHES),  # As from PyTorch's TensorDataset.
        lambda: (frame(b, "cab" if i else "abc") for i, b in enumerate(BATCHES)),
    ],
)
def test_a_loader_gives_one_draw_for_each_full_batch(loader):
    means, variances = np.mean(BATCHES[:-1], 1), np.var(BATCHES[:-1], 1)
    y = tiny.outputs({"norm": (means, variances)}, X_VAL).mean(0) + Y_VAL - tiny.truth(X_VAL)
    predictor = fit(loader(), y_val=y, num_samples=None)
    assert predictor.report.choice == "plain draws"
    close(predictor.stats["norm"], (means, variances))
    assert "ran out after 16 full batches" in predictor.report.notes[-1]


def test_an_endless_loader_is_read_up_to_the_default(monkeypatch):
    monkeypatch.setattr("mcbn_jax.predictor._screening.DEFAULT_DRAWS", 16)
    assert fit(itertools.cycle(BATCHES[:-1]), num_samples=None).stats["norm"].mean.shape == (16, 3)


def test_columns_are_lined_up_by_name():
    y = pd.DataFrame(Y_VAL * SCALE + OFFSET, columns=["price", "<rent>"])
    units = {
        "target_scale": pd.Series(SCALE, y.columns)[::-1],
        "target_offset": pd.Series(OFFSET, y.columns),
    }
    predictor = fit(frame(X_TRAIN), frame(X_VAL, "bca"), y, method="recentered draws", **units)
    expected = fitted().predict(X)
    for x in (X, frame(X, "cba"), frame(X).assign(remark="unused")):
        close(predictor.predict(x), expected)
    assert "  <rent>  rmse" in str(predictor.report)
    assert "&lt;rent&gt;" in predictor.report._repr_html_()
    with pytest.raises(ValueError, match=r"x lacks the columns \['b'\]"):
        predictor.interval(frame(X, "ac"))
    with pytest.raises(ValueError, match=r"\['a'\] stand for several"):
        predictor.predict(frame(X, "abca"))


def test_the_training_targets_give_the_order_of_the_outputs():
    y_train = pd.DataFrame(tiny.noisier_far_out(X_TRAIN), columns=["u", "v"])
    y_val = pd.DataFrame(Y_VAL, columns=["u", "v"])
    swapped = fit(y_val=y_val[["v", "u"]], y_train=y_train)
    assert swapped.report.outputs == ("u", "v")
    same(swapped.predict(X), fit(y_train=y_train.to_numpy()).predict(X))


BARE = mcbn.from_functions(tiny.batch_stats, tiny.apply)
NAN_ROW = np.where(np.arange(400)[:, None] == 9, np.nan, X_VAL)
REFUSALS = {
    "must be mcbn.Gaussian": {"likelihood": "gaussian"},
    "For several heads": {"likelihood": {"a": mcbn.Gaussian}},
    "returns \\(mean, variance\\)": {"likelihood": mcbn.Heteroscedastic},
    "net must be a Network": {"net": tiny.apply},
    "level must lie between": {"level": 90},
    "level must be a single": {"level": [0.8, 0.9]},
    "num_samples must be at least 2": {"num_samples": 1},
    "x_train has only 500 rows": {"batch_size": 501},
    "but batch_size is 8": {"x_train": BATCHES, "batch_size": 8},
    "yields no batches": {"x_train": iter([])},
    "x_train must yield \\(inputs, targets\\)": {"x_train": BATCHES, "y_val": None},
    "y_val is None, but x_val is no loader": {"y_val": None},
    "cannot be lined up with y_train": {"x_train": BATCHES, "y_train": Y_VAL},
    "Pass inputs only": {"x_train": (X_VAL, Y_VAL)},
    "cannot be lined up with y_val": {"x_val": iter(BATCHES)},
    "x_val lacks the columns": {"x_train": frame(X_TRAIN), "x_val": frame(X_VAL, "ab")},
    "rows of x_val": {"x_val": X_VAL[:, 0]},
    "Row 9 of x_val": {"x_val": NAN_ROW},
    "too few to fit anything": {"x_val": X_VAL[:7], "y_val": Y_VAL[:7]},
    "y_val has shape": {"y_val": Y_VAL[1:]},
    "y_val must be finite": {"y_val": NAN_ROW[:, :2]},
    "y_val has labels out of range": {"y_val": LABELS + 1, "likelihood": mcbn.Categorical},
    "leave output 1 no target": {"where": np.tile([True, False], (400, 1))},
    "y_train has shape": {"y_train": Y_VAL},
    "`where_train=`": {"y_train": np.full((500, 2), np.nan)},
    "where_train has shape": {"y_train": X_TRAIN[:, :2], "where_train": np.ones(3, bool)},
    "where_train masks y_train": {"where_train": np.ones(500, bool)},
    "target_scale must be positive": {"target_scale": 0},
    "target_offset must be finite": {"target_offset": np.nan},
    "the model has 2 output": {"target_scale": [1, 2, 3]},
    "Leave them out": {"y_val": LABELS, "likelihood": mcbn.Categorical, "target_offset": 1},
    "method must be None or one of": {"method": "draws"},
    "max_passes must be at least 1": {"max_passes": 0},
    "takes two draws or more": {"method": "plain draws", "max_passes": 1},
    "neighbors must be True or False": {"neighbors": 50},
    "Neighbors and conditioning learn": {"neighbors": True},
    "Pass y_train, or loaders": {"method": "conditioned draws"},
    "Conditioning is for regression": {
        "method": "conditioned draws",
        "y_val": LABELS,
        "likelihood": mcbn.Categorical,
    },
    "no running statistics to recenter": {"method": "recentered draws", "net": BARE},
    "cannot describe single rows": {"neighbors": True, "y_train": X_TRAIN[:, :2], "net": BARE},
    "cannot correct dense outputs": {
        "neighbors": True,
        "x_train": X_TRAIN.reshape(100, 5, 3),
        "y_train": np.zeros((100, 5, 2)),
        "x_val": X_VAL.reshape(80, 5, 3),
        "y_val": Y_VAL.reshape(80, 5, 2),
    },
    "mesh must be": {"mesh": "all"},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_comes_before_any_draw(message, monkeypatch):
    monkeypatch.setattr("mcbn_jax.predictor._screening.draw", None)
    with pytest.raises((ValueError, TypeError), match=message):
        fit(**REFUSALS[message])


def test_it_is_refused_under_jit():
    for traced in (lambda y: fit(y_val=y), lambda _: fit()):
        with pytest.raises(TypeError, match="outside jit"):
            jax.jit(traced)(Y_VAL)

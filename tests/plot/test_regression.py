import numpy as np
import pytest

import mcbn_jax as mcbn
from mcbn_jax import plot
from tests.helpers import close, normal

F, Y = normal(6, 30, 2), normal(30, 2, seed=1)
NOISE = mcbn.Gaussian(1.0)


def test_bands(ax):
    x, prediction = normal(30, 1, seed=2), mcbn.summarize(F, NOISE)
    assert plot.bands(x, prediction, levels=[0.9], output=1, ax=ax) is ax
    close(ax.lines[0].get_ydata(), F.mean(0)[np.argsort(x[:, 0]), 1])
    close(
        ax.collections[0].get_paths()[0].vertices[:, 1].max(),
        prediction.interval(0.9)[1][:, 1].max(),
    )
    plot.bands(x, prediction, levels=[0.999], output=1, ax=ax)
    assert [band.get_label() for band in ax.collections] == ["90% interval", "99.9% interval"]
    with pytest.raises(ValueError, match="Choose one with output="):
        plot.bands(x, prediction)
    with pytest.raises(ValueError, match="column to plot against"):
        plot.bands(Y, prediction, output=0)


def test_sorted_errors(ax):
    assert plot.sorted_errors(mcbn.summarize(F[..., :1], NOISE), Y[:, 0], window=30, ax=ax) is ax
    errors = np.abs(Y - F.mean(0))[np.argsort(F.std(0)[:, 0]), 0]
    close(ax.collections[-1].get_offsets()[:, 1], errors)
    close(ax.lines[0].get_ydata(), [errors.mean()])

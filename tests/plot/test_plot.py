import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import stats

import mcbn_jax as mcbn
from mcbn_jax import metrics, plot
from tests.helpers import close, normal, same

F, Y = normal(6, 30, 2), normal(30, 2, seed=1)
NOISE = mcbn.Gaussian(1.0)


@pytest.fixture
def ax():
    yield plt.subplots()[1]
    plt.close("all")


def test_bands(ax):
    x, prediction = normal(30, 1, seed=2), mcbn.summarize(F, NOISE)
    assert plot.bands(x, prediction, levels=[0.9], output=1, ax=ax) is ax
    close(ax.lines[0].get_ydata(), F.mean(0)[np.argsort(x[:, 0]), 1])
    close(
        ax.collections[0].get_paths()[0].vertices[:, 1].max(),
        prediction.interval(0.9)[1][:, 1].max(),
    )
    with pytest.raises(ValueError, match="Choose one with output="):
        plot.bands(x, prediction)
    with pytest.raises(ValueError, match="column to plot against"):
        plot.bands(Y, prediction, output=0)


def test_sorted_errors(ax):
    assert plot.sorted_errors(mcbn.summarize(F[..., :1], NOISE), Y[:, 0], window=30, ax=ax) is ax
    errors = np.abs(Y - F.mean(0))[np.argsort(F.std(0)[:, 0]), 0]
    close(ax.collections[-1].get_offsets()[:, 1], errors)
    close(ax.lines[0].get_ydata(), [errors.mean()])


def test_reliability_of_both_tasks(ax):
    plot.reliability(mcbn.summarize([[0.0, 0.0]], NOISE), [0.0, 9.0], num_bins=3, ax=ax)
    close(ax.lines[0].get_xydata(), [[0.25, 0.5], [0.5, 0.5], [0.75, 0.5]])
    new = plot.reliability(mcbn.summarize([[np.log(9)] * 2], mcbn.Bernoulli()), [0, 1], label="a")
    close(new.lines[0].get_xydata(), [[0.9, 0.5]])
    assert new is not ax and new.get_legend()


def test_curves(ax):
    plot.risk_coverage([0.2, 0.1], [1, 0], ax=ax)
    close(ax.lines[0].get_xydata(), [[0.5, 0], [1, 0.5]])
    plot.score_against_draws(F, Y, NOISE, score=metrics.rmse, ax=ax)
    close(
        ax.lines[1].get_xydata(),
        [[t, np.sqrt(np.mean((F[:t].mean(0) - Y) ** 2))] for t in (1, 2, 4, 6)],
    )


def test_statistics(ax):
    law = mcbn.prior.batch_law(Y, batch_size=10)
    plot.statistics(mcbn.LayerStats(F[0], F[0] ** 2), law, unit=1, statistic="std", ax=ax)
    x, density = ax.lines[0].get_data()
    close(density, stats.norm.pdf(x, Y[:, 1].std(), np.sqrt(law.std_variance[1])))


def test_segmentation(ax):
    prediction, palette = mcbn.summarize(normal(4, 2, 5, 6, 3), mcbn.Categorical()), np.eye(3)
    panels = plot.segmentation(normal(2, 5, 6, 3), prediction, row=1, palette=palette)
    same(panels[1].images[0].get_array(), palette[np.asarray(prediction.labels[1])])
    close(panels[2].images[0].get_array(), prediction.mutual_information[1])
    assert plot.segmentation(normal(2, 5, 6, 1), prediction, ax=panels) is panels
    with pytest.raises(ValueError, match="three axes"):
        plot.segmentation(normal(2, 5, 6, 3), prediction, ax=ax)

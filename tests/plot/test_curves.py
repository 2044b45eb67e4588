import numpy as np

import mcbn_jax as mcbn
from mcbn_jax import metrics, plot
from tests.helpers import close, normal

F, Y = normal(6, 30, 2), normal(30, 2, seed=1)
NOISE = mcbn.Gaussian(1.0)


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

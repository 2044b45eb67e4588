import numpy as np
from scipy import stats

import mcbn_jax as mcbn
from mcbn_jax import plot
from tests.helpers import close, normal

F, Y = normal(6, 30, 2), normal(30, 2, seed=1)


def test_statistics(ax):
    law = mcbn.prior.batch_law(Y, batch_size=10)
    plot.statistics(mcbn.LayerStats(F[0], F[0] ** 2), law, unit=1, statistic="std", ax=ax)
    x, density = ax.lines[0].get_data()
    close(density, stats.norm.pdf(x, Y[:, 1].std(), np.sqrt(law.std_variance[1])))

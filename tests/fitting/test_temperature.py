import jax.numpy as jnp
import numpy as np
import pytest

from mcbn_jax._fitting.temperature import search
from tests.helpers import close


@pytest.mark.parametrize("best", [0.05, 1.0, 3.7])
def test_two_sweeps_find_the_minimum_between_grid_points(best):
    sweeps = []

    def losses_at(temperatures):
        sweeps.append(temperatures)
        return best / temperatures + jnp.log(temperatures / best)

    fit = search(losses_at)
    close((fit.temperature / best, fit.loss), (1.0, 1.0))
    assert len(sweeps) == 2 and not np.any(list(fit.bounds.values()))

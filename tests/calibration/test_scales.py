import numpy as np
import pytest

import mcbn_jax as mcbn
from tests.calibration.oracles import OBJECTIVES, F, Y, best, oracle
from tests.helpers import close, normal

pytestmark = pytest.mark.filterwarnings("error:The fit reached")


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_heteroscedastic_scales(objective):
    variance = np.exp(normal(20, 300, seed=4) / 4 + normal(300, seed=5) / 2)
    (noise, scale), _ = best(lambda n, s: oracle(n * variance, s, objective))
    fit = mcbn.calibration.fit_scales((F, variance), Y, objective=objective)
    assert isinstance(fit, mcbn.Heteroscedastic)
    close((fit.noise_scale, fit.variance_scale), (noise, scale), 1e-3)

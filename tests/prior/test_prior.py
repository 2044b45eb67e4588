import numpy as np
import pytest

from mcbn_jax import prior
from tests.helpers import close

PRIOR = prior.Prior(2.0, 0.5)


def test_l2_and_back():
    implied = prior.from_l2(1e-3, num_data=500, tau=4.0)
    close(implied, (np.inf, 0.25))
    close(prior.to_l2(implied, num_data=500, tau=4.0), 1e-3, 1e-8)
    close(prior.implied_tau(implied, 1e-3, num_data=500), 4.0)
    assert prior.to_l2(prior.from_l2(0, num_data=5, tau=1), num_data=5, tau=1) == 0
    with pytest.raises(ValueError, match="no weight decay equals it"):
        prior.to_l2(PRIOR, num_data=500, tau=4.0)
    with pytest.raises(ValueError, match="tau must be a scalar"):
        prior.from_l2(1e-3, num_data=500, tau=[1.0, 2.0])
    with pytest.raises(ValueError, match="std_variance must be positive"):
        prior.Prior(1.0, 0.0)

import numpy as np
import pytest

import mcbn_jax as mcbn


@pytest.mark.optimized
def test_a_large_mean_costs_no_digits():
    """In float32, E[f²] - E[f]² loses this variance to cancellation."""
    assert mcbn.summarize(np.float32([9999, 10001]), mcbn.Gaussian(1.0)).epistemic_var == 1

import numpy as np
import pytest

import mcbn_jax as mcbn
from tests.helpers import problem

NOISE = mcbn.Gaussian([1.0, 2.0, np.inf], 0.5)


@pytest.fixture
def saved(tmp_path):
    mcbn.save(tmp_path / "draws", problem().stats, NOISE, params=problem().params)
    return tmp_path / "draws"

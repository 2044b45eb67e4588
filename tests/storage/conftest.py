import json

import numpy as np
import pytest

import mcbn_jax as mcbn
from tests.helpers import problem

NOISE = mcbn.Gaussian([1.0, 2.0, np.inf], 0.5)


@pytest.fixture
def saved(tmp_path):
    mcbn.save(tmp_path / "draws", problem().stats, NOISE, params=problem().params)
    return tmp_path / "draws"


def header_of(path):
    with np.load(path) as file:
        return json.loads(file["header"].item())


def rewrite(path, header=(), *, to=None, **changes):
    """Changes entries of the header and arrays. None removes an array."""
    with np.load(path, allow_pickle=False) as file:
        arrays = dict(file) | {"header": json.dumps(header_of(path) | dict(header))}
    with open(to or path, "wb") as file:
        np.savez(file, **{k: v for k, v in (arrays | changes).items() if v is not None})

import jax
import pandas as pd
import pytest

import mcbn_jax as mcbn
from tests.helpers import KEY, normal, problem

NOISE = mcbn.Gaussian(1.0)


@pytest.mark.parametrize(
    ("changes", "match"),
    [
        ({"batch_size": 1}, "batch_size must be at least 2"),
        ({"batch_size": 61}, "batch_size is 61, but data has only 60 rows"),
        ({"batch_size": 8.0}, "batch_size must be an integer"),
        ({"num_samples": 0}, "num_samples must be at least 1"),
        ({"key": 0}, r"jax.random.key\(seed\)"),
        ({"key": jax.random.split(KEY)}, "single JAX random key"),
        ({"net": mcbn.models.MLP()}, "net must be a Network.*from_linen"),
        ({"data": (normal(60, 4), normal(59))}, "arrays in data have unequal lengths"),
        ({"data": normal(60, 5)}, r"cannot take data of shape \(60, 5\)"),
        ({"data": [[1.0, 2.0], [1.0]]}, "data must be a rectangular array"),
        ({"data": pd.DataFrame({"a": ["u", "v"]})}, "data must be .* numbers"),
        ({"x": normal(4)}, r"x needs a leading row axis.*x\[None\]"),
        ({"x": 1.0}, "x needs a leading row axis"),
        ({"likelihood": mcbn.Gaussian}, "likelihood must be an instance"),
        ({"likelihood": mcbn.Gaussian([1.0, 2.0])}, "tau has 2 values, but the model has 3"),
        ({"likelihood": mcbn.Heteroscedastic()}, r"returns \(mean, variance\)"),
        ({"likelihood": mcbn.Categorical(), "full_cov": True}, "full_cov is for regression"),
        ({"memory_budget": 0}, "memory_budget must be at least 1"),
        ({"mesh": jax.devices()}, "mesh must be a jax.sharding.Mesh"),
    ],
)
def test_refusals_name_the_argument(changes, match):
    net, params, _, x, data = problem()
    arguments = {"key": KEY, "net": net, "params": params, "data": data, "x": x}
    arguments |= {"likelihood": NOISE, "batch_size": 8, "num_samples": 11}
    with pytest.raises((ValueError, TypeError), match=match):
        mcbn.sample_and_predict(**arguments | changes)

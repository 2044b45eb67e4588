import functools

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mcbn_jax as mcbn
from mcbn_jax._engine.tiling import Cost, budget_for, choose_tile
from tests.helpers import MIB, abstract, close, problem, temporary_bytes

NOISE = mcbn.Gaussian([1.0, 2.0, 4.0], [0.5, 1.0, 3.0])


@given(st.integers(1, 12), st.integers(1, 8), st.integers(0, 3))
def test_tiling_changes_no_result(draws, rows, kind):
    likelihood = [NOISE, mcbn.Heteroscedastic(2.0, 0.5), mcbn.Categorical(2.0), mcbn.Bernoulli()][
        kind
    ]
    args = problem(heteroscedastic=kind == 1).args
    expected = mcbn.summarize(mcbn.sample_outputs(*args), likelihood)
    close(mcbn.predict(*args, likelihood, tile=(draws, rows)), expected)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="other platforms have a larger budget")
@pytest.mark.parametrize(("draws", "rows", "budget"), [(5000, 81920, None), (500, 8192, MIB)])
@pytest.mark.optimized
def test_temporary_memory_keeps_to_the_budget(draws, rows, budget):
    predict = functools.partial(mcbn.predict, memory_budget=budget)
    args = abstract(mcbn.models.MLP(), (13,), draws, rows)
    assert temporary_bytes(predict, *args, mcbn.Gaussian(1.0)) <= (budget or 64 * MIB)


@given(st.integers(1, 10**5), st.integers(1, 10**7), st.integers(1, 10**7), st.data())
def test_a_tile_fits_its_budget(num_draws, num_rows, per_pair, data):
    platform = data.draw(st.sampled_from(["cpu", "gpu", "tpu"]))
    per_row = data.draw(st.sampled_from([50, 3000, 10**7]))
    cost = Cost(per_pair, per_row, prepared=per_row)
    draws, rows = choose_tile(num_draws, num_rows, cost, platform, 8 * MIB)
    assert 1 <= draws <= num_draws and 1 <= rows <= num_rows
    assert draws * rows == 1 or rows * (draws * per_pair + per_row) <= 8 * MIB


def test_a_large_model_gets_larger_tiles_within_any_budget_that_the_user_sets():
    small = Cost(per_pair=6 * MIB, per_row=0)
    large = small._replace(weights=48 * MIB)

    def draws(cost, budget=None):
        return choose_tile(32, 1, cost, "cpu", budget_for(budget, "cpu", cost.weights)).draws

    assert draws(small) == draws(large, 20 * MIB) < draws(large)

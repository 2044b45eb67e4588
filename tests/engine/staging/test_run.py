import jax
import numpy as np
import pytest

from mcbn_jax._engine.staging import flatten, partition, staged, undivided
from tests.engine.staging.programs import STATS, WEIGHTS, X, function
from tests.helpers import close


def through_stages(function, divide, stats, x):
    program = flatten(function, STATS, X)
    stages = staged(program, divide(program))
    return stages.combine(stages.prepare_draw(stats), stages.prepare_rows(x))


@pytest.mark.parametrize("divide", [partition, undivided])
def test_the_stages_compute_the_function_for_other_values(divide):
    found = jax.jit(through_stages, static_argnums=(0, 1))(function, divide, 2 * STATS, X + 1)
    close(found, {"y": np.tanh(X + 1 + np.exp(WEIGHTS)) * np.sin(2 * STATS)})


def test_outputs_that_are_inputs_or_constants_pass_through():
    found = through_stages(lambda stats, x: (stats, x, 7.0), partition, 2 * STATS, X + 1)
    close(found, (2 * STATS, X + 1, 7.0))

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcbn_jax as mcbn
from tests.helpers import KEY, close, problem
from tests.sampling.rows import drawn
from tests.tracing import jaxpr_of, loop_lengths, untraced


@pytest.mark.optimized
def test_the_compiled_sampler_never_touches_every_row():
    huge = jax.ShapeDtypeStruct((10**8, 1), jnp.float32)
    compiled = jax.jit(lambda data: drawn(data, 32, 10)).lower(huge).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20


@pytest.mark.parametrize(
    ("platform", "budget", "loops"),
    [("cpu", None, [11]), ("gpu", None, []), ("gpu", 7001, [2])],
    ids=["a CPU takes one at a time", "a GPU takes all", "a GPU keeps to its budget"],
)
def test_batches_taken_together_give_the_same_draws(platform, budget, loops, pretend_platform):
    net, params, stats, _, data = problem()
    pretend_platform(platform)
    sample = functools.partial(
        mcbn.sample_stats, KEY, untraced(net), batch_size=8, num_samples=11, memory_budget=budget
    )
    assert loop_lengths(jaxpr_of(sample, params, data)) == loops
    close(sample(params, jnp.asarray(data)), stats, 1e-5)


def test_broken_weights_are_reported():
    net, params, _, _, data = problem()
    params = jax.tree.map(lambda leaf: leaf * np.nan, params)
    with pytest.raises(ValueError, match="'norm_0' are not finite"):
        mcbn.sample_stats(KEY, net, params, data, batch_size=8, num_samples=11)

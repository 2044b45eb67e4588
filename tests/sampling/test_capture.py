import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcbn_jax as mcbn
from tests.helpers import KEY, close, problem
from tests.sampling.rows import drawn


def test_the_compiled_sampler_never_touches_every_row():
    huge = jax.ShapeDtypeStruct((10**8, 1), jnp.float32)
    compiled = jax.jit(lambda data: drawn(data, 32, 10)).lower(huge).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20


def test_the_accelerator_path_draws_the_same(monkeypatch):
    net, params, stats, _, data = problem()
    monkeypatch.setattr("mcbn_jax._engine.devices.platform_of", lambda mesh: "gpu")
    options = {"batch_size": 8, "num_samples": 11, "memory_budget": 7001}
    close(mcbn.sample_stats(KEY, net, params, jnp.asarray(data), **options), stats, 1e-5)


def test_broken_weights_are_reported():
    net, params, _, _, data = problem()
    params = jax.tree.map(lambda leaf: leaf * np.nan, params)
    with pytest.raises(ValueError, match="'norm_0' are not finite"):
        mcbn.sample_stats(KEY, net, params, data, batch_size=8, num_samples=11)

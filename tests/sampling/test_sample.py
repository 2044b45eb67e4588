import functools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcbn_jax as mcbn
from mcbn_jax.sampling._subsets import subsets
from tests.helpers import KEY, close, draw, numpy_mlp, problem, same, same_on_a_cpu
from tests.sampling.rows import drawn, numbered


def test_statistics_are_those_of_the_drawn_rows():
    _, params, stats, _, data = problem()
    for t, rows in enumerate(drawn(numbered(60), 8, 11)):
        close(draw(stats, t), numpy_mlp(params, data[rows])[1])


@pytest.mark.optimized
def test_a_draw_depends_only_on_the_key_and_its_index():
    net, params, stats, _, data = problem()
    sample = functools.partial(mcbn.sample_stats, batch_size=8, num_samples=11)
    same_on_a_cpu(sample(KEY, net, params, data, num_samples=4), draw(stats, slice(4)))
    same_on_a_cpu(sample(KEY, net, params, data, memory_budget=800), stats)
    same(sample(jax.random.PRNGKey(0), net, params, data, num_samples=np.int64(11)), stats)
    close(sample(KEY, net, params, jnp.asarray(data)), stats, 1e-6)
    close(jax.jit(sample)(KEY, net, params, data), stats, 1e-6)
    by_key = jax.vmap(sample, (0, None, None, None))(
        jnp.stack([KEY, jax.random.key(1)]), net, params, data
    )
    close(draw(by_key, 0), stats, 1e-6)
    assert not np.allclose(by_key["norm_0"].mean[1], stats["norm_0"].mean)


def test_a_large_memory_map_is_gathered_on_the_host(tmp_path):
    data = np.memmap(tmp_path / "rows", np.float64, "w+", shape=(50_000_000, 2))
    rows = np.asarray(subsets(KEY, len(data), 4, 3))
    data[rows, 0] = rows % 1000
    drawn(data, 4, 3)
    tracemalloc.start()
    same(drawn(data, 4, 3), rows % 1000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20
    with pytest.raises(ValueError, match=r"data is a memory map.*outside jit"):
        jax.jit(lambda key: drawn(data[1:], 4, 3, key))(KEY)


def test_only_the_rows_drawn_are_checked():
    data, rows = numbered(100), np.asarray(drawn(numbered(100), 4, 2))
    data[np.setdiff1d(np.arange(100), rows)] = np.nan
    same(drawn(data, 4, 2), rows)
    data[rows[1, 2]] = np.inf
    for form in (data, jnp.asarray(data)):
        with pytest.raises(ValueError, match=f"Row {rows[1, 2]} of data is not finite"):
            drawn(form, 4, 2)


def test_algorithm_1_is_the_two_steps():
    net, params, stats, x, data = problem()
    noise = mcbn.Gaussian(2.0)
    same(
        mcbn.sample_and_predict(KEY, net, params, data, x, noise, batch_size=8, num_samples=11),
        mcbn.predict(net, params, stats, x, noise),
    )

import collections
import functools
import itertools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats as scipy_stats

import mcbn_jax as mcbn
from mcbn_jax.sampling._subsets import subsets
from tests.helpers import KEY, close, draw, numpy_mlp, problem, same

# A network whose "statistics" are the rows of the batch.
ROWS = mcbn.from_functions(
    lambda _, batch: {"rows": mcbn.LayerStats(batch.sum(1), batch.sum(1))}, lambda _, stats, x: x
)


def drawn(data, batch_size, num_samples, key=KEY, **options):
    stats = mcbn.sample_stats(
        key, ROWS, None, data, batch_size=batch_size, num_samples=num_samples, **options
    )
    return stats["rows"].mean.astype(int)


def numbered(n):
    return np.arange(n, dtype=np.float32)[:, None]


def test_statistics_are_those_of_the_drawn_rows():
    _, params, stats, _, data = problem()
    for t, rows in enumerate(drawn(numbered(60), 8, 11)):
        close(draw(stats, t), numpy_mlp(params, data[rows])[1])


@pytest.mark.parametrize(("n", "m"), [(6, 2), (7, 4), (9, 8)])
def test_every_subset_is_equally_likely(n, m):
    counts = collections.Counter(map(tuple, np.asarray(subsets(KEY, n, m, 20_000))))
    assert set(counts) == set(itertools.combinations(range(n), m))
    assert scipy_stats.chisquare(list(counts.values())).pvalue > 1e-3


def test_long_chains_of_collisions_leave_no_duplicate():
    rows = np.asarray(subsets(KEY, 1030, 1024, 50))
    assert (np.diff(rows) > 0).all() and rows.min() >= 0 and rows.max() < 1030


def test_low_rows_of_a_huge_set_are_not_favoured():
    n = 1_700_000_000  # A plain remainder would put 62% in the lower 53%.
    assert scipy_stats.kstest(np.ravel(subsets(KEY, n, 100, 200)) / n, "uniform").pvalue > 1e-3


def test_a_draw_depends_only_on_the_key_and_its_index():
    net, params, stats, _, data = problem()
    sample = functools.partial(mcbn.sample_stats, batch_size=8, num_samples=11)
    same(sample(KEY, net, params, data, num_samples=4), draw(stats, slice(4)))
    same(sample(KEY, net, params, data, memory_budget=800), stats)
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


def test_the_compiled_sampler_never_touches_every_row():
    huge = jax.ShapeDtypeStruct((10**8, 1), jnp.float32)
    compiled = jax.jit(lambda data: drawn(data, 32, 10)).lower(huge).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20


def test_the_accelerator_path_draws_the_same(monkeypatch):
    net, params, stats, _, data = problem()
    monkeypatch.setattr("mcbn_jax._engine.devices.platform_of", lambda mesh: "gpu")
    options = {"batch_size": 8, "num_samples": 11, "memory_budget": 7001}
    close(mcbn.sample_stats(KEY, net, params, jnp.asarray(data), **options), stats, 1e-5)


def test_only_the_rows_drawn_are_checked():
    data, rows = numbered(100), np.asarray(drawn(numbered(100), 4, 2))
    data[np.setdiff1d(np.arange(100), rows)] = np.nan
    same(drawn(data, 4, 2), rows)
    data[rows[1, 2]] = np.inf
    for form in (data, jnp.asarray(data)):
        with pytest.raises(ValueError, match=f"Row {rows[1, 2]} of data is not finite"):
            drawn(form, 4, 2)


def test_broken_weights_are_reported():
    net, params, _, _, data = problem()
    params = jax.tree.map(lambda leaf: leaf * np.nan, params)
    with pytest.raises(ValueError, match="'norm_0' are not finite"):
        mcbn.sample_stats(KEY, net, params, data, batch_size=8, num_samples=11)


def test_collect_skips_a_shorter_last_batch():
    net, params, _, _, data = problem()
    stats = mcbn.collect_stats(net, params, (data[i : i + 25] for i in range(0, 60, 25)))
    assert len(stats["norm_0"].mean) == 2
    close(draw(stats, 1), numpy_mlp(params, data[25:50])[1])
    close(jax.jit(mcbn.collect_stats)(net, params, data[:50].reshape(2, 25, 4)), stats)


def test_collect_takes_no_more_than_asked_from_a_loader_that_reuses_its_buffer():
    def loader(buffer):
        for i in itertools.count():
            buffer[:] = i
            yield buffer

    batches = loader(np.zeros((2, 1), np.float32))
    stats = mcbn.collect_stats(ROWS, None, batches, num_samples=3)
    same(stats["rows"].mean[:, 0], [0, 1, 2])
    assert next(batches)[0] == 3


@pytest.mark.parametrize(
    ("sizes", "options", "match"),
    [
        ([4, 3, 4], {}, "Batch 1 of batches.*first had 4"),
        ([4, 5], {}, "Batch 1 of batches"),
        ([4, 3, 3], {}, "Batch 1 of batches"),
        ([], {}, "batches is empty"),
        ([1, 1], {}, "at least 2"),
        ([4, 4, 3], {"num_samples": 3}, "only 2 full batches"),
    ],
)
def test_collect_refuses(sizes, options, match):
    with pytest.raises(ValueError, match=match):
        mcbn.collect_stats(ROWS, None, map(numbered, sizes), **options)


def test_collect_names_a_bad_row_and_stray_targets():
    with pytest.raises(ValueError, match="Row 1 of batch 1"):
        mcbn.collect_stats(ROWS, None, [[[0.0], [1.0]], [[0.0], [np.nan]]])
    net, params, _, _, data = problem()
    with pytest.raises(ValueError, match="batches holds inputs only, no targets"):
        mcbn.collect_stats(net, params, [(data, data[:, 0])])


def test_algorithm_1_is_the_two_steps():
    net, params, stats, x, data = problem()
    noise = mcbn.Gaussian(2.0)
    same(
        mcbn.sample_and_predict(KEY, net, params, data, x, noise, batch_size=8, num_samples=11),
        mcbn.predict(net, params, stats, x, noise),
    )

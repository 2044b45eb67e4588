import itertools

import jax
import numpy as np
import pytest

import mcbn_jax as mcbn
from tests.helpers import close, draw, numpy_mlp, problem, same
from tests.sampling.rows import ROWS, numbered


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

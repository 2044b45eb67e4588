import math

import numpy as np
import pytest

from mcbn_jax._engine.pieces import PieceSizes

STREAMS = {
    "small first": [1, 512, 512],
    "large first": [512] + [1] * 50,
    "rising": list(range(1, 2000)),
    "falling": list(range(2000, 0, -1)),
    "halving": [size for size in (4096, 1500, 300, 20, 1) for _ in range(10_000 // size)],
    "random": (2 ** np.random.default_rng(0).uniform(0, 12, 3000)).astype(int).tolist(),
}


@pytest.mark.parametrize("batches", STREAMS.values(), ids=STREAMS)
def test_work_follows_the_rows_and_sizes_are_few(batches):
    sizes = np.array(list(map(PieceSizes().next, batches)))
    calls = np.ceil(batches / sizes)
    assert calls.max() <= 4
    assert (np.cumsum(calls * sizes) <= 2 * np.cumsum(batches)).all()
    assert len(set(sizes)) <= 1 + math.log2(max(batches))


@pytest.mark.parametrize("last", [1, 200, 511])
def test_a_shorter_last_batch_needs_no_new_size(last):
    assert list(map(PieceSizes().next, [512, last])) == [512, 512]

"""`loaders.sample` cuts a stream only where it has come round."""

import itertools

import numpy as np
import pytest

from mcbn_jax._data.loaders import sample
from tests.helpers import normal, same

MANY = 2**20
ROWS = normal(1200, 3)


def batches(*epochs):
    return (rows[i : i + 70] for rows in epochs for i in range(0, len(rows), 70))


@pytest.mark.parametrize("zeros", [slice(0), slice(0, None, 5), slice(240), slice(-240, None)])
def test_epochs_give_the_first_one_with_its_own_repeats(zeros):
    x = ROWS.copy()
    x[zeros] = 0
    rng = np.random.default_rng(0)
    for loader in (
        batches(x, x, x),
        batches(np.tile(x, (3, 1))),
        batches(x, rng.permutation(x), rng.permutation(x)),
    ):
        same(sample(loader, "x", MANY), x)
    endless = sample(itertools.cycle(batches(x)), "x", MANY)  # A run of zeros blurs the border.
    same(endless[endless.any(1)], x[x.any(1)])
    assert abs(len(endless) - len(x)) <= 40


@pytest.mark.parametrize(
    "start",
    [
        [ROWS[:1000], ROWS[:32]],
        [ROWS, ROWS, ROWS],
        [ROWS, np.zeros((9000, 3), np.float32)],
        [np.zeros((9000, 3), np.float32)],
        [np.repeat(ROWS, 8, axis=0)],
    ],
    ids=["a batch", "three epochs", "a long gap", "a late start", "each row in a run"],
)
def test_repeats_do_not_cut_a_loader_that_goes_on_to_new_rows(start):
    x = np.concatenate([*start, normal(9000, 3, seed=1)])
    same(sample(batches(x), "x", MANY), x)


def test_an_endless_loader_that_drops_its_last_batch_is_soon_left_with_every_row():
    rng = np.random.default_rng(0)
    epochs = (batches(rng.permutation(ROWS)[:1190]) for _ in itertools.count())
    found = sample(itertools.chain.from_iterable(epochs), "x", MANY)
    assert len(found) < 20_000
    same(np.unique(found, axis=0), np.unique(ROWS, axis=0))


@pytest.mark.parametrize("values", [2, 10])
def test_a_loader_is_read_only_so_far_and_discrete_rows_may_repeat(values):
    rng = np.random.default_rng(0)
    endless = (rng.integers(0, values, (100, 2)) for _ in itertools.count())
    assert sample(endless, "x", 1000, 100).shape == (1000, 2)

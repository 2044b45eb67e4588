import collections
import itertools

import numpy as np
import pytest
from scipy import stats as scipy_stats

from mcbn_jax.sampling._subsets import subsets
from tests.helpers import KEY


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

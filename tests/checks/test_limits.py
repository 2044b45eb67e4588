"""An oversized request is refused. It does not abort the process, or run without end."""

import itertools
import json
import sys

import numpy as np
import pytest

import mcbn_jax as mcbn
from mcbn_jax.sampling._subsets import subsets
from tests.helpers import KEY, MIB, problem, python, same, temporary_bytes
from tests.sampling.rows import ROWS, numbered

REFUSALS = {
    "sample_stats": "1,000,000,000 draws of 8 rows would take",
    "sample_and_predict": "1,000,000,000 draws of 8 rows would take",
    "gradient_agreement": "1,000,000,000 draws of 8 rows would take",
    "choose_batch_size": "1,000,000,000 draws of 8 rows would take",
    "batch_sizes": "batch_sizes has over 1,000 candidates",
    "batch_size": "One batch of 100,000,000 rows would take",
    "batch_size past int64": "but data has only 60 rows",
    "collect_stats": "1,000,000,000 draws from batches would take",
    "long loader": "999,999,999 draws from batches would take",
    "cycle": "may never end",
    "endless loader": "max_result_bytes is 50,000",
    "sample_outputs": "11 draws of 1,000,000,000 rows would take",
    "full_cov": "full_cov for 1,000,000,000 rows",
    "tile": "A tile of 100,000 draws and 100,000 rows would take",
    "thin": "Thinning a pool of 1,000,000 draws would take",
    "num_bins": "num_bins must be at most 100,000",
    "taus": "values in taus must be at most 100,000",
    "num_epochs": "num_epochs must be at most 715,827,882",
}


@pytest.fixture(scope="module")
def outcomes():
    return json.loads(python("-m", "tests.programs.oversized", JAX_PLATFORMS="cpu"))


@pytest.mark.subprocess
@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
@pytest.mark.parametrize("request_", REFUSALS)
def test_oversized_requests_are_refused_under_a_memory_cap(request_, outcomes):
    assert REFUSALS[request_] in outcomes[request_]


def test_a_loader_without_a_length_is_taken_for_endless_at_the_limit(monkeypatch):
    monkeypatch.setattr("mcbn_jax.sampling._collect.MAX_UNCOUNTED_BATCHES", 300)

    def endless():
        return (numbered(2) + i for i in itertools.count())

    with pytest.raises(ValueError, match="over 300 batches, and may never end"):
        mcbn.collect_stats(ROWS, None, endless())
    counted = mcbn.collect_stats(ROWS, None, endless(), num_samples=600)
    same(counted["rows"].mean[:, 0], np.arange(600))
    same(mcbn.collect_stats(ROWS, None, list(itertools.islice(endless(), 600))), counted)


@pytest.mark.optimized
def test_choosing_the_rows_of_many_draws_takes_little_memory_and_changes_no_draw():
    assert temporary_bytes(lambda key: subsets(key, 1000, 32, 5 * 10**6), KEY) < 128 * MIB
    same(subsets(KEY, 10**6, 2**17, 9)[:8], subsets(KEY, 10**6, 2**17, 8))


def test_a_raised_limit_reaches_the_draws_and_a_lowered_one_does_not(monkeypatch):
    net, params, _, x, data = problem()

    def predict(limit):
        arguments = KEY, net, params, data, x, mcbn.Gaussian(1.0)
        return mcbn.sample_and_predict(
            *arguments, batch_size=8, num_samples=11, max_result_bytes=limit
        )

    expected = predict(1)
    monkeypatch.setattr("mcbn_jax._checks.limits.MAX_RESULT_BYTES", 1000)
    with pytest.raises(ValueError, match="11 draws of 8 rows"):
        predict(1000)
    same(predict(2000), expected)

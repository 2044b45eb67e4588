import jax
import numpy as np
import pytest

import mcbn_jax as mcbn
from tests.helpers import KEY, close, normal, problem

NOISE = mcbn.Gaussian([1.0, 2.0, 4.0], [0.5, 1.0, 3.0])


def test_a_result_that_cannot_fit_is_refused_at_once():
    net, params, stats, _, _ = problem()
    x = np.broadcast_to(np.zeros(4, np.float32), (10**8, 4))
    with pytest.raises(ValueError, match=r"12\.3 GiB.*predict_batches"):
        mcbn.sample_outputs(net, params, stats, x)
    with pytest.raises(ValueError, match=r"full_cov.*3\.35 GiB.*predict_batches"):
        mcbn.predict(net, params, stats, x, NOISE, full_cov=True)
    with pytest.raises(ValueError, match="max_result_bytes is 923"):
        mcbn.sample_outputs(*problem().args, max_result_bytes=923)
    with pytest.raises(ValueError, match="full_cov for 9 rows"):
        mcbn.summarize(np.zeros((2, 9, 50_000)), mcbn.Gaussian(1.0), full_cov=True)
    assert mcbn.sample_outputs(*problem().args, max_result_bytes=924).nbytes == 924


def test_64_bit_mode():
    net, params, _, x, data = problem()
    with jax.enable_x64():
        stats = mcbn.sample_stats(
            KEY, net, params, data.astype(float), batch_size=8, num_samples=11
        )
        x = x.astype(float)
        samples = mcbn.sample_outputs(net, params, stats, x, tile=(4, 3))
        close(samples, problem()._replace(stats=stats).oracle(), 1e-12)
        noise = mcbn.tau.fit(samples, 9 * normal(7, 3), fit_scale=False)
        assert mcbn.predict(net, params, stats, x, noise, tile=(4, 3)).std.dtype == np.float64
        assert len(mcbn.thin(net, params, stats, x, num_samples=2)["norm_0"].var) == 2

"""A `Conditioned` knows its draws on a platform whose functions are off, as a TPU's are."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcbn_jax as mcbn
from mcbn_jax._checks import checksums
from tests.calibration.test_condition import STATS, fitted, predict
from tests.helpers import close, draw, normal


def forget_programs():
    checksums.checksums.clear_cache()
    checksums._match.clear_cache()


@contextlib.contextmanager
def on_a_tpu():
    def inexact(function):
        return lambda x: function(x) * (1 + 5e-4 * jnp.sin(1e3 * x))

    with pytest.MonkeyPatch.context() as patch:
        for name in ("log", "log1p", "log2", "exp", "exp2", "arcsinh", "sqrt"):
            patch.setattr(jnp, name, inexact(getattr(jnp, name)))
        forget_programs()
        try:
            yield
        finally:
            forget_programs()


def by_the_platform(stats):
    return checksums._mixed(stats, jnp.sqrt, jnp.log, jnp.arcsinh)


def test_the_checksums_are_those_of_exact_functions_at_every_scale():
    mean = normal(200, 1) * 10 ** np.linspace(-30, 30, 200, dtype=np.float32)[:, None]
    var = np.float32(10 ** np.random.default_rng(0).uniform(-10, 30, (200, 1)))
    mean[0], var[1] = 0, 0
    exact = np.hstack([np.arcsinh(mean / np.sqrt(np.float64(var) + 1e-5)), np.log(var + 1e-5)])
    with on_a_tpu():
        found = checksums.checksums({"a": mcbn.LayerStats(mean, var)})
    np.testing.assert_allclose(found, exact, rtol=3e-7, atol=1e-6)


def test_a_file_from_a_cpu_opens_on_a_tpu_which_refuses_other_draws(tmp_path):
    expected = predict(fitted())
    mcbn.save(tmp_path / "file", STATS, fitted())
    reordered = draw(STATS, slice(None, None, -1))
    recentered = mcbn.recenter(STATS, draw(STATS, slice(1, None)))
    with on_a_tpu():
        assert np.abs(by_the_platform(STATS) - fitted().draw_checksums).max() > 1e-4
        stats, fit = mcbn.load(tmp_path / "file")
        traced = jax.jit(lambda stats: predict(fit, stats=stats))
        close(predict(fit, stats=stats), expected, 2e-3)
        close(traced(stats), expected, 2e-3)
        for other in (reordered, recentered):
            with pytest.raises(ValueError, match="not the draws"):
                predict(fit, stats=other)
            assert np.isnan(traced(other).mean).all()


def test_checksums_that_a_tpu_made_with_its_own_functions_still_hold_there():
    fit, expected = fitted(), predict(fitted())
    with on_a_tpu():
        fit = dataclasses.replace(fit, draw_checksums=by_the_platform(STATS))
        close(predict(fit), expected, 2e-3)

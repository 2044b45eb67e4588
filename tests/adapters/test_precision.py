"""`check` measures an accelerator's rounded products, which these tests simulate on any device."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcbn_jax as mcbn
from tests.helpers import KEY, normal, randomized

pytestmark = [
    pytest.mark.usefixtures("rank_promotion"),
    pytest.mark.filterwarnings("error:Matrix products"),
]
TF32, BFLOAT16 = 10, 7  # Bits of the mantissa.
DATA = normal(400, 6)


def rounded_product(bits, left, right, dimensions, precision=None):
    """As on an accelerator: short inputs and a float32 sum, unless the highest is asked for."""
    if (precision or jax.config.jax_default_matmul_precision) != "highest":
        left, right = (jax.lax.reduce_precision(side, 8, bits) for side in (left, right))
    return jax.lax.dot_general(left, right, dimensions, precision="highest")


class Rounding(nn.Module):
    bits: int

    @nn.compact
    def __call__(self, x, train=False):
        dense = functools.partial(
            nn.Dense, dot_general=functools.partial(rounded_product, self.bits)
        )
        hidden = nn.BatchNorm(not train, use_fast_variance=False)(dense(16)(x))
        return dense(2)(nn.relu(hidden))


@functools.cache
def network(bits):
    return mcbn.from_linen(Rounding(bits)), randomized(Rounding(bits), DATA)


def samples(bits, data):
    net, params = network(bits)
    stats = mcbn.sample_stats(KEY, net, params, data, batch_size=32, num_samples=200)
    return np.asarray(mcbn.sample_outputs(net, params, stats, data[:32]), float)


@pytest.fixture
def accelerator(monkeypatch):
    """An accelerator at its default precision, as far as `check` can tell."""
    monkeypatch.setattr("mcbn_jax.adapters._check.gaps.platform_of", lambda mesh: "gpu")
    with jax.default_matmul_precision(None):
        yield


@pytest.mark.parametrize("bits", [TF32, BFLOAT16])
def test_the_error_is_that_of_real_draws_and_the_remedy_removes_it(bits, accelerator):
    data = DATA + 100
    with pytest.warns(UserWarning, match=r'with jax.default_matmul_precision\("highest"\)'):
        report = mcbn.check(*network(bits), data[:32])
    assert report.round_trip_error < 1e-3
    assert f"precision_error   {report.precision_error:.1%}" in repr(report)

    rounded = samples(bits, data)
    with jax.default_matmul_precision("highest"):
        exact = samples(bits, data)
        assert mcbn.check(*network(bits), data[:32]).precision_error is None
    shares = np.sqrt(((rounded - exact) ** 2).mean((0, 1)) / exact.var(0).mean(0))
    assert report.precision_error == pytest.approx(shares.max(), rel=0.4)


def test_standardized_inputs_are_measured_without_a_warning(accelerator):
    assert 0 < mcbn.check(*network(TF32), DATA[:32]).precision_error < 0.02


def test_no_other_output_hides_or_spoils_the_error(accelerator):
    net, params = network(TF32)
    batch = DATA[:32] + 100

    def apply(params, stats, x):
        rounded = net.apply(params, stats, x)
        large = 1e6 * x[:, :1]
        masked = jnp.full((len(x), 1), -jnp.inf)
        return {"columns": jnp.hstack([rounded, large, masked]), "flat": x[:, 0]}

    with pytest.warns(UserWarning, match="partly rounding"):
        alone = mcbn.check(net, params, batch)
        among_others = mcbn.check(mcbn.from_functions(net.batch_stats, apply), params, batch)
    assert among_others.precision_error == pytest.approx(alone.precision_error, rel=0.01)


def test_on_a_cpu_the_default_precision_costs_nothing(compiles, monkeypatch):
    monkeypatch.setattr("mcbn_jax.adapters._check.gaps.platform_of", lambda mesh: "cpu")
    counts = []
    for precision in ("highest", "highest", None):
        compiles.clear()
        with jax.default_matmul_precision(precision):
            report = mcbn.check(*network(TF32), DATA[:32])
        counts.append(len(compiles))
        assert report.precision_error is None and "precision_error" not in repr(report)
    assert counts[2] == counts[1]

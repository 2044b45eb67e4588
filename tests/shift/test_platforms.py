"""A monitor and draws keep their meaning where products round otherwise, as simulated here."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcbn_jax as mcbn
from mcbn_jax.shift import Monitor, adapt, detect, novelty
from tests.adapters.test_precision import BFLOAT16, TF32
from tests.helpers import KEY, ROOT, close, randomized
from tests.shift import watched
from tests.shift.watched import SIZE, sensors

FLOAT32 = 23
MOVES = [(FLOAT32, BFLOAT16), (FLOAT32, TF32), (BFLOAT16, FLOAT32)]


def rounded(product, bits, left, right, *args, precision=None, **keywords):
    """Short inputs and a float32 sum, unless the call or its context asks for the highest."""
    asked = precision or jax.config.jax_default_matmul_precision
    if asked not in ("highest", "float32", jax.lax.Precision.HIGHEST):
        left, right = (jax.lax.reduce_precision(side, 8, bits) for side in (left, right))
    return product(left, right, *args, precision="highest", **keywords)


class Model(nn.Module):
    """Dense for rows, and convolutional for sequences."""

    bits: int

    @nn.compact
    def __call__(self, x, train=False):
        dot = functools.partial(rounded, jax.lax.dot_general, self.bits)
        conv = functools.partial(rounded, jax.lax.conv_general_dilated, self.bits)
        for _ in range(2):
            if x.ndim == 2:
                x = nn.Dense(16, dot_general=dot)(x)
            else:
                x = nn.Conv(16, (1,), conv_general_dilated=conv)(x)
            x = nn.relu(nn.BatchNorm(not train, use_fast_variance=False)(x))
        return nn.Dense(3, dot_general=dot)(x if x.ndim == 2 else jnp.mean(x, 1))


ROW_SHAPES = {"dense": (), "convolutional": (6,)}


def rows(kind, *shape, seed):
    return 3 + sensors(*shape, *ROW_SHAPES[kind], seed=seed)


@functools.cache
def model(kind, bits):
    return mcbn.from_linen(Model(bits)), randomized(Model(FLOAT32), rows(kind, 8, seed=0))


@functools.cache
def monitor(kind, bits):
    return watched.fit(rows(kind, 1200, seed=1), *model(kind, bits), likelihood=mcbn.Categorical())


@functools.cache
def p_values(kind, fitted_with, served_with):
    arguments = *model(kind, served_with), monitor(kind, fitted_with)
    batches = rows(kind, 200, SIZE, seed=2)
    of_batches = jax.vmap(lambda batch: detect(*arguments, batch).p_value)(batches)
    return of_batches, novelty(*arguments, batches[:, 0])


@pytest.fixture(autouse=True)
def default_precision():
    with jax.default_matmul_precision(None):
        yield


@pytest.mark.parametrize("kind", ROW_SHAPES)
@pytest.mark.parametrize(("fitted_with", "served_with"), MOVES)
def test_a_monitor_keeps_its_false_alarms(kind, fitted_with, served_with):
    found = p_values(kind, fitted_with, served_with)
    close(found, p_values(kind, FLOAT32, FLOAT32), 0.011)
    assert all(np.mean(p <= 0.05) < 0.12 for p in found)


@pytest.mark.parametrize("kind", ROW_SHAPES)
@pytest.mark.parametrize(
    ("drawn_with", "served_with", "offset"),
    [(FLOAT32, BFLOAT16, 30), (FLOAT32, TF32, 0), (BFLOAT16, FLOAT32, 0), (BFLOAT16, BFLOAT16, 30)],
)
def test_adapt_takes_no_rounding_for_a_shift(kind, drawn_with, served_with, offset):
    """The new rows are those of the draws, so chance moves nothing."""
    x = rows(kind, 2048, seed=1) + offset
    stats = mcbn.sample_stats(KEY, *model(kind, drawn_with), x, batch_size=32, num_samples=64)
    for drift in (0, 0.5):
        _, done = adapt(
            *model(kind, served_with), stats, x + drift, batch_size=32, full_output=True
        )
        assert (done.num_moved > 0) == (drift > 0)


def test_a_monitor_of_version_2_runs_at_the_callers_precision():
    stored = Monitor.load(ROOT / "tests/data/version_2_monitor.npz")
    seen = set()

    def batch_stats(params, batch):
        seen.add(jax.config.jax_default_matmul_precision)
        return watched.batch_stats(params, batch)

    detect(mcbn.from_functions(batch_stats, watched.apply), watched.PARAMS, stored, sensors(SIZE))
    assert seen == {None}

"""The choice of XLA's convolution library changes no result, and never gets in a caller's way."""

import platform

import flax.linen as nn
import jax
import numpy as np
import pytest

import mcbn_jax as mcbn
from mcbn_jax._engine import compile as _compile
from tests.helpers import KEY, close, draw, normal, randomized

pytestmark = pytest.mark.optimized
IMAGES = normal(4, 5, 5, 24)  # Wide enough for YNNPACK.


def convolutional(groups=1):
    conv = nn.Conv(24, (3, 3), feature_group_count=groups)
    model = nn.Sequential([nn.BatchNorm(False), conv])
    net, params = mcbn.from_linen(model), randomized(model, IMAGES)
    return net, params, mcbn.sample_stats(KEY, net, params, IMAGES, batch_size=2, num_samples=3)


def test_eager_and_traced_calls_agree_and_a_second_call_compiles_nothing(compiles):
    net, params, stats = convolutional()
    expected = np.stack([net.apply(params, draw(stats, t), IMAGES) for t in range(3)])

    def outputs(x=IMAGES):
        return mcbn.sample_outputs(net, params, stats, x)

    close(outputs(), expected)
    close(jax.jit(outputs)(), expected)  # No argument is a tracer, yet the call is traced.
    close(jax.vmap(outputs)(IMAGES[None])[0], expected)
    close(jax.jvp(outputs, (IMAGES,), (IMAGES,))[0], expected)
    with jax.disable_jit():
        close(outputs(), expected)
    compiles.clear()
    outputs()
    assert not compiles


@pytest.mark.skipif(
    jax.default_backend() != "cpu" or platform.machine() != "x86_64", reason="For x86-64 CPUs."
)
@pytest.mark.parametrize(("groups", "chosen"), [(1, True), (4, False)])
def test_ungrouped_convolutions_get_the_option(groups, chosen, monkeypatch):
    assert _compile._can_choose()
    monkeypatch.setattr(_compile, "_EIGEN", {"an_option_that_fails": True})

    @_compile.jit_passes(static_argnums=(0,))
    def run(net, params, stats, x):
        return mcbn.sample_outputs(net, params, stats, x)

    arguments = convolutional(groups)
    assert run(*arguments, IMAGES[:0]).shape == (3, 0, 5, 5, 24)
    if chosen:
        with pytest.raises(jax.errors.JaxRuntimeError, match="an_option_that_fails"):
            run(*arguments, IMAGES)
    else:
        close(run(*arguments, IMAGES), mcbn.sample_outputs(*arguments, IMAGES))


def test_a_callers_jit_takes_the_options_of_an_eager_call(monkeypatch):
    arguments = *convolutional(), IMAGES
    jitted = jax.jit(mcbn.sample_outputs, compiler_options=_compile.compiler_options())
    close(jitted(*arguments), mcbn.sample_outputs(*arguments))

    monkeypatch.setattr(_compile, "_can_choose", lambda: True)
    _compile.compiler_options().clear()  # Each caller gets a copy.
    assert list(_compile.compiler_options()) == [_compile._FLAG]
    monkeypatch.setattr(_compile, "_can_choose", lambda: False)
    assert _compile.compiler_options() == {}


def test_the_option_yields_to_xla_and_to_the_user(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_compile, "_EIGEN", {"an_option_that_xla_dropped": True})
        assert not _compile._can_choose.__wrapped__()
    monkeypatch.setenv("XLA_FLAGS", f"--{_compile._FLAG}=dot")
    assert not _compile._can_choose.__wrapped__()

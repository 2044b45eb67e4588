import jax
import numpy as np
import pytest

from mcbn_jax._base import programs
from tests.helpers import close, normal

LEVEL = "xla_backend_optimization_level"


@pytest.fixture
def used_options(monkeypatch):
    """The compiler options of each jitted function that is called on an array."""
    used, jit = [], jax.jit

    def recording_jit(function, **keywords):
        jitted = jit(function, **keywords)

        def call(*args):
            used.append(keywords.get("compiler_options") or {})
            return jitted(*args)

        call.lower = jitted.lower
        return call

    monkeypatch.setattr(jax, "jit", recording_jit)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setenv("XLA_FLAGS", "")
    return used


def scaled_squares():
    return programs.quick_jit(1)(lambda x, factor: factor * (x**2).sum())


def test_only_an_eager_call_on_few_values_is_compiled_with_less_effort(used_options):
    function, x = scaled_squares(), normal(5)
    close(function(x, 3), 3 * (x**2).sum())
    close(function(np.ones(2**19, np.float32), 3), 3 * 2**19)
    close(jax.grad(function)(x, 3), 6 * x)
    close(jax.vmap(lambda x: function(x, 3))(x), 3 * x**2)
    assert [options.get(LEVEL) for options in used_options] == [0, None, None, None]


def test_the_users_flag_wins(used_options, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", f"--{LEVEL}=2")
    scaled_squares()(normal(5), 3)
    assert LEVEL not in used_options[0]


def test_an_accelerator_gets_no_option(used_options, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    scaled_squares()(normal(5), 3)
    assert used_options == [{}]


def test_an_option_that_xla_lacks_is_left_out(used_options, monkeypatch):
    monkeypatch.setattr(programs, "_EMITTERS", "xla_cpu_no_such_option")
    close(scaled_squares()(np.ones(2), 3), 6)
    assert used_options == [{LEVEL: 0}]

import jax
import numpy as np

from mcbn_jax._base import programs
from tests.helpers import close, normal


def test_a_quick_program_is_right_eagerly_and_under_transformations(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")  # The tests' own flags would leave it no option to set.
    function, x = programs.quick_jit(1)(lambda x, factor: factor * (x**2).sum()), normal(5)
    close(function(x, 3), 3 * (x**2).sum())
    close(function(np.ones(2**19, np.float32), 3), 3 * 2**19)
    close(jax.grad(function)(x, 3), 6 * x)
    close(jax.jit(lambda x: function(x, 3))(x), 3 * (x**2).sum())

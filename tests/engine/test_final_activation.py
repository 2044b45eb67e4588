import jax
import jax.numpy as jnp
import pytest

from mcbn_jax._engine.diagnose import final_activation
from mcbn_jax._engine.staging import flatten


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (jax.nn.softmax, "softmax"),
        (lambda x: jax.nn.softmax(x.T, axis=0).T.astype(jnp.bfloat16), "softmax"),
        (lambda x: jax.nn.sigmoid(x)[:, 0], "sigmoid"),
        (jax.nn.log_softmax, None),
        (lambda x: x / jnp.exp(x).sum(-1, keepdims=True), None),
        (lambda x: x, None),
    ],
)
def test_only_a_last_softmax_or_sigmoid_is_found(function, expected):
    program = flatten(lambda _, x: function(x), None, jnp.zeros((2, 3)))
    assert final_activation(program.outputs[0]) == expected

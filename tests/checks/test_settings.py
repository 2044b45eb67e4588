import jax.numpy as jnp
import numpy as np
import pytest

import mcbn_jax as mcbn
from tests.helpers import problem

NOISE = mcbn.Gaussian(1.0)


@pytest.mark.parametrize("value", [0, -1.0, np.nan, jnp.array([1.0, 0.0])])
@pytest.mark.parametrize(
    ("kind", "name"),
    [(mcbn.Gaussian, "tau"), (mcbn.Categorical, "temperature"), (mcbn.Bernoulli, "temperature")],
)
def test_tau_and_temperature_must_be_positive(kind, name, value):
    with pytest.raises(ValueError, match=f"{name} must be positive"):
        kind(value)


def test_no_form_of_tau_recompiles(compiles):
    taus = [2, np.float64(3), jnp.float32(4), jnp.asarray(5.0)]
    mcbn.predict(*problem().args, NOISE)
    compiles.clear()
    for tau in taus:
        mcbn.predict(*problem().args, mcbn.Gaussian(tau))
    assert not compiles


def test_a_likelihood_keeps_its_own_copy_of_an_array():
    tau = np.ones(2, np.float32)
    noise = mcbn.Gaussian(tau)
    tau[:] = -5
    assert noise.tau.tolist() == [1, 1]

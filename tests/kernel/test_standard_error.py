import jax
import numpy as np
import pytest

import mcbn_jax as mcbn
from tests.helpers import close, pool, problem


@pytest.mark.parametrize(
    "likelihood",
    [mcbn.Gaussian(9.0, 2.0), mcbn.Heteroscedastic(), mcbn.Categorical(), mcbn.Bernoulli()],
)
def test_the_standard_error_is_the_spread_over_repeats(likelihood):
    net, params, stats = pool(
        200 * 200, heteroscedastic=isinstance(likelihood, mcbn.Heteroscedastic)
    )
    repeats, x = jax.tree.map(lambda leaf: leaf.reshape(200, 200, -1), stats), problem().x
    predictions = jax.vmap(lambda s: mcbn.predict(net, params, s, x, likelihood))(repeats)
    errors = jax.vmap(lambda s: mcbn.standard_error(net, params, s, x, likelihood))(repeats)
    assert len(errors) == 3
    for name, error in errors.items():
        ratio = np.sqrt((error**2).mean(0)) / getattr(predictions, name).std(0)
        close(ratio, np.ones(ratio.shape), 0.1)

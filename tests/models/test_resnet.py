import jax
import jax.numpy as jnp
import pytest

import mcbn_jax as mcbn
from tests.helpers import KEY


def test_the_resnet_has_the_published_size():
    variables = jax.eval_shape(mcbn.models.ResNet(depth=20).init, KEY, jnp.ones((1, 32, 32, 3)))
    assert round(sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) / 1e6, 2) == 0.27
    with pytest.raises(ValueError, match=r"depth must be 6n \+ 2"):
        mcbn.models.ResNet(depth=18).init(KEY, jnp.ones((1, 8, 8, 3)))

"""Small linen models made from a function, and the two outcomes that a model may have."""

import flax.linen as nn
import jax
import pytest

import mcbn_jax as mcbn
from tests.helpers import KEY, close, normal, randomized

X = normal(6, 4)


def module(forward):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            return forward(x, train)

    return Model()


def training(model, params, x=X):
    """Flax's own training call, as one program and not one for each operation."""
    return jax.jit(lambda params, x: model.apply(params, x, True, mutable="batch_stats"))(params, x)


def exact(model, x=X, reference=None, **options):
    """Asserts the contract, and returns the statistics."""
    params, net = randomized(model, x), mcbn.from_linen(model, **options)
    stats = jax.jit(net.batch_stats)(params, x)
    close(jax.jit(net.apply)(params, stats, x), training(reference or model, params, x)[0])
    return stats


def refused(model, match, params=None, **options):
    params = randomized(model, X) if params is None else params
    with pytest.raises(ValueError, match=match):
        net = mcbn.from_linen(model, **options)
        mcbn.sample_stats(KEY, net, params, X, batch_size=4, num_samples=2)

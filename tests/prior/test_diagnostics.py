import flax.linen as nn
import numpy as np
from flax import nnx

import mcbn_jax as mcbn
from mcbn_jax import prior
from tests.helpers import KEY, close, normal, problem


def test_the_central_limit_holds_at_the_first_layer_only():
    net, params, *_ = problem()
    x = np.random.default_rng(0).uniform(-2, 2, (600, 4)).astype(np.float32)
    drawn = mcbn.sample_stats(KEY, net, params, x, batch_size=200, num_samples=4000)
    _, seen = mcbn.models.MLP(3, (6, 5)).apply(
        params, x, True, mutable=True, capture_intermediates=lambda m, _: isinstance(m, nn.Dense)
    )
    first, second = (
        prior.batch_law(seen["intermediates"][f"dense_{i}"]["__call__"][0], batch_size=200)
        for i in (0, 1)
    )
    close(drawn["norm_0"].mean.var(0) / first.mean_variance, np.ones(6), 0.05)
    close(np.sqrt(drawn["norm_0"].var).var(0) / first.std_variance, np.ones(6), 0.05)
    close(np.sqrt(drawn["norm_0"].var).mean(0), first.std, 0.01)
    assert np.median(drawn["norm_1"].mean.var(0) / second.mean_variance) < 0.3


def agreement(x):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(8, 6, rngs=rngs), nnx.BatchNorm(6, rngs=rngs), nnx.Linear(6, 1, rngs=rngs)
    )
    found = prior.gradient_agreement(
        KEY, *mcbn.from_nnx(model), x, l2=0.01, tau=1.0, batch_size=128, num_samples=400
    )
    assert list(found) == ["layers/0/kernel"]
    return found["layers/0/kernel"]


def test_the_prior_is_weight_decay_on_white_inputs_only():
    white = normal(50_000, 8)
    assert agreement(white).cosine > 0.999 and abs(agreement(white).ratio - 1) < 0.02
    assert agreement(0.3 * white + white[:, :1]).cosine < 0.7

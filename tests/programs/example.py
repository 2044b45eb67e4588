"""Runs each named adapter's example, and predicts with it. It needs only a plain install."""

import doctest
import os
import sys

os.environ["KERAS_BACKEND"] = "jax"

import jax
import jax.numpy as jnp
import numpy as np

import mcbn_jax as mcbn

for framework in sys.argv[1:]:
    adapter = getattr(mcbn, f"from_{framework}")
    (example,) = doctest.DocTestFinder().find(adapter, globs={"jax": jax, "jnp": jnp, "mcbn": mcbn})
    result = doctest.DocTestRunner().run(example, clear_globs=False)
    assert result.attempted and not result.failed

    names, x = example.globs, np.random.default_rng(0).normal(size=(20, 3))
    net = names["net"] if "net" in names else adapter(names["model"])
    draws = {"batch_size": 20, "num_samples": 2}
    mean = mcbn.sample_and_predict(
        jax.random.key(0), net, names["params"], x, x, mcbn.Gaussian(1.0), **draws
    ).mean
    assert mean.shape[0] == 20 and np.isfinite(mean).all()
    print(f"from_{framework} works with JAX {jax.__version__}.")

"""One of two processes: the multi-host recipe of the manual, against a single device."""

import sys

import jax
import numpy as np

import mcbn_jax as mcbn

address = f"127.0.0.1:{sys.argv[1]}"
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)

key, model = jax.random.key(0), mcbn.models.MLP(2, (5,))
data = np.random.default_rng(0).normal(size=(30, 3))
net, params = mcbn.from_linen(model), model.init(key, data)


def run(mesh):
    stats = mcbn.sample_stats(key, net, params, data, batch_size=8, num_samples=7, mesh=mesh)
    noise = mcbn.Gaussian(1.0)
    batches = mcbn.predict_batches(net, params, stats, [data[:11], data[11:14]], noise, mesh=mesh)
    return stats, mcbn.predict(net, params, stats, data[:1], noise, mesh=mesh), list(batches)


mesh = jax.make_mesh((jax.device_count(),), ("devices",))
for spread, alone in zip(*(jax.tree.leaves(run(m)) for m in (mesh, None)), strict=True):
    np.testing.assert_allclose(spread, alone, atol=1e-5)
print(f"agrees on {mesh.size} devices")

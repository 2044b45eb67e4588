"""Makes requests that are far too large, under a cap on memory, and prints how each one ends."""

import itertools
import json
import resource

import jax
import numpy as np

import mcbn_jax as mcbn
from tests.helpers import KEY, normal, problem

HEADROOM = 2**30
NOISE = mcbn.Gaussian(1.0)
net, params, stats, x, data = problem()
y = normal(7, 3)
samples = mcbn.sample_outputs(net, params, stats, x)
prediction = mcbn.summarize(samples, NOISE)


def repeated(tree, count):
    """`count` copies of the first row, which take no memory."""
    return jax.tree.map(lambda a: np.broadcast_to(np.asarray(a)[:1], (count, *a.shape[1:])), tree)


def choose(**keywords):
    return mcbn.calibration.choose_batch_size(KEY, net, params, data, x, y, NOISE, **keywords)


MANY = {"batch_size": 8, "num_samples": 10**9}
ROWS = repeated(x.astype(float), 10**9)
REQUESTS = {
    "sample_stats": lambda: mcbn.sample_stats(KEY, net, params, data, **MANY),
    "sample_and_predict": lambda: mcbn.sample_and_predict(KEY, net, params, data, x, NOISE, **MANY),
    "gradient_agreement": lambda: mcbn.prior.gradient_agreement(
        KEY, net, params, data, l2=1, tau=1, **MANY
    ),
    "choose_batch_size": lambda: choose(batch_sizes=[8], num_samples=10**9),
    "batch_sizes": lambda: choose(batch_sizes=range(2, 10**12), num_samples=2),
    "batch_size": lambda: mcbn.sample_stats(
        KEY, net, params, ROWS, batch_size=10**8, num_samples=1
    ),
    "batch_size past int64": lambda: mcbn.sample_stats(
        KEY, net, params, data, batch_size=10**30, num_samples=1
    ),
    "collect_stats": lambda: mcbn.collect_stats(
        net, params, itertools.repeat(x), num_samples=10**9
    ),
    "long loader": lambda: mcbn.collect_stats(net, params, repeated(x[None], 10**9)),
    "cycle": lambda: mcbn.collect_stats(net, params, itertools.cycle([x])),
    "endless loader": lambda: mcbn.collect_stats(
        net, params, itertools.repeat(x), max_result_bytes=50_000
    ),
    "sample_outputs": lambda: mcbn.sample_outputs(net, params, stats, ROWS),
    "full_cov": lambda: mcbn.predict(net, params, stats, ROWS, NOISE, full_cov=True),
    "tile": lambda: mcbn.predict(
        net, params, repeated(stats, 10**5), normal(10**5, 4), NOISE, tile=(10**9, 10**9)
    ),
    "thin": lambda: mcbn.thin(net, params, repeated(stats, 10**6), normal(2000, 4), num_samples=4),
    "num_bins": lambda: mcbn.metrics.reliability(prediction, y, num_bins=10**10),
    "taus": lambda: mcbn.tau.score(samples, y, repeated(np.ones(1), 10**10)),
    "num_epochs": lambda: mcbn.training.fit(
        KEY, mcbn.models.MLP(3), x, y, batch_size=2, num_epochs=10**10
    ),
}


def outcome(request):
    try:
        request()
    except ValueError as error:
        return str(error)
    return "accepted"


with open("/proc/self/status") as status:
    (used,) = (int(line.split()[1]) * 1024 for line in status if line.startswith("VmData"))
resource.setrlimit(resource.RLIMIT_DATA, (used + HEADROOM,) * 2)
outcomes = {name: outcome(request) for name, request in REQUESTS.items()}
print(json.dumps(outcomes))

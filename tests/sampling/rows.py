"""A network that tells which rows were drawn."""

import numpy as np

import mcbn_jax as mcbn
from tests.helpers import KEY

# A network whose "statistics" are the rows of the batch.
ROWS = mcbn.from_functions(
    lambda _, batch: {"rows": mcbn.LayerStats(batch.sum(1), batch.sum(1))}, lambda _, stats, x: x
)


def drawn(data, batch_size, num_samples, key=KEY, **options):
    stats = mcbn.sample_stats(
        key, ROWS, None, data, batch_size=batch_size, num_samples=num_samples, **options
    )
    return stats["rows"].mean.astype(int)


def numbered(n):
    return np.arange(n, dtype=np.float32)[:, None]

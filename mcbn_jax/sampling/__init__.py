"""Drawing the statistics of training mini-batches."""

from mcbn_jax.sampling._collect import collect_stats
from mcbn_jax.sampling._sample import sample_and_predict, sample_stats

__all__ = ["collect_stats", "sample_and_predict", "sample_stats"]

"""Guarantees from held-out rows: intervals and label sets that cover, and when to abstain.

They hold whatever the model, if the calibration rows are drawn as the queries are, and were used
for nothing else: no training, no τ, no temperature.
"""

from mcbn_jax.conformal._abstention import accepts, fit_abstention
from mcbn_jax.conformal._regions import interval, label_sets
from mcbn_jax.conformal._thresholds import fit

__all__ = ["accepts", "fit", "fit_abstention", "interval", "label_sets"]

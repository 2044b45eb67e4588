"""Correcting a prediction by the training rows that look most like the query. It is an extension.

Every normalization layer can describe a single row, and rows that look alike to all layers share
the network's errors. A `Memory` holds features and targets of training rows, so it reveals them.
"""

# `_space` turns a row's statistics into a point, and finds the nearest kept ones. `_lessons` says
# what is kept of a row's target, and how that corrects a prediction. `_collect` streams the
# training rows, `_tune` fits the correction, `_fit` joins those, and `_memory` serves the result.

from mcbn_jax.neighbors._fit import fit
from mcbn_jax.neighbors._memory import Memory, Nearest, nearest, predict

__all__ = ["Memory", "Nearest", "fit", "nearest", "predict"]

"""When the data shifts: detect it in batches, flag odd rows, and adapt the draws without labels.

All of it rests on the statistics that batch normalization computes anyway, so the model needs no
change. It is this library's extension to the paper.
"""

from mcbn_jax.shift._adapt import Adaptation, adapt
from mcbn_jax.shift._detect import Detection, detect
from mcbn_jax.shift._fit import fit
from mcbn_jax.shift._monitor import Monitor
from mcbn_jax.shift._novelty import novelty

__all__ = ["Adaptation", "Detection", "Monitor", "adapt", "detect", "fit", "novelty"]

"""When the data shifts: detect it in a stream, flag odd rows, and adapt the draws without labels.

All of it rests on the statistics that batch normalization computes anyway, so the model needs no
change. It is this library's extension to the paper.
"""

# Watching: `_fit` splits the usual rows (`_usual`) and learns a `Monitor` (`_monitor`), which
# defines a test of batches and one of rows. `_detect` and `_novelty` fit and apply them, and both
# rank a distance (`_metric`). `_watch` adds up the tests of a stream.
# Adapting: `_adapt` asks how far each layer moves (`_moves`), and whether to follow (`_guard`).
# Both halves ask `_model` about the network, and `_usual` about copies and extreme rows.

from mcbn_jax.shift._adapt import Adaptation, adapt
from mcbn_jax.shift._detect import Detection, detect
from mcbn_jax.shift._fit import fit
from mcbn_jax.shift._monitor import Monitor
from mcbn_jax.shift._novelty import novelty
from mcbn_jax.shift._watch import Watch, observe, watch

__all__ = [
    "Adaptation",
    "Detection",
    "Monitor",
    "Watch",
    "adapt",
    "detect",
    "fit",
    "novelty",
    "observe",
    "watch",
]

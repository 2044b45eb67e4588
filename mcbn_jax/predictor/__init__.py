"""One call from a trained network to a calibrated predictor. It composes the public functions.

`_fit.py` has the steps in order: read the arguments (`_job`), draw (`_training`), calibrate and
choose (`_choice`), set the threshold and score (`_held_out`), and report (`_reporting`).
"""

from mcbn_jax.predictor._fit import fit
from mcbn_jax.predictor._predictor import Predictor
from mcbn_jax.predictor._report import FitReport

__all__ = ["FitReport", "Predictor", "fit"]

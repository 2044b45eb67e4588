"""One call from a trained network to a calibrated predictor.

`_fit.py` has the steps in order: read the arguments (`_job`), draw and look for dirty rows
(`_screening`), try each way to predict and choose one (`_choice`), and set its threshold and report
(`_assessment`, `_report`). The result is a `Predictor` (`_predictor`). `_renewal` adapts and
recalibrates it, `_saving` stores it, and `_onnx` exports it.
"""

from mcbn_jax.predictor._fit import fit
from mcbn_jax.predictor._predictor import Predictor
from mcbn_jax.predictor._report import FitReport

__all__ = ["FitReport", "Predictor", "fit"]

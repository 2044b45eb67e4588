"""Runs each ONNX file of a folder on the rows beside it, and never imports JAX."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime

for path in Path(sys.argv[1]).glob("*.onnx"):
    session, x = onnxruntime.InferenceSession(path), np.load(path.with_suffix(".in.npz"))
    names = [output.name for output in session.get_outputs()]
    parts = [session.run(None, {k: v[rows] for k, v in x.items()}) for rows in np.s_[:1, 1:]]
    outputs = map(np.concatenate, zip(*parts, strict=True))
    np.savez(path.with_suffix(".out.npz"), **dict(zip(names, outputs, strict=True)))
assert not {"jax", "jaxlib", "mcbn_jax"} & set(sys.modules)

"""The global random generators that a module may draw from."""

# ruff: noqa: NPY002
import pickle
import random
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import numpy as np
import torch


def host_state() -> Hashable:
    """Changes with every draw from Python's or NumPy's generator, which PyTorch does not see."""
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


@contextmanager
def undisturbed() -> Iterator[None]:
    """Runs modules on the CPU, with no gradients or autocast, and restores every generator."""
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)

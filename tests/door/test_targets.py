import numpy as np
import pandas as pd
import pytest

import mcbn_jax as mcbn
from tests.helpers import close, normal

NOISE = mcbn.Gaussian(1.0)


def test_targets_in_other_forms():
    prediction = mcbn.summarize(normal(4, 3, 2), mcbn.Categorical())
    for y in (
        pd.Series([1, 0, 1], index=[5, 1, 2]),
        [[1], [0], [1]],
        [True, False, True],
        [1.0, 0.0, 1.0],
    ):
        close(prediction.log_prob(y), prediction.log_prob(np.uint8([1, 0, 1])))


@pytest.mark.parametrize("label", [-1, 3, 0.5, np.nan, 2**32])
def test_labels_out_of_range(label):
    with pytest.raises(ValueError, match=r"y has labels out of range.*0 to 2"):
        mcbn.summarize(normal(2, 2, 3), mcbn.Categorical()).log_prob([0, label])


def test_bad_targets_and_levels():
    prediction = mcbn.summarize(normal(2, 2), NOISE)
    with pytest.raises(ValueError, match=r"y must be finite.*index \(1,\)"):
        prediction.log_prob([0.0, np.nan])
    with pytest.raises(ValueError, match=r"For 90% pass 0\.9"):
        prediction.interval(90)


def test_a_buffer_of_targets_may_be_filled_again_at_once():
    """On a CPU, JAX reads an aligned NumPy array in place, and may do so after the call."""
    size = 2**14
    room = np.empty(size + 16, np.float32)
    buffer = room[-room.ctypes.data % 64 // 4 :][:size]
    prediction = mcbn.summarize(np.zeros((1, size)), NOISE)
    scores = []
    for value in range(100):
        buffer[:] = value
        scores.append(mcbn.metrics.rmse(prediction, buffer))
    close(np.array(scores), np.arange(100))


def test_compare_takes_a_mask_by_the_names_of_the_targets():
    prediction, y = mcbn.summarize(normal(4, 50, 2), NOISE), normal(50, 2, seed=1)
    mask = normal(50, 2, seed=2) > 0
    targets, where = (pd.DataFrame(each, columns=["a", "b"]) for each in (y, mask))
    found = mcbn.metrics.compare(prediction, prediction, targets, where=where[["b", "a"]])
    close(found["rmse"].value, np.sqrt(np.mean(np.square(y - prediction.mean), 0, where=mask)))

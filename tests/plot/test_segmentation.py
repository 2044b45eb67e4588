import numpy as np
import pytest

import mcbn_jax as mcbn
from mcbn_jax import plot
from tests.helpers import close, normal, same


def test_segmentation(ax):
    prediction, palette = mcbn.summarize(normal(4, 2, 5, 6, 3), mcbn.Categorical()), np.eye(3)
    panels = plot.segmentation(normal(2, 5, 6, 3), prediction, row=1, palette=palette)
    same(panels[1].images[0].get_array(), palette[np.asarray(prediction.labels[1])])
    close(panels[2].images[0].get_array(), prediction.mutual_information[1])
    assert plot.segmentation(normal(2, 5, 6, 1), prediction, ax=panels) is panels
    with pytest.raises(ValueError, match="three axes"):
        plot.segmentation(normal(2, 5, 6, 3), prediction, ax=ax)

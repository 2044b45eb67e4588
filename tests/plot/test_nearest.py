import numpy as np
import pytest

import mcbn_jax as mcbn
from mcbn_jax import plot
from tests.helpers import same

IMAGES = np.random.default_rng(0).integers(256, size=(9, 5, 6, 3), dtype=np.uint8)
FOUND = mcbn.neighbors.Nearest(np.array([[4, 7], [-1, -1]]), np.array([[0.5, 1], [np.nan] * 2]))


@pytest.mark.parametrize("channels", [1, -1])
def test_each_query_is_beside_its_neighbors(ax, channels):
    images = np.moveaxis(IMAGES, -1, channels)
    grid = plot.nearest(images[:2], images, FOUND, labels=[f"$_{i}$^$" for i in range(9)])
    same([panel.images[0].get_array() for panel in grid[0]], tuple(IMAGES[[0, 4, 7]]))
    assert [panel.get_title() for panel in grid[0]] == ["query", "$_4$^$, 0.50", "$_7$^$, 1.00"]
    assert [len(panel.images) for panel in grid[1]] == [1, 0, 0]
    grid[0, 0].figure.canvas.draw()
    assert plot.nearest(images[:2], images, FOUND, ax=grid) is grid


def test_what_does_not_match_is_refused(ax):
    for queries, known in [(IMAGES[:3], IMAGES), (IMAGES[:2], IMAGES[:7])]:
        with pytest.raises(ValueError, match="Pass all of the latter"):
            plot.nearest(queries, known, FOUND)
    with pytest.raises(ValueError, match="grid of axes"):
        plot.nearest(IMAGES[:2], IMAGES, FOUND, ax=ax)
    with pytest.raises(ValueError, match="An image must be"):
        plot.nearest(IMAGES[:2, 0, 0], IMAGES[:, 0, 0], FOUND)

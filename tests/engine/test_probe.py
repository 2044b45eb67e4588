import flax.linen as nn
import pytest

import mcbn_jax as mcbn
from tests.helpers import KEY, normal


def test_an_image_without_its_row_axis_is_not_taken_for_rows():
    model, images = nn.Sequential([nn.Conv(2, (3, 3)), nn.BatchNorm(False)]), normal(4, 5, 7, 2)
    net, params = mcbn.from_linen(model), model.init(KEY, images)
    with pytest.raises(ValueError, match=r"convolve along the first axis.*x\[None\]"):
        mcbn.sample_outputs(net, params, mcbn.collect_stats(net, params, [images]), images[0])

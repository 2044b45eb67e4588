import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import mcbn_jax as mcbn
from tests.adapters.linen_models import X, module
from tests.helpers import KEY, close, normal


def test_an_image_without_its_row_axis_is_not_taken_for_rows():
    model, images = nn.Sequential([nn.Conv(2, (3, 3)), nn.BatchNorm(False)]), normal(4, 5, 7, 2)
    net, params = mcbn.from_linen(model), model.init(KEY, images)
    with pytest.raises(ValueError, match=r"(?s)convolve along the first axis.*x\[None\]"):
        mcbn.sample_outputs(net, params, mcbn.collect_stats(net, params, [images]), images[0])


def by_vmap(images):
    def one(image):
        kernel = jnp.tanh(image[:2, :2, :, None]) * jnp.ones((1, 1, 1, 3))
        return convolve(image[None], kernel)[0]

    return jax.vmap(one)(images)


def by_groups(images):
    """The rows as groups of features, all with one kernel."""
    rows, height, width, features = images.shape
    side_by_side = jnp.moveaxis(images, 0, 2).reshape(1, height, width, rows * features)
    result = convolve(side_by_side, jnp.ones((3, 3, features, rows)), feature_group_count=rows)
    return jnp.moveaxis(result[0], -1, 0)


def convolve(images, kernel, **options):
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        images, kernel, (1, 1), "SAME", dimension_numbers=layout, **options
    )


@pytest.mark.parametrize("convolution", [by_vmap, by_groups])
def test_a_convolution_may_hold_the_rows_as_groups(convolution):
    model = module(lambda x, train: nn.BatchNorm(not train)(convolution(x)))
    images = normal(4, 5, 7, 6)
    net, params = mcbn.from_linen(model), model.init(KEY, images)
    found = mcbn.sample_outputs(net, params, mcbn.collect_stats(net, params, [images]), images)
    close(found[0], model.apply(params, images, True, mutable="batch_stats")[0])


def test_an_output_without_rows_is_named_and_the_remedy_works():
    def forward(x, train):
        h = nn.BatchNorm(not train)(x)
        return {"y": h, "penalty": (h**2).sum()}

    net, params = mcbn.from_linen(module(forward)), module(forward).init(KEY, X)
    stats = mcbn.collect_stats(net, params, [X])
    with pytest.raises(ValueError, match=r"output\['penalty'\] has shape \(\)") as refusal:
        mcbn.sample_outputs(net, params, stats, X)
    with pytest.raises(ValueError, match=r"output\['penalty'\]"):
        mcbn.check(net, params, X)
    remedy = str(refusal.value).partition("as in ")[2].removesuffix(".")
    mended = eval(f"mcbn.{remedy}", {"mcbn": mcbn, "net": net})
    close(mcbn.sample_outputs(mended, params, stats, X)[0], (X - X.mean(0)) / X.std(0))

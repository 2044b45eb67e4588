"""Steering convolutions to Eigen changes no result, and works under the caller's `jit`."""

import functools
import platform
import re

import flax.linen as nn
import jax
import pytest

import mcbn_jax as mcbn
from mcbn_jax._base import jax_internals
from mcbn_jax._engine import convolutions
from tests.helpers import KEY, close, draw, normal, randomized

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or platform.machine() != "x86_64", reason="For x86-64 CPUs."
)
IMAGES = normal(4, 7, 6, 24)  # Wide enough for YNNPACK.
DILATED = "lhs_dilate = [2, 1]"


def convolve(x, kernel, stride=(1, 1), padding="SAME", **options):
    options.setdefault("dimension_numbers", ("NHWC", "HWIO", "NHWC"))
    return jax.lax.conv_general_dilated(x, kernel, stride, padding, **options)


def lowered(function, *args, platform="cpu"):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,))


@pytest.mark.parametrize(
    ("kernel", "options", "is_steered"),
    [
        ((3, 3, 24, 20), {}, True),
        ((2, 3, 24, 20), {"stride": (2, 3)}, True),
        ((3, 1, 24, 20), {"stride": (3, 1), "padding": [(-1, 4), (0, 2)]}, True),
        ((3, 2, 24, 20), {"rhs_dilation": (3, 2), "padding": "VALID"}, True),
        ((20, 24, 3, 2), {"dimension_numbers": ("NWHC", "OIHW", "NCHW")}, True),
        ((9, 8, 24, 20), {"stride": (2, 1)}, True),
        ((9, 8, 24, 20), {"lhs_dilation": (1, 3), "padding": [(3, 1), (-1, 0)]}, True),
        ((1, 1, 24, 20), {}, False),
        ((3, 3, 24, 20), {"padding": [(-3, -4), (0, 0)]}, False),
        ((3, 3, 6, 20), {"feature_group_count": 4}, False),
        ((3, 3, 24, 20), {"lhs_dilation": (3, 3), "padding": [(1, 1), (1, 1)]}, False),
    ],
)
def test_values_and_gradients_are_those_of_the_plain_convolution(kernel, options, is_steered):
    plain, args = functools.partial(convolve, **options), (IMAGES, normal(*kernel, seed=1) / 10)
    steered = functools.partial(convolutions.call, plain)

    def with_gradients(function):
        outputs, pull_back = jax.vjp(function, *args)
        return outputs, pull_back(outputs)

    close(*jax.jit(lambda: (with_gradients(steered), with_gradients(plain)))(), 1e-4)
    assert (DILATED in lowered(steered, *args).as_text()) == is_steered


def test_a_loop_is_entered_and_other_platforms_are_left_alone():
    def layers(x, kernels):
        return jax.lax.scan(lambda x, kernel: (jax.jit(convolve)(x, kernel), None), x, kernels)[0]

    steered, args = functools.partial(convolutions.call, layers), (IMAGES, normal(2, 3, 3, 24, 24))
    close(jax.jit(steered)(*args) / 100, layers(*args) / 100, 1e-4)
    assert DILATED in lowered(steered, *args).as_text()
    assert DILATED not in lowered(steered, *args, platform="cuda").as_text()


def test_remat_is_kept_in_drawing_and_inside_a_loop():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _=None):
            return nn.Conv(24, (3, 3))(nn.BatchNorm(False)(x)), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            axes = {"params": 0, "batch_stats": 0}
            loop = nn.scan(nn.remat(Block), axes, split_rngs={"params": True}, length=2)
            return nn.BatchNorm(False)(loop()(nn.remat(Block)()(x)[0], None)[0])

    net, params = mcbn.from_linen(Model()), randomized(Model(), IMAGES)

    def drawn(params):
        return mcbn.sample_stats(KEY, net, params, IMAGES, batch_size=4, num_samples=1)

    close(draw(drawn(params), 0), net.batch_stats(params, IMAGES), 1e-3)
    remats = [
        eqn for eqn in jax_internals.trace(drawn, params).body.all_equations() if eqn.is_remat
    ]
    assert sum(any(inner.is_convolution for inner in eqn.nested()) for eqn in remats) == 2
    assert lowered(drawn, params).as_text().count(DILATED) == 2


@pytest.mark.parametrize(
    ("x", "kernel", "options"),
    [
        ((2, 4, 9), (6, 2, 3), {"feature_group_count": 2}),
        ((2, 4, 7, 6), (5, 4, 3, 2), {"lhs_dilation": (2, 1), "rhs_dilation": (1, 2)}),
        ((2, 3, 4, 5, 6), (2, 3, 1, 2, 3), {}),
    ],
)
def test_channels_that_come_first_are_moved_last(x, kernel, options):
    rank, args = len(x) - 2, (normal(*x), normal(*kernel, seed=1))
    settings = {"stride": (2,) * rank, "padding": [(1, 0)] * rank, "dimension_numbers": None}
    plain = functools.partial(convolve, **settings, **options)
    moved = functools.partial(convolutions.call, plain)
    close(jax.jit(moved)(*args), plain(*args), 1e-4)
    assert "[b, f, 0" in lowered(plain, *args).as_text()
    assert "[b, f, 0" not in lowered(moved, *args).as_text()


def convolutional():
    model = nn.Sequential([nn.BatchNorm(False), nn.Conv(24, (3, 3)), nn.BatchNorm(False)])
    return mcbn.from_linen(model), randomized(model, IMAGES)


def test_eager_and_transformed_calls_agree_with_the_model():
    net, params = convolutional()
    stats = mcbn.sample_stats(KEY, net, params, IMAGES, batch_size=4, num_samples=1)
    close(draw(stats, 0), net.batch_stats(params, IMAGES), 1e-4)
    expected = net.apply(params, draw(stats, 0), IMAGES)[None]
    outputs = functools.partial(mcbn.sample_outputs, net, params, stats)

    close(outputs(IMAGES), expected, 1e-4)
    close(jax.vmap(outputs)(IMAGES[None])[0], expected, 1e-4)
    close(jax.jvp(outputs, (IMAGES,), (IMAGES,))[0], expected, 1e-4)
    with jax.disable_jit():
        close(outputs(IMAGES), expected, 1e-4)


@pytest.mark.optimized
@pytest.mark.parametrize("size", [1, 2])
def test_in_a_loop_an_image_smaller_than_the_kernel_keeps_its_channels_last(size):
    def layouts(convolution):
        def looped(x, kernel):
            return jax.lax.map(lambda images: convolution(images, kernel), x)

        program = lowered(looped, normal(3, 4, size, size, 24), normal(3, 3, 24, 24)).compile()
        return set(re.findall(r"dim_labels=([\w>-]+)", program.as_text()))

    assert layouts(functools.partial(convolutions.call, convolve)) == {"b01f_01io->b01f"}


@pytest.mark.optimized
def test_drawing_and_predicting_under_jit_give_ynnpack_no_convolution():
    net, params = convolutional()

    def both(params, x):
        stats = mcbn.sample_stats(KEY, net, params, x, batch_size=2, num_samples=3)
        return mcbn.sample_outputs(net, params, stats, x)

    def num_left_to_eigen(function, *args):
        """A convolution that YNNPACK takes is the root of a fused computation of its own."""
        lines = lowered(function, *args).compile().as_text().splitlines()
        found = [line for line in lines if " convolution(" in line]
        return sum("ROOT" not in line for line in found), len(found)

    assert num_left_to_eigen(both, params, IMAGES) == (2, 2)
    assert num_left_to_eigen(lambda x: convolve(x, normal(3, 3, 24, 24)) + 1, IMAGES) == (0, 1)

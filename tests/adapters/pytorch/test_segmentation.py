"""Outputs that have their channels first, and `class_axis`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F
from torch import nn

import mcbn_jax as mcbn
from tests.adapters.pytorch.modules import Module, in_mode, round_trip
from tests.helpers import KEY, close, normal

# With all sizes alike, only the graph can tell which axis holds the classes.
IMAGES = normal(8, 4, 4, 4)
LABELS = np.arange(8 * 16).reshape(8, 4, 4) % 4


def segmenting(after=lambda y: y):
    torch.manual_seed(0)
    parts = {"dense": nn.Conv2d(4, 4, 3, padding=1), "norm": nn.BatchNorm2d(4)}
    return Module(lambda s, x: after(s.block(x)), **parts)


def drawn(module, x=IMAGES, **options):
    net, params = mcbn.from_torch(module, x, **options)
    return net, params, jax.tree.map(lambda leaf: leaf[None], net.batch_stats(params, x))


@pytest.fixture(scope="module")
def channels_first():
    return drawn(segmenting())


@pytest.mark.parametrize("num_axes", [1, 2, 3])
def test_class_axis_gives_the_softmax_over_the_channels(num_axes):
    convolution, norm = (getattr(nn, f"{name}{num_axes}d") for name in ("Conv", "BatchNorm"))
    module, x = nn.Sequential(convolution(2, 3, 1), norm(3)), normal(4, 2, *[5] * num_axes)
    with pytest.raises(ValueError, match="class_axis=1"):
        mcbn.predict(*drawn(module, x), x, mcbn.Categorical())
    net, params, stats = drawn(module, x, class_axis=1)
    expected = in_mode(module, True, x).softmax(1).movedim(1, -1)
    close(mcbn.predict(net, params, stats, x, mcbn.Categorical()).probs, expected)
    assert mcbn.check(net, params, x).round_trip_error < 1e-5


def test_class_axis_moves_each_output_that_has_it():
    module = segmenting(lambda y: {"maps": (y, y[:, :1]), "pooled": y.mean((2, 3))})
    y = in_mode(segmenting(), True, IMAGES).permute(0, 2, 3, 1)
    outputs = round_trip(*mcbn.from_torch(module, IMAGES, class_axis=-3), IMAGES)
    close(outputs, {"maps": (y, y[..., :1]), "pooled": y.mean((1, 2))})


@pytest.mark.parametrize("axis", [0, 4, -4, True, "1"])
def test_a_class_axis_that_no_output_has_is_refused(axis):
    with pytest.raises((TypeError, ValueError), match="class_axis"):
        mcbn.from_torch(segmenting(), IMAGES, class_axis=axis)


def test_the_graph_tells_where_the_channels_are():
    matrix = torch.eye(4)
    first = {
        "resized": lambda y: F.interpolate(y, scale_factor=2, mode="bilinear"),
        "shuffled": lambda y: F.pixel_shuffle(y.repeat(1, 2, 1, 1), 2),
        "flattened": lambda y: y.flatten(2),
        "mixed": lambda y: F.linear(y.permute(0, 2, 3, 1), matrix).permute(0, 3, 1, 2),
        "masks": lambda y: torch.einsum("nqc,nchw->nqhw", y[..., 0], y),
        "cropped": lambda y: torch.cat([y, -y], 1)[:, 1:, 1:, 1:],
        "softmax": lambda y: y.softmax(1),
    }
    last = {
        "moved": lambda y: y.permute(0, 2, 3, 1),
        "sequence": lambda y: y.flatten(2).transpose(1, 2),
        "anchors": lambda y: y.permute(0, 2, 3, 1).flatten(1).view(y.shape[0], -1, 2),
        "projected": lambda y: F.linear(y, matrix),
        "pooled": lambda y: F.adaptive_avg_pool2d(y, 1).view(-1, 2, 2),
        "position": lambda y: y[:, 0].flatten(1),
        "heatmap": lambda y: y.flatten(2).log_softmax(2),
    }
    net, params, stats = drawn(segmenting(lambda y: {k: f(y) for k, f in (first | last).items()}))

    def predict(name):
        one = mcbn.from_functions(net.batch_stats, lambda *given: net.apply(*given)[name])
        return jax.eval_shape(lambda: mcbn.predict(one, params, stats, IMAGES, mcbn.Categorical()))

    for name in first:
        with pytest.raises(ValueError, match="class_axis=1"):
            predict(name)
    for name in last:
        assert len(predict(name).log_probs) == len(IMAGES)


def test_a_wrapper_must_move_the_axis(channels_first):
    net, params, stats = channels_first

    def predict(after):
        wrapped = mcbn.from_functions(net.batch_stats, lambda *given: after(net.apply(*given)))
        return mcbn.predict(wrapped, params, stats, IMAGES, mcbn.Categorical())

    expected = in_mode(segmenting(), True, IMAGES).softmax(1).movedim(1, -1)
    close(predict(lambda y: jnp.moveaxis(y, 1, -1)).probs, expected)
    with pytest.raises(ValueError, match="class_axis=1"):
        predict(lambda y: y / 2 + 1)


def test_other_likelihoods_take_any_layout(channels_first):
    y = in_mode(segmenting(), True, IMAGES).numpy()
    close(mcbn.predict(*channels_first, IMAGES, mcbn.Gaussian(1.0)).mean, y)
    close(mcbn.predict(*channels_first, IMAGES, mcbn.Bernoulli()).probs, scipy.special.expit(y))
    with pytest.raises(ValueError, match="ends in a sigmoid"):
        mcbn.predict(*drawn(segmenting(torch.sigmoid)), IMAGES, mcbn.Bernoulli())


def test_the_last_axis_may_be_declared_the_classes():
    found = mcbn.predict(*drawn(segmenting(), class_axis=-1), IMAGES, mcbn.Categorical())
    close(found.probs, in_mode(segmenting(), True, IMAGES).softmax(-1))


BATCHES = {"batch_size": 4, "num_samples": 2}
USES = {
    "fit": lambda n, p, s, c: mcbn.fit(KEY, n, p, IMAGES, IMAGES, LABELS, c, **BATCHES),
    "predict_batches": lambda n, p, s, c: list(mcbn.predict_batches(n, p, s, [IMAGES], c)),
    "sample_and_predict": lambda n, p, s, c: mcbn.sample_and_predict(
        KEY, n, p, IMAGES, IMAGES, c, **BATCHES
    ),
    "standard_error": lambda n, p, s, c: mcbn.standard_error(n, p, s, IMAGES, c),
    "thin": lambda n, p, s, c: mcbn.thin(n, p, s, IMAGES, num_samples=2, likelihood=c),
    "warm_up": lambda n, p, s, c: mcbn.warm_up(n, p, s, IMAGES, c, max_rows=2),
    "choose_batch_size": lambda n, p, s, c: mcbn.calibration.choose_batch_size(
        KEY, n, p, IMAGES, IMAGES, LABELS, c, batch_sizes=[2, 4], num_samples=2
    ),
    "fit_temperature_streaming": lambda n, p, s, c: mcbn.calibration.fit_temperature_streaming(
        n, p, s, IMAGES, LABELS, c
    ),
    "adapt": lambda n, p, s, c: mcbn.shift.adapt(
        n, p, s, 3 + normal(64, 4, 4, 4), batch_size=4, likelihood=c
    ),
    "shift.fit": lambda n, p, s, c: mcbn.shift.fit(
        KEY, n, p, normal(400, 4, 4, 4), batch_size=4, likelihood=c
    ),
}


@pytest.mark.parametrize("name", USES)
def test_whatever_takes_a_network_and_a_likelihood_refuses_channels_first(channels_first, name):
    net, params, _ = channels_first
    stats = mcbn.sample_stats(KEY, net, params, IMAGES, batch_size=4, num_samples=8)
    with pytest.raises(ValueError, match="class_axis=1"):
        USES[name](net, params, stats, mcbn.Categorical())


def test_moving_the_classes_twice_draws_a_warning():
    with pytest.warns(UserWarning, match="leave out class_axis"):
        mcbn.from_torch(segmenting(lambda y: y.permute(0, 2, 3, 1)), IMAGES, class_axis=1)

import equinox as eqx
import jax
import pytest

import mcbn_jax as mcbn
from tests.helpers import KEY, close, normal

pytestmark = pytest.mark.usefixtures("rank_promotion")
IMAGES = normal(5, 2, 6, 6)


def convolutional(mode="batch"):
    """Equinox ships no network with batch normalization, so this is made of its stock layers."""
    return eqx.nn.make_with_state(eqx.nn.Sequential)(
        [
            eqx.nn.Conv2d(2, 3, 3, key=KEY),
            eqx.nn.BatchNorm(3, "batch", mode=mode),
            eqx.nn.Lambda(jax.nn.relu),
            eqx.nn.Sequential(
                [eqx.nn.Conv2d(3, 4, 3, key=KEY), eqx.nn.BatchNorm(4, "batch", mode=mode)]
            ),
            eqx.nn.Lambda(lambda h: h.mean((1, 2))),
        ]
    )


def training(model, state, x):
    return jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)


@pytest.mark.parametrize("inference", [False, True])
def test_a_trained_sequential_in_either_mode(inference):
    model, state = convolutional()
    state = training(model, state, 3 * IMAGES)[1]
    net, params = mcbn.from_equinox(eqx.nn.inference_mode(model, inference), state)
    stats = mcbn.sample_stats(KEY, net, params, IMAGES, batch_size=5, num_samples=1)
    assert list(stats) == ["layers/1", "layers/3/layers/1"]
    close(mcbn.sample_outputs(net, params, stats, IMAGES)[0], training(model, state, IMAGES)[0])


def test_refusals():
    with pytest.raises(ValueError, match=r"'layers/1' has mode='ema'.*running statistics"):
        mcbn.from_equinox(*convolutional("ema"))
    model, state = convolutional()
    with pytest.raises(TypeError, match="make_with_state"):
        mcbn.from_equinox(model, None)
    with pytest.raises(ValueError, match="no batch normalization"):
        mcbn.from_equinox(model.layers[0], state)
    net, params = mcbn.from_equinox(model, state)
    with pytest.raises(ValueError, match="params has no state"):
        mcbn.check(net, params[0], IMAGES)


class Doubling(eqx.nn.BatchNorm):
    def __call__(self, x, state, **options):
        return super().__call__(2 * x, state, **options)


class ByType(eqx.Module):
    layers: list

    def __init__(self, kind):
        self.layers = [eqx.nn.Conv2d(2, 3, 3, key=KEY), kind(3, "batch", mode="batch"), jax.nn.relu]

    def __call__(self, x, state):
        for layer in self.layers:
            if isinstance(layer, eqx.nn.BatchNorm):
                x, state = layer(x + layer.weight.sum(), state)
            else:
                x = layer(x)
        return x, state


@pytest.mark.parametrize("kind", [eqx.nn.BatchNorm, Doubling])
def test_a_hooked_layer_keeps_its_type_and_attributes(kind):
    model, state = eqx.nn.make_with_state(ByType)(kind)
    expected = training(model, state, IMAGES)[0]
    report = mcbn.check(*mcbn.from_equinox(model, state), IMAGES, expected=expected)
    assert report.stochastic == ("layers/1",)


def test_a_layer_that_averages_within_a_row_is_refused():
    class Model(eqx.Module):
        norm: eqx.nn.BatchNorm

        def __init__(self, axes):
            self.norm = eqx.nn.BatchNorm(6, axes, mode="batch")

        def __call__(self, x, state):
            return jax.vmap(self.norm, (0, None), (0, None), axis_name="time")(x, state)

    with pytest.raises(ValueError, match="normalizes each row by itself"):
        mcbn.check(*mcbn.from_equinox(*eqx.nn.make_with_state(Model)("time")), IMAGES)
    model, state = eqx.nn.make_with_state(Model)(("batch", "time"))
    expected = training(model, state, IMAGES)[0]
    assert mcbn.check(*mcbn.from_equinox(model, state), IMAGES, expected=expected).frozen == ()


@pytest.mark.parametrize(
    ("last", "error", "words"),
    [
        (lambda h: h - jax.lax.pmean(h, "batch"), ValueError, "reduces over a named axis"),
        (lambda h: h + undefined, NameError, "'undefined' is not defined"),
    ],
)
def test_only_an_unbound_axis_is_blamed_on_a_hand_written_layer(last, error, words):
    stack = [eqx.nn.BatchNorm(3, "batch", mode="batch"), eqx.nn.Lambda(last)]
    net, params = mcbn.from_equinox(*eqx.nn.make_with_state(eqx.nn.Sequential)(stack))
    with pytest.raises(error, match=words):
        net.batch_stats(params, normal(4, 3))


def test_params_outlast_a_training_step_that_donates_the_model():
    norm = eqx.nn.BatchNorm(3, "batch", mode="batch")
    model, state = eqx.nn.make_with_state(eqx.nn.Sequential)([norm])
    _, params = mcbn.from_equinox(model, state)
    eqx.filter_jit(lambda *both: both, donate="all")(model, state)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(params))

import jax
import numpy as np
import pytest
from scipy import optimize, special

import mcbn_jax as mcbn
from mcbn_jax.calibration import fit_temperature, fit_temperature_streaming
from tests.helpers import MIB, abstract, close, normal, problem, temporary_bytes

CLEAN = 2 * normal(200, 4)
LOGITS = 3 * (CLEAN + normal(6, 200, 4, seed=1))
NOISY = CLEAN + np.random.default_rng(2).gumbel(size=CLEAN.shape)


def best(probability_of_label):
    def loss(log_t):
        return -np.log(probability_of_label(np.exp(log_t)).mean(0)).mean()

    result = optimize.minimize_scalar(loss, (-1, 2), tol=1e-9)
    return np.exp(result.x), result.fun


def test_a_known_temperature():
    """Three labels in four are 0, so the best T has sigmoid(4 / T) = 3 / 4."""
    close(fit_temperature([[[4.0, 0.0]] * 4], [0, 0, 0, 1]).temperature, 4 / np.log(3))


def test_categorical_against_scipy():
    y = NOISY.argmax(-1)
    expected = best(lambda t: special.softmax(LOGITS.astype(float) / t, -1)[:, np.arange(200), y])
    fit, info = jax.jit(lambda y: fit_temperature(LOGITS, y, full_output=True))(y)
    close((fit.temperature, info.loss), expected)
    assert not info.at_bound
    from_probs = fit_temperature(
        special.softmax(LOGITS, -1), y, mcbn.Categorical(from_logits=False)
    )
    close(from_probs.temperature, expected[0])
    assert not from_probs.from_logits


def test_bernoulli_against_scipy():
    y = NOISY > 0.5
    fit = fit_temperature(LOGITS, y, mcbn.Bernoulli())
    assert isinstance(fit, mcbn.Bernoulli)
    close(fit.temperature, best(lambda t: special.expit((2 * y - 1) * LOGITS / t))[0])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [300, 1e7, 1e-3, 1e-8])
def test_logits_on_another_scale_get_a_temperature_on_that_scale(scale):
    y = NOISY.argmax(-1)
    expected = best(lambda t: special.softmax(LOGITS.astype(float) / t, -1)[:, np.arange(200), y])
    fit, info = fit_temperature(scale * LOGITS, y, full_output=True)
    close((fit.temperature / scale, info.loss), expected, 1e-3)
    assert not info.at_bound
    assert jax.jit(lambda y: fit_temperature(scale * LOGITS, y, full_output=True))(y)[1].at_bound


@pytest.mark.parametrize("seed", range(4))
def test_large_logits_of_pure_noise_still_say_nothing(seed):
    with pytest.warns(UserWarning, match="say nothing"):
        fit_temperature(300 * normal(1, 200, 4, seed=10 + seed), NOISY.argmax(-1))


def test_bounds():
    with pytest.warns(UserWarning, match="sharper is always better"):
        close(fit_temperature(CLEAN[None], CLEAN.argmax(-1)).temperature, 0.01)
    with pytest.warns(UserWarning, match="say nothing"):
        close(fit_temperature(CLEAN[None], CLEAN.argmin(-1)).temperature, 100.0)
    with pytest.raises(ValueError, match="labels of probability 0"):
        fit_temperature([[[0.0, -np.inf]]], [1])
    with pytest.raises(TypeError, match=r"tau\.fit"):
        fit_temperature(LOGITS, NOISY, mcbn.Gaussian(1.0))


@pytest.mark.parametrize("likelihood", [mcbn.Categorical(), mcbn.Bernoulli()])
def test_streaming_equals_stored_with_a_void_label(likelihood):
    net, params, stats, _, x = problem()
    samples = mcbn.sample_outputs(net, params, stats, x)
    noisy = np.asarray(samples[0]) + normal(60, 3, seed=5)
    y = noisy.argmax(-1) if isinstance(likelihood, mcbn.Categorical) else (noisy > 0).astype(int)
    y[:9], where = 255, np.arange(60) >= 9
    streamed = fit_temperature_streaming(
        net, params, stats, x, y, likelihood, where=where, memory_budget=9000
    )
    close(streamed, fit_temperature(samples[:, 9:], y[9:], likelihood), 1e-3)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="other platforms have a larger budget")
@pytest.mark.optimized
def test_streaming_never_holds_all_outputs():
    args = abstract(mcbn.models.EncoderDecoder(11, (4, 4)), (90, 120, 3), 640, 4)
    labels = jax.ShapeDtypeStruct((4, 90, 120), np.int32)
    assert temporary_bytes(fit_temperature_streaming, *args, labels) < 64 * MIB  # All are 1.1 GiB.

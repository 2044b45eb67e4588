"""`condition` on a network whose draws are known in closed form."""

import functools
import tracemalloc
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats as distributions

import mcbn_jax as mcbn
from mcbn_jax.calibration import condition
from tests.helpers import ROOT, close, normal, same

T, UNITS = 12, 8
WEIGHTS = {"first": normal(2, UNITS, seed=1), "last": normal(UNITS, 2, seed=2)}
STATS = {
    "norm": mcbn.LayerStats(0.3 * normal(T, UNITS, seed=3), np.exp(0.3 * normal(T, UNITS, seed=4)))
}


def batch_stats(params, batch):
    hidden = batch @ params["first"]
    return {"norm": mcbn.LayerStats(hidden.mean(0), hidden.var(0))}


def hidden(params, stats, x):
    return (x @ params["first"] - stats["norm"].mean[None]) / stats["norm"].var[None] ** 0.5


def apply(params, stats, x):
    return hidden(params, stats, x).clip(0) @ params["last"]


def predicted_noise(x):
    return 0.01 + 0.1 * x**2


NET = mcbn.from_functions(batch_stats, apply)
WITH_HEAD = mcbn.from_functions(batch_stats, lambda p, s, x: (apply(p, s, x), predicted_noise(x)))


def draws(x):
    """[T, N, 2], in float64."""
    weights, stats = jax.tree.map(lambda leaf: leaf.astype(float), (WEIGHTS, STATS))
    one = [jax.tree.map(lambda leaf, t=t: leaf[t], stats) for t in range(T)]
    return np.stack([apply(weights, each, x.astype(float)) for each in one])


def rows(count, seed):
    """The truth is a function from the prior, and the noise grows with each input's size."""
    x = normal(count, 2, seed=seed)
    truth = draws(x)[:2].sum(0) - draws(x).mean(0)
    return x, truth + np.sqrt(predicted_noise(x)) * normal(count, 2, seed=seed + 1)


(X_TRAIN, Y_TRAIN), (X_VAL, Y_VAL), (X, Y) = rows(300, 10), rows(300, 20), rows(300, 30)
DATA = X_TRAIN, Y_TRAIN, X_VAL, Y_VAL


@functools.cache
def fitted(net=NET):
    return condition(net, WEIGHTS, STATS, *DATA)


def predict(likelihood, x=X, net=NET, stats=STATS, **keywords):
    return mcbn.predict(net, WEIGHTS, stats, x, likelihood, **keywords)


class Posterior(NamedTuple):
    mean: np.ndarray
    var: np.ndarray


def dense_process(output, noise):
    """The textbook posterior, with an N x N kernel matrix."""
    train, test = draws(X_TRAIN)[..., output], draws(X)[..., output]
    kernel = np.cov(np.concatenate([train, test], axis=1).T, bias=True)
    of_train, across = kernel[:300, :300], kernel[300:, :300]
    gain = np.linalg.solve(of_train + np.diag(noise), across.T).T
    mean = test.mean(0) + gain @ (Y_TRAIN[:, output] - train.mean(0))
    return Posterior(mean, np.diag(kernel)[300:] - (gain * across).sum(1))


@pytest.mark.parametrize("net", [NET, WITH_HEAD])
@pytest.mark.parametrize("output", [0, 1])
def test_it_is_a_dense_gaussian_process(net, output):
    fit = fitted(net)
    # The centred draws leave one eigenvalue of 0, so the last precision is k itself.
    k = float(fit.precisions[output, -1] * fit.unit[output] ** 2)
    noise = np.ones(300)
    if net is WITH_HEAD:
        noise = predicted_noise(X_TRAIN)[:, output] / predicted_noise(X_VAL)[:, output].mean() + 0.1
    expected = dense_process(output, k * noise)
    prediction = predict(fit, net=net)
    close(prediction.mean[:, output], expected.mean, 1e-3)
    scale = float(fit.scales[output, 0] * fit.unit[output] ** 2)
    ratio = prediction.epistemic_var[:, output] / (scale * expected.var / k)
    assert ratio.min() > 0.99  # The guard only adds.
    assert np.mean(np.abs(ratio - 1) < 0.01) > 0.4  # And leaves the usual rows alone.


@pytest.mark.parametrize("net", [NET, WITH_HEAD])
def test_it_beats_the_plain_fit_and_covers(net):
    samples = mcbn.sample_outputs(net, WEIGHTS, STATS, X_VAL)
    plain = (mcbn.tau.fit if net is NET else mcbn.calibration.fit_scales)(samples, Y_VAL)
    prediction = predict(fitted(net), net=net)
    nll = mcbn.metrics.nll(prediction, Y)
    assert nll < mcbn.metrics.nll(predict(plain, net=net), Y) - 0.1
    assert 0.85 < mcbn.metrics.coverage(prediction.interval(0.9), Y) < 0.97


def test_it_finds_noise_that_varies_with_the_mean():
    def targets(x, seed):
        mean = draws(x).mean(0)
        return mean + np.exp(0.7 * standardized(mean)) * normal(300, 2, seed=seed)

    def standardized(mean):
        return (mean - draws(X).mean((0, 1))) / draws(X).mean(0).std(0)

    fit = condition(NET, WEIGHTS, STATS, X_TRAIN, targets(X_TRAIN, 1), X_VAL, targets(X_VAL, 2))
    found, true = np.log(predict(fit).aleatoric_var[:, 0]), standardized(draws(X).mean(0))[:, 0]
    assert np.corrcoef(found, true)[0, 1] > 0.85


def test_far_from_the_data_it_is_as_wide_as_the_draws_and_the_plain_fit():
    far = 30 * X / np.linalg.norm(X, axis=1, keepdims=True)
    fit, spread = jax.device_get(fitted()), draws(far).var(0)
    plain = fit.plain_scales[:, 0] * spread + fit.plain_scales[:, 1] * fit.unit**2
    assert np.all(predict(fit, far).var >= 0.999 * np.maximum(spread, plain))


def test_it_does_not_narrow_where_a_network_saturates():
    net = mcbn.from_functions(batch_stats, lambda p, s, x: jnp.tanh(hidden(p, s, x)) @ p["last"])
    fit = condition(net, WEIGHTS, STATS, *DATA)
    assert fit.is_conditioned.all()
    noise = fit.plain_scales[:, 1] * fit.unit**2
    assert np.all(predict(fit, 1e6 * X, net).var.min(0) >= 0.999 * noise)


def test_an_output_keeps_the_plain_fit_if_validation_shows_no_gain():
    """Output 1 is validated on the plain model's own law, and trained on something else."""
    val = draws(X_VAL)[..., 1]
    y_val = Y_VAL.copy()
    y_val[:, 1] = val.mean(0) + np.sqrt(val.var(0) + 0.1) * normal(300)
    fit = condition(NET, WEIGHTS, STATS, X_TRAIN, Y_TRAIN, X_VAL, y_val)
    assert fit.is_conditioned.tolist() == [True, False]
    plain = predict(mcbn.tau.fit(draws(X_VAL), y_val))
    close(predict(fit).mean[:, 1], plain.mean[:, 1])
    np.testing.assert_allclose(predict(fit).std[:, 1], plain.std[:, 1], rtol=0.05)


def test_equal_draws_give_a_constant_variance():
    equal = jax.tree.map(lambda leaf: leaf[:1].repeat(T, 0), STATS)
    y_train, y_val = draws(X_TRAIN)[0] + normal(300, 2), draws(X_VAL)[0] + normal(300, 2, seed=1)
    fit = condition(NET, WEIGHTS, equal, X_TRAIN, y_train, X_VAL, y_val)
    close(predict(fit, stats=equal).std, np.ones((300, 2)), 0.15)


def test_units_chunks_and_masked_rows_change_nothing():
    small = WEIGHTS | {"last": 1e-6 * WEIGHTS["last"]}
    junk = np.full((50, 2), np.nan)
    x_train, y_train, x_val, y_val = (np.concatenate([junk, part]) for part in DATA)
    kept = np.arange(350) >= 50
    fit = condition(
        *(NET, small, STATS, x_train, 1e-6 * y_train, x_val, 1e-6 * y_val),
        where=kept,
        where_train=kept,
        memory_budget=2**15,
    )
    close(mcbn.predict(NET, small, STATS, X, fit).rescale(1e6), predict(fitted()), 5e-3)


def test_the_positions_of_a_dense_output_count_as_rows():
    def by_position(params, stats, x):
        return apply(params, stats, x.reshape(-1, 2)).reshape(-1, 3, 2)

    net = mcbn.from_functions(lambda p, x: batch_stats(p, x.reshape(-1, 2)), by_position)
    fit = condition(net, WEIGHTS, STATS, *(part.reshape(100, 3, 2) for part in DATA))
    dense = predict(fit, X.reshape(100, 3, 2), net)
    close(jax.tree.map(lambda leaf: leaf.reshape(300, 2), dense), predict(fitted()), 5e-3)


def test_the_memory_does_not_follow_the_rows(monkeypatch):
    monkeypatch.setattr("mcbn_jax.calibration._condition._MAX_FOR_NOISE", 300)

    def peak(repeats):
        x, y = (np.tile(part, (repeats, 1)) for part in (X_TRAIN, Y_TRAIN))
        tracemalloc.start()
        condition(NET, WEIGHTS, STATS, x, y, X_VAL, Y_VAL, memory_budget=776 * 1200)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(4)  # It compiles.
    features = 100 * 300 * 2 * T * 8
    assert peak(100) - peak(4) < features / 10


def test_every_way_to_predict_agrees(tmp_path):
    fit, expected = fitted(), predict(fitted())
    mesh = jax.make_mesh((4,), ("devices",), devices=jax.devices("cpu"))
    close(predict(fit, tile=(5, 70), mesh=mesh), expected)
    close(mcbn.summarize(draws(X), fit), expected, 1e-3)
    (streamed,) = mcbn.predict_batches(NET, WEIGHTS, STATS, [X], fit)
    close(streamed, expected, 1e-5)  # `predict` pads its rows, and so has other tiles.
    mcbn.save(tmp_path / "file", STATS, fit)
    stats, loaded = mcbn.load(tmp_path / "file")
    same(predict(loaded, stats=stats), expected)
    density = distributions.norm.logpdf(Y, expected.mean, expected.std).mean()
    close(mcbn.metrics.mixture_log_likelihood(draws(X), Y, fit), density, 1e-3)
    assert predict(fit, X[:0]).mean.shape == (0, 2)


def test_it_can_be_one_head_of_several():
    net = mcbn.from_functions(batch_stats, lambda p, s, x: dict.fromkeys("ab", apply(p, s, x)))
    heads = predict({"a": fitted(), "b": mcbn.Gaussian(1.0)}, net=net, tile=(5, 300))
    close(heads["a"], predict(fitted()))
    close(heads["b"].mean, draws(X).mean(0))


def test_the_covariance_has_the_draws_correlation():
    prediction, samples = predict(fitted(), full_cov=True), draws(X)
    centred = (samples - samples.mean(0)) / samples.std(0)
    expected = centred.prod(-1).mean(0) * np.sqrt(prediction.epistemic_var.prod(-1))
    close(prediction.cov[:, 0, 1], expected, 1e-3)
    close(np.diagonal(prediction.cov, axis1=1, axis2=2), prediction.var)


def test_the_gradient_matches_finite_differences():
    def total(shift):
        prediction = predict(fitted(), X + shift)
        return prediction.mean.mean() + prediction.std.mean()

    close(jax.grad(total)(0.0), (total(0.01) - total(-0.01)) / 0.02, 0.02)


def test_other_draws_are_refused_or_give_nan(tmp_path):
    reordered = jax.tree.map(lambda leaf: leaf[::-1], STATS)
    moved = jax.tree.map(lambda leaf: 1.01 * leaf, STATS)
    predict(fitted(), stats=jax.device_put(STATS))  # Accepting some draws admits no others.
    for stats in jax.device_put((reordered, moved)):
        with pytest.raises(ValueError, match="not the draws"):
            predict(fitted(), stats=stats)
    with pytest.raises(ValueError, match="not the draws"):
        mcbn.predict_batches(NET, WEIGHTS, moved, [X], fitted())
    with pytest.raises(ValueError, match="not the draws"):
        mcbn.save(tmp_path / "file", moved, fitted())
    with pytest.raises(ValueError, match="holds 11 draws"):
        mcbn.summarize(draws(X)[1:], fitted())
    traced = jax.jit(lambda stats: predict(fitted(), stats=stats))
    assert np.isnan(traced(moved).mean).all() and np.isnan(traced(moved).std).all()
    close(traced(jax.tree.map(lambda leaf: leaf * (1 + 1e-6), STATS)), predict(fitted()), 1e-3)


def test_other_outputs_are_refused():
    with pytest.raises(TypeError, match="returns one array"):
        predict(fitted(), net=WITH_HEAD)
    with pytest.raises(TypeError, match=r"returns \(mean, variance\)"):
        predict(fitted(WITH_HEAD))
    with pytest.raises(ValueError, match="has 1 output"):
        mcbn.summarize(draws(X)[..., 0], fitted())
    with pytest.raises(TypeError, match="does not apply"):
        mcbn.standard_error(NET, WEIGHTS, STATS, X, fitted())


def spoiled(array):
    return np.where(np.arange(300)[:, None] == 7, np.nan, array)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_train": spoiled(Y_TRAIN)}, "y_train is not finite, in row 7.*where_train="),
        ({"x_val": spoiled(X_VAL)}, "outputs on x_val are not finite, in row 7"),
        ({"y_val": Y_VAL[1:]}, "y_val has shape"),
        ({"x_val": X_VAL[:0], "y_val": Y_VAL[:0]}, "y_val has no target"),
        ({"where_train": np.ones(3, bool)}, "where_train has shape"),
        ({"where": np.arange(600).reshape(300, 2) % 2 == 0}, "no target for output 1"),
        ({"objective": "mixture"}, "objective must be"),
        ({"max_result_bytes": 100}, "Use fewer draws"),
        ({"stats": jax.tree.map(lambda leaf: leaf[:1], STATS)}, "at least 2"),
        ({"x_train": (batch for batch in [X_TRAIN])}, "cannot be lined up with y_train"),
    ],
)
def test_bad_input_is_refused_by_name(changes, message):
    good = dict(zip(("x_train", "y_train", "x_val", "y_val"), DATA, strict=True), stats=STATS)
    with pytest.raises((TypeError, ValueError), match=message):
        condition(NET, WEIGHTS, **good | changes)


def test_a_traced_call_and_several_heads_are_refused_with_a_remedy():
    with pytest.raises(TypeError, match="outside jit"):
        jax.eval_shape(lambda stats: condition(NET, WEIGHTS, stats, *DATA), STATS)
    heads = mcbn.from_functions(batch_stats, lambda p, s, x: {"size": apply(p, s, x)})
    with pytest.raises(TypeError, match="one head of several"):
        condition(heads, WEIGHTS, STATS, *DATA)


def test_a_stored_file_of_version_2_predicts_as_it_did():
    stats, fit = mcbn.load(ROOT / "tests/data/version_2_conditioned.npz", params=WEIGHTS)
    prediction = predict(fit, np.array([[0.5, -0.5], [20.0, 5.0]]), stats=stats)
    close(prediction.mean, [[0.37579, -3.3142], [20.501, -52.875]], 1e-3)
    close(prediction.std, [[0.18409, 0.27179], [8.5978, 10.373]], 1e-3)

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import mcbn_jax as mcbn
from mcbn_jax._checks.units import check_rescaling
from tests.helpers import close, normal, problem, same

F = 2 * normal(9, 5, 3)


def test_targets_never_broadcast():
    """Outputs [N, 1] against targets [N] would silently score all N² pairs."""
    column, y = mcbn.summarize(F[..., :1], mcbn.Gaussian(1.0)), normal(5)
    same(column.log_prob(y), column.log_prob(y[:, None]))
    same(
        mcbn.summarize(F[..., 0], mcbn.Gaussian(1.0)).log_prob(y[:, None]), column.log_prob(y)[:, 0]
    )
    with pytest.raises(ValueError, match=r"y has shape \(3,\)"):
        mcbn.summarize(F, mcbn.Gaussian(1.0)).log_prob(np.zeros(3))


def test_nan_gives_no_label():
    same(mcbn.summarize([[[np.nan, 1.0], [3.0, 2.0]]], mcbn.Categorical()).labels, [-1, 0])
    prediction = mcbn.summarize(F, mcbn.Categorical())
    assert np.isnan(jax.jit(prediction.log_prob)(jnp.array([-1, 3, 0, 1, 2]))).sum() == 2


def test_results_are_immutable_and_readable():
    prediction = mcbn.summarize([[1.0, 2.0]], mcbn.Gaussian(4.0))
    with pytest.raises(dataclasses.FrozenInstanceError):
        prediction.mean = 0
    assert "  std            (2,)  [0.5, 0.5]" in repr(prediction).splitlines()
    assert "mutual_information" in repr(mcbn.summarize(F, mcbn.Categorical()))
    assert repr(problem().stats["norm_0"]).startswith("LayerStats(shape=(11, 6), mean=[")
    assert "ShapeDtypeStruct" in repr(jax.eval_shape(lambda: prediction))
    assert repr(mcbn.Bernoulli(from_logits=False)) == "Bernoulli(temperature=1, from_logits=False)"


SPREAD = mcbn.Gaussian([1.0, 2.0, 4.0])
SCALE, OFFSET = np.array([2.0, -3.0, 0.5]), np.array([10.0, 0.0, -1.0])


def test_rescaling_gives_the_prediction_of_the_rescaled_targets():
    prediction = mcbn.summarize(F, SPREAD, full_cov=True)
    moved, noise = F * SCALE + OFFSET, SCALE**2 / [1, 2, 4]
    cov = np.stack([np.cov(moved[:, n].T, bias=True) + np.diag(noise) for n in range(5)])
    expected = mcbn.RegressionPrediction(moved.mean(0), moved.var(0), np.tile(noise, (5, 1)), cov)
    close(prediction.rescale(SCALE, OFFSET), expected)
    traced = jax.jit(mcbn.RegressionPrediction.rescale)
    close(traced(prediction, SCALE, OFFSET), expected)
    assert np.isnan(traced(prediction, 0 * SCALE, OFFSET).mean).all()
    gradient = jax.jit(jax.grad(lambda scale: prediction.rescale(scale).std.sum()))(SCALE)
    close(gradient, np.sign(SCALE) * np.asarray(prediction.std).sum(0))


def test_rescaling_outputs_without_an_axis_by_a_scale_whose_square_is_out_of_range():
    small = mcbn.RegressionPrediction(*np.float32([[1e-15], [1e-30], [0]]), np.float32([[[1e-30]]]))
    large = small.rescale(-1e25)
    close((large.mean / 1e10, large.var / 1e20), (-np.ones(1), np.ones(1)))
    close(large.cov / 1e20, np.ones((1, 1, 1)))


@pytest.mark.parametrize(
    ("scale", "offset", "match"),
    [
        ([1, 0, 1], 0, "scale must be finite and not zero"),
        (np.nan, 0, "scale must be finite"),
        (1, np.inf, "offset must be finite"),
        ([1, 2], 0, "scale has 2 values, but the model has 3"),
        (1, np.ones((5, 3)), "offset must be a scalar or one value per output"),
    ],
)
def test_a_bad_scale_or_offset_is_refused(scale, offset, match):
    with pytest.raises(ValueError, match=match):
        mcbn.summarize(F, SPREAD, full_cov=True).rescale(scale, offset)


@pytest.mark.parametrize(
    ("scale", "offset", "match"),
    [
        (1.0, 1.7e9, "too coarse"),
        (1e20, 0, "variance infinite"),
        (1e-22, 0, "variance zero"),
        (1e-50, 0, "too small"),
        (1e50, 0, "would be infinite"),
    ],
)
def test_units_that_float32_cannot_hold_need_64_bits(scale, offset, match):
    prediction = mcbn.summarize(F, SPREAD, full_cov=True)
    mean, std = np.asarray(prediction.mean, float), np.asarray(prediction.std)
    with pytest.raises(ValueError, match=f"{match}.*jax_enable_x64"):
        prediction.rescale(scale, offset)
    with jax.enable_x64():
        wide = prediction.rescale(scale, offset)
        close(((np.asarray(wide.mean) - offset) / scale, np.asarray(wide.std) / scale), (mean, std))


def test_an_offset_is_judged_by_the_typical_row():
    mean, zeros = np.float32([0, 1, np.nan, 2]), np.zeros(4, np.float32)
    one_sharp_row = mcbn.RegressionPrediction(mean, zeros, np.float32([1, 1e-12, np.nan, 1]))
    same(one_sharp_row.rescale(1, 1e5).mean, mean + 1e5)
    with pytest.raises(ValueError, match="too coarse"):
        mcbn.RegressionPrediction(mean, zeros, zeros).rescale(1, 1e9)


@pytest.mark.parametrize("name", ["scale", "offset"])
def test_the_quick_test_on_the_device_hides_no_refusal(name):
    prediction = mcbn.summarize(F, SPREAD)
    mean, var = np.asarray(prediction.mean, float), np.asarray(prediction.var, float)

    def is_refused(call, *arguments):
        try:
            call(*arguments)
        except ValueError:
            return True
        return False

    outcomes = set()
    for value in np.logspace(-25, 25, 501):
        units = [*map(np.float32, ({"scale": 1, "offset": 0} | {name: value}).values())]
        in_float64 = is_refused(check_rescaling, mean, var, *units, np.dtype("float32"))
        assert is_refused(prediction.rescale, *units) == in_float64
        outcomes.add(in_float64)
    assert outcomes == {False, True}


@pytest.mark.parametrize("read", [np.asarray, jnp.asarray, np.ndarray.tolist])
@pytest.mark.parametrize(
    ("of_mean", "of_var", "lined_up"),
    [
        ((12, 1), (12,), (12, 1)),
        ((12,), (12, 1), (12,)),
        ((12,), (), ()),
        ((), (12,), (12,)),
        ((12, 3), (3,), (3,)),
        ((12, 3), (12, 1), (12, 1)),
    ],
)
def test_a_regression_built_by_hand_scores_each_row_once(of_mean, of_var, lined_up, read):
    mean, var = np.asarray(normal(*of_mean)), np.asarray(np.exp(normal(*of_var, seed=1)))
    prediction = mcbn.RegressionPrediction(read(mean), 0, read(var))
    shape = of_mean or of_var
    y, std = normal(*shape, seed=2), np.broadcast_to(np.sqrt(var).reshape(lined_up), shape)
    expected = -stats.norm.logpdf(y, mean, std)
    close(prediction.std, std)
    close(prediction.rescale(2.0).std, 2 * std)
    close(prediction.log_prob(y), -expected)
    close(mcbn.metrics.nll(prediction, y), expected.mean())
    close(mcbn.metrics.compare(prediction, prediction, y).overall.value, expected.mean())


def test_a_classification_built_by_hand_scores_each_row_once():
    z, y = normal(12, 1), np.arange(12) % 2
    probs = special.expit(z)
    binary = mcbn.ClassificationPrediction(np.log(probs), np.zeros(12), np.log(1 - probs[:, 0]))
    close(binary.mutual_information, stats.bernoulli.entropy(probs))
    rows = np.log(np.hstack([1 - probs, probs])).tolist()
    for entropy in (0.1, np.full((12, 1), 0.1)):
        classes = mcbn.ClassificationPrediction(rows, entropy)
        close(classes.mutual_information, stats.bernoulli.entropy(probs[:, 0]) - 0.1)
        nll = mcbn.metrics.compare(classes, classes, y)["nll"].value
        close(nll, -stats.bernoulli.logpmf(y, probs[:, 0]).mean())


@pytest.mark.parametrize(
    ("kind", "shapes", "culprit"),
    [
        (mcbn.RegressionPrediction, [(5, 3), (5,), (5, 3)], "epistemic_var"),
        (mcbn.RegressionPrediction, [(5, 1), (), (5, 5)], "aleatoric_var"),
        (mcbn.RegressionPrediction, [(5,), (), (2, 5)], "aleatoric_var"),
        (mcbn.RegressionPrediction, [(5, 3), (), (), (5, 3)], "cov"),
        (mcbn.RegressionPrediction, [(5, 3), (), (), (4, 3, 3)], "cov"),
        (mcbn.ClassificationPrediction, [(5, 3), (5, 3)], "expected_entropy"),
        (mcbn.ClassificationPrediction, [(5, 3), (), (5,)], "log_complement"),
    ],
)
def test_fields_that_do_not_fit_together_are_refused(kind, shapes, culprit):
    with pytest.raises(ValueError, match=f"^{culprit} has shape"):
        kind(*map(np.ones, shapes))
    with pytest.raises(ValueError, match=f"^{culprit} has shape"):
        jax.eval_shape(kind, *map(np.ones, shapes))


def test_host_fields_are_copied_in_their_own_precision():
    mean, var = 1e9 + np.arange(3.0), pd.Series([1.0, 2.0, 3.0])
    prediction = mcbn.RegressionPrediction(mean, var, var)
    mean[:], var.iloc[:] = 0, 0
    assert (prediction.mean - 1e9).tolist() == [0, 1, 2]
    assert prediction.var.tolist() == [2, 4, 6]


def test_trees_that_describe_a_prediction():
    means, var, y = normal(4, 5), np.exp(normal(5, seed=1)), normal(5, seed=2)
    in_axes = mcbn.RegressionPrediction(0, 0, None)
    stacked = mcbn.RegressionPrediction(means, 0 * means, var)
    scores = jax.vmap(mcbn.metrics.nll, (in_axes, None))(stacked, y)
    close(scores, -stats.norm.logpdf(y, means, np.sqrt(var)).mean(1))
    shapes = mcbn.RegressionPrediction(*3 * [jax.ShapeDtypeStruct((5,), np.float32)])
    assert jax.eval_shape(lambda prediction: prediction.std, shapes).shape == (5,)
    specs = mcbn.RegressionPrediction(*3 * [jax.sharding.PartitionSpec("rows")])
    assert specs.mean == jax.sharding.PartitionSpec("rows")


def test_one_row_keeps_its_covariance():
    prediction = mcbn.summarize(F, SPREAD, full_cov=True)
    row = mcbn.RegressionPrediction(*(leaf[0] for leaf in jax.tree.leaves(prediction)))
    with jax.numpy_rank_promotion("allow"):
        close(row.rescale(2.0).cov, 4 * prediction.cov[0])


@pytest.mark.parametrize(
    ("likelihood", "full_cov"),
    [(mcbn.Gaussian(4.0), True), (mcbn.Categorical(2.0), False), (mcbn.Bernoulli(), False)],
)
def test_a_mix_of_members_is_the_prediction_from_all_their_draws(likelihood, full_cov):
    samples = 3 * normal(4, 1, 5, 3, seed=1) + normal(4, 6, 5, 3)

    def summary(draws):
        return mcbn.summarize(draws, likelihood, full_cov=full_cov)

    pooled = summary(samples.reshape(24, 5, 3))
    close(mcbn.mix([summary(each) for each in samples]), pooled)
    close(jax.jit(lambda each: mcbn.mix(jax.vmap(summary)(each)))(samples), pooled)


def test_a_mix_keeps_the_two_variances_apart_and_refuses_unlike_members():
    means, noise = 1e4 + normal(3, 5), np.exp(normal(3, 5, seed=1))
    members = [mcbn.RegressionPrediction(m, 0.5, v) for m, v in zip(means, noise, strict=True)]
    mixed = mcbn.mix(tuple(members))
    close((mixed.epistemic_var, mixed.aleatoric_var), (0.5 + means.var(0, float), noise.mean(0)))
    with pytest.raises(ValueError, match="differ in their kind, their shapes"):
        mcbn.mix([members[0], mcbn.RegressionPrediction(means[0, :2], 0.5, 1.0)])
    with pytest.raises(ValueError, match="no axis of members"):
        mcbn.mix(members[0])
    for bad in ([], means, [{"head": members[0]}]):
        with pytest.raises(TypeError, match="list of predictions"):
            mcbn.mix(bad)


def test_vmap_keeps_a_scalar_variance_with_its_member():
    stacked = jax.vmap(lambda var: mcbn.RegressionPrediction(np.zeros((5, 3)), 0.0, var))
    close(mcbn.mix(stacked(np.array([1.0, 2.0, 6.0]))).var, np.full((5, 3), 3.0))
    stacked = jax.vmap(lambda h: mcbn.ClassificationPrediction(np.log(np.full((3, 2), 0.5)), h))
    close(mcbn.mix(stacked(np.array([0.1, 0.2, 0.6]))).expected_entropy, np.full(3, 0.3))


def test_what_is_no_distribution_is_warned_of():
    probs = special.softmax(normal(5, 3), axis=1)
    for arguments in [(probs, 0.0), (np.log(probs[:, 0]), 0.0), (np.log(probs), 0.0, 1 - probs)]:
        with pytest.warns(UserWarning, match="do not sum to 1"):
            mcbn.ClassificationPrediction(*arguments)
    with pytest.warns(UserWarning, match="aleatoric_var has negative values"):
        mcbn.RegressionPrediction(probs, 0.0, np.log(probs))

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import mcbn_jax as mcbn
from mcbn_jax import conformal, metrics
from tests.helpers import close, normal, same


def standard(*shape):
    return mcbn.summarize(np.zeros((1, *shape)), mcbn.Gaussian(1.0))


@pytest.mark.parametrize(
    ("n", "level", "expected"),
    [(19, 0.9, 18), (8, 0.9, np.inf), (9, 0.9, 9), (99, 0.07, 7), (19, np.float32(0.8), 16)],
)
def test_the_finite_sample_rank(n, level, expected):
    """Coverage needs rank ceil((n + 1) * level), which rounding must not push up by one."""
    y, where = np.arange(1.0, 121), np.arange(120) < n
    assert conformal.fit(standard(n), y[:n], level=level) == expected
    masked = jax.jit(lambda where: conformal.fit(standard(120), y, level=level, where=where))
    assert masked(where) == expected
    assert jax.jit(conformal.fit)(standard(120), y, level=level, where=where) == expected


def test_intervals_scale_with_the_standard_deviation():
    prediction = mcbn.RegressionPrediction(jnp.ones(2), jnp.array([4.0, 0.0]), jnp.zeros(2))
    same(conformal.interval(prediction, 2.0), (np.array([-3, 1]), np.array([5, 1])))
    same(conformal.interval(prediction, np.inf)[1], [np.inf, np.inf])


def test_coverage_is_exact_for_a_wrong_model_and_each_output():
    y = np.random.default_rng(0).standard_t(2, (4000, 10, 2)) * [1, 50]

    def covered(y):
        threshold = conformal.fit(standard(9, 2), y[:9], level=0.8)
        return jnp.abs(y[9]) <= conformal.interval(standard(1, 2), threshold)[1][0]

    close(jax.vmap(covered)(y).mean(0), [0.8, 0.8], 0.012)


@pytest.mark.parametrize("likelihood", [mcbn.Categorical(), mcbn.Bernoulli()])
def test_label_sets_hold_the_ranked_share_of_their_calibration_set(likelihood):
    prediction = mcbn.summarize(normal(3, 33, 3, 4), likelihood)
    y = np.random.default_rng(0).integers(0, 2, prediction.labels.shape)
    threshold = conformal.fit(prediction, y, level=0.9)
    rank = int(np.ceil(0.9 * (y.size + 1)))
    close(threshold, np.sort(1 - np.exp(prediction.log_prob(y)), axis=None)[rank - 1])
    sets = conformal.label_sets(prediction, threshold)
    assert sets.dtype == bool and sets.shape[:-1] == y.shape
    close(metrics.coverage(sets, y), rank / y.size)
    assert conformal.label_sets(prediction, np.inf).all()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("likelihood", "shape", "of_threshold"),
    [
        (mcbn.Categorical(), (60, 5, 4), (4,)),
        (mcbn.Bernoulli(), (60, 5, 3), (3, 2)),
        (mcbn.Bernoulli(), (300,), (2,)),
    ],
)
def test_each_class_has_the_rank_of_its_own_labels(wrap, likelihood, shape, of_threshold):
    prediction = mcbn.summarize(normal(1, *shape), likelihood)
    rng, labels = np.random.default_rng(0), prediction.labels.shape
    y = rng.choice(3, labels, p=[0.8, 0.19, 0.01]) % of_threshold[-1]
    where = rng.random(labels) < 0.8
    fit = wrap(lambda y, w: conformal.fit(prediction, y, level=0.8, where=w, per_class=True))
    threshold = fit(np.where(where, y, 255), where)
    assert threshold.shape == of_threshold
    scores = 1 - np.exp(prediction.log_prob(y))
    held = np.take_along_axis(conformal.label_sets(prediction, threshold), y[..., None], -1)[..., 0]
    for *output, label in np.ndindex(of_threshold):
        own = (..., *output)
        is_counted = (where & (y == label))[own]
        ordered = np.append(np.sort(scores[own][is_counted]), np.inf)
        rank = -(-4 * len(ordered) // 5)
        close(threshold[(*output, label)], ordered[rank - 1])
        assert held[own][is_counted].sum() == min(rank, is_counted.sum())


def test_a_rare_class_is_covered_only_by_a_threshold_of_its_own():
    rng = np.random.default_rng(0)
    y = (rng.random((500, 800)) < 0.05).astype(int)
    logits = 2 * (rng.standard_normal(y.shape) + 2 * y - 1) + special.logit(0.05)

    def holds_the_rare(logits, y, per_class):
        first, second = (mcbn.summarize(x[None], mcbn.Bernoulli()) for x in jnp.split(logits, 2))
        threshold = conformal.fit(first, y[:400], level=0.9, per_class=per_class)
        return conformal.label_sets(second, threshold)[:, 1]

    pooled, apart = (
        jax.vmap(holds_the_rare, (0, 0, None))(logits, y, each)[y[:, 400:] == 1].mean()
        for each in (False, True)
    )
    assert pooled < 0.3 and 0.9 <= apart < 0.95


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.filterwarnings("ignore:Some rows lack")
def test_a_joint_band_holds_the_ranked_share_of_whole_rows(wrap):
    std, where = np.exp(normal(50, 3, 4, seed=1)), normal(50, 3, 4, seed=2) < 1
    where[0] = False
    y = np.where(where, std * normal(50, 3, 4), np.nan)
    prediction = mcbn.RegressionPrediction(0 * std, 0.0, std**2)
    threshold = wrap(lambda y, w: conformal.fit(prediction, y, level=0.8, where=w, joint=True))(
        y, where
    )
    close(threshold, np.sort(np.nanmax(np.abs(y / std)[1:], axis=(1, 2)))[39])
    band = conformal.interval(prediction, threshold)
    close(metrics.coverage(band, y, where=where, joint=True), 40 / 49)
    assert metrics.coverage(band, y, where=where) > 0.95


def test_joint_label_sets_hold_all_of_a_row():
    prediction = mcbn.summarize(normal(1, 49, 5), mcbn.Bernoulli())
    y = normal(49, 5) + normal(49, 5, seed=1) > 0
    sets = conformal.label_sets(prediction, conformal.fit(prediction, y, level=0.8, joint=True))
    assert np.take_along_axis(sets, y[..., None].astype(int), -1).all((1, 2)).sum() == 40
    close(metrics.coverage(sets, y, joint=True), 40 / 49)
    with pytest.raises(ValueError, match="Ask for one of them"):
        conformal.fit(prediction, y, level=0.8, joint=True, per_class=True)


@pytest.mark.parametrize("joint", [False, True])
def test_quantiles_move_out_or_in_by_their_ranked_miss(joint):
    y, center = normal(99, 2) * [3, 0.1], normal(99, 2, seed=1) / 10
    quantiles = center - 1, center + 1
    scores = np.maximum(quantiles[0] - y, y - quantiles[1])
    expected = np.sort(scores.max(1) if joint else scores, axis=0)[89]
    for fit in (conformal.fit, jax.jit(conformal.fit, static_argnames="joint")):
        threshold = fit(quantiles, y, level=0.9, joint=joint)
        close(threshold, expected)
        band = conformal.interval(quantiles, threshold)
        close(band, (center - 1 - expected, center + 1 + expected))
        close(metrics.coverage(band, y, joint=joint), 90 / 99)
    assert joint or threshold[1] < 0
    same(conformal.interval(quantiles, conformal.fit(quantiles, y, level=0.995))[1], np.inf + y)


def saturated():
    return mcbn.summarize(np.tile([0.0, -20, -40, -60], (1, 20, 1)), mcbn.Categorical())


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_labels_too_improbable_for_one_minus_p_keep_their_rank(wrap, tmp_path):
    threshold = wrap(conformal.fit)(saturated(), np.arange(20) % 2, level=0.9)
    np.save(tmp_path / "threshold.npy", threshold)
    for stored in (threshold, float(threshold), np.load(tmp_path / "threshold.npy")):
        same(wrap(conformal.label_sets)(saturated(), stored), [[1, 1, 0, 0]] * 20)
    assert (1 - saturated().probs <= threshold).all()  # The plain rule errs on the safe side.


@pytest.mark.parametrize("threshold", [0.0, 0.3, 1 - 2**-24, 1.0, 2.0])
def test_a_threshold_on_one_minus_p_keeps_its_meaning(threshold):
    logits = np.array([[[0.0, -1, -15, -20, -200]]])
    prediction = mcbn.summarize(logits, mcbn.Categorical())
    expected = np.float32(1 - special.softmax(logits[0], -1)) <= np.float32(threshold)
    same(conformal.label_sets(prediction, threshold), expected)


@pytest.mark.parametrize("level", [0.2, 0.5, 0.7, 0.9])
def test_confident_mistakes_get_the_sets_of_exact_arithmetic(level):
    logits, y = 20 * normal(99, 6), np.arange(99) % 6
    scores = -special.log_softmax(logits.astype(float), -1)
    exact = np.sort(scores[np.arange(99), y])[round(100 * level) - 1]
    prediction = mcbn.summarize(logits[None], mcbn.Categorical())
    sets = conformal.label_sets(prediction, conformal.fit(prediction, y, level=level))
    same(sets, scores <= exact)


@pytest.mark.optimized
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_targets_that_tie_with_the_threshold_are_covered(wrap):
    """Each output is a case of its own: a constant prediction of targets that are 0 or 1."""
    rng = np.random.default_rng(0)
    means = np.append(0.25250089, rng.uniform(-2, 3, 2000))
    taus = np.concatenate([[12.1111889], rng.uniform(0.1, 30, 1000), np.full(1000, 4.0)])
    prediction = mcbn.summarize(np.tile(means, (1, 100, 1)), mcbn.Gaussian(taus))
    y = np.tile(np.arange(100.0)[:, None] % 2, 2001)
    threshold = wrap(lambda y: conformal.fit(prediction, y, level=0.9))(y)
    close(threshold, np.maximum(np.abs(means), np.abs(1 - means)) * np.sqrt(taus), 1e-5)
    for interval in (conformal.interval, jax.jit(conformal.interval)):
        same(metrics.coverage(interval(prediction, threshold), y), 1.0)


@pytest.mark.optimized
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_ties_are_covered_where_the_standard_deviation_is_a_power_of_two(wrap):
    """No slack is added to these scores, so they must be exact."""
    rng = np.random.default_rng(0)
    var = 4.0 ** rng.integers(-6, 6, 500) * (1 + rng.integers(-1, 2, 500) * 2.0**-23)
    var, y = np.tile(var, (20, 1)), np.tile(rng.integers(-999, 999, 500) / 8, (20, 1))
    prediction = mcbn.RegressionPrediction(0 * var, 0 * var, var)
    threshold = wrap(lambda prediction: conformal.fit(prediction, y, level=0.9))(prediction)
    same(metrics.coverage(conformal.interval(prediction, threshold), y), 1.0)


def test_refusals():
    with pytest.raises(ValueError, match="level must lie between"):
        conformal.fit(standard(3), np.zeros(3), level=90)
    with pytest.raises(ValueError, match="prediction holds NaN"):
        conformal.fit(jax.tree.map(lambda v: v * np.nan, standard(3)), np.zeros(3), level=0.5)
    with pytest.raises(ValueError, match="per_class is for classifiers"):
        conformal.fit(standard(3), np.zeros(3), level=0.5, per_class=True)
    with pytest.raises(ValueError, match=r"for each class of shape \(4,\)"):
        conformal.label_sets(saturated(), np.ones(3))
    with pytest.raises(TypeError, match="must be a ClassificationPrediction"):
        conformal.label_sets(standard(3), 0.5)

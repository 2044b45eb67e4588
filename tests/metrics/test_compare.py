import tracemalloc

import jax
import numpy as np
import pytest
import scoringrules
from scipy import special, stats

import mcbn_jax as mcbn
from mcbn_jax.metrics import compare
from tests.helpers import KEY, close, normal, same

pytestmark = pytest.mark.filterwarnings("error")


def gaussian(mean, var):
    mean = np.asarray(mean, np.float32)
    half = np.full_like(mean, var) / 2
    return mcbn.RegressionPrediction(mean, half, half)


# The elements of a row share most of their error, so resampling elements would be far too narrow.
Y = normal(60, 1, 1) + 0.2 * normal(60, 5, 2, seed=1)
MASK = normal(60, 5, 2, seed=2) > normal(60, 1, 1, seed=3) / 2 - 0.5
MASK[0] = False
GOOD, POOR = gaussian(0.5 * Y, 0.3), gaussian(0 * Y, 0.8)


def elements(prediction):
    mean, std = prediction.mean.astype(float), np.sqrt(prediction.var)
    return {
        "nll": -stats.norm.logpdf(Y, mean, std),
        "crps": scoringrules.crps_normal(Y, mean, std),
        "rmse": (Y - mean) ** 2,
    }


def check_against_scipy(actual, value, other, mask, finish=lambda mean: mean):
    sums = [(part * mask).reshape(60, -1).sum(1)[MASK.any((1, 2))] for part in (value, other, 1)]

    def difference(value, other, count, axis=-1):
        return finish(value.sum(axis) / count.sum(axis)) - finish(other.sum(axis) / count.sum(axis))

    low, high = stats.bootstrap(
        sums, difference, paired=True, method="percentile", confidence_level=0.9, random_state=0
    ).confidence_interval
    means = finish(value[mask].mean()), finish(other[mask].mean())
    close(actual[:3], (*means, difference(*sums)), 1e-6)
    np.testing.assert_allclose(actual[3:], (low, high), atol=0.06 * (high - low))


def test_dense_masked_regression_agrees_with_scipy():
    result = compare(GOOD, POOR, np.where(MASK, Y, np.nan), where=MASK, level=0.9)
    assert (result.num_rows, result.level) == (MASK.any((1, 2)).sum(), 0.9)
    good, poor = elements(GOOD), elements(POOR)
    check_against_scipy(result.overall, good["nll"], poor["nll"], MASK)
    for name, finish in [("nll", np.array), ("crps", np.array), ("rmse", np.sqrt)]:
        for d in range(2):
            actual = tuple(part[d] for part in result[name])
            check_against_scipy(
                actual, good[name][..., d], poor[name][..., d], MASK[..., d], finish
            )


def test_labels():
    logits, labels = 2 * Y.astype(float), (normal(60, 5, 2, seed=4) + Y > 0).astype(int)
    binary = [
        mcbn.ClassificationPrediction(special.log_expit(z), 0 * z, special.log_expit(-z))
        for z in (logits, -logits)
    ]
    result, probs = compare(*binary, labels), special.expit(logits)
    close(result["nll"].value, -stats.bernoulli.logpmf(labels, probs).mean((0, 1)))
    close(result["brier"].other, ((1 - probs - labels) ** 2).mean((0, 1)))
    close(result["accuracy"].value, ((logits > 0) == labels).mean((0, 1)))

    logits, labels = normal(60, 5, 3), labels.sum(-1)
    classes = [
        mcbn.ClassificationPrediction(special.log_softmax(z, -1), 0 * z[..., 0])
        for z in (logits, -logits)
    ]
    result, probs = compare(*classes, labels), special.softmax(logits, -1)
    close(result["nll"].value, -np.log(probs[np.eye(3, dtype=bool)[labels]]).mean())
    close(result["brier"].value, ((probs - np.eye(3)[labels]) ** 2).sum(-1).mean())
    close(result["accuracy"].other, (logits.argmin(-1) == labels).mean())
    close(result.overall, result["nll"], 1e-12)
    with pytest.raises(ValueError, match=r"a Categorical prediction .* but other is a Bernoulli"):
        compare(classes[0], binary[0], labels)


def test_a_million_sorted_rows_get_the_normal_interval_in_bounded_memory():
    y = np.sort(normal(10**6))
    first, second = gaussian(0 * y, 1), gaussian(0 * y + 1, 1)
    tracemalloc.start()
    nll = compare(first, second, y)["nll"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 80e6
    close(nll.difference, y.mean() - 0.5, 1e-6)  # Row by row, the difference is y - 1/2.
    close((nll.high - nll.low) / (2 * 1.96e-3), 1, 0.04)


def test_equal_predictions_differ_by_exactly_zero():
    result = compare(GOOD, GOOD, Y, where=MASK)
    assert not np.any([score[2:] for score in result.scores.values()])
    assert not np.any(result.overall[2:])


def test_only_a_key_changes_the_resamples():
    same(compare(GOOD, POOR, Y), compare(GOOD, POOR, Y))
    plain, keyed = compare(GOOD, POOR, Y).overall, compare(GOOD, POOR, Y, key=KEY).overall
    other = compare(GOOD, POOR, Y, key=jax.random.key(1)).overall
    assert plain.difference == other.difference and other.low not in (plain.low, keyed.low)


def test_one_infinite_score_decides_its_output_alone():
    var = np.full_like(Y, 0.3)
    var[3, 0, 0] = 0
    sharp = mcbn.RegressionPrediction(GOOD.mean, 0 * var, var)
    result = compare(POOR, sharp, Y)
    same(tuple(part[0] for part in result["nll"][1:]), (np.inf, -np.inf, -np.inf, -np.inf))
    close(np.array(result["nll"])[:, 1], np.array(compare(POOR, GOOD, Y)["nll"])[:, 1])
    assert np.isfinite(result["crps"]).all() and result.overall.high == -np.inf
    assert np.isnan(compare(sharp, sharp, Y).overall[2:]).all()


def test_too_few_rows():
    with pytest.raises(ValueError, match="y has 1 that count"):
        compare(GOOD, POOR, Y, where=np.arange(60) == 4)
    mask = np.ones_like(MASK)
    mask[1:, :, 1] = False
    with pytest.warns(UserWarning, match="only 1 row"):
        nll = compare(GOOD, POOR, Y, where=mask)["nll"]
    assert np.isfinite(nll.difference).all() and list(np.isnan(nll.low)) == [False, True]


def test_refusals():
    spoiled = gaussian(np.where(np.arange(60)[:, None, None] == 7, np.nan, Y), 1)
    with pytest.raises(ValueError, match=r"other cannot be scored in row 7.*`where=`"):
        compare(GOOD, spoiled, Y)
    assert np.isfinite(compare(GOOD, spoiled, Y, where=np.arange(60) != 7).overall).all()
    with pytest.raises(ValueError, match=r"\(60, 5, 2\), but other is a regression of shape \(9,"):
        compare(GOOD, gaussian(Y[:9], 1), Y)
    with pytest.raises(TypeError, match="other must be a prediction"):
        compare(GOOD, Y, Y)
    for level in (95, 1 - 1e-9, [0.5, 0.9]):
        with pytest.raises(ValueError, match="level must"):
            compare(GOOD, POOR, Y, level=level)
    with pytest.raises(TypeError, match="outside it"):
        jax.jit(compare)(GOOD, POOR, Y)


def test_the_table():
    y = np.ones((10, 1))
    result = compare(gaussian(y, 1), gaussian(0 * y, 1), y)
    assert repr(jax.jit(lambda same: same)(result)).splitlines() == [
        "score  prediction   other  difference      95% interval",
        "nll        0.9189   1.419        -0.5      [-0.5, -0.5]",
        "crps       0.2337  0.6024      -0.369  [-0.369, -0.369]",
        "rmse            0       1          -1          [-1, -1]",
        "On 10 rows. Lower is better.",
    ]
    assert "ShapeDtypeStruct" in repr(jax.eval_shape(lambda: result))
    assert result._repr_html_().count("<tr>") == 4
    assert "a&lt;b" in result._html(("new", "old"), outputs=["a<b"])
    y = Y.reshape(60, 10)
    lines = repr(compare(gaussian(y, 1), gaussian(0 * y, 1), y)).splitlines()
    assert len(lines) == 27 and lines[1].startswith("all") and "first 8 of 10" in lines[-1]


def test_targets_keep_their_64_bits():
    y, errors = 1e7 + 1e3 * normal(200).astype(float), 0.01 * normal(200, seed=1).astype(float)
    prediction = mcbn.RegressionPrediction(y + errors, np.zeros(200), np.full(200, 1e-4))
    close(compare(prediction, prediction, y)["rmse"].value, np.sqrt(np.mean(errors**2)), 1e-6)

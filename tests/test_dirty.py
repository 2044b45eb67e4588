"""On dirty data a result stays near the clean one, or the user is told."""

import dataclasses
import re
import warnings

import jax
import numpy as np
import pytest

import mcbn_jax as mcbn
from mcbn_jax import calibration, conformal, metrics, tau
from mcbn_jax._fitting.outliers import Outliers
from tests.helpers import KEY, close, normal, same
from tests.predictor import tiny
from tests.predictor.tiny import LABELS, NET, PARAMS, X_TRAIN, X_VAL, X, fit, truth


@dataclasses.dataclass
class Table:
    x_train: np.ndarray
    y_train: np.ndarray
    x: np.ndarray
    y: np.ndarray
    labels: np.ndarray

    @classmethod
    def clean(cls):
        y_train = truth(X_TRAIN) + 0.3 * normal(500, 2, seed=8)
        return cls(*map(np.array, (X_TRAIN, y_train, X_VAL, tiny.EVENLY_NOISY, LABELS)))

    def stats(self):
        return mcbn.sample_stats(KEY, NET, PARAMS, self.x_train, batch_size=16, num_samples=16)

    def samples(self, x=None):
        return np.asarray(
            mcbn.sample_outputs(NET, PARAMS, self.stats(), self.x if x is None else x)
        )


def told(call):
    """The result, and the warnings and notes about the data that came with it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call()
    words = [str(each.message) for each in caught]
    words += result.report.notes if isinstance(result, mcbn.Predictor) else []
    return result, " ".join(
        each for each in words if re.search("far off|copies|also in|rare", each)
    )


def with_a_head(samples):
    return samples, np.ones_like(samples)


def baseline(table):
    prediction = mcbn.summarize(table.samples(), mcbn.Gaussian(1.0))
    return metrics.constant_baseline(prediction, prediction, table.y, objective="nll").std[0]


def conformal_width(table):
    noise = mcbn.Gaussian(10.0)
    threshold = conformal.fit(mcbn.summarize(table.samples(), noise), table.y, level=0.9)
    low, high = conformal.interval(mcbn.summarize(table.samples(X), noise), threshold)
    return high - low


def conditioned(t):
    return calibration.condition(NET, PARAMS, t.stats(), t.x_train, t.y_train, t.x, t.y)


FITS = {
    "tau.fit": lambda t: tau.fit(t.samples(), t.y),
    "tau.fit by crps": lambda t: tau.fit(t.samples(), t.y, objective="crps"),
    "fit_scales": lambda t: calibration.fit_scales(with_a_head(t.samples()), t.y),
    "condition": conditioned,
    "fit_temperature": lambda t: calibration.fit_temperature(t.samples(), t.labels),
    "fit_temperature_streaming": lambda t: calibration.fit_temperature_streaming(
        NET, PARAMS, t.stats(), t.x, t.labels
    ),
    "constant_baseline": baseline,
    "conformal": conformal_width,
    "fit": lambda t: fit(t.x_train, t.x, t.y, y_train=t.y_train),
    "fit of labels": lambda t: fit(t.x_train, t.x, t.labels, mcbn.Categorical),
}


def sizes(result, table):
    """How unsure a fit leaves the predictions for clean rows."""
    if isinstance(result, mcbn.Predictor):
        if result.units is None:
            return np.array([result.predict(X).entropy.mean(), result.label_sets(X).mean()])
        low, high = result.interval(X)
        return np.array([result.predict(X).std.mean(), np.mean(high - low)])
    if not isinstance(result, mcbn.Likelihood):
        return np.mean(result)
    samples = table.samples(X)
    samples = with_a_head(samples) if isinstance(result, mcbn.Heteroscedastic) else samples
    prediction = mcbn.summarize(samples, result)
    return np.mean(prediction.entropy if isinstance(result, mcbn.Categorical) else prediction.std)


def spoil(table, how, rng):
    rows = rng.choice(400, rng.integers(1, 6), replace=False)
    if how == "repeats":
        source = rng.choice(rng.integers(80, 200), 400)
        table.x, table.y, table.labels = table.x[source], table.y[source], table.labels[source]
    elif how == "a rare class":
        source = rng.choice(np.flatnonzero(truth(X_VAL) @ [1, -1] > 1.5), 400)
        table.x = table.x[source] + 0.01 * normal(400, 3)
        table.y = truth(table.x) + 0.3 * normal(400, 2, seed=9)
        table.labels = table.labels[source]
    elif how == "ties":
        table.x, table.y = (
            table.x.round(),
            truth(table.x.round()) + (table.y - truth(table.x)).round(1),
        )
    else:
        value, name = how.split(" in ")
        size = -9999 if value == "sentinels" else 10 ** rng.uniform(0.5, 3)
        getattr(table, name)[rows, rng.integers(2)] = size
    return table


SPOILS = [
    f"{a} in {b}" for a in ("outliers", "sentinels") for b in ("x", "y", "x_train", "y_train")
]


@pytest.mark.parametrize("name", FITS)
def test_a_result_stays_near_the_clean_one_or_the_user_is_told(name):
    result, words = told(lambda: FITS[name](Table.clean()))
    assert not words
    clean = sizes(result, Table.clean())
    rng = np.random.default_rng(0)
    for how in [*SPOILS, "repeats", "a rare class", "ties"]:
        table = spoil(Table.clean(), how, rng)
        if how.endswith("y_train") and name not in ("fit", "condition"):
            continue
        result, words = told(lambda table=table: FITS[name](table))
        assert words or np.all(np.abs(np.log(sizes(result, table) / clean)) < np.log(2)), how


@pytest.mark.parametrize("name", ["x", "y"])
def test_fit_names_a_sentinel_s_row(name):
    table, row = Table.clean(), 391
    getattr(table, name)[row, 0] = -9999
    predictor, words = told(lambda: FITS["fit"](table))
    assert re.findall(r"Rows? (.*?) of (\w+)", words) == 2 * [(str(row), "x_val")]
    assert predictor.report.notes[0].startswith(f"Row {row} of x_val")


def test_fit_names_training_rows_and_its_file_keeps_them(tmp_path):
    table = Table.clean()
    table.y_train[[7, 300], 1] = -9999
    predictor, _ = told(lambda: FITS["fit"](table))
    predictor.save(tmp_path / "file")
    notes = mcbn.Predictor.load(tmp_path / "file", NET, PARAMS).report.notes
    assert notes[0].startswith("Rows 7, 300 of x_train")
    table.x_train[37, 2] = -9999
    for x_train, draws in [
        (table.x_train[:48], 16),
        (iter(table.x_train[:256].reshape(16, 16, 3)), 16),
    ]:
        assert "Row 37 of x_train" in told(lambda x=x_train, n=draws: fit(x, num_samples=n))[1]


@pytest.mark.parametrize("name", [name for name in FITS if name != "conformal"])
@pytest.mark.parametrize("sentinel", [-9999, 1e9])
def test_every_fit_names_the_row_of_a_sentinel_among_the_inputs(name, sentinel):
    table = Table.clean()
    table.x[123, 1], table.labels[123] = sentinel, sentinel < 0
    assert "Row 123 of" in told(lambda: FITS[name](table))[1]


def test_condition_names_a_row_of_a_long_table():
    table = Table.clean()
    table.x_train, table.y_train = np.tile(table.x_train, (20, 1)), np.tile(table.y_train, (20, 1))
    table.y_train[7777, 1] = -9999
    assert "Row 7777 of y_train" in told(lambda: conditioned(table))[1]


def test_heavy_tails_are_seldom_outliers():
    rng = np.random.default_rng(0)
    for size in (30, 200, 2000):
        assert (
            np.mean([Outliers.of(each).exist for each in rng.standard_t(3, (500, size, 1, 1))])
            < 0.06
        )


def test_fit_notes_copies_and_a_rare_class_but_not_discrete_rows():
    y = tiny.EVENLY_NOISY
    assert (
        "copies" in told(lambda: fit(x_val=X_VAL[:80].repeat(5, 0), y_val=y[:80].repeat(5, 0)))[1]
    )
    x = np.concatenate([X_TRAIN[:200], X_VAL[:200]])
    assert "also in x_train" in told(lambda: fit(x_val=x, y_val=truth(x) + y - truth(X_VAL)))[1]
    rare = truth(X_VAL)[:, 1] > truth(X_VAL)[:, 0] + 3.5
    assert "rare" in told(lambda: fit(y_val=rare, likelihood=mcbn.Categorical))[1]
    assert not told(lambda: fit(np.sign(X_TRAIN), np.sign(X_VAL), LABELS, mcbn.Categorical))[1]


def constant(probs, num_rows):
    return mcbn.summarize(np.tile(np.log(probs), (1, num_rows, 1)), mcbn.Categorical())


@pytest.mark.filterwarnings("error")
def test_compare_warns_where_a_few_unseen_labels_would_reverse_it():
    low, high = (
        mcbn.summarize(np.full((1, 100), np.log(p)), mcbn.Bernoulli()) for p in (1e-3, 1e-2)
    )
    three = [constant([0.5 - p / 2, 0.5 - p / 2, p], 100) for p in (1e-3, 1e-2)]
    for pair, y in [((low, high), np.zeros(100)), (three, np.arange(100) % 2)]:
        for first, second in (pair, pair[::-1]):
            with pytest.warns(UserWarning, match="too sure"):
                metrics.compare(first, second, y)
    rare = constant([0.99, 0.01], 2000), constant([0.999, 0.001], 2000)
    assert metrics.compare(*rare, np.arange(2000) < 20)["nll"].high < 0


@pytest.mark.parametrize("wobble", [-1e-6, 1e-6])
def test_ties_with_the_threshold_are_in_however_another_program_rounds(wobble):
    groups = np.arange(200) % 8
    for seed in range(20):
        outputs = 2 * normal(3, 8, 2, seed=seed)[:, groups]
        moved = outputs + wobble * normal(8, 2)[groups]
        labels, y = groups % 2, outputs.mean(0) + 0.1 * normal(8, 2, seed=1)[groups]

        first, second = (mcbn.summarize(f, mcbn.Categorical()) for f in (outputs, moved))
        threshold = conformal.fit(first, labels, level=0.8)
        same(conformal.label_sets(second, threshold), conformal.label_sets(first, threshold))

        first, second = (mcbn.summarize(f, mcbn.Gaussian(4.0, 0.0)) for f in (outputs, moved))
        threshold = conformal.fit(first, y, level=0.8)
        same(metrics.coverage(conformal.interval(second, threshold), y), 7 / 8)


def test_a_fitted_classifier_serves_logits_that_look_like_probabilities():
    predictor = fit(y_val=truth(X_VAL) + normal(400, 2) > 0, likelihood=mcbn.Bernoulli)
    x = normal(2000, 3, seed=5)
    x = x[(np.abs(tiny.outputs(predictor.stats, x) - 0.5) < 0.5).all((0, 2))][:32]
    with pytest.raises(ValueError, match="look like probabilities"):
        mcbn.predict(NET, PARAMS, predictor.stats, x, predictor.likelihood)
    logits = tiny.outputs(predictor.stats, x) / predictor.likelihood.temperature
    with warnings.catch_warnings(action="error"):
        close(predictor.predict(x).probs, (1 / (1 + np.exp(-logits))).mean(0))


@pytest.mark.parametrize("y", [tiny.Y_VAL, tiny.EVENLY_NOISY], ids=["draws", "standard pass"])
def test_a_huge_cell_in_a_request_spoils_its_row_alone(y):
    predictor, x = fit(y_val=5e4 * y, target_scale=5e4), X.copy()
    x[3, 0] = 9.97e36
    unscaled = mcbn.predict(NET, PARAMS, predictor.stats, x, predictor.likelihood)
    for found in (predictor.predict(x).mean, predictor.interval(x)[1], unscaled.rescale(5e4).mean):
        same(np.isfinite(found).any(1), np.arange(100) != 3)
    close(np.delete(predictor.interval(x), 3, 1), np.delete(predictor.interval(X), 3, 1))
    assert not np.isfinite(predictor.predict(x[3:4]).mean).any()
    with pytest.raises(ValueError, match="would make a mean or a variance infinite"):
        unscaled.rescale(1e25)


def test_a_traced_level_gives_the_rank_of_exact_arithmetic():
    rng = np.random.default_rng(0)
    counts = np.concatenate([np.arange(1, 1200), [6998], rng.integers(2**31 - 1, size=300)])
    ranks = jax.jit(jax.vmap(lambda level: conformal._thresholds._rank(counts, 0, level)))
    millionths = np.append(1000 * np.arange(1, 1000), rng.integers(1, 10**6, 1000))
    same(ranks(millionths / 1e6), -(-(counts + 1) * millionths[:, None] // 10**6))
    billionths = rng.integers(1, 10**9, 1000)
    levels = np.float32(billionths / 1e9)
    is_other = levels != np.float32((billionths / 1e9).round(6))
    assert (ranks(levels) >= -(-(counts + 1) * billionths[:, None] // 10**9))[is_other].all()
    standard = mcbn.summarize(np.zeros((1, 6998)), mcbn.Gaussian(1.0))
    assert jax.jit(conformal.fit)(standard, np.arange(1.0, 6999), level=0.999) == 6993


def test_fit_refuses_a_model_that_scales_by_its_batch_s_range():
    def apply(params, stats, x):
        return tiny.apply(params, stats, (x - x.min()) / (x.max() - x.min()))

    with pytest.raises(ValueError, match="depends on the other rows"):
        fit(net=tiny.network(apply))


@pytest.mark.parametrize(
    "keywords", [{"num_samples": 10**9}, {"num_samples": 20_000, "y_train": 0}]
)
def test_an_oversized_fit_names_its_own_remedies(keywords):
    if "y_train" in keywords:
        keywords = keywords | {"y_train": truth(X_TRAIN)}
    with pytest.raises(ValueError, match="Lower num_samples") as caught:
        fit(**keywords)
    assert "max_result_bytes" not in str(caught.value)


@pytest.mark.parametrize("unit", [1e-18, 1e18])
def test_errors_near_the_ends_of_float32_are_fitted(unit):
    samples, y = normal(5, 300) / 10, normal(300, seed=1)
    expected = tau.fit(samples, y, fit_scale=False).tau
    close(float(tau.fit(samples * unit, y * unit, fit_scale=False).tau) * unit**2, expected, 1e-3)


def test_sentinels_that_set_a_threshold_or_decide_a_comparison_are_named():
    narrow, wide = (mcbn.summarize(np.zeros((1, 400)), mcbn.Gaussian(t)) for t in (1.0, 0.25))
    y = normal(400)
    y[7] = -999
    assert not told(lambda: conformal.fit(narrow, y, level=0.9))[1]
    assert "Row 7 of y" in told(lambda: metrics.compare(narrow, wide, y))[1]
    y[100:160] = -999
    assert "Rows 7, 100, " in told(lambda: conformal.fit(narrow, y, level=0.9))[1]

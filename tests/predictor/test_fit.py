"""What `fit` chooses for a regression, and which rows decide what."""

import jax
import numpy as np
import pytest
from scipy import stats as distributions

import mcbn_jax as mcbn
from mcbn_jax.predictor._candidates import Candidate, Kind, Scores
from mcbn_jax.predictor._choice import displaces
from tests.helpers import KEY, close, normal, same
from tests.predictor import tiny
from tests.predictor.tiny import (
    EVENLY_NOISY,
    NET,
    OFFSET,
    PARAMS,
    ROWS,
    SCALE,
    X_TRAIN,
    X_VAL,
    Y_VAL,
    X,
    fit,
    fitted,
    truth,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def oracle(predictor, x):
    """The mean and the standard deviation, in the targets' units."""
    f, noise = tiny.outputs(predictor.stats, x), predictor.likelihood
    var = noise.variance_scale * f.var(0) + 1 / noise.tau
    return f.mean(0) * SCALE + OFFSET, np.sqrt(var) * SCALE


def test_the_rows_are_split_into_a_half_and_two_quarters():
    assert [len(part) for part in ROWS] == [200, 100, 100]
    assert sorted(np.concatenate(ROWS)) == list(range(400))
    assert 150 < ROWS.held_out.mean() < 250


def test_it_predicts_in_the_targets_units_and_covers_by_the_conformal_rows():
    predictor, y = fitted(), Y_VAL * SCALE + OFFSET
    mean, std = oracle(predictor, X_VAL)
    distances = np.abs(y - mean) / std
    threshold = np.sort(distances[ROWS.conformal], 0)[90]  # The 91st, which is ceil(101 * 0.9).
    close(predictor.threshold, threshold)
    close(predictor.report.coverage, (distances[ROWS.held_out] <= threshold).mean(0))
    mean, std = oracle(predictor, X)
    close((predictor.predict(X).mean, predictor.predict(X).std), (mean, std))
    close(predictor.interval(X), (mean - threshold * std, mean + threshold * std))


def test_the_report_scores_the_choice_and_a_constant_variance():
    report, y = fitted().report, Y_VAL * SCALE + OFFSET
    errors = y - (truth(X_VAL) * SCALE + OFFSET)
    of_standard = -distributions.norm.logpdf(errors, 0, np.sqrt((errors[ROWS.tuning] ** 2).mean(0)))
    of_choice = -distributions.norm.logpdf(y, *oracle(fitted(), X_VAL))
    assert report.choice != "standard pass" and report.verdict == "helps" and not report.notes
    close(report.tuning_nll["standard pass"], of_standard[ROWS.tuning].mean())
    close(report.tuning_nll[report.choice], of_choice[ROWS.tuning].mean())
    close(report.comparison["nll"].value, of_choice[ROWS.held_out].mean(0))
    close(report.comparison["nll"].other, of_standard[ROWS.held_out].mean(0))


def test_the_conformal_rows_set_only_the_threshold():
    x = X_VAL.copy()
    x[ROWS.conformal] *= 3
    first, second = fit(num_samples=32), fit(x_val=x, num_samples=32)
    assert np.all(second.threshold > first.threshold)
    parts = [(p.stats, p.likelihood, p._probe, p.report.comparison) for p in (first, second)]
    same(*parts)


def test_it_thins_where_that_costs_next_to_nothing(monkeypatch):
    predictor = fit(num_samples=32)
    assert predictor.report.num_passes == len(predictor.stats["norm"].mean) == 16
    assert "thinned from 32" in str(predictor.report)

    def badly(net, params, stats, x, **_):
        return jax.tree.map(lambda leaf: np.asarray(leaf)[[0] * 16], stats)

    monkeypatch.setattr("mcbn_jax.predictor._choice.thin", badly)
    assert fit(num_samples=32).report.num_passes == 32


def test_without_a_gain_it_keeps_the_standard_pass():
    predictor = fit(y_val=EVENLY_NOISY)
    report = predictor.report
    assert (report.choice, report.verdict, report.num_passes) == ("standard pass", "no gain", 1)
    assert report.comparison.overall.difference == 0 != report.rejected.overall.difference
    close(predictor.predict(X).mean, truth(X))


def test_draws_from_shifted_inputs_are_recentered_and_only_noted():
    report = fit(x_train=2 * X_TRAIN + 3).report
    assert (report.choice, report.verdict) == ("recentered draws", "helps")
    assert "draws disagree" in report.notes[0]


def test_the_held_out_rows_overrule_a_choice_that_is_clearly_worse():
    y = Y_VAL.copy()
    y[ROWS.held_out] = truth(X_VAL[ROWS.held_out]) + 1
    report = fit(y_val=y).report
    assert report.choice == "standard pass" and report.rejected.overall.low > 0
    assert "clearly worse" in report.notes[0]


def test_the_noise_does_not_collapse_where_the_draws_explain_all_errors():
    draws = mcbn.sample_stats(KEY, NET, PARAMS, X_TRAIN, batch_size=16, num_samples=16)
    f = tiny.outputs(draws, X_VAL)
    errors = f.var(0) * normal(400, 2, seed=5)  # They grow faster than the spread does.
    predictor = fit(y_val=f.mean(0) + errors)
    assert predictor.report.choice == "plain draws"
    assert np.all(1 / predictor.likelihood.tau > 1e-3 * (errors**2).mean(0))


def test_without_running_statistics_the_baseline_is_the_draws_average():
    net = mcbn.from_functions(tiny.batch_stats, tiny.apply)
    report = fit(net=net).report
    draws = mcbn.sample_stats(KEY, net, PARAMS, X_TRAIN, batch_size=16, num_samples=16)
    average = jax.tree.map(lambda leaf: np.asarray(leaf).mean(0, keepdims=True), draws)
    errors = (Y_VAL - tiny.outputs(average, X_VAL)[0])[ROWS.held_out]
    close(report.comparison["rmse"].other, np.sqrt((errors**2).mean(0)))
    assert list(report.tuning_nll) == ["standard pass", "plain draws"]
    assert "no running statistics" in report.notes[0]


def test_conditioning_corrects_what_the_draws_can_express(tmp_path):
    def targets(x):
        return (1.3 * truth(x) + 0.4 + 0.1 * normal(len(x), 2, seed=6)) * SCALE + OFFSET

    y_train, y = targets(X_TRAIN), targets(X_VAL)
    y_train[0, 1] = np.nan
    units = {"target_scale": SCALE, "target_offset": OFFSET}
    predictor = fit(y_val=y, y_train=y_train, where_train=np.isfinite(y_train), **units)
    assert (predictor.report.choice, predictor.report.verdict) == ("conditioned draws", "helps")
    assert np.all(predictor.report.comparison["rmse"].value < 0.15 * SCALE)
    assert "+ 0.0150 for fitting more" in str(predictor.report)
    predictor.save(tmp_path / "file")
    same(mcbn.Predictor.load(tmp_path / "file", NET, PARAMS).predict(X), predictor.predict(X))


def with_a_variance(params, stats, x):
    variance = (0.05 + 0.1 * (x**2 @ params["w"] ** 2)) ** 2
    return tiny.apply(params, stats, x), variance / 4


def test_a_variance_head_is_scaled():
    predictor = fit(net=tiny.network(with_a_variance), likelihood=mcbn.Heteroscedastic())
    _, variance = with_a_variance(PARAMS, {"norm": (0.0, 1.0)}, X_VAL)
    scale = ((Y_VAL - truth(X_VAL)) ** 2 / np.asarray(variance))[ROWS.tuning].mean(0)
    assert predictor.report.choice == "standard pass"
    close(predictor.likelihood.noise_scale, scale, 1e-3)


def test_dense_outputs_count_only_what_where_keeps():
    x_train, x = normal(100, 5, 3), normal(101, 5, 3, seed=1)
    y = truth(x) + 0.3 * normal(101, 5, 2, seed=2)
    where = normal(101, 5, seed=3) > -0.5
    where[:, 0], where[7], x[7] = True, False, np.nan
    predictor = fit(x_train, x, np.where(where[..., None], y, np.nan), where=where)
    rows = tiny.split_rows(KEY, where).held_out
    errors = (y - truth(x))[rows][where[rows]]
    close(predictor.report.comparison["rmse"].other, np.sqrt((errors**2).mean(0)))
    assert len(rows) == 25 and predictor.threshold.shape == (2,)


def test_a_small_validation_set_is_warned_of_with_the_number_needed():
    with pytest.warns(UserWarning) as caught:
        predictor = fit(x_val=X_VAL[:41], y_val=Y_VAL[:41], level=0.99)
    assert [str(each.message) for each in caught] == list(predictor.report.notes)
    assert all("has 41 rows" in note and "396" in note for note in predictor.report.notes)
    assert caught[0].filename == tiny.__file__
    assert predictor.report.verdict == "too few rows to tell"
    assert np.isinf(predictor.threshold).all()
    assert np.isfinite(fit(level=0.99).threshold).all()


def test_a_candidate_must_win_by_a_standard_error_and_keep_its_accuracy():
    noise = np.resize([1.0, -1.0], 100)  # The standard error of its mean is 0.1.

    def candidate(kind, nll, misses=0):
        scores = Scores(nll, 1.0 * (np.arange(100) < misses), np.ones(100, int))
        return Candidate(kind, None, None, scores)

    standard = candidate(Kind.STANDARD, np.zeros(100))
    assert not displaces(candidate(Kind.PLAIN, noise - 0.09), standard)
    assert displaces(candidate(Kind.PLAIN, noise - 0.11), standard)
    assert not displaces(candidate(Kind.PLAIN, np.full(100, -1e-4)), standard)
    assert not displaces(candidate(Kind.CONDITIONED, noise - 0.11), standard)
    assert displaces(candidate(Kind.PLAIN, noise - 1, misses=2), standard)
    assert not displaces(candidate(Kind.PLAIN, noise - 1, misses=8), standard)


def test_other_values_compile_nothing_and_progress_is_shown(compiles, capsys):
    fitted()
    compiles.clear()
    fit(y_val=Y_VAL * 2 + 1, target_scale=2, target_offset=1, level=0.8, progress=True)
    assert not compiles
    assert "recentered draws" in capsys.readouterr().err


def test_a_mesh_changes_no_result():
    mesh = jax.make_mesh((4,), ("devices",), devices=jax.devices("cpu"))
    spread = fit(mesh=mesh, memory_budget=2**20)
    close(spread.interval(X, mesh=mesh), fit().interval(X), 1e-3)

"""What `fit` chooses for a regression, and which rows decide what."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy import stats as distributions

import mcbn_jax as mcbn
from tests.helpers import KEY, close, normal, same
from tests.predictor import tiny
from tests.predictor.tiny import (
    EVENLY_NOISY,
    NET,
    OFFSET,
    PARAMS,
    SCALE,
    X_TRAIN,
    X_VAL,
    Y_VAL,
    X,
    fit,
    fitted,
    truth,
    unseen,
    wavy,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def oracle(predictor, x):
    """The mean and the standard deviation, in the targets' units."""
    f, noise = tiny.outputs(predictor.stats, x), predictor.likelihood
    var = noise.variance_scale * f.var(0) + 1 / noise.tau
    return f.mean(0) * SCALE + OFFSET, np.sqrt(var) * SCALE


def unseen_prediction():
    """That of `fitted`, from the public functions."""
    x, y = X_VAL[tiny.ORDER], Y_VAL[tiny.ORDER]
    found = mcbn.calibration.cross_fit(NET, PARAMS, fitted().stats, x, y, mcbn.Gaussian)
    close(found.likelihood, fitted().likelihood)
    in_order = jax.tree.map(lambda leaf: leaf[np.argsort(tiny.ORDER)], found.prediction)
    return in_order.mean * SCALE + OFFSET, np.asarray(in_order.std) * SCALE


def test_it_predicts_in_the_targets_units_and_covers_by_unseen_rows():
    predictor, (mean, std) = fitted(), unseen_prediction()
    distances = np.abs(Y_VAL * SCALE + OFFSET - mean) / std
    threshold = np.sort(distances, 0)[360]  # The 361st, which is ceil(401 * 0.9).
    close(predictor.threshold, threshold)
    covered = unseen(lambda rows: distances <= np.sort(distances[rows], 0)[288])
    close(predictor.report.coverage, covered.mean(0))
    mean, std = oracle(predictor, X)
    close((predictor.predict(X).mean, predictor.predict(X).std), (mean, std))
    close(predictor.interval(X), (mean - threshold * std, mean + threshold * std))


def test_the_report_scores_the_choice_and_a_constant_variance_on_unseen_rows():
    report, y = fitted().report, Y_VAL * SCALE + OFFSET
    errors = y - (truth(X_VAL) * SCALE + OFFSET)
    logpdf = distributions.norm.logpdf
    of_standard = -unseen(lambda rows: logpdf(errors, 0, np.sqrt((errors[rows] ** 2).mean(0))))
    of_choice = -logpdf(y, *unseen_prediction())
    assert report.choice != "standard pass" and report.verdict == "helps" and not report.notes
    close(report.tuning_nll["standard pass"], of_standard.mean())
    close(report.tuning_nll[report.choice], of_choice.mean())
    close(report.comparison["nll"].value, of_choice.mean(0))
    close(report.comparison["nll"].other, of_standard.mean(0))
    assert report.comparison.num_rows == 400


def test_it_thins_to_sixteen_draws_or_to_max_passes():
    predictor = fit(num_samples=32, method="plain draws")
    assert predictor.report.num_passes == len(predictor.stats["norm"].mean) == 16
    assert "thinned from 32" in str(predictor.report)
    assert len(fit(max_passes=8, method="plain draws").stats["norm"].mean) == 8
    assert list(fit(max_passes=1).report.tuning_nll) == ["standard pass"]


def test_it_linearizes_where_that_costs_next_to_nothing(tmp_path):
    predictor = fit(num_samples=32)
    report, stats = predictor.report, predictor.stats
    assert report.choice.startswith("linearized") and report.num_passes == 1 + 2 * 2
    assert report.tuning_nll[report.choice] < min(report.tuning_nll.values()) + 0.005
    assert len(stats["norm"].mean) == 32 and "thinned" not in str(report)
    assert predictor.net is NET and predictor.params is PARAMS
    linear = mcbn.linearize(NET, PARAMS, stats)
    same(predictor.predict(X), mcbn.predict(*linear, stats, X, predictor.likelihood))
    close(jax.jit(lambda predictor: predictor.predict(X))(predictor), predictor.predict(X))
    predictor.save(tmp_path / "file")
    same(mcbn.Predictor.load(tmp_path / "file", NET, PARAMS).predict(X), predictor.predict(X))


def test_a_network_that_is_linearized_already_costs_its_own_passes():
    linear = mcbn.linearize(NET, PARAMS, tiny.fitted().stats)
    keywords = {"batch_size": 16, "num_samples": 16, "method": "plain draws", "progress": False}
    predictor = mcbn.fit(KEY, *linear, X_TRAIN, X_VAL, tiny.Y_VAL, mcbn.Gaussian, **keywords)
    assert predictor.report.num_passes == 1 + 2 * 2


def without_a_slope(params, stats, x):
    outputs = tiny.apply(params, stats, x)
    return jax.numpy.round(64 * outputs) / 64 @ np.eye(2, dtype=np.float32)


def without_a_gradient(params, stats, x):
    start = tiny.apply(params, stats, x)
    return jax.lax.while_loop(
        lambda y: y.sum() > 1e9, lambda y: y @ np.eye(2, dtype=np.float32), start
    )


@pytest.mark.parametrize("apply", [without_a_slope, without_a_gradient])
def test_it_keeps_the_full_draws_of_a_network_that_linearizing_fails(apply):
    assert fit(net=tiny.network(apply)).report.num_passes == 16


def test_max_passes_bounds_linearized_draws_too():
    assert fit(max_passes=5).report.choice.startswith("linearized")
    assert fit(max_passes=4).report.num_passes == 4
    with pytest.raises(ValueError, match="cost 5 passes"):
        fit(max_passes=4, method="linearized plain draws")


def test_linearized_draws_take_neighbors_and_are_saved_with_them(tmp_path):
    data = {"y_val": wavy(X_VAL), "y_train": wavy(X_TRAIN, 8)}
    predictor = fit(**data, method="linearized conditioned draws with neighbors")
    assert predictor.report.num_passes == 6 and predictor.report.verdict == "helps"
    predictor.save(tmp_path / "file")
    loaded = mcbn.Predictor.load(tmp_path / "file", NET, PARAMS)
    same((loaded.predict(X), loaded.nearest(X)), (predictor.predict(X), predictor.nearest(X)))


@pytest.mark.parametrize("base", ["standard pass", "recentered draws", "conditioned draws"])
@pytest.mark.parametrize("ending", ["", " with neighbors"])
def test_a_method_is_taken_whether_or_not_it_gains(base, ending):
    y_train = truth(X_TRAIN) + 0.3 * normal(500, 2, seed=8)
    predictor = fit(y_val=EVENLY_NOISY, y_train=y_train, method=base + ending)
    report, has_draws = predictor.report, base != "standard pass"
    assert (report.choice, report.verdict) == (base + ending, "no gain")
    assert report.num_passes == (16 + bool(ending) if has_draws else 1)
    assert np.all((predictor.predict(X).epistemic_var > 0) == has_draws)
    assert (predictor.memory is not None) == bool(ending)
    assert "as `method` asked" in str(report)


def test_thin_evidence_leans_to_the_draws_and_the_verdict_says_so():
    reports = [
        fit(x_val=X_VAL[rows], y_val=Y_VAL[rows]).report for rows in np.arange(400).reshape(10, 40)
    ]
    for report in reports:
        assert (report.choice == "standard pass") == (report.verdict == "no gain")
        assert (report.verdict == "helps") == (report.comparison.overall.high < 0)
    verdicts = [report.verdict for report in reports]
    assert "too few rows to tell" in verdicts and verdicts.count("no gain") <= 1


def test_neighbors_are_kept_only_when_asked_for_and_when_they_gain():
    data = {"y_val": wavy(X_VAL), "y_train": wavy(X_TRAIN, 8)}
    without, predictor = fit(**data), fit(**data, neighbors=True, max_passes=1)
    assert without.memory is None
    with pytest.raises(ValueError, match="with neighbors"):
        without.nearest(X)
    report = predictor.report
    assert (report.choice, report.verdict) == ("standard pass with neighbors", "helps")
    assert "may reveal" in report.notes[0] and "memory" in repr(predictor)
    nll = [mcbn.metrics.nll(each.predict(X), wavy(X, 9)) for each in (predictor, without)]
    assert nll[0] < nll[1] - 0.5
    same(predictor.nearest(X_TRAIN[:9], k=1).indices[:, 0], np.arange(9))

    y_train = truth(X_TRAIN) + 0.3 * normal(500, 2, seed=8)
    useless = fit(y_val=EVENLY_NOISY, y_train=y_train, neighbors=True)
    assert useless.memory is None and "no training row was kept" in useless.report.notes[0]


def test_a_predictor_with_neighbors_is_the_public_functions_in_the_targets_units(tmp_path):
    units = {"target_scale": SCALE, "target_offset": OFFSET, "method": "plain draws"}
    y_val, y_train = (y * SCALE + OFFSET for y in (wavy(X_VAL), wavy(X_TRAIN, 8)))
    predictor = fit(y_val=y_val, y_train=y_train, neighbors=True, **units)
    assert predictor.report.choice == "plain draws with neighbors"
    x, y = X_VAL[tiny.ORDER], wavy(X_VAL)[tiny.ORDER]
    model = NET, PARAMS, predictor.stats
    memory = mcbn.neighbors.fit(*model, X_TRAIN, wavy(X_TRAIN, 8), x, y, mcbn.Gaussian)
    expected = mcbn.neighbors.predict(*model, X, memory).rescale(SCALE, OFFSET)
    close(predictor.predict(X), expected, 1e-3)
    interval = jax.jit(lambda predictor: predictor.interval(X))(predictor)
    close(interval, mcbn.conformal.interval(expected, predictor.threshold), 1e-3)
    predictor.save(tmp_path / "file")
    loaded = mcbn.Predictor.load(tmp_path / "file", NET, PARAMS)
    same(loaded, predictor)
    same((loaded.predict(X), loaded.nearest(X)), (predictor.predict(X), predictor.nearest(X)))
    for other in (None, lambda params, stats, x: tiny.row_stats(params, stats, 2 * x)):
        with pytest.raises(ValueError, match=r"Cannot load .*(row_stats=|something else)"):
            mcbn.Predictor.load(tmp_path / "file", replace(NET, row_stats=other), PARAMS)


def test_without_a_gain_it_keeps_the_standard_pass():
    predictor = fit(y_val=EVENLY_NOISY)
    report = predictor.report
    assert (report.choice, report.verdict, report.num_passes) == ("standard pass", "no gain", 1)
    assert report.comparison.overall.difference == 0 != report.rejected.overall.difference
    close(predictor.predict(X).mean, truth(X))


def test_draws_from_shifted_inputs_are_recentered_and_only_noted():
    report = fit(x_train=2 * X_TRAIN + 3).report
    assert (report.choice, report.verdict) == ("linearized recentered draws", "helps")
    assert "draws disagree" in report.notes[0]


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
    errors = Y_VAL - tiny.outputs(average, X_VAL)[0]
    close(report.comparison["rmse"].other, np.sqrt((errors**2).mean(0)))
    assert list(report.tuning_nll) == ["standard pass", "plain draws", "linearized plain draws"]
    assert "no running statistics" in report.notes[0]


def test_conditioning_corrects_what_the_draws_can_express(tmp_path):
    def targets(x):
        return (1.3 * truth(x) + 0.4 + 0.1 * normal(len(x), 2, seed=6)) * SCALE + OFFSET

    y_train, y = targets(X_TRAIN), targets(X_VAL)
    y_train[0, 1] = np.nan
    units = {"target_scale": SCALE, "target_offset": OFFSET}
    predictor = fit(y_val=y, y_train=y_train, where_train=np.isfinite(y_train), **units)
    assert predictor.report.choice == "linearized conditioned draws"
    by_hand = mcbn.predict(NET, PARAMS, predictor.stats, X, predictor.likelihood)
    close(predictor.predict(X), by_hand.rescale(SCALE, OFFSET), 1e-6)
    assert np.all(predictor.report.comparison["rmse"].value < 0.15 * SCALE)
    predictor.save(tmp_path / "file")
    same(mcbn.Predictor.load(tmp_path / "file", NET, PARAMS).predict(X), predictor.predict(X))


def with_a_variance(params, stats, x):
    variance = (0.05 + 0.1 * (x**2 @ params["w"] ** 2)) ** 2
    return tiny.apply(params, stats, x), variance / 4


def test_a_variance_head_is_scaled():
    predictor = fit(net=tiny.network(with_a_variance), likelihood=mcbn.Heteroscedastic())
    _, variance = with_a_variance(PARAMS, {"norm": (0.0, 1.0)}, X_VAL)
    scale = ((Y_VAL - truth(X_VAL)) ** 2 / np.asarray(variance)).mean(0)
    assert predictor.report.choice == "standard pass"
    close(predictor.likelihood.noise_scale, scale, 1e-3)


def test_dense_outputs_count_only_what_where_keeps():
    x_train, x = normal(100, 5, 3), normal(101, 5, 3, seed=1)
    y = truth(x) + 0.3 * normal(101, 5, 2, seed=2)
    where = normal(101, 5, seed=3) > -0.5
    where[:, 0], where[7], x[7] = True, False, np.nan
    predictor = fit(x_train, x, np.where(where[..., None], y, np.nan), where=where)
    errors = (y - truth(x))[where]
    close(predictor.report.comparison["rmse"].other, np.sqrt((errors**2).mean(0)))
    assert predictor.report.comparison.num_rows == 100 and predictor.threshold.shape == (2,)


def test_a_small_validation_set_is_warned_of_with_the_number_needed():
    with pytest.warns(UserWarning) as caught:
        predictor = fit(x_val=X_VAL[:19], y_val=Y_VAL[:19], level=0.99)
    assert [str(each.message) for each in caught] == list(predictor.report.notes)
    assert all("has 19 rows" in note and "99" in note for note in predictor.report.notes)
    assert caught[0].filename == tiny.__file__
    assert predictor.report.verdict == "too few rows to tell"
    assert np.isinf(predictor.threshold).all()
    assert np.isfinite(fit(level=0.99).threshold).all()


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

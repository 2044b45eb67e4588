import dataclasses
import functools
import json
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import mcbn_jax as mcbn
from mcbn_jax._data.made_up import made_up_rows
from tests.helpers import ROOT, close, normal, same
from tests.predictor import tiny
from tests.predictor.tiny import NET, PARAMS, X_TRAIN, X_VAL, X, classifier, fit, fitted

load = mcbn.Predictor.load


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("predictor") / "saved.npz"
    fitted().save(path)
    return path


@pytest.mark.parametrize("make", [fitted, classifier])
def test_all_but_the_weights_comes_back(make, tmp_path):
    make().save(tmp_path / "file")
    loaded = load(tmp_path / "file", NET, PARAMS)
    assert jax.tree.structure(loaded) == jax.tree.structure(make())
    same(loaded, make())
    assert (repr(loaded), repr(loaded.report)) == (repr(make()), repr(make().report))


def test_a_predictor_out_of_jit_or_with_a_threshold_set_by_hand_is_saved(tmp_path):
    changed = dataclasses.replace(jax.jit(lambda p: p)(classifier()), threshold=0.5)
    changed.save(tmp_path / "file")
    same(load(tmp_path / "file", NET, PARAMS), changed)


def test_a_file_of_version_2_opens():
    predictor = load(ROOT / "tests" / "data" / "version_2_predictor.npz", NET, PARAMS)
    x = pd.DataFrame({"c": [2.0], "a": [0.5], "b": [-1.0]})
    close(predictor.interval(x), (np.array([[113.4927, -4.3817]]), np.array([[118.1309, -3.9739]])))
    report = predictor.report
    assert (report.choice, report.verdict) == ("recentered draws", "helps")
    assert report.outputs == ("price", "rent")
    close(report.comparison["rmse"].value, [2.3498, 0.1037])


def test_the_file_holds_no_weight_and_no_real_value(path):
    with np.load(path) as file:
        stored = np.concatenate([file[name].ravel() for name in file if name != "header"])
        assert json.loads(file["header"].item())["version"] == 3
    assert not np.isin(np.concatenate([X_TRAIN, X_VAL]), stored).any()
    assert not np.isin(PARAMS["w"], stored).all()


def test_made_up_rows_keep_their_types_and_ranges_and_equal_no_real_row():
    rng = np.random.default_rng(0)
    real = {"token": rng.integers(3, 9, (60, 3), np.int32), "flag": rng.random(60) < 0.5}
    rows = made_up_rows(real, [real], 4)
    assert rows["flag"].dtype == bool and rows["token"].dtype == np.int32
    assert rows["token"].min() >= 3 and rows["token"].max() <= 8
    made_up, known = ({*map(tuple, np.c_[each["token"], each["flag"]])} for each in (rows, real))
    assert len(made_up) > 1 and not made_up & known
    images = normal(30, 4, 4)
    assert np.all(np.abs(made_up_rows(images, [images], 4) - images.mean(0)) <= images.std(0))


def test_other_weights_are_refused(path):
    with pytest.raises(ValueError, match="other weights"):
        load(path, NET, {"w": 2 * PARAMS["w"]})


OTHER_EPSILON = functools.partial(tiny.apply, epsilon=1e-3)


@pytest.mark.parametrize(
    "apply",
    [
        OTHER_EPSILON,
        lambda *arguments: jax.nn.relu(tiny.apply(*arguments)),
        lambda *arguments: tiny.apply(*arguments)[:, :1],
        lambda params, stats, x: tiny.apply(params, stats, x[:, :2]),
    ],
)
def test_a_network_that_computes_something_else_is_refused(path, apply):
    with pytest.raises(ValueError, match=r"Cannot load .*saved\.npz: .*computes something else"):
        load(path, tiny.network(apply), PARAMS)


def test_rounding_passes_and_the_tolerance_can_be_raised(path):
    load(path, tiny.network(lambda *arguments: tiny.apply(*arguments) * (1 + 1e-5)), PARAMS)
    load(path, tiny.network(OTHER_EPSILON), PARAMS, tolerance=1e-2)


def test_half_precision_has_a_looser_tolerance(tmp_path):
    def rounded(params, stats, x):
        return tiny.apply(params, stats, x).astype(jnp.bfloat16).astype(jnp.float32)

    dataclasses.replace(fitted(), net=tiny.network(rounded)).save(tmp_path / "file")
    load(tmp_path / "file", NET, PARAMS)


class Pair(NamedTuple):
    rows: jax.Array
    keep: jax.Array


def first_of(inputs):
    return jax.tree.leaves(inputs)[0]


PAIRS = tiny.network(
    lambda params, stats, x: tiny.apply(params, stats, first_of(x)),
    lambda params, batch: tiny.batch_stats(params, first_of(batch)),
)


def test_nested_inputs_keep_their_form_and_their_columns(tmp_path):
    def nested(x, order):
        frame = pd.DataFrame(x, columns=list("abc"))[list(order)]
        return {"first": (frame, None), "keep": [np.ones(len(x), bool)]}

    fit(nested(X_TRAIN, "abc"), nested(X_VAL, "cba"), net=PAIRS).save(tmp_path / "file")
    loaded = load(tmp_path / "file", PAIRS, PARAMS)
    assert jax.tree.structure(loaded._probe) == jax.tree.structure(nested(X, "abc"))
    close(loaded.predict(nested(X, "bac")), fit().predict(X))

    example = Pair(X, np.ones(100, bool))
    probe = Pair(*jax.tree.leaves(loaded._probe))
    dataclasses.replace(loaded, _probe=probe).save(tmp_path / "file")
    with pytest.raises(ValueError, match="`example=`"):
        load(tmp_path / "file", PAIRS, PARAMS)
    assert isinstance(load(tmp_path / "file", PAIRS, PARAMS, example=example)._probe, Pair)


def test_a_file_of_plain_draws_names_the_other_load(tmp_path):
    mcbn.save(tmp_path / "file", fitted().stats, params=PARAMS)
    with pytest.raises(ValueError, match=r"`mcbn\.load"):
        load(tmp_path / "file", NET, PARAMS)

"""A monitor in a file of its own, and in a `Predictor`."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest

import mcbn_jax as mcbn
from mcbn_jax.shift import Monitor, detect, novelty
from tests.helpers import ROOT, close, same
from tests.predictor import tiny
from tests.shift.watched import NET, PARAMS, SIZE, fit, monitor, new

OTHER_PARAMS = PARAMS | {"second": -PARAMS["second"]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


@pytest.mark.parametrize("kind", ["rows", "sequences"])
def test_a_monitor_comes_back_whole(kind, path):
    mcbn.save(path, monitor(kind), params=PARAMS)
    loaded = Monitor.load(path, params=PARAMS)
    assert jax.tree.structure(loaded) == jax.tree.structure(monitor(kind))
    same(loaded, monitor(kind))
    assert isinstance(loaded._rows.reference, jax.Array)


def test_the_stored_file_gives_what_it_gave_when_it_was_written():
    loaded = Monitor.load(ROOT / "tests/data/version_2_monitor.npz", params=PARAMS)
    found = detect(NET, PARAMS, loaded, new("rows", SIZE))
    close(
        np.array([found.p_value, found.by_layer["stem"], found.by_layer["head"]]),
        [0.6733, 0.5591, 0.0716],
        5e-3,
    )
    close(novelty(NET, PARAMS, loaded, new("rows", 3)), [0.8319, 0.3378, 0.5175], 5e-3)


def test_each_kind_of_file_names_its_reader_and_other_weights_are_refused(path):
    monitor().save(path, params=PARAMS)
    with pytest.raises(ValueError, match=r"shift\.Monitor\.load"):
        mcbn.load(path)
    with pytest.raises(ValueError, match=r"shift\.Monitor\.load"):
        mcbn.Predictor.load(path, NET, PARAMS)
    with pytest.raises(ValueError, match=r"holds no monitor.*mcbn\.load"):
        Monitor.load(ROOT / "tests/data/version_1.npz")
    with pytest.raises(ValueError, match="other weights"):
        Monitor.load(path, params=OTHER_PARAMS)
    with pytest.raises(ValueError, match="other weights"):
        monitor().save(path, params=OTHER_PARAMS)
    with pytest.raises(TypeError, match="Leave out likelihood"):
        mcbn.save(path, monitor(), mcbn.Categorical())


def test_a_predictor_carries_a_monitor_through_its_file_and_lines_up_columns(path):
    stored = mcbn.Predictor.load(ROOT / "tests/data/version_2_predictor.npz", tiny.NET, tiny.PARAMS)
    with pytest.raises(ValueError, match=r"no monitor.*with_monitor"):
        stored.novelty(tiny.X)
    with pytest.raises(ValueError, match="fitted on rows of shape"):
        stored.with_monitor(monitor())
    with pytest.raises(ValueError, match="other weights"):
        stored.with_monitor(fit(tiny.X_VAL, tiny.NET, {"w": 2 * tiny.PARAMS["w"]}))

    fitted = fit(tiny.X_VAL, tiny.NET, tiny.PARAMS)
    named = dataclasses.replace(stored, columns=(("a", "b", "c"),))
    named.with_monitor(fitted).save(path)
    loaded = mcbn.Predictor.load(path, tiny.NET, tiny.PARAMS)
    x = tiny.X[:SIZE]
    frame = pd.DataFrame(x, columns=["a", "b", "c"])[["c", "a", "b"]]
    same(loaded.detect(frame), detect(tiny.NET, tiny.PARAMS, fitted, x))
    same(loaded.novelty(frame), novelty(tiny.NET, tiny.PARAMS, fitted, x))
    same(Monitor.load(path), fitted)
    assert stored.monitor is None and "for batches of 8 rows" in repr(loaded)


def test_after_warm_up_a_predictors_monitor_compiles_nothing(compiles):
    stored = mcbn.Predictor.load(ROOT / "tests/data/version_2_predictor.npz", tiny.NET, tiny.PARAMS)
    predictor = stored.with_monitor(fit(tiny.X_VAL, tiny.NET, tiny.PARAMS))
    predictor.warm_up(tiny.X[:1], max_rows=2)
    compiles.clear()
    assert [len(predictor.novelty(tiny.X[:count])) for count in range(3)] == [0, 1, 2]
    assert predictor.detect(tiny.X[:SIZE]).p_value.shape == () and not compiles


def test_a_predictor_refuses_a_monitor_of_other_columns_and_uses_the_names_that_it_lacks():
    stored = mcbn.Predictor.load(ROOT / "tests/data/version_2_predictor.npz", tiny.NET, tiny.PARAMS)
    fitted = fit(pd.DataFrame(tiny.X_VAL, columns=[*"abc"]), tiny.NET, tiny.PARAMS)
    assert stored.with_monitor(fitted).monitor is fitted
    for names in ("cab", "abd"):
        with pytest.raises(
            ValueError, match=r"fitted on the columns \['a', 'b', 'c'\].*that order"
        ):
            dataclasses.replace(stored, columns=(tuple(names),)).with_monitor(fitted)
    unnamed = dataclasses.replace(stored, columns=(None,)).with_monitor(fitted)
    assert unnamed.columns == fitted.columns
    x = tiny.X[:SIZE]
    same(unnamed.detect(pd.DataFrame(x, columns=[*"abc"])[[*"cab"]]), unnamed.detect(x))

"""Files of versions 1 and 2. tests/test_release.py checks that they answer as they did."""

import numpy as np
import pytest

import mcbn_jax as mcbn
from tests import stored
from tests.helpers import ROOT, same
from tests.storage.conftest import header_of, rewrite

DATA = ROOT / "tests" / "data"
PREDICTOR = DATA / "stored_5ec6b78" / "conditioned_predictor.npz"
MONITOR = DATA / "version_2_monitor.npz"
WEIGHTS = {"w": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.ones(3, np.float32)}


def load_predictor(path):
    return mcbn.Predictor.load(path, stored.NET, stored.PARAMS)


def test_the_version_1_file_still_opens():
    stats, likelihood = mcbn.load(DATA / "version_1.npz", params=WEIGHTS)
    assert sorted(stats) == ["block/norm", "block/norm#1"]
    same(stats["block/norm"], (np.array([[0, 1], [2, 3]]), np.array([[1, 2], [3, 4]])))
    same(stats["block/norm#1"], (np.array([[-1], [1]]), np.array([[0.5], [0.25]])))
    assert repr(likelihood) == "Gaussian(tau=[4, inf], variance_scale=1.5)"


def test_a_file_that_needs_nothing_new_has_the_entries_of_version_1(tmp_path):
    mcbn.save(tmp_path / "again", *mcbn.load(DATA / "version_1.npz"), params=WEIGHTS)
    with np.load(DATA / "version_1.npz") as old, np.load(tmp_path / "again") as new:
        np.testing.assert_equal(dict(new), dict(old))


def test_the_version_2_file_of_heads_still_opens():
    stats, heads = mcbn.load(DATA / "version_2_heads.npz", params={"w": WEIGHTS["w"]})
    same(stats, {"norm": (np.array([[0, 1], [2, 3]]), np.array([[1, 2], [3, 4]]))})
    assert repr(heads) == (
        "{'size': (Gaussian(tau=[4, inf], variance_scale=1.5), None, "
        "[Heteroscedastic(variance_scale=2, noise_scale=3)]), "
        "'class': Categorical(temperature=0.5, from_logits=False)}"
    )


def test_inputs_of_a_custom_class_still_need_an_example(tmp_path):
    custom = {"predictor": header_of(PREDICTOR)["predictor"] | {"inputs": "custom"}}
    rewrite(PREDICTOR, custom, to=tmp_path / "file")
    with pytest.raises(ValueError, match="`example=`"):
        load_predictor(tmp_path / "file")
    example = {"x": stored.QUERY}
    loaded = mcbn.Predictor.load(tmp_path / "file", stored.NET, stored.PARAMS, example=example)
    same(loaded.predict(example), load_predictor(PREDICTOR).predict(stored.QUERY))


@pytest.mark.parametrize(
    ("path", "owner", "load"),
    [
        (PREDICTOR, "predictor", load_predictor),
        (MONITOR, "monitor", mcbn.shift.Monitor.load),
        (PREDICTOR.with_name("pooled_monitor.npz"), "monitor", mcbn.shift.Monitor.load),
    ],
    ids=["predictor", "monitor", "pooled monitor"],
)
def test_every_damaged_entry_is_refused(path, owner, load, tmp_path):
    with np.load(path) as file:
        names = [name for name in file if name.startswith(f"{owner}/") and "_1" not in name]
    names = [name for name in names if name != "monitor/from_logits"]  # Any value is true or false.
    entries = header_of(path)[owner]
    damages = [{name: bad} for name in names for bad in (None, np.array("text"), np.ones((7, 7)))]
    damages += [{"header": {owner: entries | {key: [[7], "text"]}}} for key in entries]
    for damage in damages:
        rewrite(path, to=tmp_path / "damaged", **damage)
        with pytest.raises(ValueError, match=r"Cannot load .*damaged: "):
            load(tmp_path / "damaged")
            pytest.fail(f"It opened with {damage}.")


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("batches/reference", lambda array: array[::-1]),
        ("batches/basis_0", lambda array: array[1:]),
        ("rows/center_1", lambda array: array * np.nan),
        ("rows/residual_0", lambda array: -array),
        ("rows/reference", lambda array: array[:0]),
        ("companions_0", lambda array: array[:, 1:]),
        ("entropy_knots", lambda array: array[1:]),
        ("temperature", lambda array: -array),
    ],
)
def test_a_monitors_wrong_values_are_refused(name, damage, tmp_path):
    with np.load(MONITOR) as file:
        changes = {f"monitor/{name}": damage(file[f"monitor/{name}"])}
    rewrite(MONITOR, to=tmp_path / "file", **changes)
    with pytest.raises(ValueError, match=r"Cannot load .* it is corrupt"):
        mcbn.shift.Monitor.load(tmp_path / "file")


@pytest.mark.parametrize("name", ["threshold", "scale", "offset", "level"])
def test_a_predictors_wrong_values_are_refused(name, tmp_path):
    with np.load(PREDICTOR) as file:
        changes = {f"predictor/{name}": np.nan * file[f"predictor/{name}"]}
    rewrite(PREDICTOR, to=tmp_path / "file", **changes)
    with pytest.raises(ValueError, match=rf"Cannot load .* it is corrupt: .*{name} must"):
        load_predictor(tmp_path / "file")

import json
import os

import jax
import numpy as np
import pytest

import mcbn_jax as mcbn
from mcbn_jax.storage import _files
from tests.adapters.subjects import NNX, X
from tests.helpers import ROOT, problem, python, same, same_on_a_cpu
from tests.storage.conftest import NOISE

HEADS = {"z": (NOISE, None, [mcbn.Gaussian(3.0)]), "a/b": mcbn.Bernoulli(2, from_logits=False)}


def header_of(path):
    with np.load(path) as file:
        return json.loads(file["header"].item())


def rewrite(path, header=(), **changes):
    with np.load(path, allow_pickle=False) as file:
        arrays = dict(file)
    arrays["header"] = json.dumps(json.loads(arrays["header"].item()) | dict(header))
    with open(path, "wb") as file:
        np.savez(file, **{k: v for k, v in (arrays | changes).items() if v is not None})


@pytest.mark.parametrize(
    "likelihood",
    [
        None,
        NOISE,
        mcbn.Heteroscedastic(2, 3),
        mcbn.Categorical(2, from_logits=False),
        mcbn.Bernoulli(3),
        HEADS,
        [NOISE],
    ],
)
def test_a_round_trip_at_exactly_the_path(tmp_path, likelihood):
    layer = problem().stats["norm_0"]
    stats = {"": layer, "a/b#1": layer, "é": layer}
    mcbn.save(str(tmp_path / "draws.v1"), stats, likelihood)
    assert os.listdir(tmp_path) == ["draws.v1"]
    loaded = mcbn.load(tmp_path / "draws.v1")
    assert jax.tree.structure(loaded) == jax.tree.structure((stats, likelihood))
    same(loaded, (stats, likelihood))
    assert header_of(tmp_path / "draws.v1")["version"] == 1 + isinstance(likelihood, dict | list)


@pytest.mark.optimized
@pytest.mark.subprocess
def test_another_process_predicts_the_same_bits(saved):
    program = (
        "import sys, mcbn_jax as mcbn; from tests.helpers import *\n"
        "model = mcbn.models.MLP(3, (6, 5)); params = randomized(model, normal(2, 4))\n"
        "stats, noise = mcbn.load(sys.argv[1], params=params)\n"
        "p = mcbn.predict(mcbn.from_linen(model), params, stats, normal(7, 4, seed=1), noise)\n"
        "print(np.stack([p.mean, p.var]).tobytes().hex())"
    )
    here = mcbn.predict(*problem().args, NOISE)
    there = python("-c", program, saved)
    expected = np.stack([here.mean, here.var])
    same_on_a_cpu(np.frombuffer(bytes.fromhex(there), np.float32).reshape(expected.shape), expected)


def test_the_version_1_file_still_opens():
    weights = {"w": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.ones(3, np.float32)}
    stats, likelihood = mcbn.load(ROOT / "tests" / "data" / "version_1.npz", params=weights)
    assert sorted(stats) == ["block/norm", "block/norm#1"]
    same(stats["block/norm"], (np.array([[0, 1], [2, 3]]), np.array([[1, 2], [3, 4]])))
    same(stats["block/norm#1"], (np.array([[-1], [1]]), np.array([[0.5], [0.25]])))
    assert repr(likelihood) == "Gaussian(tau=[4, inf], variance_scale=1.5)"


def test_a_file_that_needs_nothing_new_has_the_entries_of_version_1(tmp_path):
    weights = {"w": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.ones(3, np.float32)}
    released = ROOT / "tests" / "data" / "version_1.npz"
    mcbn.save(tmp_path / "again", *mcbn.load(released), params=weights)
    with np.load(released) as old, np.load(tmp_path / "again") as new:
        np.testing.assert_equal(dict(new), dict(old))


def test_the_version_2_file_of_heads_still_opens():
    weights = {"w": np.arange(6, dtype=np.float32).reshape(2, 3)}
    stats, heads = mcbn.load(ROOT / "tests" / "data" / "version_2_heads.npz", params=weights)
    same(stats, {"norm": (np.array([[0, 1], [2, 3]]), np.array([[1, 2], [3, 4]]))})
    assert repr(heads) == (
        "{'size': (Gaussian(tau=[4, inf], variance_scale=1.5), None, "
        "[Heteroscedastic(variance_scale=2, noise_scale=3)]), "
        "'class': Categorical(temperature=0.5, from_logits=False)}"
    )


def test_a_predictors_entries_come_back_but_not_through_load(saved):
    arrays = {"tau": np.float64([1e300]), "report/low": np.arange(3), "header": np.array(True)}
    attachment = _files.Attachment({"columns": ["é", 1], "level": 0.9, "none": None}, arrays)
    _files.write(saved, _files.Contents(problem().stats, NOISE, attachment), None)
    stats, likelihood, predictor, _ = _files.read(saved, None, 2**20)
    same((stats, likelihood), (problem().stats, NOISE))
    np.testing.assert_equal(tuple(predictor), tuple(attachment))
    assert header_of(saved)["version"] == 2
    with pytest.raises(ValueError, match=r"Cannot load .*draws: .*Predictor\.load"):
        mcbn.load(saved)
    pickled = _files.Attachment({}, {"f": np.array([print])})
    with pytest.raises(TypeError, match="cannot store predictor/f"):
        _files.write(saved, _files.Contents(stats, NOISE, pickled), None)


def test_what_would_not_load_or_predict_is_not_saved(saved, monkeypatch):
    before, stats = saved.read_bytes(), problem().stats
    for likelihood, match in [
        ({0: NOISE}, "strings as keys"),
        (mcbn.LayerStats(NOISE, NOISE), "in this LayerStats.*plain tuples"),
        ({"a": mcbn.Gaussian}, r"likelihood\['a'\]: likelihood must be an instance"),
        ([jax.tree.map(np.negative, NOISE)], "tau must be positive"),
    ]:
        with pytest.raises((TypeError, ValueError), match=match):
            mcbn.save(saved, stats, likelihood)

    def refuse(self, stats):
        raise ValueError("Other draws.")

    monkeypatch.setattr(mcbn.Gaussian, "_for_draws", refuse)
    for likelihood in (NOISE, HEADS):
        with pytest.raises(ValueError, match="Other draws"):
            mcbn.save(saved, stats, likelihood)
    assert saved.read_bytes() == before


def test_the_fingerprint(saved, tmp_path):
    mcbn.load(saved, params=jax.device_get(problem().params))
    with pytest.raises(ValueError, match=r"draws: it was saved for other weights"):
        mcbn.load(saved, params=jax.tree.map(lambda w: np.nextafter(w, 9), problem().params))
    model = NNX(0.5)
    mcbn.save(tmp_path / "nnx", problem().stats, params=mcbn.from_nnx(model)[1])
    model.drop(X)  # Random state is no weight.
    mcbn.load(tmp_path / "nnx", params=mcbn.from_nnx(model)[1])
    mcbn.save(saved, problem().stats)
    with pytest.warns(UserWarning, match="no fingerprint"):
        mcbn.load(saved, params=problem().params)


@pytest.mark.parametrize(
    ("changes", "match"),
    [
        ({"header": {"version": 3}}, "version 3, which is newer.*Upgrade"),
        ({"header": {"format": "other"}}, "not a file of saved draws"),
        ({"header": {"likelihood": "Poisson"}}, "'Poisson' is missing or unknown"),
        ({"header": {"likelihood": {"set": []}}}, "describes no likelihood"),
        ({"header": {"likelihood": {"list": ["Gaussian"]}}}, "'likelihood_0/tau' is missing"),
        ({"header": {"predictor": 3}}, "describes no predictor"),
        ({"predictor/scale": 1.0}, "'predictor' is missing"),
        ({"header": {"layers": ["norm_0"]}}, "does not match its arrays"),
        ({"var_0": np.full((11, 6), -1, np.float32)}, "negative variance"),
        ({"var_0": np.full((11, 6), np.nan, np.float32)}, "non-finite"),
        ({"var_0": np.ones((11, 5), np.float32)}, "corrupt"),
        ({"var_1": None}, "'var_1' is missing"),
        ({"tau": -1.0}, "tau must be positive"),
        ({"tau": np.array([print], object)}, "allow_pickle=False"),
    ],
)
def test_bad_contents_are_refused(saved, changes, match):
    rewrite(saved, **changes)
    with pytest.raises(ValueError, match=f"Cannot load .*draws: .*{match}"):
        mcbn.load(saved)


def test_a_likelihood_in_bfloat16_opens_again(tmp_path):
    halved = jax.tree.map(lambda leaf: leaf.astype("bfloat16"), jax.device_put(NOISE))
    mcbn.save(tmp_path / "draws", problem().stats, halved)
    same(mcbn.load(tmp_path / "draws")[1], NOISE)


def test_a_function_among_the_params_is_no_part_of_the_fingerprint(tmp_path):
    _, params, stats, *_ = problem()
    mcbn.save(tmp_path / "draws", stats, params=(params, lambda x: x))
    same(mcbn.load(tmp_path / "draws", params=(params, lambda x: x))[0], stats)

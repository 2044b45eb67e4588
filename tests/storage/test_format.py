import collections
import os

import jax
import numpy as np
import pytest

import mcbn_jax as mcbn
from tests.adapters.subjects import NNX, X
from tests.helpers import problem, python, same, same_on_a_cpu
from tests.storage.conftest import NOISE, header_of, rewrite

HEADS = {"z": (NOISE, None, [mcbn.Gaussian(3.0)]), "a/b": mcbn.Bernoulli(2, from_logits=False)}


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
    assert header_of(tmp_path / "draws.v1")["version"] == (
        3 if isinstance(likelihood, dict | list) else 1
    )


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


def test_what_would_not_load_or_predict_is_not_saved(saved, monkeypatch):
    before, stats = saved.read_bytes(), problem().stats
    for likelihood, match in [
        ({0: NOISE}, "strings as keys"),
        (collections.namedtuple("Pair", "a b")(NOISE, NOISE), "this Pair.*plain tuples"),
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
        ({"header": {"version": 4}}, "version 4, which is newer.*Upgrade"),
        ({"header": {"version": 3}}, "'contents' is missing"),
        ({"header": {"version": 3, "contents": {"set": []}}}, "no value"),
        ({"header": {"format": "other"}}, "not a file of saved draws"),
        ({"header": {"likelihood": "Poisson"}}, "'Poisson' is missing or unknown"),
        ({"header": {"likelihood": {"set": []}}}, "describes no likelihood"),
        ({"header": {"likelihood": {"list": ["Gaussian"]}}}, "'likelihood_0/tau' is missing"),
        ({"header": {"predictor": 3}}, "corrupt"),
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

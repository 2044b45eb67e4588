import json
import os

import jax
import numpy as np
import pytest

import mcbn_jax as mcbn
from tests.adapters.subjects import NNX, X
from tests.helpers import ROOT, problem, python, same
from tests.storage.conftest import NOISE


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
    there = python("-c", program, saved, JAX_DEFAULT_MATMUL_PRECISION="highest")
    assert there.strip() == np.stack([here.mean, here.var]).tobytes().hex()


def test_the_version_1_file_still_opens():
    weights = {"w": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.ones(3, np.float32)}
    stats, likelihood = mcbn.load(ROOT / "tests" / "data" / "version_1.npz", params=weights)
    assert sorted(stats) == ["block/norm", "block/norm#1"]
    same(stats["block/norm"], (np.array([[0, 1], [2, 3]]), np.array([[1, 2], [3, 4]])))
    same(stats["block/norm#1"], (np.array([[-1], [1]]), np.array([[0.5], [0.25]])))
    assert repr(likelihood) == "Gaussian(tau=[4, inf], variance_scale=1.5)"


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
        ({"header": {"version": 2}}, "version 2, which is newer.*Upgrade"),
        ({"header": {"format": "other"}}, "not a file of saved draws"),
        ({"header": {"likelihood": "Poisson"}}, "'Poisson' is missing or unknown"),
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

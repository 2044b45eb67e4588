import io
import json
import os
import zipfile

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax.training.train_state import TrainState

import mcbn_jax as mcbn
from tests.adapters.subjects import NNX, X
from tests.helpers import ROOT, close, problem, python, same, start_python

NOISE = mcbn.Gaussian([1.0, 2.0, np.inf], 0.5)


@pytest.fixture
def saved(tmp_path):
    mcbn.save(tmp_path / "draws", problem().stats, NOISE, params=problem().params)
    return tmp_path / "draws"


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


def test_foreign_files_are_refused(tmp_path):
    np.savez(tmp_path / "other.npz", x=np.ones(3))
    np.save(tmp_path / "other.npy", np.ones(3))
    (tmp_path / "empty").touch()
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=f"{path.name}: .*not a file of saved draws"):
            mcbn.load(path)


def test_a_declared_size_is_refused_before_it_is_allocated(saved):
    with pytest.raises(ValueError, match="past the limit of 100"):
        mcbn.load(saved, max_bytes=100)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (10**7, 10**7)}
    )
    with zipfile.ZipFile(saved, "a") as archive:
        archive.writestr("mean_9.npy", header.getvalue())
    with pytest.raises(ValueError, match=r"declares 400,000,000,0.*max_bytes"):
        mcbn.load(saved)


def test_seeded_corruptions_are_refused_or_harmless(saved):
    whole, rng, refused = saved.read_bytes(), np.random.default_rng(0), 0
    for trial in range(600):
        damaged = bytearray(whole[: rng.integers(len(whole))] if trial % 4 == 0 else whole)
        if trial % 4:
            damaged[rng.integers(len(whole))] ^= rng.integers(1, 256)
        saved.write_bytes(damaged)
        try:
            loaded = mcbn.load(saved, params=problem().params)
        except ValueError as error:
            assert str(saved) in str(error)
            refused += 1
        else:
            assert list(loaded[0]) == list(problem().stats)
            same(loaded, (problem().stats, NOISE))
    assert refused > 450


def test_a_failed_write_leaves_the_earlier_file_whole(saved, monkeypatch):
    before = saved.read_bytes()
    with pytest.raises(ValueError, match="non-finite"):
        mcbn.save(saved, jax.tree.map(lambda s: s * np.nan, problem().stats))

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*draws"):
        mcbn.save(saved, problem().stats)
    assert saved.read_bytes() == before and os.listdir(saved.parent) == ["draws"]


def test_a_kill_leaves_the_earlier_file_whole(saved):
    before = saved.read_bytes()
    program = (
        "import os, sys, numpy as np, mcbn_jax as mcbn\n"
        "np.lib.format.write_array = lambda file, *a, **k: (file.write(b'half'), os._exit(9))\n"
        "mcbn.save(sys.argv[1], mcbn.load(sys.argv[1])[0])"
    )
    process = start_python("-c", program, saved)
    process.communicate()
    assert process.returncode == 9 and saved.read_bytes() == before


def test_stats_sit_in_an_orbax_checkpoint(tmp_path):
    net, params, stats, x, _ = problem()
    state = TrainState.create(apply_fn=None, params=params, tx=optax.adam(1e-3))
    tree = {"state": state, "stats": stats, "noise": NOISE}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", tree)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "step", jax.tree.map(jax.numpy.zeros_like, tree))
    prediction = mcbn.predict(
        net, restored["state"].params, restored["stats"], x, restored["noise"]
    )
    same(prediction, mcbn.predict(*problem().args, NOISE))


def test_an_exported_predict_runs_without_this_package(tmp_path):
    net, params, stats, x, _ = problem()

    def serve(x):
        return mcbn.predict(net, params, stats, x, NOISE, tile=(4, 3)).std

    (tmp_path / "model").write_bytes(jax.export.export(jax.jit(serve))(x).serialize())
    np.save(tmp_path / "x.npy", x)
    program = (
        "import sys; sys.modules['mcbn_jax'] = sys.modules['flax'] = None\n"
        "import jax, numpy as np\n"
        "serve = jax.export.deserialize(bytearray(open('model', 'rb').read()))\n"
        "np.save('std.npy', serve.call(np.load('x.npy')))"
    )
    python("-c", program, cwd=tmp_path)
    close(np.load(tmp_path / "std.npy"), serve(x), 1e-6)

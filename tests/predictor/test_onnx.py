"""Exported predictors, run by ONNX Runtime in a process without JAX."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcbn_jax as mcbn
from tests import stored
from tests.helpers import KEY, ROOT, close, normal, same
from tests.predictor import tiny
from tests.predictor.tiny import LABELS, X_TRAIN, X_VAL, X, fit, truth, wavy

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("rank_promotion")]


def regression(method):
    units = {"target_scale": tiny.SCALE, "target_offset": tiny.OFFSET}
    y_train, y_val = (wavy(x) * tiny.SCALE + tiny.OFFSET for x in (X_TRAIN, X_VAL))
    return fit(y_val=y_val, y_train=y_train, method=method, **units), {"x": X}


def neighbors():
    y_train, y_val = (wavy(x).argmax(-1) for x in (X_TRAIN, X_VAL))
    keywords = {"y_train": y_train, "method": "plain draws with neighbors", "per_class": True}
    predictor = fit(y_val=y_val, likelihood=mcbn.Categorical, **keywords)
    assert predictor.memory.is_corrected
    return predictor, {"x": X}


def binary():
    y = wavy(X_VAL) > 0
    return fit(y_val=y, likelihood=mcbn.Bernoulli, method="recentered draws"), {"x": X}


def heteroscedastic():
    path = ROOT / "tests/data/stored_5ec6b78/heteroscedastic_predictor.npz"
    return mcbn.Predictor.load(path, stored.PAIR, stored.PARAMS), {"x": X}


def pytorch():
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            stem = (
                nn.Conv2d(3, 32, 3, padding=1),
                nn.BatchNorm2d(32),
                nn.ReLU(),
                nn.MaxPool2d(3, 2, 1),
            )
            body = (
                nn.Conv2d(32, 32, 3),
                nn.BatchNorm2d(32),
                nn.SiLU(),
                nn.AvgPool2d(2),
                nn.Flatten(),
            )
            self.images = nn.Sequential(*stem, *body)
            self.sites, self.head = nn.Embedding(5, 32), nn.Linear(32, 4)

        def forward(self, images, sites):
            return self.head(self.images(images) + self.sites(sites))

    torch.manual_seed(0)
    x = normal(60, 3, 8, 8), np.arange(60, dtype=np.int32) % 5
    net, params = mcbn.from_torch(Model(), tuple(map(torch.as_tensor, x)))
    keywords = {"batch_size": 8, "num_samples": 3, "method": "plain draws", "progress": False}
    predictor = mcbn.fit(KEY, net, params, x, x, np.arange(60) % 4, mcbn.Categorical, **keywords)
    return predictor, dict(zip(["x_0", "x_1"], x, strict=True))


KINDS = {
    "standard": lambda: regression("standard pass"),
    "conditioned": lambda: regression("conditioned draws"),
    "linearized": lambda: regression("linearized conditioned draws with neighbors"),
    "neighbors": neighbors,
    "binary": binary,
    "heteroscedastic": heteroscedastic,
    "pytorch": pytorch,
}


@pytest.mark.subprocess
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_the_file_answers_as_the_predictor_does(kind, tmp_path):
    predictor, inputs = KINDS[kind]()
    inputs = {name: array.copy() for name, array in inputs.items()}
    x = jax.tree.unflatten(jax.tree.structure(predictor._probe), inputs.values())
    predictor.to_onnx(tmp_path / "model.onnx", jax.tree.map(lambda leaf: leaf[:1], x))
    next(iter(inputs.values()))[7].flat[0] = np.nan
    np.savez(tmp_path / "model.in.npz", **inputs)
    subprocess.run([sys.executable, ROOT / "tests/programs/onnx_server.py", tmp_path], check=True)
    found, prediction = dict(np.load(tmp_path / "model.out.npz")), predictor.predict(x)
    if predictor.units is None:
        same(found.pop("label_sets"), predictor.label_sets(x))
    else:
        close((found.pop("low"), found.pop("high")), predictor.interval(x), 2e-3)
    assert len(found) == 5
    for name, values in found.items():
        kept = np.arange(len(values)) != 7
        close(values[kept], getattr(prediction, name)[kept], 5e-3 if predictor.memory else 1e-4)
        assert np.isnan(values[7]).all() or (values[7] == -1).all()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_linearized_draws_take_the_gradients_of_pooling_with_ties(tmp_path):
    import onnxruntime
    import torch
    from torch import nn

    torch.manual_seed(0)
    stem = nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2)
    x = np.sign(normal(60, 2, 8, 8))
    net, params = mcbn.from_torch(
        nn.Sequential(*stem, nn.Flatten(), nn.Linear(16, 1)), torch.tensor(x)
    )
    keywords = {"batch_size": 8, "num_samples": 4, "method": "linearized plain draws"}
    predictor = mcbn.fit(KEY, net, params, x, x, normal(60), mcbn.Gaussian, **keywords)
    predictor.to_onnx(tmp_path / "model.onnx", x)
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        ["epistemic_var"], {"x": x}
    )
    np.testing.assert_allclose(found, predictor.predict(x).epistemic_var, rtol=5e-3)


def test_the_file_names_its_columns_and_says_that_it_is_stale(tmp_path):
    import onnxruntime

    frames = [stored.frame(x) for x in (X_TRAIN, X_VAL, X + 3)]
    adapted = fit(*frames[:2], LABELS, mcbn.Categorical, level=0.8).adapt(frames[2])
    with pytest.warns(UserWarning, match="has adapted since"):
        adapted.to_onnx(tmp_path / "model.onnx", frames[2][["c", "b", "a"]])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    facts = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert (facts["columns"], facts["level"], facts["is_stale"]) == ([["a", "b", "c"]], 0.8, True)
    assert (session.run(["labels"], {"x": X + 3})[0] == truth(X).argmax(-1)).mean() > 0.9


def test_a_predictor_in_float64_is_exported_in_float64(tmp_path):
    import onnxruntime

    with jax.enable_x64():
        x_train, x_val, x = (rows.astype(np.float64) for rows in (X_TRAIN, X_VAL, X))
        predictor = fit(x_train, x_val, method="plain draws")
        predictor.to_onnx(tmp_path / "model.onnx", x)
        wanted = np.asarray(predictor.predict(x).mean)
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["mean"], {"x": x})
    assert found.dtype == np.float64
    np.testing.assert_allclose(found, wanted, rtol=1e-6)


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (lambda y: jax.pure_callback(np.sin, y, y, vmap_method="expand_dims"), "pure_callback"),
        (lambda y: y + jnp.abs(y).astype(int) % 3, "rem"),
    ],
)
def test_an_operation_that_cannot_be_converted_is_named_and_nothing_is_lost(step, name, tmp_path):
    predictor = fit(net=tiny.network(lambda *args: step(tiny.apply(*args))), max_passes=1)
    (tmp_path / "model.onnx").write_text("older")
    with pytest.raises(ValueError, match=f"cannot convert JAX's `{name}`.*jax.export"):
        predictor.to_onnx(tmp_path / "model.onnx", X)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["older"]

"""Every benchmark's quick mode, on made-up data. `make quick-benchmarks` runs this file."""

import io
import json
import zipfile

import jax
import numpy as np
import pytest
from PIL import Image

from tests.helpers import ROOT, benchmark


@pytest.fixture
def data(tmp_path):
    rng, folder = np.random.default_rng(0), tmp_path / "data"
    (folder / "uci").mkdir(parents=True)
    x = rng.normal(size=(150, 3))
    np.savez(folder / "uci" / "yacht", x=x, y=x[:, :1] ** 2 + rng.normal(size=(150, 1)))

    def images(count):
        return rng.integers(256, size=(count, 8, 8, 3), dtype=np.uint8)

    for name in ("cifar10_train", "cifar10_test", "cifar100_test"):
        np.savez(folder / name, x=images(80), y=rng.integers(10, size=80))
    frames = {f"x_{part}": images(8) for part in ("train", "val", "test")}
    labels = {
        f"y{name[1:]}": rng.integers(4, size=(8, 2, 2)).repeat(4, 1).repeat(4, 2) for name in frames
    }
    np.savez(folder / "camvid", **frames, **labels, ignore_label=3, palette=np.eye(3))
    half_hours = np.c_[np.arange(1400), rng.normal(size=(1400, 2))]
    np.savetxt(folder / "vic_elec.csv", half_hours, delimiter=",", header="Time,Demand,Temperature")
    return folder


@pytest.mark.parametrize(
    "module",
    [
        "uci",
        "images.cifar",
        "images.camvid",
        "images.passes",
        "speed",
        "scale",
        "neighbors",
        "prior",
        "guarantees",
        "forecast",
    ],
)
def test_quick_mode_writes_every_committed_table(module, data, tmp_path):
    command = [module, "--work", tmp_path]
    command += ["--data", data] if module.startswith(("uci", "images", "forecast")) else []
    printed = benchmark(*command)
    (results,) = tmp_path.glob("quick/*/results")
    committed = ROOT.glob(f"benchmarks/results/{module.removeprefix('images.')}_*.md")
    without_a_peer = {path.name for path in committed if "real_size" not in path.name}
    assert {path.name for path in results.glob("*.md")} == without_a_peer != set()
    assert "jax" in json.loads(next(results.glob("*.json")).read_text())["versions"]
    if module == "uci":
        steps = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.msgpack")}
        assert benchmark(*command) == printed and "nan" not in printed
        assert steps == {path: path.stat().st_mtime_ns for path in steps}


def test_the_accelerator_benchmark_names_its_device_and_compares_tiles(tmp_path):
    printed = benchmark("speed.accelerator", "--work", tmp_path)
    assert printed.startswith(f"Device: {jax.default_backend()}, ")
    assert all(name in printed for name in ("automatic tile", "tile=(1, 16)", "plain vmap"))


def test_quick_shift_writes_every_committed_table(data, tmp_path):
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(200, 8, 8, 3), dtype=np.uint8)
    np.savez(data / "cifar10_test", x=images, y=np.arange(200) % 8)
    x = rng.normal(size=(200, 2))
    np.savez(data / "uci" / "power", x=x, y=x[:, :1] + rng.normal(size=(200, 1)))
    photo = io.BytesIO()
    Image.fromarray(images[0]).save(photo, "PNG")
    with zipfile.ZipFile(data / "photos.zip", "w") as archive:
        archive.writestr("0.png", photo.getvalue())
        archive.writestr("labels.csv", "file,label\n0.png,0")

    printed = benchmark("shift", "--work", tmp_path, "--data", data)
    assert "nan" not in printed
    written = {path.name for path in tmp_path.glob("quick/shift/results/*")}
    committed = {path.name for path in ROOT.glob("benchmarks/results/shift_*")}
    assert written == {name for name in committed if not name.startswith("shift_downloaded")}

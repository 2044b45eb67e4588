"""Images of other kinds than CIFAR-10's, as [N, side, side, 3] bytes."""

import importlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import load
from benchmarks.images.photo_archive import read_archive
from benchmarks.shift.cifar import Images


def read_photos(path: Path) -> Images:
    return Images(*read_archive(path))


def _resized(images: Iterable[np.ndarray], side: int) -> np.ndarray:
    colored = (Image.fromarray(image).convert("RGB") for image in images)
    return np.array([image.resize((side, side), Image.Resampling.BICUBIC) for image in colored])


def _crops(frames: np.ndarray, count: int, side: int, rng: np.random.Generator) -> np.ndarray:
    num_frames, height, width, _ = frames.shape
    corners = rng.integers([num_frames, height - side + 1, width - side + 1], size=(count, 3))
    return np.array([frames[i, top : top + side, left : left + side] for i, top, left in corners])


def sets(data: Path, count: int, side: int, seed: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    frames = load(data / "camvid.npz")["x_test"]
    photos = read_photos(data / "photos.zip").x[:count]
    digits = importlib.import_module("sklearn.datasets").load_digits().images[:count]
    return {
        "CamVid crops": _crops(frames, count, side, rng),
        "photos, reduced": _resized(photos, side),
        "digits, enlarged": _resized((digits * 255 / 16).astype(np.uint8), side),
        "uniform noise": rng.integers(256, size=(count, side, side, 3), dtype=np.uint8),
    }

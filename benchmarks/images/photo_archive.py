"""Reading `photos.zip`. It needs no PyTorch."""

import csv
import io
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image


class Archive(NamedTuple):
    """`x` is [N, H, W, 3] bytes, and `y` holds ImageNet labels."""

    x: np.ndarray
    y: np.ndarray


def read_archive(path: Path) -> Archive:
    if not path.exists():
        raise SystemExit(f"{path} does not exist. benchmarks/README.md says how to build it.")
    with zipfile.ZipFile(path) as archive:
        rows = list(csv.DictReader(io.StringIO(archive.read("labels.csv").decode("utf-8-sig"))))
        images = [Image.open(archive.open(row["file"])).convert("RGB") for row in rows]
    return Archive(np.array(images), np.array([int(row["label"]) for row in rows]))

"""The data and the network of each task. All networks are PyTorch modules that end in `Linear`."""

import gzip
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from benchmarks.common import load

_NUM_VALIDATION = 1500
_IDX_HEADERS = {"images-idx3": 16, "labels-idx1": 8}


class Rows(NamedTuple):
    """Images as bytes of shape [N, H, W, C], or a table's standardized rows, and their labels."""

    x: np.ndarray
    y: np.ndarray

    def take(self, numbers: np.ndarray) -> "Rows":
        return Rows(self.x[numbers], self.y[numbers].astype(np.int64))


class Parts(NamedTuple):
    train: Rows
    val: Rows
    test: Rows


class Sources(NamedTuple):
    """The folders of the data, and of Fashion-MNIST's four files."""

    data: Path
    fashion: Path


class Task(NamedTuple):
    read: Callable[[Sources], Parts]
    model: Callable[[], nn.Module]
    epochs: int
    batch_size: int
    learning_rate: float
    num_members: int = 5


def as_inputs(x: np.ndarray) -> np.ndarray:
    """Floats of about unit size, in PyTorch's layout."""
    return x if x.ndim == 2 else (np.moveaxis(x, -1, 1).astype(np.float32) - 120) / 64


def _shuffled(rows: Rows, edges: list[int]) -> list[Rows]:
    order = np.random.default_rng(0).permutation(len(rows.y))
    return [rows.take(numbers) for numbers in np.split(order, edges)]


def _images(sources: Sources, name: str) -> Rows:
    arrays = load(sources.data / f"{name}.npz")
    return Rows(arrays["x"], arrays["y"].astype(np.int64))


def _cifar10(sources: Sources) -> Parts:
    held_out = _shuffled(_images(sources, "cifar10_test"), [_NUM_VALIDATION])
    return Parts(_images(sources, "cifar10_train"), *held_out)


def _cifar100(sources: Sources) -> Parts:
    return Parts(*_shuffled(_images(sources, "cifar100_test"), [1200, 1500]))


def _fashion(sources: Sources) -> Parts:
    def read(part: str) -> Rows:
        x, y = (
            np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)
            for kind, header in _IDX_HEADERS.items()
            for path in [sources.fashion / f"{part}-{kind}-ubyte.gz"]
        )
        return Rows(x.reshape(-1, 28, 28, 1), y.astype(np.int64))

    return Parts(read("train"), *_shuffled(read("t10k"), [_NUM_VALIDATION]))


def _protein(sources: Sources) -> Parts:
    """The quartile of protein's target. Each row of inputs is kept once."""
    arrays = load(sources.data / "uci" / "protein.npz")
    x, first = np.unique(arrays["x"], axis=0, return_index=True)
    y = arrays["y"][first, 0]
    rows = Rows(x, np.digitize(y, np.quantile(y, [0.25, 0.5, 0.75])))
    parts = _shuffled(rows, [30_000, 30_000 + _NUM_VALIDATION])
    mean, std = parts[0].x.mean(0), parts[0].x.std(0)
    return Parts(*(Rows(((x - mean) / std).astype(np.float32), y) for x, y in parts))


def _made_up(sources: Sources) -> Parts:
    rng = np.random.default_rng(0)
    rows = Rows(rng.integers(256, size=(240, 8, 8, 3), dtype=np.uint8), rng.integers(3, size=240))
    return Parts(*_shuffled(rows, [80, 160]))


def _conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first, self.second = _conv(inputs, outputs, 3, stride), _conv(outputs, outputs)
        self.shortcut = _conv(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


def _resnet8() -> nn.Module:
    blocks = _Block(16, 16, 1), _Block(16, 32, 2), _Block(32, 64, 2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(_conv(3, 16), nn.ReLU(), *blocks, *head)


def _resnet18() -> nn.Module:
    """Its weights are for large images, so it gets these at 64 pixels."""
    import timm

    name = "hf_hub:timm/resnet18.a1_in1k"
    module = timm.create_model(name, pretrained=True, num_classes=100)
    return nn.Sequential(nn.Upsample(scale_factor=2), module)


def _small_cnn() -> nn.Module:
    layers = _conv(1, 16), nn.ReLU(), _conv(16, 32, 3, 2), nn.ReLU(), _conv(32, 64, 3, 2), nn.ReLU()
    return nn.Sequential(*layers, nn.AvgPool2d(3, 2), nn.Flatten(), nn.Linear(64 * 9, 10))


def _mlp() -> nn.Module:
    first = nn.Linear(9, 100, bias=False), nn.BatchNorm1d(100), nn.ReLU()
    second = nn.Linear(100, 100, bias=False), nn.BatchNorm1d(100), nn.ReLU()
    return nn.Sequential(*first, *second, nn.Linear(100, 4))


def _tiny() -> nn.Module:
    return nn.Sequential(_conv(3, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))


TASKS = {
    "ResNet-8, CIFAR-10": Task(_cifar10, _resnet8, 12, 32, 0.01),
    "CNN, Fashion-MNIST": Task(_fashion, _small_cnn, 5, 64, 0.01),
    "MLP, protein": Task(_protein, _mlp, 30, 128, 0.01),
    "ResNet-18, CIFAR-100": Task(_cifar100, _resnet18, 10, 64, 0.002, num_members=1),
}
QUICK = {"tiny": Task(_made_up, _tiny, 2, 8, 0.01)}

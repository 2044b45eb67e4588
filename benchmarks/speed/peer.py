"""torch-uncertainty's MCBatchNorm, as a worker that the speed benchmark starts and times.

It runs in an environment of its own, and imports nothing from this project. For each line on its
input it predicts that many times, and answers with the seconds that took.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch_uncertainty.post_processing import MCBatchNorm

ARRAYS = dict(np.load(sys.argv[1]))


def tensor(name: str, *axes: int) -> Any:
    return torch.from_numpy(
        np.ascontiguousarray(ARRAYS[name].transpose(axes) if axes else ARRAYS[name])
    )


def linear(name: str) -> Any:
    layer = nn.Linear(*ARRAYS[f"{name}/kernel"].shape, bias=f"{name}/bias" in ARRAYS)
    layer.weight.data = tensor(f"{name}/kernel", 1, 0)
    if layer.bias is not None:
        layer.bias.data = tensor(f"{name}/bias")
    return layer


def norm(name: str) -> Any:
    layer = nn.BatchNorm2d(len(ARRAYS[f"{name}/scale"]))
    layer.weight.data, layer.bias.data = tensor(f"{name}/scale"), tensor(f"{name}/bias")
    layer.weight.path = name
    return layer


def conv_norm(name: str, stride: int = 1) -> Any:
    size, _, inputs, outputs = ARRAYS[f"{name}/conv/kernel"].shape
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2 if stride == 1 else 0, bias=False)
    conv.weight.data = tensor(f"{name}/conv/kernel", 3, 2, 0, 1)
    pad = [nn.ZeroPad2d((0, 1, 0, 1))] if stride > 1 and size > 1 else []  # As Flax's "SAME" does.
    return nn.Sequential(*pad, conv, norm(f"{name}/norm"))


class Block(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        projects = f"{name}/shortcut/conv/kernel" in ARRAYS
        self.first, self.second = (
            conv_norm(f"{name}/first", 1 + projects),
            conv_norm(f"{name}/second"),
        )
        self.shortcut = conv_norm(f"{name}/shortcut", 2) if projects else nn.Identity()

    def forward(self, x: Any) -> Any:
        return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()


def build() -> Any:
    if "dense_0/kernel" in ARRAYS:  # Only BatchNorm2d is converted, hence the 1x1 feature maps.
        hidden = [
            [
                linear(f"dense_{i}"),
                nn.Unflatten(1, (-1, 1, 1)),
                norm(f"norm_{i}"),
                nn.ReLU(True),
                nn.Flatten(),
            ]
            for i in range(2)
        ]
        return nn.Sequential(*hidden[0], *hidden[1], linear("head"))
    blocks = [Block(f"block_{i}") for i in range(9) if f"block_{i}/first/conv/kernel" in ARRAYS]
    return nn.Sequential(
        conv_norm("stem"),
        nn.ReLU(True),
        *blocks,
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        linear("head"),
    )


def inputs(array: np.ndarray) -> Any:
    return torch.from_numpy(np.ascontiguousarray(np.moveaxis(array, -1, 1)))


def peak_bytes() -> int:
    """The high-water mark of resident memory on Linux. `getrusage` would count the parent's."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


@torch.no_grad()
def main() -> None:
    model, (num_draws, size, *row) = build(), ARRAYS["batches"].shape
    wrapper = MCBatchNorm(model, num_draws, convert=True, mc_batch_size=size)
    x, data = inputs(ARRAYS["x"]), inputs(ARRAYS["batches"].reshape(-1, *row))
    before = peak_bytes()
    start = time.perf_counter()
    wrapper.fit(DataLoader(TensorDataset(data, torch.zeros(len(data))), size))
    draw_seconds = time.perf_counter() - start

    # It stores the unbiased variance, so for equal outputs it is given the same statistics.
    names = [layer.weight.path for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    for name, layer in zip(names, wrapper.mc_batch_norm_layers, strict=True):
        layer.means, layer.vars = tensor(f"{name}/mean"), tensor(f"{name}/var")

    def predict() -> Any:
        samples = wrapper(x).reshape(num_draws, len(x), -1)
        if x.ndim > 2:
            return samples.softmax(-1).mean(0)
        return torch.stack([samples.mean(0), samples.var(0, correction=0)])

    result = predict()
    facts = {
        "result": result.tolist(),
        "draw_seconds": draw_seconds,
        "peak_bytes": peak_bytes() - before,
    }
    print(json.dumps(facts), flush=True)
    for line in sys.stdin:
        start = time.perf_counter()
        for _ in range(int(line)):
            predict()
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main()

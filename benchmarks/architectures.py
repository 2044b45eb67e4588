"""`from_torch` against PyTorch's training and inference calls, on well-known architectures.

It needs timm, torchvision and transformers. The weights are random, so nothing is downloaded.
"""

import functools
from collections.abc import Callable
from importlib import metadata
from typing import NamedTuple

import jax
import numpy as np
import timm
import torch
import torchvision
import transformers

import mcbn_jax as mcbn
from benchmarks.common import Run, parser

BATCH_SIZE, NUM_QUERIES, SIDE = 8, 3, 64


class Architecture(NamedTuple):
    """A model to try.

    Attributes:
        library: Where it is from.
        name: Its name there.
        build: Makes it, with random weights.
        output: Which of its outputs to compare.
        layers: The stochastic layers, if not all.
    """

    library: str
    name: str
    build: Callable[[], torch.nn.Module]
    output: str | None = None
    layers: Callable[[str], bool] | None = None


def from_timm(name: str, **options: float) -> Architecture:
    return Architecture("timm", name, lambda: timm.create_model(name, **options))


def from_torchvision(name: str, **options: bool | None) -> Architecture:
    return Architecture("torchvision", name, lambda: torchvision.models.get_model(name, **options))


def from_transformers(name: str, config: transformers.PretrainedConfig) -> Architecture:
    return Architecture("transformers", name, lambda: getattr(transformers, name)(config), "logits")


ARCHITECTURES = [
    from_timm("resnet18"),
    from_timm("resnet50"),
    from_timm("tf_efficientnet_b0", drop_rate=0.2, drop_path_rate=0.2),
    from_timm("mobilenetv3_small_100"),
    from_timm("regnety_002"),
    from_torchvision("shufflenet_v2_x0_5"),
    from_torchvision("googlenet", init_weights=False)._replace(
        layers=lambda path: not path.startswith("aux")
    ),
    from_torchvision("lraspp_mobilenet_v3_large", weights_backbone=None)._replace(output="out"),
    from_transformers("ResNetForImageClassification", transformers.ResNetConfig(depths=[1] * 4)),
    from_transformers(
        "MobileNetV2ForSemanticSegmentation",
        transformers.MobileNetV2Config(depth_multiplier=0.35, output_stride=16),
    ),
    from_transformers(
        "SegformerForSemanticSegmentation", transformers.SegformerConfig(depths=[1] * 4)
    ),
]


def settle(module: torch.nn.Module, images: torch.Tensor) -> None:
    """Gives each layer the images' statistics, and random scales in the place of initial zeros.

    Otherwise the signal dies out in inference, and a residual branch is never seen at all.
    """
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.uniform_(0.5, 1.0)
            layer.bias.normal_(0.0, 0.1)
    module.train()(images)
    module.eval()


def measure(architecture: Architecture) -> dict[str, float]:
    torch.manual_seed(0)
    module = architecture.build()
    images = torch.randn(2 * BATCH_SIZE + NUM_QUERIES, 3, SIDE, SIDE)
    earlier, batch, queries = images.split(BATCH_SIZE)
    with torch.no_grad():
        settle(module, earlier)
        outputs = module(queries)
    expected = (outputs[architecture.output] if architecture.output else outputs).numpy()

    net, params = mcbn.from_torch(
        module, batch[:1], layers=architecture.layers, output=architecture.output
    )
    report = mcbn.check(net, params, batch)
    standard = mcbn.running_stats(net, params, queries)
    with jax.default_matmul_precision("highest"):
        found = np.asarray(mcbn.sample_outputs(net, params, standard, queries)[0])
    if report.round_trip_error is None:
        raise SystemExit(f"{architecture.name} was not compared: {report.not_compared}")
    return {
        "layers": len(report.stochastic),
        "training": report.round_trip_error,
        "inference": float(np.abs(found - expected).max() / np.abs(expected).max()),
    }


def main() -> None:
    args = parser(__doc__, data=False).parse_args()
    run = Run("architectures", args)
    table = []
    for architecture in ARCHITECTURES[:1] if args.quick else ARCHITECTURES:
        found = run.step(architecture.name, functools.partial(measure, architecture))
        jax.clear_caches()
        print(architecture.name, found, flush=True)
        table.append(
            {
                "library": architecture.library,
                "model": f"`{architecture.name}`",
                "stochastic layers": found["layers"],
                "error in training": f"{found['training']:.0e}",
                "error in inference": f"{found['inference']:.0e}",
            }
        )
    run.table("errors", table)
    libraries = ("torch", "timm", "torchvision", "transformers")
    versions = {library: metadata.version(library) for library in libraries}
    run.record(libraries=versions, batch_size=BATCH_SIZE, queries=NUM_QUERIES, side=SIDE, seed=0)


if __name__ == "__main__":
    main()

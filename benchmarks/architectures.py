"""`from_torch` against PyTorch's training and inference calls, on well-known architectures.

It needs each of `LIBRARIES`. The weights are random, so nothing is downloaded.
"""

import functools
from collections.abc import Callable
from importlib import metadata
from typing import NamedTuple

import jax
import monai
import numpy as np
import segmentation_models_pytorch as smp
import timm
import torch
import torchvision
import transformers
from pytorch_tabnet.tab_network import TabNet

import mcbn_jax as mcbn
from benchmarks.common import Run, parser

BATCH_SIZE, NUM_QUERIES, SIDE = 8, 3, 64
LIBRARIES = (
    "torch", "timm", "torchvision", "transformers", "monai", "segmentation_models_pytorch",
    "pytorch-tabnet",
)  # fmt: skip
IMAGE, VOLUME = (3, SIDE, SIDE), (1, 16, 16, 16)


class Architecture(NamedTuple):
    """A model to try.

    Attributes:
        library: Where it is from.
        name: Its name there.
        build: Makes it, with random weights.
        output: Which of its outputs to compare.
        layers: The stochastic layers, if not all.
        row_shape: The shape of one input.
        categories: How many values the first column of a table takes, if it is categorical.
    """

    library: str
    name: str
    build: Callable[[], torch.nn.Module]
    output: str | int | None = None
    layers: Callable[[str], bool] | None = None
    row_shape: tuple[int, ...] = IMAGE
    categories: int = 0


def from_timm(name: str, **options: float) -> Architecture:
    return Architecture("timm", name, lambda: timm.create_model(name, **options))


def from_torchvision(name: str, **options: bool | None) -> Architecture:
    return Architecture("torchvision", name, lambda: torchvision.models.get_model(name, **options))


def from_transformers(name: str, config: transformers.PretrainedConfig) -> Architecture:
    return Architecture("transformers", name, lambda: getattr(transformers, name)(config), "logits")


def from_monai(name: str, row_shape: tuple[int, ...], **options: object) -> Architecture:
    num_axes = len(row_shape) - 1
    build = functools.partial(getattr(monai.networks.nets, name), spatial_dims=num_axes, **options)
    return Architecture("MONAI", f"{name} {num_axes}-D", build, row_shape=row_shape)


def from_smp(name: str, encoder: str) -> Architecture:
    build = functools.partial(getattr(smp, name), encoder, encoder_weights=None, classes=3)
    return Architecture("segmentation_models_pytorch", f"{name} {encoder}", build)


def from_tabnet(mask_type: str) -> Architecture:
    def build() -> torch.nn.Module:
        embedding = {"cat_idxs": [0], "cat_dims": [5], "cat_emb_dim": [2]}
        return TabNet(10, 3, mask_type=mask_type, group_attention_matrix=torch.eye(10), **embedding)

    name = f"TabNet {mask_type}"
    return Architecture("pytorch-tabnet", name, build, output=0, row_shape=(10,), categories=5)


UNET = {"out_channels": 3, "channels": (8, 16, 32), "strides": (2, 2)}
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
    from_monai("UNet", IMAGE, in_channels=3, norm="batch", num_res_units=2, **UNET),
    from_monai("UNet", VOLUME, in_channels=1, norm="batch", **UNET),
    from_monai("AttentionUnet", IMAGE, in_channels=3, **UNET),
    from_monai("SegResNet", VOLUME, norm="batch"),
    from_monai("VNet", (1, 32, 32)),
    from_monai("DenseNet", VOLUME, in_channels=1, out_channels=3, block_config=(2, 2)),
    from_smp("Unet", "resnet18"),
    from_smp("FPN", "resnet18"),
    from_smp("PSPNet", "resnet18"),
    from_smp("DeepLabV3Plus", "mobilenet_v2"),
    from_smp("MAnet", "resnet18"),
    from_tabnet("sparsemax"),
    from_tabnet("entmax"),
]


def settle(module: torch.nn.Module, rows: torch.Tensor) -> None:
    """Gives each layer the rows' statistics, and random scales in the place of initial zeros.

    Otherwise the signal dies out in inference, and a residual branch is never seen at all.
    """
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d | torch.nn.BatchNorm3d):
            layer.momentum = 1.0
            layer.weight.uniform_(0.5, 1.0)
            layer.bias.normal_(0.0, 0.1)
    module.train()(rows)
    module.eval()


def measure(architecture: Architecture) -> dict[str, float]:
    torch.manual_seed(0)
    module = architecture.build()
    rows = torch.randn(2 * BATCH_SIZE + NUM_QUERIES, *architecture.row_shape)
    if architecture.categories:
        rows[:, 0] = torch.randint(architecture.categories, (len(rows),))
    earlier, batch, queries = rows.split(BATCH_SIZE)
    with torch.no_grad():
        settle(module, earlier)
        outputs = module(queries)
    expected = (outputs if architecture.output is None else outputs[architecture.output]).numpy()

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
    versions = {library: metadata.version(library) for library in LIBRARIES}
    run.record(libraries=versions, batch_size=BATCH_SIZE, queries=NUM_QUERIES, side=SIDE, seed=0)


if __name__ == "__main__":
    main()

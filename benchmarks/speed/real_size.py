"""ResNet-18 at 224 pixels: `from_torch` against torch-uncertainty, and against a Flax model.

It needs both PyTorch and JAX, so the speed benchmark runs it under the peer's Python. It writes
its tables to a JSON file.
"""

import argparse
import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import numpy as np
import torch
import torchvision
from torch.utils.data import DataLoader, TensorDataset
from torch_uncertainty.post_processing import MCBatchNorm

import mcbn_jax as mcbn
from benchmarks.common import Params
from benchmarks.speed.cells import PEER, Tables, ms, peer_ratios, times
from benchmarks.speed.flax_resnet18 import ResNet18, variables_from
from benchmarks.speed.timing import SETTLING_SECONDS, Timer, race, timer

_FLAX = "Flax model"
_REORDERED = "reordered"
_DRAWING = "drawing"
_RATIOS = ((PEER, _REORDERED), ("predict", _FLAX), (_REORDERED, _FLAX))

_Wrap: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]
"""The caller's `jit`, if any."""


class Sizes(NamedTuple):
    pixels: int
    num_draws: int
    batch_size: int
    bulk_rows: int


FULL = Sizes(pixels=224, num_draws=8, batch_size=8, bulk_rows=16)
# Fewer pixels would leave the last images smaller than a kernel, where XLA is slow.
QUICK = Sizes(pixels=72, num_draws=2, batch_size=4, bulk_rows=2)


class Contender(NamedTuple):
    """One way to draw and to predict.

    Attributes:
        draw: Draws the statistics of T batches.
        queries: For each number of images, gives their probabilities under statistics drawn before.
    """

    draw: Callable[[], object]
    queries: dict[int, Callable[[], jax.typing.ArrayLike]]


def measure(sizes: Sizes, rounds: int) -> Tables:
    rng = np.random.default_rng(0)
    image = (3, sizes.pixels, sizes.pixels)
    data = rng.standard_normal((sizes.num_draws * sizes.batch_size, *image), np.float32)
    queries = [rng.standard_normal((rows, *image), np.float32) for rows in (1, sizes.bulk_rows)]
    contenders = _contenders(sizes, data, queries)
    _check_agreement(contenders)

    timers = {}
    for name, contender in contenders.items():
        timed = _settling_timer if name == PEER else timer
        timers[f"{name}, {_DRAWING}"] = timed(contender.draw)
        for rows, query in contender.queries.items():
            timers[f"{name}, {rows}"] = timed(query)
    medians = race(timers, rounds)

    tables: Tables = {"real_size": [], "real_size_ratios": []}
    for rows in (1, sizes.bulk_rows):
        reused = {name: medians[f"{name}, {rows}"] for name in contenders}
        drawn = {name: reused[name] + medians[f"{name}, {_DRAWING}"] for name in contenders}
        for case, seconds in {"statistics reused": reused, "drawing counted": drawn}.items():
            title = {"": f"T {sizes.num_draws}, {rows} image{'s' * (rows > 1)}, {case}"}
            ratios = {f"{a} / {b}": times(seconds[a] / seconds[b]) for a, b in _RATIOS}
            tables["real_size"].append(title | {name: ms(seconds[name]) for name in seconds})
            tables["real_size_ratios"].append(title | peer_ratios(seconds) | ratios)
    return tables


def _contenders(sizes: Sizes, data: np.ndarray, queries: list[np.ndarray]) -> dict[str, Contender]:
    module = _resnet18(data[: sizes.batch_size])
    net, params = mcbn.from_torch(module, data[:2])
    calls: dict[str, _Wrap] = {
        "predict": lambda function: function,
        "under jit": jax.jit,
    }
    contenders = {
        name: _ours(net, params, sizes, data, queries, wrap) for name, wrap in calls.items()
    }
    reordered = mcbn.from_torch(module, data[:2], reorder_kernels=True)
    contenders[_REORDERED] = _ours(*reordered, sizes, data, queries, calls["predict"])

    variables = variables_from({name: np.asarray(array) for name, array in params.items()})
    last_data, *last_queries = (np.moveaxis(images, 1, -1) for images in (data, *queries))
    flax_net = mcbn.from_linen(ResNet18())
    contenders[_FLAX] = _ours(flax_net, variables, sizes, last_data, last_queries, calls["predict"])
    stats = cast(mcbn.Stats, contenders["predict"].draw())
    contenders[PEER] = _peer(module, stats, sizes, data, queries)
    return contenders


def _resnet18(batch: np.ndarray) -> torch.nn.Module:
    """With random weights, and with running statistics that suit the data."""
    torch.manual_seed(0)
    norm = functools.partial(torch.nn.BatchNorm2d, momentum=None)
    module = torchvision.models.resnet18(norm_layer=norm)
    module(torch.from_numpy(batch))
    return module.eval()


def _ours(
    net: mcbn.Network,
    params: Params,
    sizes: Sizes,
    data: np.ndarray,
    queries: list[np.ndarray],
    wrap: _Wrap,
) -> Contender:
    """The same key gives every contender the same batches."""
    sample = functools.partial(
        mcbn.sample_stats, batch_size=sizes.batch_size, num_samples=sizes.num_draws
    )
    draw = functools.partial(wrap(sample), jax.random.key(0), net, params, jax.device_put(data))
    stats = draw()
    predict = wrap(mcbn.predict)
    likelihood = jax.device_put(mcbn.Categorical())

    def probs(x: jax.Array) -> jax.Array:
        return predict(net, params, stats, x, likelihood).probs

    return Contender(draw, {len(x): functools.partial(probs, jax.device_put(x)) for x in queries})


def _peer(
    module: torch.nn.Module,
    stats: mcbn.Stats,
    sizes: Sizes,
    data: np.ndarray,
    queries: list[np.ndarray],
) -> Contender:
    wrapper = MCBatchNorm(module, sizes.num_draws, convert=True, mc_batch_size=sizes.batch_size)
    dataset = TensorDataset(torch.from_numpy(data), torch.zeros(len(data)))
    draw = functools.partial(wrapper.fit, DataLoader(dataset, sizes.batch_size))
    draw()

    # It stores the unbiased variance, so for equal outputs it is given the same statistics.
    for path, layer_stats in stats.items():
        layer = wrapper.model.get_submodule(path.replace("/", "."))
        layer.means = torch.from_numpy(np.array(layer_stats.mean))
        layer.vars = torch.from_numpy(np.array(layer_stats.var))

    def probs(x: torch.Tensor) -> np.ndarray:
        samples = wrapper(x).reshape(sizes.num_draws, len(x), -1)
        return samples.softmax(-1).mean(0).numpy()

    return Contender(draw, {len(x): functools.partial(probs, torch.from_numpy(x)) for x in queries})


def _check_agreement(contenders: dict[str, Contender]) -> None:
    """Runs each query once, which also compiles it."""
    for rows in contenders["predict"].queries:
        results = {name: np.asarray(each.queries[rows]()) for name, each in contenders.items()}
        for name, probs in results.items():
            np.testing.assert_allclose(probs, results["predict"], rtol=1e-3, err_msg=name)


def _settling_timer(function: Callable[[], object]) -> Timer:
    def run(count: int) -> float:
        seconds = timer(function)(count)
        time.sleep(SETTLING_SECONDS)
        return seconds

    return run


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("tables", type=Path, help="the file to write")
    options.add_argument("--rounds", type=int, required=True)
    options.add_argument("--quick", action="store_true")
    args = options.parse_args()
    with torch.no_grad():
        tables = measure(QUICK if args.quick else FULL, args.rounds)
    args.tables.write_text(json.dumps(tables))


if __name__ == "__main__":
    main()

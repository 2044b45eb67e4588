"""XLA's rate on each of a ResNet's convolutions alone, and the cost of its last block."""

import collections
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

import mcbn_jax as mcbn
from benchmarks.speed.cells import Row, Tables, ms
from benchmarks.speed.timing import race, timer
from benchmarks.speed.workloads import Product, Setup, Workload, flops

TABLES = ("profile", "last_block")
_OURS = "in predict"
_PLAIN = "in a plain jit"


def measure(workload: Workload, rounds: int) -> Tables:
    setup = Setup(workload)
    last = max(name for name in setup.params["params"] if name.startswith("block_"))
    net = mcbn.from_linen(setup.model, layers=[last])
    functions: dict[str, Callable[[], object]] = {
        "predict": setup.predict,
        "one pass": functools.partial(jax.jit(setup.model.apply), setup.params, setup.x),
        "last block": functools.partial(
            mcbn.predict, net, setup.params, setup.draw(net), setup.x, setup.likelihood
        ),
    }
    kinds = _by_kind(setup.products[:-1])
    for name, (product, *_) in kinds.items():
        convolve = functools.partial(product.primitive.bind, **product.params)
        arrays = [jnp.ones(operand.aval.shape) for operand in product.invars]
        functions[f"{name}, {_OURS}"] = _through_the_library(convolve, *arrays)
        functions[f"{name}, {_PLAIN}"] = functools.partial(jax.jit(convolve), *arrays)
    jax.block_until_ready([function() for function in functions.values()])
    medians = race({name: timer(function) for name, function in functions.items()}, rounds)

    rows = []
    total = 0.0
    for name, group in kinds.items():
        row = {"convolution": name, "layers": str(len(group))}
        for library in (_OURS, _PLAIN):
            rate = flops(group[0]) / medians[f"{name}, {library}"]
            row[f"GFLOP/s, {library}"] = f"{rate / 1e9:.0f}"
        seconds = medians[f"{name}, {_OURS}"] * len(group) * workload.num_draws
        rows.append(row | {"ms for T passes": ms(seconds)})
        total += seconds
    rows.append({"convolution": "all convolutions, alone", "ms for T passes": ms(total)})
    rows.append({"convolution": "predict", "ms for T passes": ms(medians["predict"])})
    return {"profile": rows, "last_block": [_last_block(setup, medians)]}


def _through_the_library(
    convolve: Callable[[jax.Array, jax.Array], jax.Array], images: jax.Array, kernel: jax.Array
) -> Callable[[], object]:
    """One pass of a network that is this convolution alone."""
    unused = mcbn.LayerStats(jnp.zeros(1), jnp.ones(1))
    net = mcbn.from_functions(
        lambda kernel, batch: {"unused": unused}, lambda kernel, stats, x: convolve(x, kernel)
    )
    one_draw = jax.tree.map(lambda leaf: leaf[None], {"unused": unused})
    in_one_tile = functools.partial(mcbn.sample_outputs, tile=(1, len(images)))
    return functools.partial(jax.jit(in_one_tile), net, kernel, one_draw, images)


def _by_kind(convolutions: list[Product]) -> dict[str, list[Product]]:
    kinds = collections.defaultdict(list)
    for convolution in convolutions:
        (_, size, _, inputs), kernel = (operand.aval.shape for operand in convolution.invars)
        name = f"{kernel[0]}x{kernel[0]}, {inputs} to {kernel[-1]} channels, {size} px"
        kinds[name].append(convolution)
    return kinds


def _last_block(setup: Setup, medians: dict[str, float]) -> Row:
    share = sum(map(flops, setup.products[-3:-1])) / sum(map(flops, setup.products))
    return {
        "all layers": ms(medians["predict"]),
        "last block only": ms(medians["last block"]),
        "one pass + T blocks": ms(medians["one pass"] * (1 + setup.num_draws * share)),
    }

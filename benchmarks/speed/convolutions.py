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
from mcbn_jax._engine.compile import compiler_options

TABLES = ("profile", "last_block")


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
    libraries = {"Eigen": compiler_options(), "XLA's default": {}}
    kinds = _by_kind(setup.products[:-1])
    for name, (product, *_) in kinds.items():
        convolve = functools.partial(product.primitive.bind, **product.params)
        arrays = [jnp.ones(operand.aval.shape) for operand in product.invars]
        for library, options in libraries.items():
            compiled = jax.jit(convolve, compiler_options=options)
            functions[f"{name}, {library}"] = functools.partial(compiled, *arrays)
    jax.block_until_ready([function() for function in functions.values()])
    best = race({name: timer(function) for name, function in functions.items()}, rounds)

    rows = []
    total = 0.0
    for name, group in kinds.items():
        row = {"convolution": name, "layers": str(len(group))}
        for library in libraries:
            rate = flops(group[0]) / best[f"{name}, {library}"]
            row[f"GFLOP/s, {library}"] = f"{rate / 1e9:.0f}"
        seconds = best[f"{name}, Eigen"] * len(group) * workload.num_draws
        rows.append(row | {"ms for T passes": ms(seconds)})
        total += seconds
    rows.append({"convolution": "all convolutions, alone", "ms for T passes": ms(total)})
    rows.append({"convolution": "predict", "ms for T passes": ms(best["predict"])})
    return {"profile": rows, "last_block": [_last_block(setup, best)]}


def _by_kind(convolutions: list[Product]) -> dict[str, list[Product]]:
    kinds = collections.defaultdict(list)
    for convolution in convolutions:
        (_, size, _, inputs), kernel = (operand.aval.shape for operand in convolution.invars)
        name = f"{kernel[0]}x{kernel[0]}, {inputs} to {kernel[-1]} channels, {size} px"
        kinds[name].append(convolution)
    return kinds


def _last_block(setup: Setup, best: dict[str, float]) -> Row:
    share = sum(map(flops, setup.products[-3:-1])) / sum(map(flops, setup.products))
    return {
        "all layers": ms(best["predict"]),
        "last block only": ms(best["last block"]),
        "one pass + T blocks": ms(best["one pass"] * (1 + setup.num_draws * share)),
    }

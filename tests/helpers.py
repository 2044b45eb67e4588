"""A small trained-looking MLP, and the same network in float64 NumPy as its oracle."""

import contextlib
import functools
import io
import os
import runpy
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import mcbn_jax as mcbn
from mcbn_jax._engine import devices

ROOT = Path(__file__).parent.parent
KEY = jax.random.key(0)
MIB = 2**20


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def close(actual, expected, tol=1e-4):
    if isinstance(expected, list):
        expected = np.array(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(np.asarray(a, float), np.asarray(b, float), rtol=tol, atol=tol)


def same(actual, expected):
    close(actual, expected, tol=0)


def same_on_a_cpu(actual, expected):
    """For the results of two programs, which an accelerator may add up in different orders."""
    close(actual, expected, tol=0 if devices.platform_of(None) == "cpu" else 1e-5)


def draw(stats, t):
    return jax.tree.map(lambda leaf: leaf[t], stats)


def rows_add_up(net, params, batch, tol=1e-4):
    """Under a batch's statistics, its rows' own make them up, by the law of total variance."""
    whole = jax.jit(net.batch_stats)(params, batch)
    rows = mcbn.row_stats(net, params, jax.tree.map(lambda leaf: leaf[None], whole), batch)
    for path, (mean, var) in jax.device_get(rows).items():
        close((mean.mean(0), mean.var(0) + var.mean(0)), whole[path], tol)
    assert rows.keys() == whole.keys()


def randomized(model, x, seed=0):
    """Variables with every weight, scale and running statistic away from its initial value."""
    rng = np.random.default_rng(seed)

    def fill(path, leaf):
        values = rng.normal(size=leaf.shape).astype(leaf.dtype) / 2
        return jax.device_put(1 + np.abs(values) if path[-1].key in ("var", "scale") else values)

    return jax.tree.map_with_path(fill, jax.eval_shape(model.init, KEY, x[:2]))


class Problem(NamedTuple):
    net: Any
    params: Any
    stats: Any
    x: np.ndarray
    data: np.ndarray

    @property
    def args(self):
        return self[:4]

    def oracle(self):
        return np.stack([numpy_mlp(self.params, self.x, draw(self.stats, t))[0] for t in range(11)])


@functools.cache
def problem(num_outputs=3, heteroscedastic=False):
    """11 draws and 7 query rows, so that nothing divides evenly."""
    model, data = mcbn.models.MLP(num_outputs, (6, 5), heteroscedastic), normal(60, 4)
    net, params = mcbn.from_linen(model), randomized(model, data)
    with warnings.catch_warnings():  # The running statistics are made up.
        warnings.filterwarnings("ignore", "The draws disagree")
        stats = mcbn.sample_stats(KEY, net, params, data, batch_size=8, num_samples=11)
    return Problem(net, params, stats, normal(7, 4, seed=1), data)


def numpy_mlp(variables, x, stats=None):
    """The outputs and the statistics used, which without `stats` are those of `x`."""
    p, used = jax.tree.map(lambda v: np.asarray(v, float), variables["params"]), {}
    for i in range(2):
        x, name = x @ p[f"dense_{i}"]["kernel"], f"norm_{i}"
        mean, var = map(np.asarray, stats[name]) if stats else (x.mean(0), x.var(0))
        used[name] = mcbn.LayerStats(mean, var)
        x = np.maximum((x - mean) / np.sqrt(var + 1e-5) * p[name]["scale"] + p[name]["bias"], 0)
    return x @ p["head"]["kernel"] + p["head"]["bias"], used


def start_python(*args, cwd=ROOT, **env):
    return subprocess.Popen(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env=os.environ | env,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )


def finish(process):
    try:
        out, err = process.communicate(timeout=500)
    finally:
        process.kill()
    assert process.returncode == 0, err[-4000:]
    return out


def python(*args, **options):
    return finish(start_python(*args, **options))


def benchmark(name, *args):
    """What `python -m benchmarks.NAME --quick` prints. In this process it shares JAX's caches."""
    command = [name, "--quick", *map(str, args)]
    with (
        mock.patch.object(sys, "argv", command),
        jax.numpy_rank_promotion("allow"),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_module(f"benchmarks.{name}", run_name="__main__", alter_sys=True)
    return printed.getvalue()


def abstract(model, row, num_draws, num_rows, **options):
    """`net, params, stats, x` as shapes alone, for programs that are compiled but never run."""
    x = jax.ShapeDtypeStruct((num_rows, *row), jnp.float32)
    net, params = mcbn.from_linen(model, **options), jax.eval_shape(model.init, KEY, x)
    one = jax.eval_shape(net.batch_stats, params, x)
    return net, params, jax.tree.map(lambda s: s.update(shape=(num_draws, *s.shape)), one), x


def temporary_bytes(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


def pool(size, **options):
    """`net, params, stats` of the small problem, with `size` draws."""
    net, params, _, _, data = problem(**options)
    return net, params, mcbn.sample_stats(KEY, net, params, data, batch_size=16, num_samples=size)

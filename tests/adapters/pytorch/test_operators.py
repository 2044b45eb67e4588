"""Each operator against PyTorch, on another number of rows than the exported one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

import mcbn_jax as mcbn
from mcbn_jax.adapters._torch.operators import OPERATORS
from tests.adapters.pytorch.cases import GROUPS
from tests.helpers import close, normal

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:index_reduce")


class Cases(nn.Module):
    """Returns each case's outputs, beside those of the layer that MCBN needs."""

    def __init__(self, cases):
        super().__init__()
        self.norm = nn.BatchNorm1d(1)
        self.cases = cases
        self.held = nn.ModuleList(each for each in cases.values() if isinstance(each, nn.Module))

    def forward(self, x):
        outputs = {name: case(x.clone()) for name, case in self.cases.items()}
        return outputs | {"norm": self.norm(x.flatten(1)[:, :1])}


def tensors(outputs):
    return [outputs] if torch.is_tensor(outputs) else [t for each in outputs for t in tensors(each)]


@functools.cache
def translated(name):
    torch.manual_seed(0)
    module = Cases(GROUPS[name].cases()).eval()
    x = normal(3, *GROUPS[name].shape)
    net, params = mcbn.from_torch(module, x, layers=["norm"])
    stats = {"norm": mcbn.LayerStats(jnp.zeros(1), jnp.ones(1))}
    return module, x, net, functools.partial(net.apply, params, stats)


@pytest.mark.parametrize("name", GROUPS)
def test_values_and_dtypes(name):
    module, x, _, apply = translated(name)
    actual = jax.jit(apply)(x)
    with torch.no_grad():
        expected = module(torch.tensor(x))
    wrong = []
    for case, outputs in expected.items():
        for found, wanted in zip(jax.tree.leaves(actual[case]), tensors(outputs), strict=True):
            dtype = jax.dtypes.canonicalize_dtype(str(wanted.dtype).removeprefix("torch."))
            values = wanted.to(torch.complex128).numpy(force=True)
            is_alike = (found.shape, found.dtype) == (wanted.shape, dtype)
            if not (is_alike and np.allclose(found, values, rtol=1e-4, atol=2e-5, equal_nan=True)):
                wrong.append(case)
    assert not wrong


@pytest.mark.parametrize("name", ["convolutions 1d", "pooling 1d", "resizing 1d", "activations"])
def test_gradients(name):
    module, x, _, apply = translated(name)

    def loss(x):
        outputs = jax.tree.leaves(apply(x))
        return sum(jnp.sin(each).sum() for each in outputs if each.dtype == jnp.float32)

    given = torch.tensor(x, requires_grad=True)
    outputs = tensors(module(given).values())
    sum(each.sin().sum() for each in outputs if each.is_floating_point()).backward()
    close(jax.jit(jax.grad(loss))(x), given.grad.numpy(), 1e-3)


def test_the_cases_reach_every_operator():
    graphs = [translated(name)[2].apply.planner.source._graph for name in GROUPS]
    reached = {step.operator for graph in graphs for step in graph.steps}
    assert sorted(set(OPERATORS) - reached) == []

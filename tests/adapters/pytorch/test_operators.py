"""Each operator against PyTorch, on another number of rows than the exported one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mcbn_jax as mcbn
from mcbn_jax.adapters._torch.operators import OPERATORS
from tests.adapters.pytorch.cases import GROUPS
from tests.adapters.pytorch.modules import Module, in_mode, round_trip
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


def test_nearest_entries_in_64_bits():
    sizes = [(41,), (41, 2), (41, 90)]  # From 2 entries to 41, the rounding decides.
    x = np.arange(6.0).reshape(3, 1, 2)

    def resize(x, size):
        return F.interpolate(x if len(size) == 1 else x[..., None], size, mode="nearest-exact")

    module = Cases({str(size): functools.partial(resize, size=size) for size in sizes})
    expected = in_mode(module.double(), False, x)
    assert not torch.equal(expected["(41,)"], expected["(41, 2)"][..., 0])
    with jax.enable_x64():
        found = round_trip(*mcbn.from_torch(module, x), x)
        for size in map(str, sizes):
            np.testing.assert_array_equal(found[size], expected[size])


SMALL = np.array([[0, 1, 2], [3, 1, 0], [2, 2, 1], [1, 0, 3]])


def of_integers(function):
    return Module(lambda self, ids: self.block((function(ids) % 1000).float())).eval()


def assert_refused_or_nan(net, params, fitting, beyond, message):
    stats = net.batch_stats(params, fitting)
    with pytest.raises(ValueError, match=message):
        net.apply(params, stats, beyond)
    assert np.isnan(jax.jit(net.apply)(params, stats, beyond)).all()
    assert np.isnan(jax.jit(net.batch_stats)(params, beyond)["norm"].mean).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda ids: ids * 1000003,
        lambda ids: ids**3,
        lambda ids: (ids.double() * 10007 % 97).long(),
        lambda ids: ids << 20,
        lambda ids: (ids + 1).cumprod(1),
        lambda ids: ids @ torch.full((3, 3), 2**19),
        lambda ids: ids.scatter_add(1, 0 * ids, ids * 400000),
        lambda ids: (ids * 2.0**20).long(),
    ],
)
def test_integers_that_outgrow_32_bits_never_wrap(function):
    module = of_integers(function)
    net, params = mcbn.from_torch(module, SMALL)
    close(jax.jit(round_trip)(net, params, SMALL), in_mode(module, True, SMALL), 1e-4)
    assert_refused_or_nan(net, params, SMALL, SMALL + 3000, "too large for 32 bits.*jax_enable_x64")


def test_check_names_the_integer_that_is_too_large():
    net, params = mcbn.from_torch(of_integers(lambda ids: ids * 1000003), SMALL)
    with pytest.raises(ValueError, match="too large for 32 bits"):
        mcbn.check(net, params, SMALL + 3000)


def test_such_integers_are_right_in_64_bits():
    module, ids = of_integers(lambda ids: ids * 1000003), SMALL + 3000
    with jax.enable_x64():
        close(round_trip(*mcbn.from_torch(module, ids), ids), in_mode(module, True, ids), 1e-4)


@pytest.mark.parametrize(
    "constant", [lambda: torch.arange(0, 2**32, 2**31 - 1), lambda: torch.full((3,), 2**33)]
)
def test_a_constant_that_would_wrap_is_refused_at_once(constant):
    with pytest.raises(ValueError, match="too large for 32 bits"):
        mcbn.from_torch(of_integers(lambda ids: ids + constant()), SMALL)


@pytest.mark.parametrize(
    ("dtype", "beyond"),
    [(torch.uint8, 300), (torch.uint8, -1), (torch.bool, 2), (torch.float16, 70000.0)],
)
def test_an_input_that_does_not_fit_the_examples_dtype_is_never_cast(dtype, beyond):
    module, fitting = of_integers(lambda ids: ids.float()), SMALL % 2
    net, params = mcbn.from_torch(module, torch.tensor(fitting).to(dtype))
    close(jax.jit(round_trip)(net, params, fitting), in_mode(module, True, fitting), 1e-4)
    assert_refused_or_nan(net, params, fitting, beyond * fitting, "does not fit .* the example")


@pytest.mark.parametrize(
    ("step", "message"),
    [(2, "in-place write to windows of `unfold`.*a clone"), (1, "cannot decompose.*cloning")],
)
def test_a_write_to_windows_that_leave_entries_out_or_overlap_is_refused(step, message):
    def forward(self, x):
        y = self.block(x)
        y.unfold(1, 2, step)[..., 0].mul_(2)
        return y

    with pytest.raises(ValueError, match=message):
        mcbn.from_torch(Module(forward), normal(2, 3))

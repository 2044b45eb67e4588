import contextlib
import functools
import socket

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import mcbn_jax as mcbn
from tests.helpers import KEY, ROOT, abstract, close, draw, finish, normal, problem, start_python
from tests.tracing import jaxpr_of, loop_lengths, untraced

NOISE = mcbn.Gaussian(2.0, [1.0, 2.0, 3.0])
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


def make_mesh(*types):
    shape, names = ((2, 2), ("batch", "model")) if len(types) == 2 else ((4,), ("batch",))
    return jax.make_mesh(shape, names, types, devices=jax.devices("cpu"))


@pytest.fixture(params=[(AUTO,), (EXPLICIT,), (AUTO, EXPLICIT)], ids=["auto", "explicit", "mixed"])
def mesh(request):
    return make_mesh(*request.param)


def test_draws_equal_the_single_device_ones(mesh):
    net, params, stats, x, data = problem()
    for form in (data, jax.device_put(data, jax.devices()[0])):
        drawn = mcbn.sample_stats(KEY, net, params, form, batch_size=8, num_samples=11, mesh=mesh)
        close(drawn, stats, 1e-6)
    assert len(drawn["norm_0"].mean.devices()) == 4
    close(mcbn.sample_outputs(net, params, drawn, x, tile=(4, 3)), problem().oracle())
    batches = data.reshape(6, 10, 4)
    close(
        mcbn.collect_stats(net, params, batches, mesh=mesh),
        mcbn.collect_stats(net, params, batches),
    )


@pytest.mark.parametrize(("draws", "rows"), [(11, 7), (5, 1)], ids=["over rows", "over draws"])
def test_predictions_equal_the_single_device_ones(mesh, draws, rows):
    net, params, stats, x, _ = problem()
    args = net, params, draw(stats, slice(draws)), x[:rows]
    samples = problem().oracle()[:draws, :rows]
    close(mcbn.sample_outputs(*args, mesh=mesh), samples)
    close(
        mcbn.predict(*args, NOISE, full_cov=True, mesh=mesh, tile=(1, 1)),
        mcbn.summarize(samples, NOISE, full_cov=True),
    )
    close(
        mcbn.predict(*args, mcbn.Categorical(), mesh=mesh),
        mcbn.summarize(samples, mcbn.Categorical()),
    )


WIDE = mcbn.models.MLP(3, (64, 64, 64))
LAYER_FLOPS = 2 * 64 * 64  # Of the product between two hidden layers, for one row.


def assert_each_device_does_a_quarter(function, args, mesh, least):
    """`least` is a lower bound on the FLOPs of the whole work.

    XLA counts a loop's body once, so a loop would pass for a saving. The bound rules that out.
    """

    def flops(mesh):
        compiled = jax.jit(functools.partial(function, mesh=mesh)).lower(*args).compile()
        return compiled.cost_analysis()["flops"]

    alone, each = flops(None), flops(mesh)
    assert alone >= least
    assert least / 4 <= each < 0.3 * alone


@pytest.mark.parametrize(("draws", "rows"), [(2, 64), (64, 1)], ids=["over rows", "over draws"])
@pytest.mark.parametrize(
    "function",
    [functools.partial(mcbn.predict, likelihood=NOISE), mcbn.sample_outputs],
    ids=["predict", "sample_outputs"],
)
def test_each_device_does_its_share_of_the_passes(mesh, function, draws, rows):
    """Spreading the other axis, which is shorter than the mesh, would save half at most."""
    in_one_tile = functools.partial(function, tile=(draws, rows))
    args = abstract(WIDE, (4,), draws, rows)
    assert_each_device_does_a_quarter(in_one_tile, args, mesh, 2 * LAYER_FLOPS * draws * rows)


def test_each_device_draws_its_share_of_the_statistics(mesh, pretend_platform):
    net, params, _, data = abstract(WIDE, (4,), 1, 100)
    sample = functools.partial(mcbn.sample_stats, KEY, batch_size=8, num_samples=12)

    # A CPU takes one batch in each step of a loop, so there it is the steps that fall.
    pretend_platform("cpu")
    for devices, steps in [(None, 12), (mesh, 3)]:
        program = jaxpr_of(functools.partial(sample, mesh=devices), untraced(net), params, data)
        assert loop_lengths(program) == [steps]

    pretend_platform("gpu")
    args = untraced(net), params, data
    assert_each_device_does_a_quarter(sample, args, mesh, 2 * LAYER_FLOPS * 12 * 8)


@functools.partial(jax.jit, static_argnums=(2, 3))
@jax.value_and_grad
def std_and_gradient(params, x, net, mesh):
    options = {"batch_size": 8, "num_samples": 5, "mesh": mesh}
    return mcbn.sample_and_predict(KEY, net, params, x, x, NOISE, **options).std.sum()


@pytest.mark.parametrize("ambient", [False, True])
def test_sharded_inputs_under_a_caller_s_jit_and_grad(mesh, ambient):
    net, params, _, _, data = problem()
    expected = std_and_gradient(params, data, net, None)
    sharded = jax.device_put(data, NamedSharding(mesh, PartitionSpec("batch")))
    with jax.set_mesh(mesh) if ambient else contextlib.nullcontext():
        close(std_and_gradient(params, sharded, net, mesh), expected, 1e-3)


def test_gradients_when_the_draws_are_spread():
    net, params, stats, x, _ = problem()

    def loss(stats, mesh):
        return mcbn.predict(net, params, stats, x[:1], NOISE, mesh=mesh).std.sum()

    mesh, expected = make_mesh(EXPLICIT), jax.grad(loss)(stats, None)
    with jax.set_mesh(mesh):
        close(jax.grad(loss)(stats, mesh), expected)


@pytest.mark.filterwarnings("ignore:The fit reached")
def test_the_other_functions_take_a_mesh():
    (net, params, stats, x, _), mesh, y = problem(), make_mesh(EXPLICIT), np.arange(7) % 3
    for run in (
        lambda **o: list(mcbn.predict_batches(net, params, stats, [x[:4], x[4:]], NOISE, **o)),
        lambda **o: [mcbn.thin(net, params, stats, x, num_samples=3, **o)],
        lambda **o: [mcbn.standard_error(net, params, stats, x, NOISE, **o)],
        lambda **o: [mcbn.calibration.fit_temperature_streaming(net, params, stats, x, y, **o)],
        lambda **o: [mcbn.tau.fit(mcbn.sample_outputs(net, params, stats, x, **o), normal(7, 3))],
        lambda **o: [
            mcbn.metrics.crps(mcbn.predict(net, params, stats, x, NOISE, **o), normal(7, 3))
        ],
    ):
        close(tuple(run(mesh=mesh)), tuple(run()), 1e-3)


def test_a_layer_never_synchronizes_over_the_mesh_of_draws():
    model, x = nn.BatchNorm(False, axis_name="batch"), normal(20, 2)
    args = KEY, mcbn.from_linen(model), model.init(KEY, x), x
    close(
        *(
            mcbn.sample_stats(*args, batch_size=4, num_samples=8, mesh=m)
            for m in (make_mesh(AUTO), None)
        )
    )


@pytest.mark.subprocess
def test_two_processes_on_loopback():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    script = ROOT / "tests" / "programs" / "distributed.py"
    processes = [start_python(script, port, rank, JAX_PLATFORMS="cpu") for rank in range(2)]
    try:
        assert all("agrees on 4 devices" in finish(process) for process in processes)
    finally:
        for process in processes:
            process.kill()

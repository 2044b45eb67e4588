import functools

import jax
import pytest

import mcbn_jax as mcbn
from tests.helpers import KEY, MIB, abstract, close, normal
from tests.tracing import jaxpr_of, loop_lengths, products, untraced

NOISE = mcbn.Gaussian([1.0, 2.0, 4.0], [0.5, 1.0, 3.0])


def test_a_model_with_side_effects_runs_whole():
    seen = []

    def apply(_, stats, x):
        jax.debug.callback(seen.append, stats["a"].mean)
        return x + stats["a"].mean[None]

    stats = {"a": mcbn.LayerStats(normal(3, 1), normal(3, 1))}
    outputs = mcbn.sample_outputs(
        mcbn.from_functions(lambda _, b: {"a": (b.mean(0), b.var(0))}, apply), None, stats, [[0.0]]
    )
    close(outputs[:, 0], normal(3, 1))
    jax.effects_barrier()
    assert len(seen) == 3


def test_layers_ahead_of_the_first_stochastic_one_stay_out_of_the_loop():
    args = abstract(mcbn.models.ResNet(width=4), (12, 12, 3), 6, 2, layers=["block_2"])
    program = jax.make_jaxpr(functools.partial(mcbn.predict, tile=(2, 2)))(
        *args, mcbn.Categorical()
    )
    (loop,) = (eqn for eqn in program.eqns[-1].params["jaxpr"].eqns if eqn.primitive.name == "scan")
    assert str(program).count("conv_general_dilated") == 9
    assert str(loop).count("conv_general_dilated") == 1
    assert "rsqrt" not in str(loop)


def largest_product(program):
    """In bytes."""
    results = [eqn.outvars[0].aval for eqn in products(program)]
    return max(result.size * result.dtype.itemsize for result in results)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_kernel_lowers_for_accelerators(platform, pretend_platform):
    net, params, _, x = abstract(mcbn.models.MLP(3, (9, 7)), (13,), 1, 100_000)

    def everything(net, key, params, x):
        return mcbn.sample_and_predict(
            key, net, params, x, x, NOISE, batch_size=32, num_samples=500, full_cov=True
        ).cov

    pretend_platform("cpu")
    on_cpu = jaxpr_of(everything, untraced(net), KEY, params, x)
    pretend_platform(platform)
    accelerated = jax.jit(functools.partial(everything, untraced(net)))
    with jax.default_matmul_precision("default"):
        program = jaxpr_of(accelerated, KEY, params, x)
        exported = jax.export.export(accelerated, platforms=[platform])(KEY, params, x)

    # A CPU loops over batches, rows and draws. An accelerator has room for all but the draws.
    assert (len(loop_lengths(on_cpu)), len(loop_lengths(program))) == (3, 1)
    assert largest_product(on_cpu) < 64 * MIB < largest_product(program) < 1024 * MIB
    text = exported.mlir_module()
    assert exported.platforms == (platform,)
    assert "stablehlo.while" in text and "HIGHEST" in text and "callback" not in text

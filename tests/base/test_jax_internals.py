"""Without an internal that only buys speed, the library is slower and still right."""

import jax
import jax.extend.core
import pytest

import mcbn_jax as mcbn
from mcbn_jax._base import jax_internals
from tests.helpers import close, normal, problem, python
from tests.tracing import equations, jaxpr_of, untraced

NOISE = mcbn.Gaussian(1.0)


@pytest.fixture
def no_staging(monkeypatch):
    def run(self, inputs):
        raise AttributeError("'Primitive' object has no attribute 'get_bind_params'")

    monkeypatch.setattr(jax_internals.Equation, "run", run)
    jax_internals.can_run_equations.cache_clear()
    yield
    jax_internals.can_run_equations.cache_clear()


def rsqrt_is_in_the_loop():
    net, *operands = problem().args
    jaxpr = jaxpr_of(lambda *a: mcbn.predict(untraced(net), *a, NOISE, tile=(4, 7)), *operands)
    (loop,) = (eqn for eqn in equations(jaxpr) if eqn.primitive.name == "scan")
    return "rsqrt" in str(loop)


def test_this_jax_has_the_fast_paths():
    assert jax_internals.is_eager()
    assert not jax.jit(jax_internals.is_eager)()
    assert not rsqrt_is_in_the_loop()


@pytest.mark.parametrize("options", [{"tile": (4, 3)}, {"memory_budget": 4000}])
def test_without_staging_the_plain_vmap_runs(no_staging, options):
    net, *operands = problem().args
    samples = problem().oracle()
    close(mcbn.sample_outputs(untraced(net), *operands, **options), samples)
    prediction = mcbn.predict(untraced(net), *operands, NOISE, **options)
    close((prediction.mean, prediction.epistemic_var), (samples.mean(0), samples.var(0)))
    assert rsqrt_is_in_the_loop()


def test_without_the_trace_state_every_call_counts_as_traced(monkeypatch):
    """The network is plain JAX, since Flax needs that internal itself."""
    monkeypatch.delattr(jax.extend.core, "get_opaque_trace_state")
    jax_internals._internal.cache_clear()
    net = mcbn.from_functions(
        lambda _, batch: {"a": (batch.mean(0), batch.var(0))},
        lambda _, stats, x: x - stats["a"].mean[None],
    )
    means, x = normal(5, 3), normal(2, 3, seed=1)
    assert not jax_internals.is_eager()
    close(mcbn.sample_outputs(net, None, {"a": (means, means)}, x), x[None] - means[:, None])


@pytest.mark.subprocess
def test_importing_needs_no_internal():
    program = (
        "import sys, jax\n"
        "del jax.core.eval_context, jax.core.eval_jaxpr\n"
        "sys.modules['jax.extend'] = sys.modules['jax.interpreters.partial_eval'] = None\n"
        "import mcbn_jax; print(mcbn_jax.predict.__name__)"
    )
    assert python("-c", program).strip() == "predict"

"""A pytree of likelihoods, against the float64 NumPy network."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import mcbn_jax as mcbn
from mcbn_jax._base import pytrees
from mcbn_jax.likelihoods._evidence import Evidence
from tests.helpers import close, normal, problem

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NOISE = mcbn.Gaussian(4.0)
HEADS = {"size": NOISE, "class": mcbn.Categorical(), "more": (mcbn.Heteroscedastic(), None)}
F = 2 * normal(4, 30, 3)


def outputs(z, softmax=special.softmax):
    probs = softmax(z, axis=-1)
    return {"a": probs, "class": z, "more": ((z[..., 0], z[..., 1] ** 2), z), "size": z[..., :2]}


@pytest.fixture(autouse=True)
def made_outside_any_trace():
    """`arguments` is cached, so a first call under `jit` would keep tracers."""
    arguments()


@functools.cache
def arguments():
    net, *others = problem().args
    several = mcbn.from_functions(
        net.batch_stats, lambda *a: outputs(net.apply(*a), jax.nn.softmax)
    )
    return several, *others


def check(result, rows=slice(None)):
    z = problem().oracle()[:, rows]
    assert set(result) == set(HEADS) and result["more"][1] is None
    close(result["class"].probs, special.softmax(z, -1).mean(0))
    close((result["size"].mean, result["size"].var), (z.mean(0)[:, :2], z.var(0)[:, :2] + 0.25))
    close(result["more"][0].var, z[..., 0].var(0) + (z[..., 1] ** 2).mean(0))


def test_one_compiled_call_and_one_transfer_serve_all_heads(compiles, monkeypatch):
    given, reads, read = arguments(), [], Evidence.read
    monkeypatch.setattr(Evidence, "read", lambda packed: reads.append(1) or read(packed))
    mcbn.predict(*given, HEADS | {"size": mcbn.Gaussian(9.0)}, tile=(4, 3))
    compiles.clear()
    result = mcbn.predict(*given, HEADS, tile=(4, 3))
    assert not compiles and len(reads) == 2
    check(result)


def test_covariances_under_jit_on_a_mesh():
    net, *others = arguments()
    mesh = jax.make_mesh((4,), ("devices",), devices=jax.devices("cpu"))
    run = functools.partial(mcbn.predict, net, full_cov=True, mesh=mesh, memory_budget=2**12)
    result = jax.device_get(jax.jit(run)(*others, HEADS))
    check(result)
    z = problem().oracle()[..., :2]
    close(result["size"].cov, [np.cov(z[:, n].T, bias=True) + np.eye(2) / 4 for n in range(7)])


def test_stored_samples_streams_and_standard_errors():
    *model, x = arguments()
    check(mcbn.summarize(outputs(problem().oracle()) | {"a": "not read"}, HEADS))
    whole, part = mcbn.predict_batches(*model, [x, x[:5]], HEADS)
    check(whole)
    check(part, slice(5))
    errors = mcbn.standard_error(*model, x, HEADS)
    close(errors["size"]["mean"], stats.sem(problem().oracle()[..., :2]))
    close(errors["class"]["probs"], stats.sem(special.softmax(problem().oracle(), -1)))


def traced(likelihood, **keywords):
    return jax.eval_shape(lambda: mcbn.predict(*arguments(), likelihood, **keywords))


def test_the_limit_is_on_all_covariances_together():
    *model, x = arguments()
    size = 7 * (2 * 2 + 1) * 4
    for run in (
        functools.partial(mcbn.predict, *model, x),
        functools.partial(mcbn.summarize, outputs(problem().oracle())),
        lambda *a, **k: next(mcbn.predict_batches(*model, [x], *a, **k)),
    ):
        with pytest.raises(ValueError, match=rf"\({size} bytes\)"):
            run(HEADS, full_cov=True, max_result_bytes=size - 1)


@pytest.mark.parametrize(
    ("likelihood", "match"),
    [
        ({"a": mcbn.Categorical()}, r"likelihood\['a'\]: The model ends in a softmax"),
        ({"more": (NOISE, None)}, r"likelihood\['more'\]\[0\]: Gaussian needs one array"),
        ({"size": mcbn.Gaussian([1, 2, 3])}, r"likelihood\['size'\]: tau has 3 values"),
        ({"size": mcbn.Gaussian}, r"likelihood\['size'\]: likelihood must be an instance"),
        ({"weight": NOISE}, r"\{'weight': Gaussian\}, which does not fit .* \{'a': array, 'class"),
        ({"more": (NOISE,)}, "does not fit"),
        ({"size": [NOISE]}, "does not fit"),
        ({"size": {"a": NOISE}}, "does not fit"),
        ((NOISE,) * 4, "does not fit"),
        ({"size": None}, "skips every head"),
        (None, "^likelihood must be an instance"),
        (NOISE, "a pytree of likelihoods with the structure of the outputs"),
    ],
)
def test_refusals_name_the_head_or_both_structures(likelihood, match):
    with pytest.raises((TypeError, ValueError), match=match):
        traced(likelihood)


def test_full_cov_needs_a_regression_head():
    with pytest.raises(ValueError, match="no head is one"):
        traced({"class": mcbn.Categorical()}, full_cov=True)


def test_each_head_is_judged_by_its_own_values():
    heads = [mcbn.Categorical(), mcbn.Heteroscedastic(), mcbn.Bernoulli()]
    with pytest.raises(ValueError, match=r"likelihood\[2\]: .* look like probabilities"):
        mcbn.summarize([F, (F, F**2), special.expit(F)], heads)
    with pytest.raises(ValueError, match=r"likelihood\[1\]: .* a variance is negative"):
        mcbn.summarize([F, (F, F), F], heads)
    with pytest.raises(ValueError, match="same draws and rows"):
        mcbn.summarize([F, (F, F**2), F[:2]], heads)
    *model, x = arguments()
    with pytest.raises(ValueError, match=r"likelihood\['class'\]: .* not probabilities"):
        list(mcbn.predict_batches(*model, [x], {"class": mcbn.Categorical(from_logits=False)}))


class Pair(NamedTuple):
    second: object
    first: object


@pytest.mark.parametrize("likelihood", [{"first": NOISE}, Pair(None, NOISE), [None, NOISE]])
def test_a_named_tuple_matches_by_name_or_position(likelihood):
    result = jax.eval_shape(lambda: mcbn.summarize(Pair(F, F[..., 0]), likelihood))
    assert type(result) is type(likelihood)
    assert [leaf.shape for leaf in jax.tree.leaves(result)] == [(30,)] * 3


class Whole(mcbn.Gaussian):
    """It belongs to as many draws as its `tau` says."""

    def _for_draws(self, stats):
        if pytrees.is_concrete(self) and self.tau != pytrees.length(stats):
            raise ValueError("Other draws.")
        return Whole(jnp.where(self.tau == pytrees.length(stats), self.tau, jnp.nan))


def test_a_head_that_belongs_to_its_draws():
    heads = {"size": NOISE, "class": Whole(12)}
    with pytest.raises(ValueError, match=r"likelihood\['class'\]: Other draws"):
        mcbn.predict(*arguments(), heads)
    result = jax.jit(lambda heads: mcbn.predict(*arguments(), heads, tile=(4, 3)))(heads)
    assert np.isnan(result["class"].aleatoric_var).all()
    close(result["size"].epistemic_var, problem().oracle().var(0)[:, :2])

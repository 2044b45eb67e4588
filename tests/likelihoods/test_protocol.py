"""Likelihoods that users write, from public names alone, against NumPy and SciPy."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import mcbn_jax as mcbn
from mcbn_jax.likelihoods._protocol import class_named, stored_name
from tests.helpers import KEY, close, normal, problem

F = normal(5, 4, 3)
STATIC = {"static": True}


class Counts(NamedTuple):
    count: mcbn.RegressionPrediction
    log_zero: jax.Array
    is_large: jax.Array
    top: jax.Array


class Poisson(mcbn.Likelihood):
    exposure: float = 1.0

    def reduce(self, outputs):
        rate = self.exposure * jnp.exp(outputs)
        return mcbn.MeanAndVariance(rate), mcbn.LogMeanExp(-rate), mcbn.Mean(outputs > 0)

    def finish(self, reduced):
        (mean, var), log_zero, is_large = reduced
        count = mcbn.RegressionPrediction(mean, var, mean)
        return Counts(count, log_zero, is_large, mean.argmax(-1))


def counts(f, exposure=2):
    rates = exposure * np.exp(f)
    count = mcbn.RegressionPrediction(rates.mean(0), rates.var(0), rates.mean(0))
    log_zero = special.logsumexp(stats.poisson.logpmf(0, rates), 0) - np.log(len(f))
    return Counts(count, log_zero, (f > 0).mean(0), rates.mean(0).argmax(-1))


def written(reduce=mcbn.Mean, finish=lambda reduced: reduced):
    methods = {"reduce": staticmethod(reduce), "finish": staticmethod(finish)}
    return type("Mine", (mcbn.Likelihood,), methods)()


def mesh():
    return jax.make_mesh((4,), ("devices",), devices=jax.devices("cpu"))


@pytest.mark.parametrize("num_rows", [0, 7])
def test_tiles_that_overlap_and_padded_rows(num_rows):
    *model, x = problem().args
    result = mcbn.predict(*model, x[:num_rows], Poisson(2), tile=(4, 3))
    close(result, counts(problem().oracle()[:, :num_rows]))
    assert result.top.dtype == np.int32


@pytest.mark.parametrize("num_rows", [1, 7], ids=["draws spread", "rows spread"])
def test_under_jit_on_a_mesh(num_rows):
    net, params, draws, x = problem().args
    run = jax.jit(functools.partial(mcbn.predict, net, mesh=mesh()))
    close(run(params, draws, x[:num_rows], Poisson(2)), counts(problem().oracle()[:, :num_rows]))


def test_the_gradient_of_a_field():
    def total(likelihood):
        return mcbn.predict(*args, likelihood, tile=(4, 3)).count.var.sum()

    args, rates = problem().args, np.exp(problem().oracle())
    close(jax.grad(total)(Poisson(2)).exposure, (4 * rates.var(0) + rates.mean(0)).sum())


def test_no_value_recompiles_after_a_warm_up(compiles):
    *model, x = problem().args
    f, values = problem().oracle(), [3, 2.5, np.float64(2), jnp.asarray(0.5), np.float32(4)]
    likelihoods = [Poisson(value) for value in values]
    mcbn.warm_up(*model, x, Poisson(), max_rows=7)
    compiles.clear()
    for value, likelihood in zip(values, likelihoods, strict=True):
        whole, part = mcbn.predict_batches(*model, [x, x[:5]], likelihood)
        close((whole, part), (counts(f, float(value)), counts(f[:, :5], float(value))))
    assert not compiles


def test_all_draws_beside_other_heads_and_outputs_of_any_structure():
    median = written(lambda out: mcbn.AllDraws(out["a"] * out["b"][0]), lambda x: jnp.median(x, -1))
    heads = median, Poisson(2), mcbn.Gaussian(1.0)

    def outputs(z):
        return {"a": z, "b": [z]}, z, z

    net, *others = problem().args
    several = mcbn.from_functions(net.batch_stats, lambda *args: outputs(net.apply(*args)))
    f = problem().oracle()
    expected = np.median(f**2, 0), counts(f), (f.mean(0), f.var(0), np.ones((7, 3)))
    close(mcbn.predict(several, *others, heads, tile=(4, 3)), expected)
    close(mcbn.summarize(outputs(f), heads), expected)


def test_no_row_sees_another():
    relative = written(finish=lambda mean: mean / jnp.abs(mean).max())
    mean = F.mean(0)
    close(mcbn.summarize(F.tolist(), relative), mean / np.abs(mean).max(1, keepdims=True))


def test_a_variance_that_broadcasts_gets_its_rows():
    noise = np.array([1.0, 2.0, 3.0])
    mine = written(finish=lambda mean: mcbn.RegressionPrediction(mean, 0.5, noise))
    close(mcbn.summarize(F[:, :3], mine).var, np.tile(noise + 0.5, (3, 1)))


@pytest.mark.parametrize(
    ("methods", "match"),
    [
        ({"reduce": jnp.exp}, "Wrap each array in mcbn.Mean"),
        ({"reduce": lambda out: None}, "must return a reducer"),
        ({"reduce": lambda out: mcbn.Mean((out, out))}, "each reducer one JAX array"),
        ({"reduce": lambda out: mcbn.Mean(out.var(0))}, "Axis 0 is the rows, not the draws"),
        ({"reduce": lambda out: mcbn.Mean(out * np.ones((2, 1)))}, "differs by row"),
        ({"finish": jnp.sum}, "Mine.finish must keep a leading row axis"),
        ({"finish": lambda mean: None}, "must return arrays, but returned a NoneType"),
        ({"finish": lambda mean: (mean, "text")}, "must return arrays, but returned a str"),
    ],
)
def test_mistakes_in_the_methods_are_refused(methods, match):
    with pytest.raises((TypeError, ValueError), match=match):
        mcbn.summarize(F[..., :1], written(**methods))


def test_samples_need_a_row_axis():
    with pytest.raises(ValueError, match="no row axis"):
        mcbn.summarize(F[:, 0, 0], Poisson())


class Wider(mcbn.Gaussian):
    factor: float = 2.0

    def finish(self, reduced):
        return super().finish(reduced).rescale(self.factor)


class Sharper(mcbn.Categorical):
    def reduce(self, outputs):
        return super().reduce(3 * outputs)


def test_the_methods_of_a_built_in_can_be_overridden():
    close(mcbn.summarize(F, Wider(4.0, factor=3)).var, 9 * (F.var(0) + 0.25))
    close(mcbn.summarize(F, Sharper(2.0)).probs, special.softmax(1.5 * F, -1).mean(0))
    with pytest.raises(ValueError, match="tau must be positive"):
        Wider(-1.0)


@pytest.mark.parametrize("likelihood", [Poisson(), Wider(1.0), Sharper()], ids=repr)
def test_what_needs_a_built_in_formula_is_refused(likelihood):
    net, params, _, x = args = problem().args
    y, calibration = np.zeros(7, int), mcbn.calibration
    for call in (
        lambda: mcbn.predict(*args, likelihood, full_cov=True),
        lambda: mcbn.summarize(F, likelihood, full_cov=True),
        lambda: mcbn.summarize((F, F), (mcbn.Gaussian(1.0), likelihood), full_cov=True),
        lambda: jax.eval_shape(lambda: mcbn.standard_error(*args, likelihood)),
        lambda: mcbn.metrics.mixture_log_likelihood(F, F[0], likelihood),
        lambda: mcbn.thin(*args, num_samples=2, likelihood=likelihood),
        lambda: calibration.fit_temperature(F, y[:4], likelihood),
        lambda: calibration.fit_temperature_streaming(*args, y, likelihood),
        lambda: mcbn.fit(KEY, net, params, x, x, y, likelihood, batch_size=4),
    ):
        with pytest.raises(TypeError, match=type(likelihood).__name__):
            call()


def test_a_subclass_that_overrides_nothing_is_its_parent():
    class G(mcbn.Gaussian):
        pass

    cov = [np.cov(F[:, n].T, bias=True) + np.eye(3) / 4 for n in range(4)]
    close(mcbn.summarize(F, G(4.0), full_cov=True).cov, cov)
    log_probs = special.logsumexp(stats.norm.logpdf(F[0], F, 0.5), 0) - np.log(5)
    close(mcbn.metrics.mixture_log_likelihood(F, F[0], G(4.0)), log_probs.mean())
    assert G(4.0) == G(4) != mcbn.Gaussian(4.0)


@pytest.mark.parametrize(
    "decorator", [lambda cls: cls, dataclasses.dataclass, dataclasses.dataclass(frozen=True)]
)
def test_fields_with_or_without_a_decorator(decorator):
    @decorator
    class Mine(mcbn.Likelihood):
        column: int
        link: str = dataclasses.field(default="exp", metadata=STATIC)
        weights: jax.Array = dataclasses.field(default_factory=lambda: [1, 2])

        def reduce(self, outputs):
            return mcbn.Mean(getattr(jnp, self.link)(outputs[:, self.column]))

        def finish(self, mean):
            return mean * self.weights.sum()

    close(mcbn.summarize(F, Mine(1)), 3 * np.exp(F[..., 1]).mean(0))
    close(mcbn.summarize(F, Mine(2, "sin")), 3 * np.sin(F[..., 2]).mean(0))
    assert [dict(field.metadata) for field in dataclasses.fields(Mine)] == [{}, STATIC, {}]
    with pytest.raises(dataclasses.FrozenInstanceError):
        Mine(1).column = 2


def test_a_field_keeps_no_buffer_of_the_user():
    exposure = np.full((1, 3), 2, np.float32)
    likelihood = Poisson(exposure)
    exposure[:] = 9
    close(mcbn.summarize(F, likelihood), counts(F))


def subclass(name="Mine", module=__name__, **body):
    return type(name, (Poisson,), {"__module__": module, **body})


@pytest.mark.parametrize(
    ("make", "match"),
    [
        (subclass(__init__=lambda self: setattr(self, "k", 1)), "sets k, which is not one of"),
        (subclass(__post_init__=lambda self: vars(self).update(k=1)), "sets k, which is not one"),
        (lambda: subclass(exposure=2.0), "without an annotation"),
        (lambda: subclass(k=functools.cached_property(abs)), "Use a plain property"),
        (lambda: Poisson("log"), "Poisson.exposure is a str.*static"),
        (lambda: dataclasses.dataclass(frozen=True, slots=True)(Slotted), "cannot have slots"),
        (lambda: Slotted(axes=[1]), "must be hashable"),
        (lambda: jax.tree_util.register_dataclass(subclass()), "Duplicate .* registration"),
    ],
)
def test_state_that_would_be_lost_is_refused(make, match):
    with pytest.raises((TypeError, ValueError, AttributeError), match=match):
        make()


class Slotted(Poisson):
    axes: tuple = dataclasses.field(default=(), metadata=STATIC)


def test_a_class_is_found_by_its_stored_name():
    impostor = subclass("Gaussian", "__main__")
    assert (stored_name(mcbn.Gaussian), stored_name(impostor)) == ("Gaussian", "__main__:Gaussian")
    assert class_named("Gaussian") is mcbn.Gaussian
    _, again, other = subclass("Twin", "a"), subclass("Twin", "a"), subclass("Twin", "b")
    assert (class_named("a:Twin"), class_named("b:Twin")) == (again, other)
    imported, script = subclass("Imported", "train"), subclass("Script", "__main__")
    assert (class_named("__main__:Imported"), class_named("train:Script")) == (imported, script)


def test_a_name_that_is_unknown_or_ambiguous_is_refused():
    for module in ("a", "b"):
        subclass("Pair", module)
        subclass(module="a", __qualname__="make.<locals>.Local")
    for name in ("__main__:Pair", "a:make.<locals>.Local"):
        with pytest.raises(ValueError, match="could be any of"):
            class_named(name)
    private = "mcbn_jax.likelihoods._heads:Heads"
    for name in ("c:Pair", "Pair", "__main__:Bernoulli", "__main__:Heads", private, "os:system"):
        with pytest.raises(ValueError, match="is not defined"):
            class_named(name)

import re

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx

import mcbn_jax as mcbn
from tests.adapters.linen_models import X, module
from tests.helpers import KEY, close, normal, problem

NOISE = mcbn.Gaussian(1.0)


@pytest.mark.parametrize(
    ("changes", "match"),
    [
        ({"batch_size": 1}, "batch_size must be at least 2"),
        ({"batch_size": 61}, "batch_size is 61, but data has only 60 rows"),
        ({"batch_size": 8.0}, "batch_size must be an integer"),
        ({"num_samples": 0}, "num_samples must be at least 1"),
        ({"key": 0}, r"jax.random.key\(seed\)"),
        ({"key": jax.random.split(KEY)}, "single JAX random key"),
        ({"net": mcbn.models.MLP()}, "net must be a Network.*from_linen"),
        ({"data": (normal(60, 4), normal(59))}, "arrays in data have unequal lengths"),
        ({"data": [[1.0, 2.0], [1.0]]}, "data must be a rectangular array"),
        ({"data": pd.DataFrame({"a": ["u", "v"]})}, "data must be .* numbers"),
        ({"x": normal(4)}, r"x needs a leading row axis.*x\[None\]"),
        ({"x": 1.0}, "x needs a leading row axis"),
        ({"likelihood": mcbn.Gaussian}, "likelihood must be an instance"),
        ({"likelihood": mcbn.Gaussian([1.0, 2.0])}, "tau has 2 values, but the model has 3"),
        ({"likelihood": mcbn.Heteroscedastic()}, r"returns \(mean, variance\)"),
        ({"likelihood": mcbn.Categorical(), "full_cov": True}, "full_cov is for regression"),
        ({"memory_budget": 0}, "memory_budget must be at least 1"),
        ({"mesh": jax.devices()}, "mesh must be a jax.sharding.Mesh"),
    ],
)
def test_refusals_name_the_argument(changes, match):
    net, params, _, x, data = problem()
    arguments = {"key": KEY, "net": net, "params": params, "data": data, "x": x}
    arguments |= {"likelihood": NOISE, "batch_size": 8, "num_samples": 11}
    with pytest.raises((ValueError, TypeError), match=match):
        mcbn.sample_and_predict(**arguments | changes)


def raised_by(forward):
    def model(x, train):
        h = nn.BatchNorm(not train)(x)
        return h if ok else forward(h)

    ok = True
    params = module(model).init(KEY, X)
    ok = False
    with pytest.raises(Exception) as caught:
        mcbn.collect_stats(mcbn.from_linen(module(model)), params, [X])
    return caught.value


@pytest.mark.parametrize(
    ("forward", "kind"),
    [
        (lambda h: nn.rellu(h), AttributeError),
        (lambda h: nn.Dense(featuers=3)(h), TypeError),
        (lambda h: h.sum(axes=1), TypeError),
        (lambda h: h if h.sum() > 0 else -h, jax.errors.TracerBoolConversionError),
        (lambda h: h[h > 0], jax.errors.NonConcreteBooleanIndexError),
        (lambda h: {}["shape 3"], KeyError),
        (lambda h: int("wide"), ValueError),
        (lambda h: h.sum(axis=3), ValueError),
        (lambda h: h @ np.ones((5, 2)), TypeError),
        (lambda h: h[:, :, :, 0], IndexError),
    ],
)
def test_the_model_s_own_error_comes_through_with_a_note(forward, kind):
    error = raised_by(forward)
    assert type(error) is kind and "row axis" not in str(error)
    assert "batches, of shape (6, 4)" in " ".join(error.__notes__)


def centering(weights):
    """A network of plain functions that takes rows with the shape of `weights`, and no other."""

    def features(params, x):
        return jax.numpy.tensordot(jax.tree.leaves(x)[0], params, weights.ndim)[:, None]

    def batch_stats(params, x):
        assert jax.tree.leaves(x)[0].shape[1:] == params.shape, "Wrong rows."
        return {"a": (features(params, x).mean(0), features(params, x).var(0))}

    def apply(params, stats, x):
        batch_stats(params, x)
        return features(params, x) - stats["a"].mean[None]

    stats = {"a": (np.zeros((2, 1), np.float32),) * 2}
    return mcbn.from_functions(batch_stats, apply), weights, stats


@pytest.mark.parametrize(
    ("row_shape", "x", "remedy"),
    [
        ((4,), normal(4), "x[None]"),
        ((4,), [1.0, 2.0, 3.0, 4.0], "x[None]"),
        ((1,), normal(5), "x[:, None]"),
        ((3, 2), pd.DataFrame(normal(3, 2)), "x[None]"),
        ((3, 2, 1), normal(5, 3, 2), "x[..., None]"),
    ],
)
def test_only_an_axis_with_which_the_model_runs_is_advised(row_shape, x, remedy):
    model = centering(np.ones(row_shape, np.float32))
    with pytest.raises(ValueError, match=r"(?s)Wrong rows.*leading row axis.*np.asarray") as caught:
        mcbn.sample_outputs(*model, x)
    assert re.findall(r"x\[.*?\]", str(caught.value)) == [remedy]
    rows = eval(remedy, {"x": np.asarray(x)})
    close(mcbn.sample_outputs(*model, rows)[0, :, 0], rows.reshape(len(rows), -1).sum(1))


def test_the_axis_is_advised_for_each_array_of_a_tree():
    with pytest.raises(ValueError, match=r"each array of x as array\[None\]"):
        mcbn.sample_outputs(*centering(np.ones(4, np.float32)), {"a": normal(4)})


def in_nnx():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(4, 5, rngs=rngs), nnx.BatchNorm(5, rngs=rngs))


@pytest.mark.parametrize("build", [lambda: problem().args[:2], lambda: mcbn.from_nnx(in_nnx())])
def test_stacked_params_are_named_as_the_cause(build):
    net, params = build()
    stats = mcbn.collect_stats(net, params, [X])
    stacked = jax.tree.map(lambda leaf: np.stack([leaf] * 3), params)
    for call in (
        lambda: mcbn.predict(net, stacked, stats, X, NOISE),
        lambda: mcbn.collect_stats(net, stacked, [X]),
        lambda: mcbn.running_stats(net, stacked, X),
    ):
        with pytest.raises(Exception, match="stacked ensemble") as caught:
            call()
        assert "[None]" not in str(caught.value)


def test_a_model_in_the_place_of_net_names_its_adapter():
    in_torch = type("Mine", (type("Module", (), {"__module__": "torch.nn.modules.module"}),), {})
    for model, adapter in [(in_torch(), "from_torch"), (in_nnx(), "from_nnx")]:
        with pytest.raises(TypeError, match=f"For this model use .*{adapter}"):
            mcbn.running_stats(model, None, X)
        with pytest.raises(TypeError, match=f"For this model use .*{adapter}"):
            mcbn.from_linen(model)


def test_a_further_argument_is_given_by_the_remedy():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, gain, train=False):
            return gain * nn.BatchNorm(not train)(x)

    params = Model().init(KEY, X, 2.0)
    with pytest.raises(ValueError, match=r"'gain'.*both train_kwargs and eval_kwargs"):
        mcbn.check(mcbn.from_linen(Model()), params, X)
    net = mcbn.from_linen(Model(), train_kwargs={"gain": 2.0}, eval_kwargs={"gain": 2.0})
    assert mcbn.check(net, params, X).round_trip_error < 1e-5

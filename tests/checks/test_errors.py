import flax.linen as nn
import jax
import pandas as pd
import pytest

import mcbn_jax as mcbn
from tests.adapters.linen_models import X, module
from tests.helpers import KEY, normal, problem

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
        ({"data": normal(60, 5)}, r"cannot take data of shape \(60, 5\)"),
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
    ],
)
def test_an_error_that_is_not_about_shapes_comes_through_with_a_note(forward, kind):
    error = raised_by(forward)
    assert type(error) is kind and "row axis" not in str(error)
    assert "batches, of shape (6, 4)" in " ".join(error.__notes__)


@pytest.mark.parametrize("forward", [lambda h: h @ h, lambda h: h[:, :, 0], lambda h: h.sum(2)])
def test_a_shape_error_is_blamed_on_the_rows(forward):
    assert "batches needs a leading row axis" in str(raised_by(forward))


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

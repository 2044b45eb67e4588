import flax
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import mcbn_jax as mcbn
from tests.helpers import KEY, close, draw, normal, problem

NOISE = mcbn.Gaussian(1.0)


class Tensor:
    """The part of a torch tensor that matters here: it must be detached before NumPy reads it."""

    dtype = "torch.float32"

    def __init__(self, array):
        self.array = array

    def detach(self):
        return self

    def cpu(self):
        return self.array


FORMS = {
    "list": np.ndarray.tolist,
    "float64": lambda a: a.astype(float),
    "big-endian": lambda a: a.astype(">f4"),
    "fortran": np.asfortranarray,
    "masked": np.ma.masked_invalid,
    "frame": lambda a: pd.DataFrame(a, index=np.arange(len(a))[::-1]),
    "nullable frame": lambda a: pd.DataFrame(a).astype({0: "Float64"}),
    "tensor": Tensor,
    "tuple": lambda a: (a,),
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_forms_give_the_clean_result(form):
    net, params, _, x, data = problem()
    data, x = FORMS[form](data), FORMS[form](x)
    close(
        mcbn.sample_and_predict(KEY, net, params, data, x, NOISE, batch_size=8, num_samples=11),
        mcbn.predict(*problem().args, NOISE),
    )


def test_targets_in_other_forms():
    prediction = mcbn.summarize(normal(4, 3, 2), mcbn.Categorical())
    for y in (
        pd.Series([1, 0, 1], index=[5, 1, 2]),
        [[1], [0], [1]],
        [True, False, True],
        [1.0, 0.0, 1.0],
    ):
        close(prediction.log_prob(y), prediction.log_prob(np.uint8([1, 0, 1])))


def test_statistics_as_nested_dicts_and_frozen_params():
    net, params, stats, x, _ = problem()
    params = flax.core.freeze(params)
    nested = {path: layer._asdict() for path, layer in jax.device_get(stats).items()}
    close(mcbn.sample_outputs(net, params, nested, x), problem().oracle())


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


def test_bad_statistics():
    net, params, stats, x, _ = problem()
    for wrong, match in [
        (draw(stats, slice(0)), "stats holds no draws"),
        (draw(stats, 0), "same leading axis of draws"),
        (params, "stats must be a dict from layer paths"),
        (x, "stats must be a dict from layer paths"),
    ]:
        with pytest.raises(ValueError, match=match):
            mcbn.predict(net, params, wrong, x, NOISE)
    with pytest.raises(ValueError, match="no draws"):
        mcbn.summarize(np.zeros((0, 3)), NOISE)
    with pytest.raises(TypeError, match="use Heteroscedastic"):
        mcbn.predict(*problem(heteroscedastic=True).args, NOISE)
    two_heads = mcbn.from_functions(net.batch_stats, lambda *args: [net.apply(*args)] * 2)
    with pytest.raises(TypeError, match="needs one array of outputs, but got a list"):
        mcbn.predict(two_heads, params, stats, x, NOISE)


@pytest.mark.parametrize("value", [0, -1.0, np.nan, jnp.array([1.0, 0.0])])
@pytest.mark.parametrize(
    ("kind", "name"),
    [(mcbn.Gaussian, "tau"), (mcbn.Categorical, "temperature"), (mcbn.Bernoulli, "temperature")],
)
def test_tau_and_temperature_must_be_positive(kind, name, value):
    with pytest.raises(ValueError, match=f"{name} must be positive"):
        kind(value)


@pytest.mark.parametrize("label", [-1, 3, 0.5, np.nan, 2**32])
def test_labels_out_of_range(label):
    with pytest.raises(ValueError, match=r"y has labels out of range.*0 to 2"):
        mcbn.summarize(normal(2, 2, 3), mcbn.Categorical()).log_prob([0, label])


def test_bad_targets_and_levels():
    prediction = mcbn.summarize(normal(2, 2), NOISE)
    with pytest.raises(ValueError, match=r"y must be finite.*index \(1,\)"):
        prediction.log_prob([0.0, np.nan])
    with pytest.raises(ValueError, match=r"For 90% pass 0\.9"):
        prediction.interval(90)


def test_no_form_of_tau_recompiles(compiles):
    taus = [2, np.float64(3), jnp.float32(4), jnp.asarray(5.0)]
    mcbn.predict(*problem().args, NOISE)
    compiles.clear()
    for tau in taus:
        mcbn.predict(*problem().args, mcbn.Gaussian(tau))
    assert not compiles

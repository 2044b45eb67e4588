import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcbn_jax as mcbn
from tests.helpers import KEY, close, normal

X = normal(96, 2)
Y = X[:, 0] - 2 * X[:, 1] + 0.3 * normal(96, seed=1)
LINEAR = mcbn.models.MLP(hidden=[])
RECIPE = {"batch_size": 96, "num_epochs": 700, "learning_rate": 0.05, "progress": False}


def test_a_linear_model_reaches_ridge_regression_under_vmap():
    l2s = jnp.array([0.0, 0.3])
    variables, losses = jax.vmap(lambda l2: mcbn.training.fit(KEY, LINEAR, X, Y, l2=l2, **RECIPE))(
        l2s
    )
    x, y = X - X.mean(0), Y - Y.mean()
    ridge = [np.linalg.solve(x.T @ x / 96 + 2 * float(l2) * np.eye(2), x.T @ y / 96) for l2 in l2s]
    close(variables["params"]["head"]["kernel"][..., 0], ridge, 1e-3)
    assert losses.shape == (2, 700) and losses.min() > 0


def test_the_other_losses_learn(capsys):
    recipe = {"batch_size": 32, "num_epochs": 100, "learning_rate": 0.02}
    model = mcbn.models.MLP(2, (8,))
    variables, _ = mcbn.training.fit(KEY, model, X, Y > 0, loss="cross_entropy", **recipe)
    assert np.mean(model.apply(variables, X).argmax(-1) == (Y > 0)) > 0.9
    assert "100/100" in capsys.readouterr().err
    model = mcbn.models.MLP(1, (8,), heteroscedastic=True)
    variables, _ = mcbn.training.fit(KEY, model, X, Y, loss="gaussian_nll", **recipe)
    assert 0.2 < np.sqrt(np.median(model.apply(variables, X)[1])) < 0.7


def test_64_bit_inputs_learn_and_their_statistics_are_kept():
    model, x = mcbn.models.MLP(1, (8,)), X.astype(np.float64) + 3
    with jax.enable_x64():
        variables, _ = mcbn.training.fit(KEY, model, x, Y, **RECIPE)
        assert np.mean((model.apply(variables, x)[:, 0] - Y) ** 2) < 0.1
    hidden = x @ np.asarray(variables["params"]["dense_0"]["kernel"])
    close(variables["batch_stats"]["norm_0"]["mean"], hidden.mean(0), 1e-2)


@pytest.mark.parametrize(
    ("changes", "match"),
    [
        ({"loss": "hinge"}, "loss must be one of"),
        ({"loss": "gaussian_nll"}, "does not suit"),
        ({"batch_size": 97}, "only 96 rows"),
        ({"l2": -1}, "l2 must be zero or positive"),
        ({"y": Y[1:]}, "y has shape"),
        ({"x": X * np.nan}, "loss is not finite"),
    ],
)
def test_refusals(changes, match):
    with pytest.raises(ValueError, match=match):
        mcbn.training.fit(KEY, LINEAR, **{"x": X, "y": Y} | RECIPE | changes)

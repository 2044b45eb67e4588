"""`mesh`, `memory_budget` and `max_result_bytes` reach the work in functions that pass them on."""

import jax
import numpy as np
import pytest

import mcbn_jax as mcbn
from mcbn_jax._engine.devices import Options
from tests.helpers import KEY, close, normal, problem

NOISE = mcbn.Gaussian(1.0)
DRAWS = {"batch_size": 8, "num_samples": 11}


def choose(likelihood=NOISE, **keywords):
    net, params, _, x, data = problem()
    y = normal(7, 3) if likelihood is NOISE else np.arange(7) % 3
    arguments = KEY, net, params, data, x, y, likelihood
    choice = mcbn.calibration.choose_batch_size(
        *arguments, batch_sizes=[8], num_samples=11, **keywords
    )
    return choice.stats, choice.losses


def agreement(**keywords):
    net, params, _, _, data = problem()
    return mcbn.prior.gradient_agreement(KEY, net, params, data, l2=1, tau=1, **DRAWS, **keywords)


@pytest.mark.filterwarnings("ignore:The fit reached")
@pytest.mark.parametrize("run", [choose, lambda **k: choose(mcbn.Categorical(), **k), agreement])
def test_a_mesh_and_a_budget_are_used_and_change_no_result(run, monkeypatch):
    mesh = jax.make_mesh((4,), ("devices",), devices=jax.devices("cpu"))
    expected, made = run(), []

    def record(*fields):
        made.append(Options(*fields))
        return made[-1]

    monkeypatch.setattr("mcbn_jax._engine.devices.Options", record)
    close(run(mesh=mesh, memory_budget=2**20), expected, 1e-3)
    assert set(made) == {Options(mesh, 2**20, None)}  # Of every call that drew or predicted.
    with pytest.raises(TypeError, match="mesh must be"):
        run(mesh="all")


def test_the_limit_on_results_can_be_set_wherever_its_refusal_names_it():
    net, params, stats, x, data = problem()

    def stream(**keywords):
        return list(mcbn.predict_batches(net, params, stats, [x], NOISE, full_cov=True, **keywords))

    def at_once(**keywords):
        arguments = KEY, net, params, data, x, NOISE
        return mcbn.sample_and_predict(*arguments, **DRAWS, full_cov=True, **keywords)

    for run in (stream, at_once, choose):
        with pytest.raises(ValueError, match="max_result_bytes is 251"):
            run(max_result_bytes=251)
    close(stream(max_result_bytes=252)[0], at_once(max_result_bytes=252))

"""`jax.export` with a symbolic number of rows, and for other platforms."""

import jax
import numpy as np
import pytest

import mcbn_jax as mcbn
from tests.adapters.test_contract import sampled, subject  # noqa: F401
from tests.engine.test_padding import NET, NOISE, SAMPLES, STATS
from tests.helpers import close, normal
from tests.predictor.tiny import PARAMS, X, classifier, fitted

ANY_ROWS = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 3"), np.float32)


def exported(function, x=ANY_ROWS, **keywords):
    """The program as a server gets it, returning plain arrays."""
    serve = jax.jit(lambda x: tuple(jax.tree.leaves(function(x))))
    program = jax.export.export(serve, **keywords)(x)
    return jax.export.deserialize(program.serialize())


def check_against_eager(function):
    program = exported(function)
    for num_rows in (1, 21):
        x = normal(num_rows, 3, seed=num_rows)
        close(program.call(x), function(x))


@pytest.mark.usefixtures("rank_promotion")
def test_every_adapter(subject):  # noqa: F811
    net, params = subject.wrap()
    stats = sampled(net, params)
    check_against_eager(lambda x: mcbn.predict(net, params, stats, x, NOISE))


@pytest.mark.parametrize(("make", "method"), [(fitted, "interval"), (classifier, "label_sets")])
def test_a_predictor(make, method):
    predictor = make()
    check_against_eager(lambda x: (predictor.predict(x), getattr(predictor, method)(x)))


def test_a_tile_a_covariance_and_the_other_results():
    def everything(x):
        arguments = NET, PARAMS, STATS, x
        prediction = mcbn.predict(*arguments, NOISE, full_cov=True, tile=(4, 3))
        errors = mcbn.standard_error(*arguments, NOISE)
        return prediction.cov[:, 0, 1], mcbn.sample_outputs(*arguments), errors["mean"]

    program = exported(everything)
    for num_rows in (2, 3, 37):
        f = SAMPLES[:, :num_rows]
        cov = (f - f.mean(0)).prod(-1).mean(0)
        close(program.call(X[:num_rows]), (cov, f, f.std(0, ddof=1) / np.sqrt(6)))


def test_a_mesh_needs_a_fixed_number_of_rows():
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), "devices")

    def mean(x):
        return mcbn.predict(NET, PARAMS, STATS, x, NOISE, mesh=mesh).mean

    with pytest.raises(ValueError, match="Leave out mesh, or export for a fixed number"):
        exported(mean)
    x = jax.device_put(X[:7], jax.NamedSharding(mesh, jax.P()))
    close(exported(mean, x).call(x), SAMPLES[:, :7].mean(0))


def test_one_program_for_several_platforms():
    def mean(x):
        return mcbn.predict(NET, PARAMS, STATS, x, NOISE).mean

    program = exported(mean, platforms=["cpu", "cuda", "tpu"])
    assert program.platforms == ("cpu", "cuda", "tpu")
    close(program.call(X[:7]), SAMPLES[:, :7].mean(0))
    with pytest.raises(ValueError, match="platforms"):
        exported(mean, platforms=["tpu"]).call(X[:7])

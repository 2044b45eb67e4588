import flax
import jax
import numpy as np
import pytest

import mcbn_jax as mcbn
from tests.helpers import close, draw, problem

NOISE = mcbn.Gaussian(1.0)


def test_statistics_as_nested_dicts_and_frozen_params():
    net, params, stats, x, _ = problem()
    params = flax.core.freeze(params)
    nested = {path: layer._asdict() for path, layer in jax.device_get(stats).items()}
    close(mcbn.sample_outputs(net, params, nested, x), problem().oracle())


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


def test_keys_of_mixed_types_are_refused_by_name(tmp_path):
    net, params, stats, x, data = problem()

    def mixed(stats):
        return dict(zip(["a", 1], stats.values(), strict=True))

    for call in (
        lambda stats: mcbn.predict(net, params, stats, x, NOISE),
        lambda stats: mcbn.predict_batches(net, params, stats, [x], NOISE),
        lambda stats: mcbn.save(tmp_path / "file", stats),
    ):
        with pytest.raises(ValueError, match=r"stats has the keys \['a', 1\]"):
            call(mixed(stats))
    net = mcbn.from_functions(lambda *args: mixed(problem().net.batch_stats(*args)), net.apply)
    with pytest.raises(ValueError, match=r"batch_stats has the keys \['a', 1\]"):
        mcbn.collect_stats(net, params, [data])

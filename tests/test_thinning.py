import jax
import numpy as np
import pytest

import mcbn_jax as mcbn
from tests.helpers import MIB, abstract, draw, normal, pool, problem, same, temporary_bytes


@pytest.mark.parametrize("heteroscedastic", [False, True])
def test_thinned_draws_beat_twice_as_many_random_ones_on_new_inputs(heteroscedastic):
    net, params, stats = pool(640, heteroscedastic=heteroscedastic)
    thinned = mcbn.thin(net, params, stats, normal(200, 4, seed=5), num_samples=16)
    members = [
        np.flatnonzero((stats["norm_1"].var == row[None]).all(1)).item()
        for row in thinned["norm_1"].var
    ]
    assert len(set(members)) == 16
    same(thinned, draw(stats, np.array(members)))
    f = np.asarray(
        jax.tree.leaves(mcbn.sample_outputs(net, params, stats, normal(100, 4, seed=6)))[0]
    )

    def error(chosen):
        return np.sqrt(np.mean((chosen.std(0) - f.std(0)) ** 2))

    assert error(f[members]) < np.median([error(part) for part in np.split(f, 20)])


def test_thinning_edge_cases():
    net, params, stats, x, _ = problem()
    same(jax.jit(lambda x: mcbn.thin(net, params, stats, x, num_samples=11))(x), stats)
    equal = draw(stats, np.zeros(11, int))
    same(mcbn.thin(net, params, equal, normal(5000, 4), num_samples=2), draw(equal, slice(2)))
    for rows, count, match in [
        (x, 12, "only 11 draws"),
        (x[:0], 2, "x has no rows"),
        (x * np.nan, 2, "NaN"),
    ]:
        with pytest.raises(ValueError, match=match):
            mcbn.thin(net, params, stats, rows, num_samples=count)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="other platforms have a larger budget")
@pytest.mark.optimized
def test_thinning_dense_outputs_in_bounded_memory():
    args = abstract(mcbn.models.EncoderDecoder(11, (4, 4)), (90, 120, 3), 640, 50)
    assert (
        temporary_bytes(lambda *args: mcbn.thin(*args, num_samples=16), *args) < 96 * MIB
    )  # Of 14 GiB.

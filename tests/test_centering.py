import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcbn_jax as mcbn
from tests.helpers import close, draw, problem, same


def test_running_statistics_need_only_shapes(compiles):
    net, params, _, x, _ = problem()
    stored = {k: (v["mean"][None], v["var"][None]) for k, v in params["batch_stats"].items()}
    same(mcbn.running_stats(net, params, x), stored)
    compiles.clear()
    for rows in (x[:0], np.full((99, 4), np.nan), jax.ShapeDtypeStruct((10**9, 4), jnp.float32)):
        same(mcbn.running_stats(net, params, rows), stored)
    assert not compiles
    same(jax.jit(mcbn.running_stats)(net, params, x), stored)


def test_plain_functions_need_to_be_told_their_running_statistics():
    net, params, _, x, _ = problem()
    with pytest.raises(ValueError, match="pass that one's `running_stats`"):
        mcbn.running_stats(mcbn.from_functions(net.batch_stats, net.apply), params, x)
    told = mcbn.from_functions(net.batch_stats, net.apply, running_stats=net.running_stats)
    same(mcbn.running_stats(told, params, x), mcbn.running_stats(net, params, x))
    with pytest.raises(TypeError, match="running_stats must be a function"):
        mcbn.from_functions(net.batch_stats, net.apply, running_stats={})


def layer(mean, var):
    return {"a": mcbn.LayerStats(np.float32(mean), np.float32(var))}


def test_recentering_by_hand():
    """The first feature is stretched to twice its scale. The second is dead in the draws."""
    draws = layer([[0, 5], [2, 5]], [[0.5, 0], [1.5, 0]])
    center = layer([[9, 1], [11, 1]], [[3, 7], [5, 7]])
    close(mcbn.recenter(draws, center), layer([[8, 1], [12, 1]], [[2, 7], [6, 7]]))


def test_the_average_moves_onto_the_center_and_draws_stay_on_their_own():
    net, params, stats, x, _ = problem()
    standard = mcbn.running_stats(net, params, x)
    moved = mcbn.recenter(stats, standard)
    close(jax.tree.map(lambda leaf: leaf.mean(0, keepdims=True), moved), standard)
    close(mcbn.recenter(stats, stats), stats)
    close(mcbn.recenter(draw(stats, slice(1)), standard), standard)


def test_gradients_are_right_and_finite_for_dead_features():
    draws = layer([[0, 5], [2, 5]], [[0.5, 0], [1.5, 0]])
    center = layer([[10, 1]], [[4, 0]])

    def first_mean(draws, center):
        return mcbn.recenter(draws, center)["a"].mean[0].sum()

    of_draws, of_center = jax.grad(first_mean, (0, 1))(draws, center)
    close(of_draws["a"].mean, [[1, 0.5], [-1, -0.5]])
    close(of_center, layer([[1, 1]], [[-0.25, 0]]))


def test_a_center_of_other_layers_is_refused():
    stats = problem().stats
    for center in ({"norm_0": stats["norm_0"]}, jax.tree.map(lambda leaf: leaf[:, :1], stats)):
        with pytest.raises(ValueError, match="center does not match stats"):
            mcbn.recenter(stats, center)
    with pytest.raises(ValueError, match="center must be a dict"):
        mcbn.recenter(stats, problem().params)
